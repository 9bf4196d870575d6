"""Decoding only what rows need, on one core or several, against `strict`, which decodes everything."""

import io
import random
import threading
from collections import Counter

import av
import numpy as np
import pytest

from rvit_deploy.video import Decoder, VideoOptions, VideoReader
from rvit_deploy.video.decode import decoding, runs, sparse, track
from tests.backend_double import eventually
from tests.video.clips import KINDS, numbered, read, write

pytestmark = pytest.mark.slow

FRAMES = 250
PYRAMID = "bframes=3:b-adapt=0:b-pyramid=normal:scenecut=0"
# File name: the entry of KINDS, and the encoder's options.
LONG = {
    "pyramid.mp4": ("h264.mp4", {"g": "30", "bf": "3", "x264-params": PYRAMID}),
    "pyramid.mkv": ("h264.mp4", {"g": "70", "bf": "3", "x264-params": PYRAMID}),
    "pyramid.ts": ("h264.mp4", {"g": "30", "bf": "3", "x264-params": PYRAMID}),
    "no_b_frames.flv": ("h264.mp4", {"bf": "0"}),
    "open_groups.mp4": ("hevc.mp4", {"x265-params": "log-level=none:open-gop=1:bframes=4:b-adapt=0"}),
    "open_groups.ts": ("mpeg2.ts", {}),
    "vp9.webm": ("vp9.webm", {}),
    "av1.mkv": ("av1.mkv", {}),
    "mjpeg.avi": ("mjpeg.avi", {}),
}


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    folder, frames = tmp_path_factory.mktemp("long"), numbered(FRAMES)
    for name, (kind, options) in LONG.items():
        write(folder / name, frames, kind, options=options)
    return folder


class Counting:
    """A codec context that counts the frames that it gives, by the name of the thread."""

    def __init__(self, context, counts):
        vars(self).update(context=context, counts=counts)

    def __getattr__(self, name):
        return getattr(self.context, name)

    def __setattr__(self, name, value):
        setattr(self.context, name, value)

    def decode(self, packet):
        frames = self.context.decode(packet)
        self.counts[threading.current_thread().name] += len(frames)
        return frames


@pytest.fixture
def decoded(monkeypatch):
    counts = Counter()

    def counting(*arguments, **options):
        decoder = Decoder(*arguments, **options)
        decoder._context = Counting(decoder._context, counts)
        return decoder

    for module in (track, decoding):
        monkeypatch.setattr(module, "Decoder", counting)
    return counts


def assert_same(ours, full):
    assert (ours.times, ours.numbers, ours.end_seconds) == (full.times, full.numbers, full.end_seconds)
    assert (ours.details, ours.warnings) == (full.details, full.warnings)
    assert np.array_equal(ours.pixels, full.pixels)
    assert np.array_equal(ours.motion, full.motion)


@pytest.mark.parametrize("name", LONG)
def test_any_options_give_the_rows_of_a_full_decode_without_one(long, name, monkeypatch):
    chance = random.Random(name)
    for _ in range(6):
        start = chance.choice([0, 0, chance.uniform(0, 9)])
        options = {
            "fps": chance.choice([0.2, 1, 3, 7.3, 25]),
            "start": start,
            "end": chance.choice([None, None, start + chance.uniform(0.1, 5)]),
            "grid": chance.choice([None, 4]),
            "region": chance.choice([None, (0, 0, 96, 40)]),
            "size": 16,
        }
        full = read(long / name, strict=True, **options)
        with monkeypatch.context() as patch:
            patch.setattr(runs.RunPlanner, "held_packets", nothing_left)
            for threads in (1, 3):
                assert_same(read(long / name, threads=threads, **options), full)


def nothing_left(planner):
    raise AssertionError("It fell back on a full decode.")


@pytest.mark.parametrize("name", KINDS)
def test_every_kind_gives_the_rows_of_a_full_decode(kinds, name):
    for options in ({"fps": 3}, {"fps": 0.7, "grid": 4}):
        assert_same(read(kinds / name, **options), read(kinds / name, strict=True, **options))


def test_frames_and_groups_that_no_row_needs_are_not_decoded(long, decoded):
    def count(name, **options):
        decoded.clear()
        read(long / name, **options)
        return decoded.total()

    assert count("pyramid.mp4", strict=True) == FRAMES
    assert count("pyramid.mp4", fps=3) < 0.65 * FRAMES
    assert count("mjpeg.avi", fps=3) == 30
    # Frames 0 and 125: one key frame, and the first few frames of the group that begins at 120.
    assert count("pyramid.mp4", fps=0.2) <= 7
    assert count("open_groups.mp4", fps=0.2) <= 14


@pytest.mark.parametrize("grid", [None, 4])
def test_one_file_is_shared_among_threads_that_repeat_little(long, decoded, grid):
    read(long / "pyramid.mp4", grid=grid)
    alone = decoded.total()
    decoded.clear()
    read(long / "pyramid.mp4", grid=grid, threads=2)
    assert decoded["rvit-run"] > alone / 2
    assert decoded.total() <= alone + 2  # each new decoder is shown the first frame


