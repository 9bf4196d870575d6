"""The adaptive schedule through the encoder: files, frames and live streams."""

import time

import numpy as np
import pytest

from rvit_deploy import Encoder, Features, OptionError
from rvit_deploy.schedules.keep import KEEP_STRATEGIES
from rvit_deploy.utils.sample_video import SAMPLE_VIDEO
from rvit_deploy.video.options import VideoOptions
from rvit_deploy.video.reader import open_video
from tests import tiny

ADAPTIVE = {"schedule": "adaptive", "budget": 0.3}
P_COST = 1.4 * 11 / 65


@pytest.fixture
def encoder(bundle):
    with Encoder(bundle, backend="cpu", threads=1) as encoder:
        yield encoder


@pytest.fixture(scope="module")
def pictures():
    """The embedded clip, whose cuts are at every 24th picture, with a small thing moving over one scene."""
    with open_video(
        SAMPLE_VIDEO, VideoOptions(), size=tiny.VISION.image_size, motion_grid=None, threads=1
    ) as video:
        pictures = [sample.pixels for sample in video]
    for index, (y, x) in enumerate(np.random.default_rng(0).integers(0, 56, (24, 2)), 24):
        pictures[index] = pictures[24].copy()
        pictures[index][y : y + 8, x : x + 8] = (0, 255, 0)
    return pictures


def test_rows_lie_between_the_passes_around_them(encoder, pictures):
    ours = encoder.encode_frames(pictures, **ADAPTIVE)
    full = encoder.encode_frames(pictures, interleave=0).features
    kinds = "".join(ours.kinds)
    assert set(kinds) == set("IPS")
    assert kinds[::24] == "IIII"
    np.testing.assert_allclose(ours.features[ours.kinds == "I"], full[ours.kinds == "I"], atol=1e-5)
    shares = []
    for row in np.flatnonzero(ours.kinds == "S"):
        before, after = max(kinds.rfind("I", 0, row), kinds.rfind("P", 0, row)), kinds.find("I", row)
        starts = [before, kinds.rfind("I", 0, row)]
        if after // 24 != row // 24:
            assert any(np.array_equal(ours.features[row], ours.features[start]) for start in starts)
        else:
            lines = [ours.features[[start, after]].T.astype(np.float64) for start in starts]
            fits = [(line, np.linalg.lstsq(line, ours.features[row])[0]) for line in lines]
            ends, share = min(fits, key=lambda fit: abs(fit[0] @ fit[1] - ours.features[row]).max())
            np.testing.assert_allclose(ends @ share, ours.features[row], atol=1e-5)
            shares.append(share)
    assert np.min(shares) > -1e-2
    assert np.mean(shares, axis=0).min() > 0.2


def test_the_cost_is_recorded_and_survives_joining(encoder):
    whole = encoder.encode(SAMPLE_VIDEO, **ADAPTIVE)
    kinds = "".join(whole.kinds)
    assert whole.metadata["cost"] == pytest.approx((kinds.count("I") + P_COST * kinds.count("P")) / 96)
    assert whole.metadata["cost"] <= 0.3
    assert whole.metadata["settings"].items() >= (ADAPTIVE | {"interleave": None}).items()
    joined = Features.concatenate(encoder.stream(SAMPLE_VIDEO, max_delay_seconds=0, **ADAPTIVE))
    np.testing.assert_allclose(joined.features, whole.features, atol=1e-5)
    assert joined.metadata["cost"] == pytest.approx(whole.metadata["cost"])
    assert encoder.encode(SAMPLE_VIDEO).metadata["cost"] == pytest.approx((1 + 2 * P_COST) / 3)


def test_nothing_after_a_cut_reaches_the_rows_before_it(encoder, pictures):
    scene = encoder.encode_frames(pictures[:24] + pictures[48:72], **ADAPTIVE)
    for row in range(24):
        passes = scene.features[:24][scene.kinds[:24] != "S"].T.astype(np.float64)
        assert np.linalg.lstsq(passes, scene.features[row])[1] < 1e-10


def test_what_a_p_pass_saw_does_not_linger_once_it_has_gone(encoder, pictures):
    empty, visited = pictures[0], pictures[0].copy()
    visited[24:32, 24:32] = (0, 255, 0)
    ours = encoder.encode_frames([empty] * 8 + [visited] + [empty] * 8, schedule="adaptive", budget=0.1)
    assert "".join(ours.kinds) == "ISSSSSSSPSSSSSSSS"
    assert not np.array_equal(ours.features[8], ours.features[0])
    np.testing.assert_array_equal(ours.features[9:], ours.features[:8])


def test_pushed_frames_return_at_once_without_a_delay(encoder, pictures):
    with encoder.open_stream(**ADAPTIVE) as stream:
        parts = [stream.push(picture, time_seconds=index / 3) for index, picture in enumerate(pictures)]
    assert [len(part) for part in parts] == [1] * 96
    assert "".join(Features.concatenate(parts).kinds)[::24] == "IIII"


@pytest.mark.parametrize("keep", KEEP_STRATEGIES)
def test_every_keep_strategy_follows_the_same_plan(encoder, pictures, keep):
    expected = encoder.encode_frames(pictures[20:44], **ADAPTIVE)
    ours = encoder.encode_frames(pictures[20:44], keep=keep, **ADAPTIVE)
    assert "P" in ours.kinds
    assert list(ours.kinds) == list(expected.kinds)
    np.testing.assert_allclose(*(each.features[each.kinds == "I"] for each in (ours, expected)), atol=1e-5)


def test_a_gap_gets_an_i_frame_and_nothing_blends_across_it(encoder, pictures):
    with encoder.open_stream(max_delay_seconds=600, schedule="adaptive", budget=0.01) as stream:
        parts = [stream.push(pictures[i], time_seconds=i / 3) for i in (0, 1, 2, 3, 9, 10)]
        joined = Features.concatenate(filter(None, [*parts, stream.flush()]))
    assert "".join(joined.kinds) == "ISSSIS"
    np.testing.assert_array_equal(joined.features[3], joined.features[0])


def test_a_held_frame_is_let_go_when_its_delay_is_up(encoder, pictures):
    with encoder.open_stream(fps=100, max_delay_seconds=0.05, **ADAPTIVE) as stream:
        parts = [stream.push(pictures[0], time_seconds=index / 100) for index in range(2)]
        for attempt in range(1, 3000):  # frames that are thinned out, and so end no look-ahead
            if sum(map(len, filter(None, parts))) == 2:
                break
            time.sleep(0.01)
            parts.append(stream.push(pictures[0], time_seconds=0.01 + attempt * 1e-7))
        assert "".join(Features.concatenate(filter(None, parts)).kinds) == "IS"


@pytest.mark.parametrize(
    "options",
    [
        {"budget": 0.5},
        {"schedule": "adaptive", "interleave": 2},
        {"schedule": "clever"},
        *({"schedule": "adaptive", "budget": budget} for budget in (0, 1.5, float("nan"), "0.5", True)),
    ],
)
def test_bad_options(cached_bundle, options):
    with (
        Encoder(cached_bundle, backend="cpu") as encoder,
        pytest.raises(OptionError, match=list(options)[-1]),
    ):
        encoder.encode(SAMPLE_VIDEO, **options)
