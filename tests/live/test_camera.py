"""The live path, from files played in real time and from sockets that misbehave."""

import io
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import av
import numpy as np
import pytest

from rvit_deploy import BackendError, Features, VideoError
from rvit_deploy.live.camera import retry_delays
from rvit_deploy.live.connection import Connection
from rvit_deploy.live.sampler import LiveSampler
from tests.backend_double import PATIENCE, eventually, our_threads, watched
from tests.live import servers
from tests.video import clips


@pytest.fixture(scope="module")
def broadcast(tmp_path_factory):
    """8 s of MPEG-TS, which is more than FFmpeg reads in order to open it."""
    path = tmp_path_factory.mktemp("broadcast") / "h264.ts"
    return clips.write(path, clips.numbered(200), options={"bf": "0"}).read_bytes()


@pytest.mark.usefixtures("patient")
def test_a_file_played_live_gives_the_rows_of_encode_if_it_may_wait(encoder, clip):
    options = {"fps": 7, "start": 0.2, "region": (8, 0, 80, 64)}
    live = Features.concatenate(encoder.stream(clip, live=True, max_delay_seconds=1000, **options))
    whole = encoder.encode(clip, **options)
    np.testing.assert_array_equal(live.times_seconds, whole.times_seconds)
    np.testing.assert_allclose(live.features, whole.features, atol=1e-5)
    assert live.metadata["settings"] == whole.metadata["settings"]
    assert set(live.metadata["live"].values()) == {0}


@pytest.mark.usefixtures("patient")
def test_a_stream_that_begins_late_does_not_break_the_end(encoder, broadcast, tmp_path):
    late = clips.write(tmp_path / "late.ts", clips.numbered(5), muxer={"mpegts_start_pid": "768"})
    pipe = io.BytesIO(broadcast + late.read_bytes())
    pipe.seekable = lambda: False
    assert len(Features.concatenate(encoder.stream(pipe, live=True)))


@pytest.mark.parametrize("slow", ["caller", "backend"])
def test_a_source_that_outruns_us_drops_frames_and_counts_them(residual_bundle, clip, monkeypatch, slow):
    monkeypatch.setattr("rvit_deploy.live.camera.MAX_WAIT_SECONDS", 1000)
    monkeypatch.setattr("rvit_deploy.live.camera._MAX_QUEUED_SAMPLES", 4)
    feeds = lambda: {thread for thread in our_threads() if thread.name == "rvit-feed"}  # noqa: E731
    earlier = feeds()
    with watched(residual_bundle) as (encoder, backend):
        stream = encoder.stream(clip, live=True, fps=25, interleave=1000, max_delay_seconds=0)
        if slow == "backend":
            backend.before = lambda step: eventually(lambda: feeds() <= earlier)
        parts = [next(stream)]
        eventually(lambda: feeds() <= earlier)
        whole = Features.concatenate([*parts, *stream])
    assert whole.metadata["live"]["dropped_frames"] == 40 - len(whole) > 0
    assert whole.times_seconds[-1] == 39 / 25
    assert set(whole.kinds[np.flatnonzero(np.diff(whole.times_seconds) > 0.06) + 1]) <= {"I"}


@pytest.mark.usefixtures("patient")
def test_a_decoder_that_falls_behind_skips_to_a_key_frame(encoder, tmp_path, monkeypatch):
    clip = clips.write(tmp_path / "h264.mp4", clips.numbered(250), options={"bf": "0", "g": "10"})
    add = LiveSampler.add

    def stall_once(self, decoded, seconds, arrived):
        time.sleep(1.3 if seconds == 0 else 0)
        return add(self, decoded, seconds, arrived)

    def impatient(*arguments, **options):
        return Connection(*arguments, **options | {"max_wait_seconds": 0.5})

    monkeypatch.setattr(LiveSampler, "add", stall_once)
    monkeypatch.setattr("rvit_deploy.live.camera.Connection", impatient)
    parts, stream = [], encoder.stream(clip, live=True, fps=25, interleave=0)
    for part in stream:
        parts.append(part)
        if part.times_seconds[-1] > 0.5:
            stream.stop()
    live = Features.concatenate(parts)
    rows = np.rint(live.times_seconds * 25).astype(int)
    assert live.metadata["live"]["dropped_frames"] >= rows[-1] + 1 - len(live) > 0
    assert any("dropped" in warning for warning in live.metadata["warnings"])
    # Each row is still the whole picture of its time.
    whole = encoder.encode(clip, fps=25, interleave=0).features
    first = np.abs(whole - live.features[0]).max(axis=1).argmin()
    np.testing.assert_allclose(live.features, whole[first + rows], atol=1e-5)


