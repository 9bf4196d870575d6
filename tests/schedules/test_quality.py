"""The quality schedules, with a stand-in model whose features follow the pixels."""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rvit_deploy.schedules import Planner
from rvit_deploy.schedules.kriging import Kriging
from rvit_deploy.schedules.quality import WINDOW_FRAMES, LiveQualitySchedule, QualitySchedule, Target
from rvit_deploy.utils import SAMPLE_VIDEO
from rvit_deploy.video import VideoOptions, VideoReader

SIDE = 112
PROJECTION = np.random.default_rng(0).normal(size=(14 * 14 * 3, 256))


def model(pixels, gain=1.0):
    """Random Fourier features of a thumbnail: the larger `gain` is, the faster they change."""
    thumbnail = pixels.reshape(14, 8, 14, 8, 3).mean((1, 3)).ravel() / 1500
    phases = gain * thumbnail @ PROJECTION
    return (np.concatenate([np.sin(phases), np.cos(phases)]) / 16).astype(np.float32)


class Passes:
    def __init__(self, gain=1.0, pool=None):
        self.gain, self.pool = gain, pool

    def put(self, frame):
        pixels = frame.inputs.get("pixels", np.zeros((SIDE, SIDE, 3)))
        if self.pool:
            return self.pool.submit(model, pixels, self.gain)
        future = Future()
        future.set_result(model(pixels, self.gain))
        return future

    def flush(self):
        pass


def run(frames, *, live=False, allowed=0.02, passes=None, planner=None, budget=None):
    """The kinds, the rows, and the most frames that were ever held."""
    target, passes = Target(3, allowed, 0.07, budget or np.inf), passes or Passes()
    schedule = LiveQualitySchedule(passes, target, planner) if live else QualitySchedule(passes, target)
    planned, held = [], 0
    for count, pixels in enumerate(frames, 1):
        planned += schedule.add(pixels)
        held = max(held, count - len(planned))
    planned += schedule.finish()
    return "".join(each.kind for each in planned), np.stack([each.feature.result() for each in planned]), held


@pytest.fixture(scope="module")
def clip():
    """Four slow pans, with a cut at every 24th picture."""
    with VideoReader(SAMPLE_VIDEO, VideoOptions(), size=SIDE, motion_grid=None, threads=1) as video:
        return [sample.pixels for sample in video]


def noisy(picture, count):
    noise = np.random.default_rng(0).normal(0, 2, (count, *picture.shape))
    return list((picture + noise).clip(0, 255).astype(np.uint8))


@given(st.integers(0, 2**32 - 1))
def test_kriging_agrees_with_the_textbook_system(seed):
    random = np.random.default_rng(seed)
    points, features = random.normal(size=(9, 3)), random.normal(size=(4, 5))
    distances, anchors = np.linalg.norm(points[:, None] - points, axis=2), random.permutation(9)[:4].tolist()
    kriging = Kriging(distances, np.zeros(9), np.zeros(9))
    for anchor in anchors:
        kriging.add(anchor)

    def solve(known):
        system = np.pad(distances[np.ix_(known, known)], (0, 1), constant_values=1)
        system[-1, -1] = 0
        targets = np.pad(distances[known], ((0, 1), (0, 0)), constant_values=1)
        solution = np.linalg.solve(system, targets)
        return solution[:-1].T, (solution * targets).sum(0) / 2

    weights, errors = solve(anchors)
    rows = weights @ features
    np.testing.assert_allclose(kriging.errors, errors, atol=0.01)
    np.testing.assert_allclose(
        kriging.predict(range(9), features), rows / np.linalg.norm(rows, axis=1, keepdims=True), atol=0.02
    )
    weights, errors = solve(anchors[1:])
    found, expected = kriging.cross_validate(features)
    missed = features[0] - weights[anchors[0]] @ features[1:]
    assert (found[0], expected[0]) == pytest.approx((missed @ missed / 2, errors[anchors[0]]), rel=0.02)


