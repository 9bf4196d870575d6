from functools import cache
from itertools import pairwise, product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rvit_deploy.schedules.adaptive import AdaptiveSchedule
from rvit_deploy.schedules.allocation import Window, allocate
from rvit_deploy.schedules.appearance import Appearance, distances
from rvit_deploy.schedules.cuts import is_cut
from rvit_deploy.schedules.planner import Planner
from rvit_deploy.utils.sample_video import SAMPLE_VIDEO, SCENES
from rvit_deploy.video.options import VideoOptions
from rvit_deploy.video.reader import open_video

P_COST = 1.4 * 11 / 65


@cache
def clip():
    """Three pictures a second of four scenes, 24 of each."""
    with open_video(SAMPLE_VIDEO, VideoOptions(), size=112, motion_grid=None, threads=1) as video:
        return [sample.pixels for sample in video]


def plan(pictures, *, budget=0.5, look_ahead=64, fps=3):
    """The frames in the lots that they were given out in."""
    planner = Planner(grid=8, kept=10, p_encoder="cached", keep="change")
    schedule = AdaptiveSchedule(planner, fps=fps, budget=budget, look_ahead=look_ahead)
    return [*(schedule.add(picture) for picture in pictures), schedule.decide(everything=True)]


def kinds_of(lots):
    return "".join(frame.kind for lot in lots for frame in lot)


def cost_of(kinds):
    return (kinds.count("I") + P_COST * kinds.count("P")) / len(kinds)


def test_the_clips_cuts_are_found_and_its_camera_motion_is_no_cut():
    looks = [Appearance.of(picture) for picture in clip()]
    cuts = [index / 3 for index, pair in enumerate(pairwise(looks), 1) if is_cut(*pair)]
    assert cuts == [scene.start_seconds for scene in SCENES[1:]]


def letterboxed(picture):
    boxed = np.zeros_like(picture)
    boxed[33:79] = picture[np.arange(46) * 112 // 46]
    return boxed


def pillarboxed(picture):
    return letterboxed(picture.swapaxes(0, 1)).swapaxes(0, 1)


def grey(picture):
    return picture.mean(2, keepdims=True).astype(np.uint8).repeat(3, 2)


def dark(picture):
    return picture // 5


@pytest.mark.parametrize("change", [letterboxed, pillarboxed, grey, dark])
def test_cuts_are_found_between_bars_without_colour_and_in_the_dark(change):
    looks = [Appearance.of(change(picture)) for picture in clip()]
    assert [index for index, pair in enumerate(pairwise(looks), 1) if is_cut(*pair)] == [24, 48, 72]


def slide(seed):
    """Rows of dark marks on white."""
    picture = np.full((112, 112, 3), 255, np.uint8)
    for row, marks in enumerate(np.random.default_rng(seed).random((6, 48)) < 0.5):
        picture[10 + 16 * row : 16 + 16 * row, 8:104][:, marks.repeat(2)] = 0
    return picture


@pytest.mark.parametrize("look_ahead", [0, 64])
def test_a_new_slide_is_a_cut(look_ahead):
    lots = plan([slide(seed) for seed in range(4) for _ in range(7)], budget=0.05, look_ahead=look_ahead)
    assert kinds_of(lots) == "ISSSSSS" * 4
    assert not any(frame.blend for lot in lots for frame in lot)


def test_a_pan_sampled_above_its_own_rate_has_no_cuts():
    repeated = [picture for picture in clip()[24:48:3] for _ in range(3)]
    assert cost_of(kinds_of(plan(repeated, budget=0.1))) <= 0.1


def test_a_change_of_exposure_counts_for_less_than_a_pan():
    picture, panned = clip()[24], clip()[36]
    darker = (picture * 0.7).astype(np.uint8)
    assert abs(darker.astype(int) - picture).mean() > 25
    looks = [Appearance.of(each) for each in (picture, darker, panned)]
    assert not is_cut(*looks[:2])
    assert distances(looks)[0, 1] < distances(looks)[0, 2] / 2


@pytest.mark.parametrize("look_ahead", [0, 1, 64])
def test_an_unchanging_minute_costs_only_the_bound_between_i_frames(look_ahead):
    kinds = kinds_of(plan([clip()[5]] * 180, budget=1, look_ahead=look_ahead))
    assert (kinds.count("I"), kinds.count("P")) == (6, 0)
    assert "S" * 30 not in kinds


@pytest.mark.parametrize("level", [0, 255])
@pytest.mark.parametrize("size", [16, 64, 224])
def test_blank_frames_of_any_size(level, size):
    assert kinds_of(plan([np.full((size, size, 3), level, np.uint8)] * 4)) == "ISSS"


def test_a_small_moving_thing_gets_p_passes():
    pictures = [clip()[30].copy() for _ in range(24)]
    for index, picture in enumerate(pictures):
        y, x = np.random.default_rng(index).integers(0, 96, 2)
        picture[y : y + 16, x : x + 16] = (0, 255, 0)
    assert kinds_of(plan(pictures, budget=0.3)).count("P") > 12


@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(1, 24)), min_size=1, max_size=5),
    st.floats(0.01, 1),
    st.sampled_from([0, 1, 5, 64]),
)
def test_cuts_delay_and_blending(shots, budget, look_ahead):
    scenes = [scene for scene, length in shots for _ in range(length)]
    lots = plan(
        [clip()[24 * s + i] for s, length in shots for i in range(length)],
        budget=budget,
        look_ahead=look_ahead,
    )
    frames, kinds = [frame for lot in lots for frame in lot], kinds_of(lots)
    assert len(frames) == len(scenes)
    assert all(np.cumsum([len(lot) for lot in lots[:-1]]) >= np.arange(1, len(scenes) + 1) - look_ahead)
    for index, frame in enumerate(frames):
        if index == 0 or scenes[index] != scenes[index - 1]:
            assert frame.kind == "I"
        assert 0 <= frame.blend <= 1
        if frame.blend:
            assert scenes[kinds.index("I", index + 1)] == scenes[index]
    assert all(not lot[-1].blend for lot in lots if lot)


