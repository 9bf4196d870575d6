"""How many events `watch` finds and invents, end to end and with the default settings.

Three seconds of each captioned clip are spliced into fixed-camera footage, after every 12 s of it, and the
captions are the queries. Then the same queries watch the cameras alone.

python benchmarks/watch_accuracy.py --bundle BUNDLE --sentences REELS/sentences.txt CAMERA...

A line of the sentences is `NAME START END##CAPTION`, for NAME.mp4 beside that file.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import av
import click

from rvit_deploy import Event, watch
from rvit_deploy.cli import run
from rvit_deploy.utils import Pixels
from rvit_deploy.video import VideoOptions, VideoReader

RATE, SIDE = 3, 320  # stretched to a square, as SigLIP sees it
APART_SECONDS, CLIP_SECONDS = 12, 3


class Clip(NamedTuple):
    video: Path
    start_seconds: float
    caption: str


def read_clips(sentences: Path) -> list[Clip]:
    """The middle of each captioned span."""
    clips = []
    for line in sentences.read_text(encoding="utf-8").splitlines():
        span, caption = line.split("##")
        name, start, end = span.split()
        row = round((float(start) + float(end) - CLIP_SECONDS) * RATE) // 2
        clips.append(Clip(sentences.with_name(f"{name}.mp4"), row / RATE, caption))
    return clips


def frames(video: Path, start: float = 0, end: float | None = None) -> list[Pixels]:
    options = VideoOptions(fps=RATE, fit="stretch", start=start, end=end)
    with VideoReader(video, options, size=SIDE, motion_grid=None, threads=1) as reader:
        return [sample.pixels for sample in reader]


def spliced(camera: Path, clips: list[Clip]) -> Iterator[Pixels]:
    """Short footage plays forward and backward in turn, which adds no cut."""
    footage = frames(camera)
    background = cycle(chain(footage, reversed(footage)))
    for clip in clips:
        yield from islice(background, APART_SECONDS * RATE)
        yield from frames(clip.video, clip.start_seconds, clip.start_seconds + CLIP_SECONDS)
    yield from islice(background, APART_SECONDS * RATE // 2)


def write(path: Path, pictures: Iterable[Pixels]) -> None:
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", RATE, {"crf": "18", "preset": "veryfast"})
        stream.width = stream.height = SIDE
        for picture in pictures:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
        container.mux(stream.encode())


def share(count: int, of: int) -> str:
    return f"{count} of {of} ({count / max(of, 1):.0%})"


@click.command(help=__doc__)
@click.argument("cameras", nargs=-1, required=True, type=Path)
@click.option("--sentences", required=True, type=Path)
@click.option("--bundle")
@click.option("--precision")
@click.option("--every", default=5, help="Splice every Nth clip. All the captions are queries regardless.")
def main(
    cameras: tuple[Path], sentences: Path, bundle: str | None, precision: str | None, every: int
) -> None:
    clips, began = read_clips(sentences), time.process_time()
    captions = list(dict.fromkeys(clip.caption for clip in clips))
    ends = defaultdict[str, list[Event]](list)
    with TemporaryDirectory() as folder:
        films = {}
        for at, camera in enumerate(cameras[: len(clips[::every])]):
            film = Path(folder, f"{at}.mp4")
            films[str(film)] = clips[::every][at :: len(cameras)]
            write(film, spliced(camera, films[str(film)]))
        for event in watch([*films, *cameras], captions, bundle=bundle, precision=precision):
            if event.event == "end":
                ends[event.video].append(event)

    own, others = [], 0
    for name, its_clips in films.items():
        for at, clip in enumerate(its_clips):
            end = (at + 1) * (APART_SECONDS + CLIP_SECONDS)
            during = [
                event.query
                for event in ends[name]
                if event.start_seconds < end and (event.end_seconds or 0) > end - CLIP_SECONDS
            ]
            own.append(during.count(clip.caption))
            others += len(set(during) - {clip.caption})
    alarms = [event for camera in cameras for event in ends[str(camera)]]
    seconds = sum(len(frames(camera)) for camera in cameras) / RATE
    found = sum(map(bool, own))
    rows = {
        "Clips with an event of their caption": share(found, len(own)),
        "Of those, with exactly one": share(own.count(1), found),
        "Other captions that fire on a clip": f"{others / len(own) / (len(captions) - 1):.1%}",
        "Captions that fire on any camera alone": share(len({each.query for each in alarms}), len(captions)),
        "False alarms an hour, for one caption on one camera": (
            f"{len(alarms) / len(captions) / seconds * 3600:.2f} ({len(alarms)} in {seconds:.0f} s)"
        ),
    }
    print("| Measure | Result |\n|---|---|")
    print("\n".join(f"| {name} | {value} |" for name, value in rows.items()))
    for event in alarms:
        print(f"{Path(event.video).name} at {event.start_seconds:.0f} s: {event.query}")
    print(f"CPU time: {time.process_time() - began:.0f} s")


if __name__ == "__main__":
    run(main)