@pytest.mark.parametrize("handle", [servers.never_answer, servers.answer_and_send_nothing])
def test_a_camera_that_never_gives_a_picture_is_an_error(encoder, handle):
    encoder.encode_text("starts the worker")
    before = our_threads()
    with servers.serving(handle) as server:
        stream = encoder.stream(f"gate=rtsp://me:hunter2@{server.address}/a?key=s3cr3t", timeout_seconds=0.3)
        with pytest.raises(VideoError) as error:
            next(stream)
    assert str(error.value) == "gate: The server sent no video within 0.3 s."
    eventually(lambda: our_threads() <= before)


def test_a_stream_can_be_stopped_or_its_encoder_closed_while_the_camera_hangs(residual_bundle):
    done = threading.Event()
    with (
        servers.serving(lambda *_: done.wait(PATIENCE)) as server,
        watched(residual_bundle) as (encoder, _),
        ThreadPoolExecutor(2) as pool,
    ):
        streams = [encoder.stream(f"rtsp://{server.address}/a", timeout_seconds=1000) for _ in range(2)]
        stopped, closed = (pool.submit(list, stream) for stream in streams)
        eventually(lambda: server.connections == 2)
        streams[0].stop()
        assert stopped.result(PATIENCE) == []
        encoder.close()
        assert isinstance(closed.exception(PATIENCE), BackendError)
        done.set()


@pytest.mark.usefixtures("patient")
def test_rows_wait_for_neither_a_batch_nor_motion_when_the_camera_stalls(encoder, broadcast):
    with servers.serving(servers.send(broadcast, then_hang=True)) as server:
        url = f"http://{server.address}/a"
        with encoder.stream(url, live=True, fps=25, max_delay_seconds=0.05, timeout_seconds=1000) as stream:
            # The demuxer and the parser each keep a frame back, and a row needs the frame after it.
            assert any(part.times_seconds[-1] >= 196 / 25 for part in stream)
        assert server.connections == 1


@pytest.mark.usefixtures("patient")
def test_a_camera_that_falls_silent_is_reconnected_and_may_change_its_codec(encoder, broadcast, tmp_path):
    hevc = clips.write(tmp_path / "hevc.ts", clips.numbered(10, 128, 96), "hevc.mp4").read_bytes()
    replies = [servers.send(broadcast, then_hang=True), servers.send(b"Busy"), servers.send(hevc)]
    with servers.serving(lambda *ends: replies[min(server.connections, 3) - 1](*ends)) as server:
        parts = []
        for part in encoder.stream(f"http://{server.address}/a", live=True, fps=10, timeout_seconds=2):
            parts.append(part)
            if part.times_seconds[-1] > 8:
                break
    whole = Features.concatenate(parts)
    assert list(whole.times_seconds[:80]) == [row / 10 for row in range(80)]
    assert whole.times_seconds[80] > 8.05
    assert whole.kinds[80] == "I"
    assert whole.metadata["live"]["reconnections"] >= 1
    assert any("hevc codec gives no motion" in warning for warning in whole.metadata["warnings"])


@pytest.mark.usefixtures("patient")
def test_a_camera_of_jpegs_is_timed_by_their_arrival(encoder, tmp_path):
    with av.open(str(clips.write(tmp_path / "mjpeg.avi", clips.numbered(1)))) as container:
        jpeg = bytes(next(container.demux()))
    part = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%s\r\n" % (len(jpeg), jpeg)
    sent = []

    def two_a_second(reader, writer):
        servers.read_request(reader)
        writer.write(b"HTTP/1.0 200 OK\r\nContent-Type: multipart/x-mixed-replace; boundary=frame\r\n\r\n")
        while True:
            writer.write(part)
            sent.append(part)
            time.sleep(0.5)

    with servers.serving(two_a_second) as server:
        features = Features.concatenate(
            encoder.stream(f"http://{server.address}/a", live=True, fps=5, end=0.95)
        )
    assert features.times_seconds[0] == 0
    assert len(sent) < 24  # FFmpeg's own timestamps would take that many pictures to reach the end


@pytest.mark.usefixtures("patient")
def test_damage_is_counted_or_under_strict_an_error(encoder, broadcast):
    damaged = broadcast[: 188 * 100] + b"".join(
        broadcast[at : at + 160] + bytes(range(100, 128))
        if broadcast[at + 1] & 0x1F == 1
        else broadcast[at : at + 188]
        for at in range(188 * 100, len(broadcast), 188)
    )

    class Pipe(io.BytesIO):
        seekable = bool

    features = Features.concatenate(encoder.stream(Pipe(damaged), live=True))
    assert features.metadata["live"]["corrupt_frames"] > 0
    assert "The video is damaged." in features.metadata["warnings"]
    with pytest.raises(VideoError, match="It is damaged"):
        list(encoder.stream(Pipe(damaged), live=True, strict=True))


def test_retries_back_off_to_a_limit():
    for delay, most in zip(islice(retry_delays(), 8), [0.5, 1, 2, 4, 8, 10, 10, 10], strict=True):
        assert 0.8 * most <= delay <= most
