from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rvit_deploy import BackendError, Features, OptionError
from rvit_deploy.backends import MAX_LANES
from rvit_deploy.live.push import FramePicker
from tests import tiny
from tests.backend_double import eventually, watched
from tests.video import clips

FRAMES = tiny.changing_frames(11)


def push_all(stream, frames, times, motions=None):
    motions = motions or [None] * len(frames)
    parts = [
        stream.push(frame, time_seconds=time, motion=motion)
        for frame, time, motion in zip(frames, times, motions, strict=True)
    ]
    return Features.concatenate(part for part in [*parts, stream.flush()] if part)


@pytest.mark.parametrize("delay", [0, 0.001, 1000])
def test_pushed_frames_give_the_rows_of_encode_frames(bundle, delay):
    def run(frames):
        with encoder.open_stream(fps=3, max_delay_seconds=delay) as stream:
            return push_all(stream, frames, np.arange(len(frames)) / 3)

    with watched(bundle, later=True, batch_size=4) as (encoder, backend), ThreadPoolExecutor(2) as pool:
        videos = [FRAMES, FRAMES[:3:-1]]
        for frames, pushed in zip(videos, pool.map(run, videos), strict=True):
            whole = encoder.encode_frames(frames)
            np.testing.assert_allclose(pushed.features, whole.features, atol=1e-5)
            np.testing.assert_array_equal(pushed.times_seconds, whole.times_seconds)
            assert pushed.metadata["warnings"] == whole.metadata["warnings"]
            assert pushed.metadata["start_utc"].endswith("+00:00")
        eventually(lambda: not backend.held)


def test_by_default_a_frame_returns_its_own_row_or_none_if_it_is_not_due(encoder):
    with encoder.open_stream(fps=3) as stream:
        parts = [stream.push(FRAMES[0], time_seconds=100 + index / 30) for index in range(31)]
        assert stream.flush() is None
    rows = {index: list(part.times_seconds) for index, part in enumerate(parts) if part}
    assert rows == {index: [100 + index / 30] for index in (0, 10, 20, 30)}


def test_rows_that_were_not_read_are_warned_of_and_outlast_the_stream(encoder, caplog):
    with encoder.open_stream(max_delay_seconds=1000) as stream:
        assert stream.push(FRAMES[0], time_seconds=0) is None
    assert "Call flush()" in caplog.text
    assert len(stream.flush()) == 1
    assert stream.flush() is None
    with pytest.raises(OptionError, match="closed"):
        stream.push(FRAMES[0], time_seconds=1)


def test_a_gap_is_followed_by_an_i_frame(encoder):
    times = [0, 1, 9.3, 10.3, 11.3, 12.3]
    with encoder.open_stream(fps=1) as stream:
        pushed = push_all(stream, FRAMES[:6], times)
    assert (list(pushed.times_seconds), "".join(pushed.kinds)) == (times, "IPIPPI")
    np.testing.assert_allclose(pushed.features[2:], encoder.encode_frames(FRAMES[2:6]).features, atol=1e-5)


def test_a_host_that_is_slower_than_fps_is_told(encoder):
    with encoder.open_stream(fps=3) as stream:
        assert any("Lower fps" in each for each in push_all(stream, FRAMES, range(11)).metadata["warnings"])


def test_the_motion_that_encode_would_find_gives_its_rows(encoder, clip):
    video = clips.read(clip, grid=8, fps=5)
    with encoder.open_stream(fps=5) as stream:
        pushed = push_all(stream, video.pixels, video.times, video.motion)
    whole = encoder.encode(clip, fps=5, fit="stretch")
    np.testing.assert_allclose(pushed.features, whole.features, atol=1e-5)
    assert pushed.metadata["warnings"] == whole.metadata["warnings"]


@pytest.mark.parametrize("options", [{"fit": "crop"}, {"region": (32, 0, 64, 64), "fit": "pad"}])
def test_a_motion_map_is_cropped_with_its_frame(encoder, options):
    motion = np.random.default_rng(0).random((4, 8))
    wide = [np.pad(frame, ((0, 0), (32, 32), (0, 0))) for frame in FRAMES[:3]]
    with encoder.open_stream(fps=1, **options) as stream, encoder.open_stream(fps=1) as square:
        ours = push_all(stream, wide, range(3), [motion] * 3)
        theirs = push_all(square, FRAMES[:3], range(3), [np.kron(motion[:, 2:6], np.ones((2, 2)))] * 3)
    np.testing.assert_allclose(ours.features, theirs.features, atol=1e-5)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"time_seconds": 5}, "must rise"),
        ({"time_seconds": float("nan")}, "time_seconds cannot be nan"),
        ({"time_seconds": 1.7e12}, "time_seconds cannot be"),
        ({"frame": FRAMES[0][..., 0]}, "RGB"),
        ({"motion": np.ones(8)}, "2-D"),
        ({"motion": np.full((8, 8), np.nan)}, "finite"),
        ({"motion": "much"}, "2-D"),
    ],
)
def test_a_refused_frame_leaves_the_stream_as_it_was(encoder, wrong, message):
    with encoder.open_stream(fps=1) as stream:
        stream.push(FRAMES[0], time_seconds=5)
        with pytest.raises(OptionError, match=message):
            stream.push(**{"frame": FRAMES[1], "time_seconds": 6} | wrong)
        assert list(stream.push(FRAMES[1], time_seconds=6).kinds) == ["P"]


def test_streams_past_the_limit_are_refused_and_forgotten_ones_are_freed(encoder):
    for _ in range(MAX_LANES + 1):
        encoder.open_stream()
    with ExitStack() as stack:
        for _ in range(MAX_LANES):
            stack.enter_context(encoder.open_stream())
        with pytest.raises(BackendError, match="the limit"):
            encoder.open_stream()


@given(rate=st.floats(3, 120), jitter=st.floats(0, 0.03), seed=st.integers(0, 1000))
def test_thinning_keeps_about_fps_and_makes_no_gap(rate, jitter, seed):
    picker, kept, random = FramePicker(3), [], np.random.default_rng(seed)
    for index in range(int(20 * rate)):
        seconds = (index + random.uniform(-jitter, jitter)) / rate
        if picker.wants(seconds):
            picker.keep(seconds)
            kept.append(seconds)
        else:
            picker.pass_over(seconds)
    assert np.diff(kept).max() < 0.5
    assert 59 <= len(kept) <= 61 if rate >= 12 else 45 <= len(kept) <= 90