@pytest.mark.parametrize("live", [False, True])
def test_features_and_not_pixels_set_the_number_of_passes(clip, live):
    counts = []
    for gain in (0.3, 1, 3):
        kinds, rows, _ = run(clip, live=live, allowed=0.01, passes=Passes(gain))
        assert (
            1 - np.mean([row @ model(pixels, gain) for row, pixels in zip(rows, clip, strict=True)]) < 0.015
        )
        counts.append(kinds.count("I"))
    assert counts[0] < counts[1] < counts[2]
    assert counts[0] < len(clip) / 2


@pytest.mark.parametrize("live", [False, True])
def test_no_row_draws_on_an_anchor_across_a_cut(clip, live):
    kinds, rows, _ = run(clip, live=live, allowed=0.1)
    is_anchor = np.array(list(kinds)) == "I"
    assert not is_anchor.all()
    for start in range(0, len(clip), 24):
        shot = slice(start, start + 24)
        anchors = rows[shot][is_anchor[shot]]
        np.testing.assert_allclose(rows[shot] @ np.linalg.pinv(anchors) @ anchors, rows[shot], atol=1e-4)


@pytest.mark.parametrize("live", [False, True])
def test_an_unchanging_minute_costs_little_and_few_frames_are_held(clip, live):
    kinds, _, held = run(noisy(clip[0], 180), live=live)
    assert kinds.count("I") <= 0.05 * 180
    assert "S" * 2 * WINDOW_FRAMES not in kinds
    assert held <= (0 if live else 2 * WINDOW_FRAMES)


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("side", [36, SIDE])
def test_each_short_event_gets_a_pass_even_if_the_mean_needs_none(clip, live, side):
    random, frames = np.random.default_rng(side), noisy(clip[0], 150)
    starts = range(1, 147, 7)
    for start in starts:
        y, x = random.integers(0, SIDE - side + 1, 2)
        thing = np.kron(random.integers(0, 256, (4, 4, 3)), np.ones((side // 4, side // 4, 1)))
        for frame in frames[start : start + 3]:
            frame[y : y + side, x : x + side] = thing
    kinds, _, _ = run(frames, live=live, allowed=0.5)
    assert all("I" in kinds[start : start + 3] for start in starts)
    assert kinds.count("I") < 0.4 * len(frames)


@pytest.mark.parametrize("live", [False, True])
def test_on_a_still_camera_a_thing_of_one_percent_gets_a_pass_and_a_restless_corner_does_not(clip, live):
    random, frames, starts = np.random.default_rng(0), noisy(clip[0], 200), range(60, 195, 15)
    for frame in frames:
        frame[:8, :8] = random.integers(0, 256, 3)
    for start in starts:
        y, x = random.integers(16, SIDE - 12, 2)
        for frame in frames[start : start + 3]:
            frame[y : y + 12, x : x + 12] = 20, 60, 240
    kinds, _, _ = run(frames, live=live, allowed=0.5)
    assert all("I" in kinds[start : start + 3] for start in starts)
    assert kinds[50:].count("I") <= 3 * len(starts)


@pytest.mark.parametrize("live", [False, True])
def test_rows_do_not_depend_on_when_passes_finish(clip, live):
    with ThreadPoolExecutor(3) as pool:
        late = run(clip, live=live, passes=Passes(pool=pool))
    prompt = run(clip, live=live)
    assert late[0] == prompt[0]
    np.testing.assert_array_equal(late[1], prompt[1])


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("budget", [0.01, 0.2, 0.5])
def test_a_budget_is_exceeded_only_by_the_pass_of_each_shot_and_window(clip, live, budget):
    kinds, _, _ = run(clip, live=live, allowed=0, budget=budget)
    assert all("I" in kinds[start : start + 24] for start in range(0, 96, 24))
    assert budget * 96 - 2 <= kinds.count("I") <= max(budget * 96 + 1, 4 + 96 / WINDOW_FRAMES)


@pytest.mark.parametrize("live", [False, True])
def test_no_error_allowed_means_every_frame(clip, live):
    assert set(run([clip[0]] * 5 + clip[:35], live=live, allowed=0)[0]) == {"I"}


def test_live_a_small_change_gets_one_p_pass_and_a_wide_one_none(clip):
    frames = [clip[0].copy() for _ in range(6)]
    for place, frame in enumerate(frames[2:]):
        frame[:32, 24 * place : 24 * place + 32] = (0, 255, 0)
    planner = {"grid": 14, "kept": 29, "p_encoder": "cached", "keep": "change"}
    kinds = run(frames, live=True, planner=Planner(**planner))[0]
    assert kinds.startswith("ISPI")
    assert "PP" not in kinds
    assert "P" not in run(clip[::4], live=True, planner=Planner(**planner))[0]


def run_with_key_frames(frames, phase, **target):
    """Each third frame is a key frame, which with a `phase` is no row. It lists the rows that it decodes."""
    passes, decoded, rows = Passes(target.pop("gain", 1.0)), [], []
    schedule = QualitySchedule(passes, Target(target.pop("fps", 3), 0.02, 0.07, **target))

    @cache
    def decode(at):
        decoded.append(at)
        (future := Future()).set_result(frames[at])
        return future

    for at, pixels in enumerate(frames):
        if at % 3 == 0 and phase:
            rows += schedule.add_key_frame(pixels, phase)
        if at % 3 or phase:
            rows += schedule.add_deferred(partial(decode, at))
        else:
            rows += schedule.add(pixels)
    rows += schedule.finish()
    features = np.stack([each.feature.result() for each in rows])
    return "".join(each.kind for each in rows), features, sorted(decoded)


@pytest.mark.parametrize("phase", [0, 0.1])
def test_deferred_rows_are_decoded_at_cuts_and_where_the_error_calls_for_it(clip, phase):
    counts = []
    for gain in (0.3, 4):
        _, rows, decoded = run_with_key_frames(clip[1:], phase, gain=gain)
        assert np.vecdot(rows, [model(each, gain) for each in clip[1:]]).mean() > 0.975
        assert {22, 23, 46, 47, 70, 71} <= set(decoded)
        counts.append(len(decoded))
    assert counts[0] < min(len(clip) / 3, counts[1])


@pytest.mark.parametrize("start", [15, 30, 33])
def test_a_short_event_is_decoded_to_its_end_even_across_two_windows(clip, start):
    frames = [clip[0].copy() for _ in range(49)]
    for step in range(5):
        frames[start + step][:16, 16 * step : 16 * (step + 1)] = (0, 255, 0)
    kinds, _, decoded = run_with_key_frames(frames, 0, gain=0.3)
    assert [at - start for at in decoded] == [-2, -1, 1, 2, 4, 5]
    assert "I" in kinds[start : start + 5]


@pytest.mark.parametrize(("start", "fps"), [(15, 3), (30, 3), (1, 12)])
@pytest.mark.parametrize("phase", [0, 0.4])
def test_a_thing_that_stays_gets_a_pass_from_key_frames_alone(clip, start, fps, phase):
    frames = [clip[0].copy() for _ in range(61)]
    for frame in frames[start:]:
        frame[:16, :16] = (0, 255, 0)
    kinds, _, decoded = run_with_key_frames(frames, phase, gain=0.3, fps=fps)
    assert set(decoded) <= {60}
    assert "I" in kinds[start:]


def test_a_short_event_that_leaves_something_behind_is_decoded(clip):
    frames = [clip[0].copy() for _ in range(49)]
    for frame in frames[15:20]:
        frame[:16, :16] = (0, 255, 0)
    for frame in frames[17:]:
        frame[-16:, :16] = (0, 0, 255)
    assert run_with_key_frames(frames, 0, gain=0.3)[2] == [13, 14, 16, 17, 19, 20]


@given(
    st.lists(st.integers(0, 95), min_size=1, max_size=40),
    st.sampled_from([0, 0.4]),
    st.sampled_from([0.05, 1]),
)
@settings(max_examples=15)
def test_any_frames_between_key_frames_give_a_unit_row_each(clip, order, phase, budget):
    kinds, rows, _ = run_with_key_frames([clip[at] for at in order], phase, budget=budget)
    assert len(kinds) == len(order)
    assert "I" in kinds
    assert np.allclose(np.linalg.norm(rows, axis=1), 1, atol=1e-4)
