import shutil

import pytest

from tests.live.servers import RtspCamera
from tests.video import clips


@pytest.fixture(scope="session")
def clip(tmp_path_factory):
    """1.6 s of H.264 with B-frames, and a key frame every 12."""
    return clips.write(tmp_path_factory.mktemp("live") / "clip.mp4", clips.numbered(40))


@pytest.fixture
def patient(monkeypatch):
    """So that a loaded machine drops nothing."""
    monkeypatch.setattr("rvit_deploy.live.camera.MAX_WAIT_SECONDS", 1000)


@pytest.fixture
def camera(tmp_path, ffmpeg):
    if not shutil.which("mediamtx"):
        pytest.skip("needs the mediamtx program")
    clip = clips.write(tmp_path / "loop.mp4", clips.numbered(50), options={"bf": "0", "g": "5"})
    running = RtspCamera(tmp_path, clip)
    try:
        running.start()
        yield running
    finally:
        running.kill()
