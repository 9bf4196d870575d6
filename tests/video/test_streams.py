"""Which stream is the film, and files that have none."""

import av
import pytest

from rvit_deploy import Encoder
from rvit_deploy.errors import VideoError
from rvit_deploy.video import VideoOptions, VideoReader, film_streams
from tests.video.clips import numbered, read, write


def test_cover_art_is_not_the_film(kinds, tmp_path, ffmpeg):
    both = ["-i", kinds / "h264.mp4", "-i", kinds / "mjpeg.avi", "-map", 0, "-map", 1, "-c", "copy"]
    ffmpeg(*both, "-disposition:1", "attached_pic", tmp_path / "a.mp4")
    # Moving the tags ahead of the track makes the cover the first stream.
    data = (tmp_path / "a.mp4").read_bytes()
    track, tags = data.rindex(b"trak") - 4, data.rindex(b"udta") - 4
    (tmp_path / "a.mp4").write_bytes(data[:track] + data[tags:] + data[track:tags])
    video = read(tmp_path / "a.mp4", fps=25)
    assert (video.numbers, video.warnings) == (list(range(50)), [])
    assert (video.details["stream_index"], video.details["video_streams"]) == (1, 1)


def test_a_stream_is_chosen_by_number_and_all_choices_are_recorded(kinds, tmp_path, ffmpeg, cached_bundle):
    other = write(tmp_path / "other.mp4", numbered(150)[100:])
    ffmpeg("-i", kinds / "h264.mp4", "-i", other, "-map", 0, "-map", 1, "-c", "copy", tmp_path / "a.mkv")
    assert [read(tmp_path / "a.mkv", video_stream=n).numbers[0] for n in (None, 0, 1)] == [0, 0, 100]
    with pytest.raises(VideoError, match=r"a.mkv: video_stream cannot be 2. It has only 2"):
        read(tmp_path / "a.mkv", video_stream=2)

    chosen = {"fit": "pad", "region": [8, 4, 40, 30], "start": 0.5, "end": 1.5, "video_stream": 1}
    with Encoder(cached_bundle, backend="cpu", threads=1) as encoder:
        settings = encoder.encode(tmp_path / "a.mkv", **chosen).metadata["settings"]
    assert {name: settings[name] for name in chosen} == chosen


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.flv", "a.avi", "a.mpg", "a.ogv", "a.wmv"])
def test_sound_that_outlasts_the_picture_is_no_damage(kinds, tmp_path, ffmpeg, name):
    ffmpeg("-i", kinds / "h264.mp4", "-f", "lavfi", "-i", "sine=d=4", "-q:v", 2, tmp_path / name)
    video = read(tmp_path / name, fps=2)
    assert video.warnings == []
    assert len(video.times) in (8, 9)


def test_a_tag_that_is_not_utf8(kinds, tmp_path, ffmpeg):
    ffmpeg("-i", kinds / "h264.avi", "-c", "copy", "-metadata", "title=cafe!", tmp_path / "a.avi")
    (tmp_path / "a.avi").write_bytes((tmp_path / "a.avi").read_bytes().replace(b"cafe!", b"caf\xe9!"))
    assert read(tmp_path / "a.avi", fps=1).numbers == [0, 25]


def test_sound_alone_is_refused(tmp_path, ffmpeg):
    ffmpeg("-f", "lavfi", "-i", "sine=d=0.1", tmp_path / "a.mp4")
    with pytest.raises(VideoError, match=r"a.mp4: It has no video stream, only audio"):
        read(tmp_path / "a.mp4")


def test_a_huge_picture_is_refused(tmp_path):
    (tmp_path / "a.y4m").write_bytes(b"YUV4MPEG2 W12000 H12000 F25:1 C420\nFRAME\n" + bytes(100))
    with pytest.raises(VideoError, match=r"a.y4m: Its 12000x12000 picture is over the limit"):
        read(tmp_path / "a.y4m")


def test_one_tile_of_a_grid_does_not_pass_for_the_picture(kinds, monkeypatch):
    def open_as_a_tile(*arguments, real=av.open, **options):
        container = real(*arguments, **options)
        container.streams.video[0].disposition = av.stream.Disposition.dependent
        return container

    monkeypatch.setattr(av, "open", open_as_a_tile)
    with pytest.raises(VideoError, match="stored as tiles"):
        read(kinds / "hevc.mp4")


def test_a_reader_is_read_once(kinds):
    with VideoReader(kinds / "h264.mp4", VideoOptions(), size=8, motion_grid=None, threads=1) as video:
        assert (video.expected_seconds, len(list(video))) == (2, 6)
        with pytest.raises(VideoError, match="already read"):
            iter(video)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("second", "flags", "films"),
    [
        ("hflip", [], [0, 1]),
        ("hflip,scale=48:32,hue=s=0", [], [0, 1]),
        ("scale=64:48,fps=15", [], [0]),
        ("hflip,scale=24:16", [], [0]),
        ("hflip,trim=end_frame=1", [], [0]),
        ("hflip,format=gray", ["-c:v:1", "ffv1"], [0]),
        ("hflip", ["-metadata:s:v:1", "title=Depth map"], [0]),
    ],
)
def test_only_another_view_is_another_film(kinds, tmp_path, ffmpeg, second, flags, films):
    both = ["-i", kinds / "h264.mp4", "-map", 0, "-map", 0, "-filter:v:1", second, "-c:v:0", "copy"]
    ffmpeg(*both, *flags, video := tmp_path / "a.mkv")
    with video.open("rb") as file:
        assert (film_streams(video), film_streams(file), file.tell()) == (films, films, 0)
