"""Sources that are not live."""

import os
import subprocess
import sys
import threading

import numpy as np
import pytest

from rvit_deploy import BackendError, Features, VideoError
from tests.backend_double import PATIENCE, eventually, our_threads, watched
from tests.live import servers
from tests.video import clips


@pytest.fixture(scope="module")
def long_clip(tmp_path_factory):
    return clips.write(tmp_path_factory.mktemp("stream") / "h264.ts", clips.numbered(251))


def assert_same_rows(ours, theirs):
    np.testing.assert_array_equal(ours.times_seconds, theirs.times_seconds)
    np.testing.assert_array_equal(ours.kinds, theirs.kinds)
    np.testing.assert_allclose(ours.features, theirs.features, atol=1e-5)
    assert ours.end_seconds == pytest.approx(theirs.end_seconds)


@pytest.mark.parametrize("options", [{"fps": 20}, {"start": 1.1, "end": 5, "interleave": 4}, {"fps": 0.01}])
def test_a_file_gives_the_rows_and_metadata_of_encode(bundle, long_clip, options, monkeypatch):
    monkeypatch.setattr("rvit_deploy.live.camera.MAX_WAIT_SECONDS", 0)
    with watched(bundle, later=True) as (encoder, _):
        joined = Features.concatenate(encoder.stream(long_clip, max_delay_seconds=0, **options))
        whole = encoder.encode(long_clip, **options)
    assert_same_rows(joined, whole)
    del whole.metadata["recipe"]  # it marks a finished file, which a part is not
    rounded = {"duration_seconds": 0, "cost": 0}
    assert joined.metadata | rounded == whole.metadata | rounded
    assert joined.metadata.get("cost", 0) == pytest.approx(whole.metadata.get("cost", 0))


def test_damage_at_the_end_of_a_file_reaches_the_last_part(encoder, tmp_path):
    video = clips.write(tmp_path / "h264.mkv", clips.numbered(100))
    video.write_bytes(video.read_bytes()[: video.stat().st_size * 2 // 3])
    *_, last = encoder.stream(video, max_delay_seconds=0)
    assert last.metadata["warnings"] == encoder.encode(video).metadata["warnings"]
    assert any("damaged" in warning for warning in last.metadata["warnings"])


def test_a_pipe_gives_parts_before_it_ends_and_loses_nothing(encoder, long_clip):
    data, (reading, writing), got_part = long_clip.read_bytes(), os.pipe(), threading.Event()

    def write():
        with os.fdopen(writing, "wb") as pipe:
            pipe.write(data[:-2000])
            pipe.flush()
            got_part.wait(PATIENCE)
            pipe.write(data[-2000:])

    writer = threading.Thread(target=write)
    writer.start()
    with os.fdopen(reading, "rb") as pipe:
        stream = encoder.stream(pipe, fps=1, max_delay_seconds=0.01)
        first = next(stream)
        assert writer.is_alive()
        got_part.set()
        assert_same_rows(Features.concatenate([first, *stream]), encoder.encode(long_clip, fps=1))
    writer.join()


def test_a_download_is_not_live_and_encode_says_if_it_may_never_end(encoder, long_clip, caplog):
    with servers.serving(servers.send(long_clip.read_bytes())) as server:
        url = f"http://{server.address}/a.ts"
        joined = Features.concatenate(encoder.stream(url))
        assert "never ends" not in caplog.text
        assert_same_rows(joined, encoder.encode(url))
    assert f"{url} states no duration" in caplog.text
    assert "start_utc" not in joined.metadata


def test_leaving_the_loop_frees_the_threads_and_slots(cached_bundle, long_clip, clip):
    before = our_threads()
    with watched(cached_bundle) as (encoder, backend):
        for source, live in [(long_clip, False), (clip, True)]:
            for _ in encoder.stream(source, live=live, fps=25, max_delay_seconds=0):
                break
        eventually(lambda: not backend.held)
    eventually(lambda: our_threads() <= before)


def test_the_rows_before_a_failure_are_delivered(cached_bundle, long_clip):
    with watched(cached_bundle, batch_size=1) as (encoder, backend):
        backend.before = lambda step: len(backend.calls) <= 5 or 1 / 0
        parts = []
        with pytest.raises(BackendError, match="division by zero"):
            parts.extend(encoder.stream(long_clip))
    assert len(Features.concatenate(parts)) == 5


@pytest.mark.parametrize("live", [False, True])
def test_a_source_without_rows_is_an_error(encoder, tmp_path, live):
    with pytest.raises(VideoError, match=r"absent\.mp4: No such file"):
        list(encoder.stream(tmp_path / "absent.mp4", live=live))
    with pytest.raises(VideoError, match="start"):
        list(encoder.stream(clips.write(tmp_path / "h264.mp4", clips.numbered(2)), live=live, start=5))


def test_a_process_exits_cleanly_while_its_standard_input_is_awaited(cached_bundle, long_clip):
    script = (
        "import sys, rvit_deploy; encoder = rvit_deploy.Encoder(sys.argv[1], backend='cpu', threads=1); "
        "next(encoder.stream(sys.stdin.buffer, fps=1))"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script, cached_bundle], stdin=subprocess.PIPE, bufsize=0
    ) as run:
        run.stdin.write(long_clip.read_bytes())
        assert run.wait(PATIENCE) == 0
