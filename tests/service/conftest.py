import pytest

from rvit_deploy import Encoder
from tests.service.running import KEY, start


@pytest.fixture(scope="session")
def server(residual_bundle, tmp_path_factory):
    """With a key, and room for eight clients."""
    flags = ["--max-upload-mb", 3, "--max-frames", 500]
    with start(residual_bundle, tmp_path_factory.mktemp("server"), *flags, key=KEY) as running:
        yield running


@pytest.fixture(scope="session")
def encoder(residual_bundle):
    with Encoder(residual_bundle, backend="cpu", threads=1) as opened:
        yield opened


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
