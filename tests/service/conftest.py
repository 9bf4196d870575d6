import os
import shutil

import pytest

from rvit_deploy import Library
from rvit_deploy.utils import SAMPLE_VIDEO
from tests.service.running import HTML_NAME, KEY, ODD_ID, ORIGIN, start
from tests.support import random_features


@pytest.fixture(scope="session")
def library(encoder, ffmpeg, tmp_path_factory):
    """The embedded clip, odd names, clocks and codecs, two of one name, a lost one and a camera's."""
    videos = tmp_path_factory.mktemp("library") / "videos"
    (videos / "trip").mkdir(parents=True)
    shutil.copy(SAMPLE_VIDEO, videos)
    for name, source in {
        HTML_NAME: "testsrc2=d=2",
        os.fsdecode(b"\xff.mp4"): "smptebars=d=2",
        "gone.mp4": "testsrc=d=2",
        "old.avi": "rgbtestsrc=d=20",
        "trip/same.mp4": "yuvtestsrc=d=2",
    }.items():
        ffmpeg("-f", "lavfi", "-i", f"{source}:s=64x48:r=5", "-pix_fmt", "yuv420p", videos / name)
    colours = "color=red:64x48:r=5:d=1[a];color=blue:64x48:r=5:d=1[b];[a][b]concat,setpts=PTS+2/TB;sine=d=4"
    ffmpeg("-filter_complex", colours, "-fps_mode", "passthrough", "-c:a", "flac", videos / "late.mkv")
    ffmpeg("-i", videos / "gone.mp4", "-output_ts_offset", 10, videos / "from ten.mp4")
    ffmpeg(
        "-f",
        "lavfi",
        "-i",
        "testsrc2=1000x64:r=5:d=3[out0];sine=d=3[out1]",
        "-c:a",
        "ac3",
        videos / "ac3.mp4",
    )
    camera = {"fingerprint": encoder.fingerprint, "source": "door", "start_utc": "2030-01-02T03:00:00+00:00"}
    random_features(9, **camera).save(videos / "door.npz")
    made = Library(videos.parent / "library")
    made.index(videos, encoder=encoder)
    ffmpeg("-f", "lavfi", "-i", "pal75bars=64x48:r=5:d=2", videos.parent / "same.mp4")
    tags = {"who": "a=b", "x=%3D": "y"}
    about = {"video_id": ODD_ID, "tags": tags, "recorded_utc": "2001-02-03T12:00:00Z"}
    made.add(videos.parent / "same.mp4", encoder=encoder, **about)
    (videos / "gone.mp4").unlink()
    return videos.parent / "library"


@pytest.fixture(scope="session")
def library_ids(library):
    return {video.name: video.video_id for video in Library(library).videos()}


@pytest.fixture(scope="module")
def open_library(library, tmp_path_factory):
    """A copy that tests may change."""
    return shutil.copytree(library, tmp_path_factory.mktemp("open") / "library")


@pytest.fixture(scope="module")
def open_server(residual_bundle, open_library):
    with start(residual_bundle, open_library.parent, "--library", open_library, "--writable") as running:
        yield running


@pytest.fixture(scope="session")
def server(residual_bundle, library, tmp_path_factory):
    """With a key, a library, and room for eight clients."""
    flags = ["--max-upload-mb", 3, "--max-frames", 500, "--library", library, "--cors-origin", ORIGIN]
    with start(residual_bundle, tmp_path_factory.mktemp("server"), *flags, key=KEY) as running:
        yield running


@pytest.fixture(scope="session")
def make_video(ffmpeg, tmp_path_factory):
    def make(source, *options, suffix="mp4"):
        path = tmp_path_factory.mktemp("video") / f"video.{suffix}"
        ffmpeg("-f", "lavfi", "-i", source, "-pix_fmt", "yuv420p", "-threads", 1, *options, path)
        return path.read_bytes()

    return make


@pytest.fixture(scope="session")
def short_video(make_video):
    return make_video("testsrc2=s=96x64:r=10:d=3")


@pytest.fixture(scope="session")
def endless_video(make_video):
    """A few kilobytes that last 22 hours."""
    return make_video("testsrc2=s=64x64:r=1/50:d=80000", "-preset", "ultrafast", "-crf", 51)
