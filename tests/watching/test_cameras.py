"""`watch` on live sources."""

import json
import logging
import os
import re
import select
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack
from datetime import UTC, datetime
from itertools import islice

import pytest

from rvit_deploy import Encoder, Features, VideoError, search, watch
from rvit_deploy.batch import find_files, name_urls_apart
from rvit_deploy.watching.source import json_line
from tests.backend_double import PATIENCE, eventually
from tests.live.servers import PASSWORD, TOKEN, RtspCamera, send, serving
from tests.watching.support import EMPTY, VAN, film, receiver

QUICK = {"fps": 10, "min_seconds": 0.2, "timeout_seconds": PATIENCE}


@pytest.fixture(autouse=True)
def _quick_and_patient(monkeypatch):
    monkeypatch.setattr("rvit_deploy.grounding.events._HOLD_SECONDS", 0.3)
    monkeypatch.setattr("rvit_deploy.live.camera.MAX_WAIT_SECONDS", 1000)


@pytest.fixture
def camera(tmp_path, ffmpeg):
    """The van is there for a third of each 1.5 s."""
    if not shutil.which("mediamtx"):
        pytest.skip("needs the mediamtx program")
    clip = film(tmp_path / "loop.mp4", (1, EMPTY), (0.5, VAN), rate=10, options={"bf": "0", "g": "5"})
    running = RtspCamera(tmp_path, clip)
    try:
        running.start()
        yield running
    finally:
        running.kill()


def test_a_restart_ends_the_open_event_and_loses_no_later_one(
    camera, van, model, tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr("rvit_deploy.grounding.events._HOLD_SECONDS", 1000)  # so that the outage must end it
    caplog.set_level(logging.DEBUG)
    out, began = tmp_path / "out", datetime.now(UTC)
    with watch(camera.url, image=van, output=out, snapshots=out, **QUICK, **model) as run:
        events = [next(run)]
        camera.kill()
        events.append(next(run))
        camera.start()
        events.append(next(run))
        run.stop()
        events += run
    assert [each.reason for each in events] == [None, "outage", None, "stopped"]
    times = [began, *(datetime.fromisoformat(t) for e in events[1::2] for t in (e.start_utc, e.end_utc))]
    assert times == sorted(times)
    assert {each.video for each in events} == {camera.name}
    assert "Connecting again" in caplog.text

    with Encoder(model["bundle"], backend="cpu") as encoder:
        moments = search(out, encoder.encode_image([van], fit="stretch")[0], min_confidence=0.5)
    for event in events:
        assert any(each.start_utc <= event.start_utc < each.end_utc for each in moments)
    written = [f"{path} {Features.load(path).metadata}" for path in out.glob("*.npz")]
    for secret in (PASSWORD, TOKEN):
        assert secret not in "".join([caplog.text, *map(json_line, events), *written])


def test_cameras_whose_urls_end_alike_get_file_names_of_their_own():
    urls = [
        f"rtsp://me:{PASSWORD}@a:554/live",
        "rtsp://b/live?channel=4",
        "rtsp://b/live?channel=7",
        "rtsp://b/door",
    ]
    urls += ["gate=rtsp://b/live?channel=9", urls[-1]]
    names = [str(each.name) for each in name_urls_apart(find_files(urls))]
    assert re.fullmatch(r"a-554-(\w{4}) b-\1#1 b-\1#2 b-(?!\1)(\w{4}) gate b-\2", " ".join(names))


@pytest.mark.parametrize("name", ["", "gate="])
def test_no_secret_in_a_path_shows_anywhere(cli, van, flags, tmp_path, name):
    with serving(send(film(tmp_path / "a.ts", (2, EMPTY), (3, VAN)).read_bytes())) as server:
        url, out = f"{name}http://{server.address}/access_token/{TOKEN}/{PASSWORD}", tmp_path / "out"
        result = cli("watch", url, "--image", van, "-o", out, "--snapshots", out, *flags)
        segments = cli("encode", url, "-o", out, "--segment-seconds", 60, *flags)
    assert (result.code, segments.code) == (0, 0)
    (video,) = {json.loads(line)["video"] for line in result.out.splitlines()}
    assert video.startswith("gate" if name else f"http://{server.address}/~")
    assert {Features.load(path).source for path in out.glob("*.npz")} == {video}
    assert len([*out.glob("gate.*" if name else "127.0.0.1-*")]) == 3
    written = [str(Features.load(path).metadata) for path in out.glob("*.npz")]
    shown = " ".join([result.out, result.err, segments.out, segments.err, *map(str, out.iterdir()), *written])
    assert not any(secret in shown for secret in (TOKEN, PASSWORD, "access_token"))


@pytest.mark.slow
@pytest.mark.parametrize("errors_too", [False, True])
def test_a_signal_stops_it_while_its_output_is_a_full_pipe(van, flags, tmp_path, errors_too):
    video, out = film(tmp_path / "a.ts", (3, EMPTY), (12, VAN)), tmp_path / "out"
    command = [sys.executable, "-m", "rvit_deploy", "watch", "-", "--image", van, *flags]
    command += ["--snapshots", out, "-o", out]
    unread, full = os.pipe()
    errors = full if errors_too else subprocess.DEVNULL
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=full, stderr=errors, bufsize=0) as run:
        try:
            eventually(out.exists)
            while select.select([], [full], [], 0)[1]:
                os.write(full, bytes(select.PIPE_BUF))
            run.stdin.write(video.read_bytes())
            eventually(lambda: any(out.glob("*.jpg")))
            run.send_signal(signal.SIGTERM)
            assert run.wait(30) == 128 + signal.SIGTERM
        finally:
            run.kill()
            os.close(unread)
            os.close(full)
    assert len(Features.load(next(out.glob("*.npz")))) > 3


