import json
from dataclasses import asdict

import pytest

from rvit_deploy import OptionError
from rvit_deploy.checks.streams import measure_streams
from tests.video import clips


@pytest.mark.usefixtures("patient")
def test_each_camera_plays_the_clip_for_as_long_as_asked(encoder, tmp_path):
    video = clips.write(tmp_path / "h264.mp4", clips.numbered(10))
    result = measure_streams(encoder, video, streams=3, seconds=1, fps=10, max_delay_seconds=0.05)
    assert [(each.frames, each.dropped_frames) for each in result.each] == [(10, 0)] * 3
    assert result.total.frames == 30
    assert 0 < result.total.p50_ms <= result.total.p99_ms
    assert result.cores_per_stream > 0
    assert result.describe().splitlines()[-1].split()[:3] == ["all", "30", "0"]
    assert json.loads(json.dumps(asdict(result)))["streams"] == 3


@pytest.mark.parametrize("wrong", [{"streams": 0}, {"streams": 65}, {"seconds": 0}, {"video": "absent.mp4"}])
def test_a_wrong_call_is_refused(encoder, clip, wrong):
    with pytest.raises(OptionError, match=str(*wrong.values())):
        measure_streams(encoder, **{"video": clip, "streams": 1, "seconds": 1} | wrong)