@given(st.floats(0.1, 1), st.sampled_from([0, 1, 5, 64]), st.integers(12, 90))
def test_the_budget_caps_the_mean_cost(budget, look_ahead, length):
    back_and_forth = [clip()[24 + abs(2 * index % 44 - 22)] for index in range(length)]
    assert cost_of(kinds_of(plan(back_and_forth, budget=budget, look_ahead=look_ahead))) <= budget + 1e-9


def test_allocation_is_near_the_best_of_all_plans():
    ours, best = np.sum([errors_on_a_random_walk(seed, 1 + seed % 4) for seed in range(40)], axis=0)
    assert best <= ours < 1.1 * best


def errors_on_a_random_walk(seed, allowance):
    points = np.random.default_rng(seed).normal(0, 0.2, (8, 3)).cumsum(0)
    window = Window(
        indices=np.arange(8),
        distances=np.square(points[:, None] - points).sum(2),
        coverages=np.zeros((8, 8)),
        cuts=np.zeros(8, bool),
        ends_video=True,
    )

    def error(kinds):
        """Each point's squared distance to the line between its I-frames, by geometry."""
        total, i_frames = 0, [index for index, kind in enumerate(kinds) if kind == "I"]
        for before, after in pairwise([*i_frames, 8]):
            line = points[after % 8] - points[before]
            for offset in points[before:after] - points[before]:
                along = np.clip(offset @ line / (line @ line), 0, 1) if after < 8 else 0
                total += np.square(offset - along * line).sum()
        return total

    kinds = allocate(window, allowance=allowance, p_cost=0.2, longest_group=30)
    rivals = ["I" + "".join(rest) for rest in product("IS", repeat=7)]
    assert kinds.count("I") - 1 <= allowance
    return error(kinds), min(error(each) for each in rivals if each.count("I") - 1 <= allowance)
