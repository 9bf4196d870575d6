import gc
import json
import subprocess
import sys
from pathlib import Path

import av
import pytest

from rvit_deploy.video import VideoOptions, VideoReader
from tests.video.clips import read

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture(scope="module")
def report(residual_bundle):
    command = [sys.executable, "-m", "tests.video.leaks", residual_bundle, "200", "100"]
    return json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))


def test_many_files_with_failing_ones_leak_nothing(report):
    assert report["errors"] == 250 * 6 // 10
    assert report["many"]["handles"] == report["warm"]["handles"]
    # A thread that has just been joined may still be listed.
    assert report["many"]["threads"] <= report["warm"]["threads"] + 2
    assert report["many"]["mb"] - report["few"]["mb"] < 15


def test_a_longer_video_takes_no_more_memory(report):
    assert report["long_rows"] == 10 * report["short_rows"]
    # Its pictures would be 100 MB.
    assert report["long"]["peak_mb"] - report["short"]["peak_mb"] < 5


@pytest.mark.parametrize("options", [{"grid": 4}, {"threads": 2, "start": 1.5, "end": 1.6}])
def test_nothing_large_waits_for_the_garbage_collector(kinds, options):
    def large():
        return sum(
            type(each) in (av.filter.Graph, av.VideoFrame, av.VideoCodecContext) for each in gc.get_objects()
        )

    gc.collect()
    gc.disable()
    try:
        before = large()
        read(kinds / "h264.mp4", **options)
        assert large() == before
    finally:
        gc.enable()


def test_leaving_early_closes_the_file(kinds):
    def open_files():
        return [link.resolve() for link in Path("/proc/self/fd").iterdir()]

    path = kinds / "h264.mp4"
    with VideoReader(path, VideoOptions(), size=8, motion_grid=None, threads=2) as video:
        next(iter(video))
        assert path in open_files()
    assert path not in open_files()