def test_a_signal_is_the_normal_end_of_two_channels_of_one_recorder(camera, van, flags, tmp_path):
    command = [sys.executable, "-m", "rvit_deploy", "watch", camera.url, f"{camera.url}2", "--image", van]
    command += ["--min-seconds", "0", "--timeout-seconds", str(PATIENCE), "-o", tmp_path / "out", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as run:
        try:
            lines = []
            while len({line["video"] for line in lines}) < 2:
                lines.append(json.loads(run.stdout.readline()))
            run.send_signal(signal.SIGTERM)
            lines += map(json.loads, run.stdout)
            errors = run.stderr.read()
            assert run.wait(PATIENCE) == 0, errors
        finally:
            run.kill()
    names = {f"{camera.name}#1", f"{camera.name}#2"}
    assert {line["video"] for line in lines if line["reason"] == "stopped"} == names
    assert {Features.load(path).source for path in (tmp_path / "out").iterdir()} == names
    assert PASSWORD not in errors


@pytest.mark.usefixtures("quick_retries")
def test_a_receiver_that_hangs_and_then_fails_costs_no_frame_and_no_event(van, model, tmp_path, monkeypatch):
    monkeypatch.setattr("rvit_deploy.watching.webhook.TIMEOUT_SECONDS", PATIENCE)
    video = film(tmp_path / "gate.mp4", *[(0.5, EMPTY), (0.3, VAN)] * 3, rate=10)
    all_seen, events = threading.Event(), []
    with receiver(lambda *_: all_seen.wait(PATIENCE), 500, 500) as server:
        run = watch(video, image=van, live=True, webhook=server.url, output=tmp_path, **QUICK, **model)
        for event in run:
            events.append(json.loads(json_line(event)))
            if len(events) == 6:
                assert server.accepted == []
                all_seen.set()
    assert (server.accepted, len(events), run.undelivered) == (events, 6, 0)
    (segment,) = map(Features.load, tmp_path.glob("*.npz"))
    assert (len(segment), segment.metadata["live"]["dropped_frames"]) == (24, 0)


def test_a_camera_that_is_down_at_first_joins_later_unless_all_are(
    camera, van, model, tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr("rvit_deploy.watching.run.RETRY_SECONDS", 0.1)
    (tmp_path / "late").mkdir()
    late = RtspCamera(tmp_path / "late", tmp_path / "loop.mp4")
    with pytest.raises(VideoError, match="2 of 2 sources failed") as failure:
        next(watch([late.url, f"{late.url}2"], image=van, **model))
    assert PASSWORD not in f"{failure.value} {caplog.text}"
    caplog.clear()
    with watch([camera.url, late.url], image=van, **QUICK, **model) as run, ExitStack() as cleanup:
        assert next(run).video == camera.name
        eventually(lambda: late.name in caplog.text)
        cleanup.callback(late.kill)
        late.start()
        assert any(each.video == late.name for each in islice(run, 100))
        run.stop()
        assert all(each.query == str(van) for each in run)  # and no error is left
