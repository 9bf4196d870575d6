"""Against mediamtx."""

import json
import logging
import signal
import subprocess
import sys
from datetime import UTC, datetime

import numpy as np
import pytest

from rvit_deploy import Features, VideoError, ground, search
from tests.backend_double import PATIENCE, eventually, our_threads
from tests.live.servers import PASSWORD, TOKEN

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("patient")]


def take_rows(stream, count):
    parts = []
    while sum(map(len, parts)) < count:
        parts.append(next(stream))
    return parts


def test_a_server_that_is_killed_and_restarted_leaves_a_gap_that_no_moment_spans(encoder, camera, caplog):
    caplog.set_level(logging.DEBUG)
    encoder.encode_text("starts the worker")
    before, began = our_threads(), datetime.now(UTC)
    with encoder.stream(camera.url, fps=10, interleave=1000, timeout_seconds=PATIENCE) as stream:
        parts = take_rows(stream, 8)
        camera.kill()
        eventually(lambda: caplog.text.count("Connecting again") >= 2)
        camera.start()
        while not parts[-1].metadata["live"]["reconnections"]:
            parts.append(next(stream))
        parts += take_rows(stream, 12)
        stream.stop()
        parts += stream
    whole = Features.concatenate(parts)
    times = whole.times_seconds
    (last,) = np.flatnonzero(np.diff(times) > 0.15)
    assert times[0] == 0
    assert list(np.flatnonzero(whole.kinds == "I")) == [0, last + 1]
    assert whole.metadata["live"]["reconnections"] == 1
    assert whole.metadata["live"]["dropped_frames"] == 0
    assert "The connection was lost, which left a gap." in whole.metadata["warnings"]
    assert whole.metadata["settings"]["keep"] == "motion"
    assert began < datetime.fromisoformat(whole.metadata["start_utc"]) < datetime.now(UTC)

    # Every row matches this query equally, so only the gap can divide it.
    even = Features(
        features=whole.features[[0] * len(whole)],
        times_seconds=times,
        kinds=whole.kinds,
        metadata=whole.metadata,
    )
    spans = sorted((moment.start_seconds, moment.end_seconds) for moment in ground(even, whole.features[0]))
    np.testing.assert_allclose(spans, [(0, times[last] + 0.1), (times[last + 1], times[-1] + 0.1)])
    for moment in search([whole], encoder.encode_text("a door")[0]):
        assert moment.end_seconds < times[last + 1] or moment.start_seconds > times[last]

    assert whole.source == camera.name
    assert camera.name in caplog.text
    for secret in (PASSWORD, TOKEN):
        assert secret not in caplog.text + json.dumps(whole.metadata)
    eventually(lambda: our_threads() <= before)


def test_encode_takes_a_span_of_a_camera_and_a_wrong_password_fails_at_once(encoder, camera, tmp_path):
    features = encoder.encode(camera.url, fps=5, end=1, interleave=0, fit="stretch")
    assert list(features.times_seconds) == [0, 0.2, 0.4, 0.6, 0.8]
    # The server's clip has a key frame every 0.2 s, so these are five of its pictures in a row.
    source = encoder.encode(tmp_path / "loop.mp4", fps=5, interleave=0, fit="stretch")
    distances = np.abs(features.features[:, None] - source.features).max(axis=2)
    assert distances.min(axis=1).max() < 1e-5
    assert set(np.diff(distances.argmin(axis=1)) % len(source)) == {1}

    assert len(Features.concatenate(encoder.stream(camera.url, live=False, fps=5, end=0.4))) == 2
    with pytest.raises(VideoError, match=f"^{camera.name}: .*401") as refusal:
        next(encoder.stream(camera.url.replace(PASSWORD, f"{PASSWORD}x"), timeout_seconds=PATIENCE))
    assert PASSWORD not in str(refusal.value)


def test_the_program_writes_segments_as_it_goes_and_flushes_on_a_signal(camera, residual_bundle, tmp_path):
    output = tmp_path / "features"
    command = [sys.executable, "-m", "rvit_deploy", "encode", camera.url, "-o", output, "--fps", "5"]
    command += ["--bundle", residual_bundle, "--backend", "cpu", "--threads", "1", "--segment-seconds", "1"]
    command += ["--timeout-seconds", str(PATIENCE), "--max-delay-seconds", "0.1"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    runs = {number: subprocess.Popen(command, **pipes) for number in (signal.SIGTERM, signal.SIGINT)}
    written = []
    try:
        for number, run in runs.items():
            paths = [run.stdout.readline().strip() for _ in range(2)]
            assert Features.load(paths[0]).times_seconds[-1] < 1
            run.send_signal(number)
            paths += run.stdout.read().split()
            errors = run.stderr.read()
            assert run.wait(PATIENCE) == 0, errors
            whole = Features.concatenate(map(Features.load, paths))
            rows = round(whole.end_seconds * 5)
            assert len(whole) + whole.metadata["live"]["dropped_frames"] >= rows >= 10
            for secret in (PASSWORD, TOKEN):
                assert secret not in errors + "".join(paths) + json.dumps(whole.metadata)
            written += paths
    finally:
        for run in runs.values():
            run.kill()
            run.communicate()
    assert sorted(map(str, output.iterdir())) == sorted(written)
