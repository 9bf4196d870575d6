import json
from types import SimpleNamespace

import numpy as np
import pytest

from rvit_deploy.checks.plain_loop import plain_loop

PIXELS = SimpleNamespace(preprocess=np.asarray, encode=lambda batch: batch.astype(np.float32))


@pytest.fixture(scope="module")
def video(ffmpeg, tmp_path_factory):
    """Three seconds at 30 frames a second, with a key frame each second, and a clock that starts late."""
    path = tmp_path_factory.mktemp("bench") / "talk.ts"
    card = "testsrc2=s=96x64:r=30:d=3"
    ffmpeg("-f", "lavfi", "-i", card, "-c:v", "libx264", "-g", 30, "-sc_threshold", 0, path)
    return path


@pytest.mark.parametrize(
    ("sampling", "taken"),
    [({}, range(0, 90, 10)), ({"key_frames": True}, [0, 30, 60]), ({"fps": 2, "end": 1.5}, [0, 15, 30])],
)
def test_the_plain_loop_takes_the_frames_that_ffmpeg_shows(video, ffmpeg, sampling, taken):
    shown = np.frombuffer(ffmpeg("-i", video, "-f", "rawvideo", "-pix_fmt", "rgb24", "-"), np.uint8)
    rows = plain_loop(PIXELS, 2, video, **sampling)
    np.testing.assert_allclose(rows.times_seconds, np.array(taken) / 30, atol=1e-6)
    differences = abs(rows.features.reshape(len(taken), 1, -1) - shown.reshape(90, -1)).mean(2)
    assert list(differences.argmin(1)) == list(taken)


def test_bench_times_a_file_to_features_beside_the_plain_loop(cli, flags, video):
    arguments = ("bench", video, *flags, "--batch-size", 1, "--rounds", 1)
    result = cli(*arguments, "--seconds", 2, "--json")
    report = json.loads(result.out)
    assert len(report["results"]) == 4
    assert result.err.count("random weights") == 1
    plain, ours = report["file"]["results"]
    assert (report["file"]["video_seconds"], plain["backend"], ours["backend"]) == (2, "eager", "cpu")
    for row in (plain, ours):
        assert row["rows"] == 6
        assert row["times_real_time"] == pytest.approx(2 / row["seconds"])
        assert row["rows_per_second"] == pytest.approx(6 / row["seconds"])
        assert row["speed_up"] == pytest.approx(plain["seconds"] / row["seconds"])
        assert row["cpu_seconds_per_hour"] > 0
    assert "File to features: the first 3.0 s of" in cli(*arguments).out
    assert cli(*arguments, "--seconds", 0).code == 2
