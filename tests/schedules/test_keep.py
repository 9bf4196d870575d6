import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rvit_deploy.schedules import Planner, keep_uniform, to_patches
from rvit_deploy.schedules.planner import KEEP_STRATEGIES
from tests.tiny import changing_frames


def planner(keep="change", *, p_encoder="cached", interleave=2, grid=4, kept=2):
    made, places = Planner(grid=grid, kept=kept, p_encoder=p_encoder, keep=keep), itertools.count()
    return lambda *frame: made.plan_in_group(next(places), interleave, *frame)


def picture(**levels):
    """A 4 x 4 grid of 2-pixel patches; p5=9 sets patch 5 to 9."""
    patches = np.zeros(16, np.uint8)
    for name, level in levels.items():
        patches[int(name[1:])] = level
    return np.kron(patches.reshape(4, 4, 1), np.ones((2, 2, 3), np.uint8))


@given(st.sampled_from(KEEP_STRATEGIES), st.integers(1, 16), st.data())
def test_every_strategy_keeps_distinct_patches_with_their_own_pixels(keep, grid, data):
    kept = data.draw(st.integers(1, grid * grid))
    plan = planner(keep, grid=grid, kept=kept)
    first, second = changing_frames(2, size=2 * grid)
    motion = np.random.default_rng(grid).random((grid, grid), np.float32)
    plan(first, motion)
    inputs = plan(second, motion).inputs
    assert len(set(inputs["positions"])) == len(inputs["positions"]) == kept
    for position, patch in zip(inputs["positions"], inputs["patches"], strict=True):
        row, column = divmod(position, grid)
        assert patch.tolist() == second[2 * row : 2 * row + 2, 2 * column : 2 * column + 2].ravel().tolist()


@pytest.mark.parametrize(
    ("interleave", "kinds"), [(0, "IIIIIII"), (1, "IPIPIPI"), (2, "IPPIPPI"), (9, "IPPPPPP")]
)
def test_schedule(interleave, kinds):
    plan = planner(interleave=interleave)
    assert "".join(plan(picture()).kind for _ in kinds) == kinds


@pytest.mark.parametrize(("p_encoder", "second"), [("cached", [1, 2]), ("residual", [5, 9])])
def test_change_compares_with_what_the_state_remembers(p_encoder, second):
    plan = planner(p_encoder=p_encoder)
    plan(picture())
    changed = picture(p1=10, p2=20, p5=200, p9=100)
    assert plan(changed).inputs["positions"].tolist() == [5, 9]
    assert plan(changed).inputs["positions"].tolist() == second


def test_change_sees_darkening_as_well_as_brightening():
    plan = planner(kept=1)
    plan(picture(p3=200, p4=1))
    assert plan(picture(p3=100, p7=50)).inputs["positions"].tolist() == [3]


def test_motion_comes_first_and_pixels_break_its_ties():
    plan, motion = planner("motion"), np.zeros((4, 4), np.float32)
    motion[3, 1] = 0.5
    plan(picture(), motion)
    assert plan(picture(p2=9, p6=200), motion).inputs["positions"].tolist() == [6, 13]


def positions(keep, grid, kept, frames=1, level=0):
    """Those of each P-frame after one I-frame."""
    made = Planner(grid=grid, kept=kept, p_encoder="residual", keep=keep)
    pixels = np.full((grid, grid, 3), level, np.uint8)
    made.plan("I", pixels)
    return [made.plan("P", pixels).inputs["positions"].tolist() for _ in range(frames)]


def test_center():
    assert positions("center", 4, 4) == [[5, 6, 9, 10]]
    assert positions("center", 7, 5) == [[17, 23, 24, 25, 31]]


@pytest.mark.parametrize(("grid", "kept"), [(7, 7), (14, 29), (16, 38), (16, 16)])
def test_uniform_leaves_no_part_of_the_picture_far_from_a_patch(grid, kept):
    chosen = np.stack(divmod(keep_uniform(grid, kept), grid), 1)
    everywhere = np.stack(divmod(np.arange(grid * grid), grid), 1)
    assert abs(everywhere[:, None] - chosen).max(2).min(1).max() <= 2


def test_random_depends_on_the_frame_index_alone():
    first, second = positions("random", 14, 29, frames=2)
    assert first != second
    assert positions("random", 14, 29, frames=2, level=9) == [first, second]
    counts = np.bincount(np.concatenate(positions("random", 4, 4, frames=2000)))
    assert abs(counts / 500 - 1).max() < 0.2


def test_planning_leaves_the_callers_pixels_alone():
    plan, first = planner(grid=1, kept=1), picture(p0=1)
    plan(first)
    plan(picture(p0=9))
    assert to_patches(first, 4)[0].tolist() == [1] * 12
