from functools import cache
from itertools import permutations

import numpy as np
import pytest

from rvit_deploy.schedules.appearance import thumbnails_of
from rvit_deploy.schedules.cuts import CutFinder
from rvit_deploy.utils import SAMPLE_VIDEO, SCENES
from rvit_deploy.video import VideoOptions, VideoReader


@cache
def clip():
    """Three pictures a second of four scenes, 24 of each."""
    with VideoReader(SAMPLE_VIDEO, VideoOptions(), size=112, motion_grid=None, threads=1) as video:
        return [sample.pixels for sample in video]


def looking_like_cuts(pictures):
    steps = CutFinder(3).steps_to(thumbnails_of(np.stack(pictures)))
    return np.flatnonzero([step.looks_like_cut for step in steps])


def test_the_clips_cuts_are_found_and_its_camera_motion_is_no_cut():
    cuts = looking_like_cuts(clip()) / 3
    assert list(cuts) == [scene.start_seconds for scene in SCENES[1:]]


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
    assert list(looking_like_cuts([change(picture) for picture in clip()])) == [24, 48, 72]


def slide(seed):
    """Rows of dark marks on white."""
    picture = np.full((112, 112, 3), 255, np.uint8)
    for row, marks in enumerate(np.random.default_rng(seed).random((6, 48)) < 0.5):
        picture[10 + 16 * row : 16 + 16 * row, 8:104][:, marks.repeat(2)] = 0
    return picture


def test_a_new_slide_is_a_cut():
    assert cuts_in([slide(seed) for seed in range(4) for _ in range(7)]) == [7, 14, 21]


def test_a_change_of_exposure_and_a_pan_sampled_above_its_own_rate_are_no_cuts():
    assert cuts_in([clip()[24], (clip()[24] * 0.7).astype(np.uint8)]) == []
    assert cuts_in([picture for picture in clip()[24:48:3] for _ in range(3)]) == []


def cuts_in(pictures, fps=3):
    finder = CutFinder(fps)
    return [index for index, each in enumerate(pictures) if finder.follows_cut(each)][1:]


def placed(picture, ground, top, left, height, width):
    whole = np.full_like(picture, ground)
    down, across = (np.arange(size) * len(picture) // size for size in (height, width))
    whole[top : top + height, left : left + width] = picture[down[:, None], across]
    return whole


@pytest.mark.parametrize(
    ("ground", "place"),
    [
        (255, (33, 0, 46, 112)),
        ((20, 40, 160), (0, 37, 112, 38)),
        (0, (0, 0, 40, 112)),
        (0, (44, 0, 24, 112)),
        (128, (9, 50, 40, 56)),
    ],
    ids=["white", "blue pillars", "one bar", "a thin strip", "a window"],
)
def test_cuts_are_found_between_bars_of_any_colour_and_place(ground, place):
    pictures = [placed(picture, ground, *place) for picture in clip()]
    assert cuts_in(pictures) == [24, 48, 72]
    assert all(cuts_in(pair) == [1] for pair in permutations(pictures[12::24], 2))


def test_a_logo_and_subtitles_in_the_bars_hide_no_cut():
    pictures = [placed(picture, 0, 37, 0, 38, 112) for picture in clip()]
    for picture in pictures:
        picture[4:16, 88:108] = picture[98:104, 24:88] = 230
    assert cuts_in(pictures) == [24, 48, 72]


def test_a_thing_that_moves_over_a_plain_ground_is_no_cut():
    assert not cuts_in([placed(clip()[30], 200, 30, left, 44, 44) for left in range(0, 68, 4)])


@pytest.mark.parametrize(
    ("levels", "cuts"), [((0, 255), [1]), ((255, 128), [1]), (range(0, 256, 16), []), ((90, 90), [])]
)
def test_blank_pictures_differ_by_their_level(levels, cuts):
    assert cuts_in([np.full((112, 112, 3), level, np.uint8) for level in levels]) == cuts


def test_a_new_slide_is_a_cut_beside_a_speaker_who_moves():
    pictures = [slide(index // 6) for index in range(24)]
    for picture, speaker in zip(pictures, clip()[24:48], strict=True):
        picture[-38:, -38:] = np.where(speaker[::3, ::3] > np.median(speaker), 220, 30)
    assert cuts_in(pictures) == [6, 12, 18]
