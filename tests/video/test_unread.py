"""Files that were joined by `cat`, and whole ones that could be taken for damaged."""

import io

import pytest

from rvit_deploy.errors import VideoError
from tests.video.clips import read

FRAGMENTS = ("-movflags", "frag_keyframe+empty_moov+default_base_moof")


@pytest.fixture
def make(ffmpeg, tmp_path):
    def make(name, seconds, *flags, rate=25):
        ffmpeg("-f", "lavfi", "-i", f"testsrc=s=96x64:r={rate}:d={seconds}", *flags, tmp_path / name)
        return tmp_path / name

    return make


def join(first, second):
    path = first.with_stem("joined")
    path.write_bytes(first.read_bytes() + second.read_bytes())
    return path


@pytest.mark.parametrize(
    ("suffix", "flags"),
    [
        *((suffix, ()) for suffix in ("flv", "wmv", "mp4", "mov", "apng", "swf", "avi", "mkv", "ts", "ivf")),
        ("flv", ("-c:v", "libx264")),
        ("mp4", ("-movflags", "faststart")),
        ("mp4", FRAGMENTS),
    ],
)
def test_joined_files_are_read_whole_or_warned_of(make, suffix, flags):
    first, second = make(f"a.{suffix}", 2, *flags), make(f"b.{suffix}", 3, *flags)
    assert read(first, strict=True).warnings == read(second, strict=True).warnings == []
    path = join(first, second)
    video = read(path)
    assert video.details["missing_seconds"] <= 5
    if video.end_seconds < 4.9:
        assert video.warnings
        with pytest.raises(VideoError, match="Without strict"):
            read(path, strict=True)


def test_the_warning_says_how_much_was_not_read(make):
    first = make("a.flv", 2)
    path = join(first, first)
    (warning,) = read(io.BytesIO(path.read_bytes())).warnings
    assert "50% of the file, were not read" in warning
    assert read(path, end=1).warnings == []


def test_a_large_file_of_another_kind_is_noticed_after_any_demuxer_that_stops(make):
    path = join(make("a.wtv", 2), make("b.y4m", 6, "-pix_fmt", "yuv420p"))
    assert "were not read" in read(path).warnings[0]


def test_the_padding_of_a_large_packet_is_not_unread_video(make):
    assert read(make("a.wmv", 2, "-packet_size", 65000)).warnings == []


def test_fragments_that_go_on_after_a_second_index_are_no_fault(make):
    path = make("a.mp4", 2, "-g", 25, *FRAGMENTS)
    data = path.read_bytes()
    head, last = data.index(b"moof") - 4, data.rindex(b"moof") - 4
    path.write_bytes(data[:last] + data[:head] + data[last : data.rindex(b"mfra") - 4])
    video = read(path)
    assert (video.end_seconds, video.warnings) == (pytest.approx(2), [])


@pytest.mark.parametrize(("slides", "seconds"), [(5, 2), (5, 10), (2, 30), (1, 10)])
@pytest.mark.parametrize("sound", [False, True])
def test_a_slow_wmv_slideshow_is_whole(make, slides, seconds, sound):
    flags = ("-f", "lavfi", "-i", f"sine=r=8000:d={slides * seconds}", "-b:a", "24k") if sound else ()
    video = read(make("a.wmv", slides * seconds, *flags, rate=f"1/{seconds}"), fps=1, strict=True)
    assert video.warnings == []
    assert video.end_seconds == pytest.approx(slides * seconds, abs=0.2)