def test_other_open_videos_and_a_lack_of_memory_keep_a_file_on_one_decoder(long, decoded, monkeypatch):
    with VideoReader(long / "vp9.webm", VideoOptions(), size=8, motion_grid=None, threads=2):
        read(long / "pyramid.mp4", threads=2)
    monkeypatch.setattr(sparse, "usable_memory_bytes", lambda: 1 << 20)
    read(long / "pyramid.mp4", threads=2)
    assert set(decoded) == {"MainThread"}


def test_leaving_early_stops_the_other_decoders(long):
    with VideoReader(long / "pyramid.mp4", VideoOptions(), size=8, motion_grid=None, threads=4) as video:
        next(iter(video))
    eventually(lambda: "rvit-run" not in {thread.name for thread in threading.enumerate()})


def test_a_file_that_is_moved_meanwhile_is_read_to_its_end(long, tmp_path):
    path = tmp_path / "a.mp4"
    path.write_bytes((long / "pyramid.mp4").read_bytes())
    with VideoReader(path, VideoOptions(fit="stretch"), size=64, motion_grid=None, threads=2) as video:
        path.rename(tmp_path / "b.mp4")
        path.write_bytes((long / "open_groups.mp4").read_bytes())
        pixels = [sample.pixels for sample in video]
    assert np.array_equal(pixels, read(tmp_path / "b.mp4").pixels)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("frame", [0, 90, 94, 180])
def test_damage_to_a_frame_that_rows_need_is_counted_as_in_a_full_decode(
    long, tmp_path, monkeypatch, frame, threads
):
    data = bytearray((long / "pyramid.mp4").read_bytes())
    with av.open(io.BytesIO(data)) as container:
        packet = next(each for each in container.demux() if each.pts == frame * 512)
    data[packet.pos : packet.pos + 4] = b"\xff" * 4
    (tmp_path / "a.mp4").write_bytes(data)
    ours = read(tmp_path / "a.mp4", threads=threads)
    monkeypatch.setattr(runs, "CODECS", ())
    full = read(tmp_path / "a.mp4", threads=threads)
    assert ours.details["bad_packets"] + ours.details["lost_frames"] > 0
    assert (ours.times, ours.details["missing_seconds"]) == (full.times, full.details["missing_seconds"])
    if threads == 1:
        assert ours.numbers[:10] + ours.numbers[-4:] == full.numbers[:10] + full.numbers[-4:]


@pytest.mark.parametrize(
    "parameters", ["intra-refresh=1:bframes=0", "open-gop=1", "interlaced=1", "keyint=infinite"]
)
def test_h264_whose_key_frames_cannot_start_a_decoder(tmp_path, parameters, monkeypatch):
    monkeypatch.setattr(runs, "_MOST_PACKETS", 100)
    path = write(tmp_path / "a.mp4", numbered(150), options={"x264-params": f"scenecut=0:{parameters}"})
    assert_same(read(path, fps=0.6, threads=2), read(path, fps=0.6, strict=True))


def test_an_mp4_that_lacks_its_table_of_offsets(long):
    data = (long / "pyramid.mp4").read_bytes().replace(b"ctts", b"free")
    assert_same(read(io.BytesIO(data)), read(io.BytesIO(data), strict=True))


@pytest.mark.parametrize("change", ["size", "parameters"])
def test_a_stream_that_changes_partway(long, tmp_path, ffmpeg, change):
    frames = numbered(100, 128, 64) if change == "size" else numbered(100)
    other = write(tmp_path / "b.mp4", frames, options={"x264-params": "cabac=0:ref=1"})
    (tmp_path / "list").write_text(f"file '{long / 'pyramid.mp4'}'\nfile '{other}'\n")
    ffmpeg("-f", "concat", "-safe", 0, "-i", tmp_path / "list", "-c", "copy", tmp_path / "a.mp4")
    options = {"region": (0, 0, 96, 40), "grid": 4}
    assert_same(
        read(tmp_path / "a.mp4", threads=2, **options), read(tmp_path / "a.mp4", strict=True, **options)
    )


@pytest.mark.parametrize("threads", [1, 3])
def test_a_new_header_does_not_spoil_the_frames_before_it(tmp_path, ffmpeg, threads):
    first = write(tmp_path / "a.flv", numbered(110), "h264.mp4", options={"g": "50"})
    other = write(tmp_path / "b.mp4", numbered(40, 128, 64), options={"x264-params": "cabac=0:ref=1"})
    ffmpeg("-i", other, "-c", "copy", "-output_ts_offset", 4.6, tmp_path / "b.flv")
    first.write_bytes(first.read_bytes() + (tmp_path / "b.flv").read_bytes()[13:])  # less the file's header
    video = read(first, threads=threads)
    assert video.numbers[:14] == [25 * row // 3 for row in range(14)]
    assert video.details["bad_packets"] == video.details["lost_frames"] == 0
