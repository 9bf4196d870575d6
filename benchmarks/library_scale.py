"""Times, memory and agreement with --exact of a large library, on features generated from real ones.

python benchmarks/library_scale.py build LIBRARY --bundle BUNDLE --like REAL_FEATURES [--hours 10] [--add DIR]
python benchmarks/library_scale.py measure LIBRARY --bundle BUNDLE [--sentences FILE]

Each generated shot has a new centre, drawn from a Gaussian with the mean and covariance of the real rows. Its
length and its motion about that centre are those of a real shot.
"""

import json
import resource
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import click
import numpy as np

import rvit_deploy
from rvit_deploy import Encoder, Features, Library
from rvit_deploy.cli._options import PATH, option_flags
from rvit_deploy.cli._program import run
from rvit_deploy.library import Filter, LibraryReader, layout
from rvit_deploy.library.records import RECORD, Record
from rvit_deploy.options import EncoderOptions
from rvit_deploy.utils import SAMPLE_VIDEO, Floats, staged_file

CUT = 0.16  # 1 - cosine between neighbouring rows
TOP = 5
# The tags that pass a share of the videos.
FILTERS = {"0.1%": {"of_1000": "0"}, "10%": {"of_10": "0"}, "All": {"of_1": "0"}, "No filter": {}}
library_argument = click.argument("folder", metavar="LIBRARY", type=PATH)
sentences_flag = click.option(
    "--sentences",
    type=PATH,
    default=Path(rvit_deploy.__file__).parent / "assets/sentences.txt",
    help="One a line, or in Charades-STA's format.",
)


class Generator:
    def __init__(self, videos: list[Features]) -> None:
        shots = [
            shot
            for video in videos
            for shot in np.split(video.features, np.flatnonzero(steps(video.features) > CUT) + 1)
        ]
        self._motions = [shot - shot.mean(0) for shot in shots]
        # Each shot counts alike, or the few long ones would decide the covariance.
        rows = np.concatenate(shots)
        weights = np.concatenate([np.full(len(shot), 1 / len(shot)) for shot in shots])
        self._mean = np.average(rows, 0, weights).astype(np.float32)
        variances, axes = np.linalg.eigh(np.cov(rows.T, aweights=weights))
        between = np.var([shot.mean(0) for shot in shots], 0).sum() / variances.sum()
        self._axes = (np.sqrt(between * variances.clip(0)) * axes).T.astype(np.float32)

    def rows(self, count: int, seed: int) -> Floats:
        random, motions, length = np.random.default_rng(seed), [], 0
        while length < count:
            motions.append(
                self._motions[random.integers(len(self._motions))] * np.float32(random.choice([-1, 1]))
            )
            length += len(motions[-1])
        centres = (
            self._mean + random.standard_normal((len(motions), len(self._mean)), np.float32) @ self._axes
        )
        rows: Floats = np.concatenate(
            [centre + motion for centre, motion in zip(centres, motions, strict=True)]
        )
        rows /= np.sqrt(np.vecdot(rows, rows))[:, None]
        return rows[:count]


def steps(rows: Floats) -> Floats:
    found: Floats = 1 - np.vecdot(rows[1:], rows[:-1])
    return found


def statistics(name: str, videos: list[Floats]) -> str:
    every, rows = np.concatenate(list(map(steps, videos))), np.concatenate(videos)
    apart = np.mean(steps(np.random.default_rng(0).permutation(rows)))
    return f"| {name} | {np.median(every):.3f} | {np.mean(every > CUT):.1%} | {apart:.2f} |"


def read_sentences(path: Path) -> list[str]:
    return [line.rpartition("##")[2] for line in path.read_text().splitlines() if line.strip()]


def gigabytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e9


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@library_argument
@option_flags(EncoderOptions, "bundle")
@click.option("--like", type=PATH, required=True, help="A folder of real feature files.")
@click.option("--add", multiple=True, help="Real videos or features to index among the generated ones.")
@click.option("--hours", type=float, default=10)
@click.option("--video-minutes", type=click.FloatRange(1), default=30.0)
@click.option("--float16", is_flag=True, help="Halve the files. encode writes float32.")
def build(
    folder: Path,
    bundle: Path | None,
    like: Path,
    add: tuple[str, ...],
    hours: float,
    video_minutes: float,
    float16: bool,
) -> None:
    """Write feature files into a library, and have it index them. A rerun resumes."""
    real = [Features.load(path) for path in sorted(like.rglob("*.npz"))]
    generator, fps = Generator(real), real[0].fps
    count = round(video_minutes * 60 * fps)
    click.echo("| Rows | Median step | Cuts | Distance of two rows |\n|---|---|---|---|")
    click.echo(statistics("Real", [video.features for video in real]))
    click.echo(statistics("Generated", [generator.rows(count, seed) for seed in range(4)]))
    (folder / layout.FEATURES).mkdir(parents=True, exist_ok=True)
    for seed in range(round(hours * 60 / video_minutes)):
        if not (path := LibraryReader(folder).features_path(f"{seed:032x}")).exists():
            metadata = {"format_version": 1, "fingerprint": real[0].fingerprint, "settings": {"fps": fps}}
            name, tags = f"generated {seed}", {f"of_{many}": str(seed % many) for many in (1, 10, 1000)}
            record = Record(id=path.stem, added=True, path=name, name=name, tags=tags)
            with staged_file(path) as file:
                np.savez(
                    file,
                    features=generator.rows(count, seed).astype(np.float16 if float16 else np.float32),
                    times_seconds=np.arange(count) / fps,
                    kinds=np.full(count, "I"),
                    metadata=json.dumps(
                        metadata | {"source": name, "duration_seconds": count / fps, RECORD: vars(record)}
                    ),
                )
    began = time.process_time()
    Library(folder).index(add, bundle=bundle, backend="cpu")
    click.echo(
        f"\n{gigabytes(folder / layout.FEATURES):.1f} GB of features gave "
        f"{gigabytes(folder / layout.INDEX):.2f} GB of index, "
        f"in {time.process_time() - began:.0f} s of CPU time and {peak_megabytes():,.0f} MB."
    )


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


@main.command()
@library_argument
@option_flags(EncoderOptions, "bundle")
@sentences_flag
@click.option("--count", default=40, help="How many sentences to time, for each filter.")
@click.option("--agree", default=50, help="How many to compare with --exact, which reads every feature.")
def measure(folder: Path, bundle: Path | None, sentences: Path, count: int, agree: int) -> None:
    """Searches, from a sentence to five hits, and the changes of one short video, less its encoding."""
    library, texts = Library(folder), read_sentences(sentences)
    hours = sum(video.end_seconds - video.start_seconds for video in library.videos()) / 3600
    with Encoder(bundle, backend="cpu") as encoder:

        def search(text: str, tags: dict[str, str]) -> float:
            return timed(lambda: library.search(encoder.encode_text(text)[0], top=TOP, tags=tags))

        click.echo(f"{hours:,.0f} hours. The first search takes {search(texts[-1], {}):.1f} s.\n")
        click.echo("| | Videos | Median | 95th percentile | Slowest |\n|---|---|---|---|---|")
        for name, tags in FILTERS.items():
            seconds = [search(text, tags) for text in texts[:count]]
            click.echo(row(f"Search: {name}", len(library.videos(tags=tags)), seconds))
        short, ids = encoder.encode(SAMPLE_VIDEO), [f"short {number}" for number in range(10)]
        click.echo(row("Add", 1, [timed(partial(library.add, short, video_id=each)) for each in ids]))
        click.echo(row("Remove", 1, [timed(partial(library.remove, each)) for each in ids]))
        click.echo(f"\nPeak memory: {peak_megabytes():,.0f} MB.")
        queries = encoder.encode_text(texts[:agree])
    reader = LibraryReader(folder)
    for name, tags in list(FILTERS.items())[: 3 if queries else 0]:
        found = (reader.matches(queries, top=TOP, where=Filter(tags), exact=each) for each in (True, False))
        exact, indexed = ([[match.moment for match in matches] for matches in each] for each in found)
        same = sum(ours == theirs for ours, theirs in zip(indexed, exact, strict=True))
        click.echo(f"{name}: the top {TOP} are those of --exact for {same} of {len(queries)} sentences.")


def timed(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def row(name: str, videos: int, seconds: list[float]) -> str:
    figures = " | ".join(f"{each:.2f} s" for each in np.percentile(seconds, [50, 95, 100]))
    return f"| {name} | {videos:,} | {figures} |"


if __name__ == "__main__":
    run(main)
