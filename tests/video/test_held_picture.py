"""A video whose sound goes on after its last picture."""

import pytest

from rvit_deploy.video import VideoOptions, VideoReader

# The last of 52 frames is the only white one, and no row's time falls within it.
PICTURES = "color=s=64x48:r=25:d=2.08,geq=lum='16+219*eq(N,51)':cb=128:cr=128"


@pytest.fixture
def make(ffmpeg, tmp_path):
    def make(name, sound_seconds, *flags):
        sources = ["-f", "lavfi", "-i", PICTURES, "-f", "lavfi", "-i", f"sine=d={sound_seconds}"]
        ffmpeg(*sources, "-c:v", "libx264", "-pix_fmt", "yuv420p", *flags, tmp_path / name)
        return tmp_path / name

    return make


def whites(path, **options):
    with VideoReader(
        path, VideoOptions(fit="stretch", **options), size=8, motion_grid=None, threads=1
    ) as video:
        return [bool(sample.pixels.min() > 200) for sample in video], video


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.flv"])
@pytest.mark.parametrize("strict", [False, True])
def test_the_last_picture_is_held_while_the_sound_goes_on(make, name, strict):
    rows, video = whites(make(name, 5.9), strict=strict)
    assert (rows, video.warnings) == ([False] * 7 + [True] * 11, [])
    assert video.end_seconds == pytest.approx(5.9, abs=0.1)
    assert whites(make(name, 5.9), strict=strict, start=4, end=5)[0] == [True] * 3


def test_a_little_more_sound_adds_no_row(make):
    assert whites(make("a.mp4", 2.9))[0] == [False] * 7


def test_a_file_that_is_cut_short_gets_no_picture_for_what_is_missing(make):
    path = make("a.mp4", 5.9, "-movflags", "faststart")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 4])
    rows, video = whites(path)
    assert len(rows) < 7
    assert "damaged" in video.warnings[0]
