"""Splits the videos into those to train on and those to hold out."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from tqdm import tqdm

from rvit_deploy.batch import STANDARD_INPUT, Found, find_files, match_videos
from rvit_deploy.distillation.recipe import Recipe
from rvit_deploy.distillation.store import Cut, Store, Video
from rvit_deploy.errors import OptionError, RvitError, VideoError, mention
from rvit_deploy.utils import logger
from rvit_deploy.video import VideoOptions, is_url, source_name

# Held-out videos are cut as `encode` cuts them by default, since that is how the tokenizer will be used.
_HELD_OUT_FPS, _HELD_OUT_FRAMES = VideoOptions.fps, 3  # one group of the fixed schedule's default
_HELD_OUT_SHARE, _MOST_HELD_OUT, _CLIPS_PER_HELD_OUT = 0.2, 100, 20


def find_videos(arguments: Iterable[str], recipe: Recipe) -> list[Found]:
    """The video files, deduplicated and sorted so that the order of the arguments does not matter."""
    videos: dict[str, Found] = {}
    for video in sorted(find_files(arguments), key=lambda video: (video.name, video.source)):
        if video.source == STANDARD_INPUT or is_url(video.source):
            raise OptionError(f"{source_name(video.source)} is not a file. Save it, and name the file.")
        if not os.path.isfile(video.source):  # noqa: PTH113 (never raises)
            raise VideoError(f"{video.source}: There is no such file or folder.")
        videos.setdefault(os.path.realpath(video.source), video)
    if (held_out := _count_held_out(len(videos), recipe)) >= len(videos):
        raise OptionError(
            f"Holding out {held_out} of {len(videos)} videos leaves none to train on. "
            f"Give more videos, or a lower {mention('hold_out')}."
        )
    return list(videos.values())


def pair_captions(videos: Sequence[Found], captions: Mapping[str, list[str]]) -> dict[Found, list[str]]:
    """Each video's captions. Videos without any are left out, with a warning."""
    paired: dict[Found, list[str]] = defaultdict(list)
    for name, video in match_videos(captions, videos).items():
        paired[video] += captions[name]
    if not paired:
        raise RvitError(
            f"No caption belongs to one of the videos. The captions name {next(iter(captions))!r}, "
            f"and the videos are such as {videos[0].name}."
        )
    if missing := [video.name for video in videos if video not in paired]:
        logger.warning("Videos with no caption are not trained on: %d, such as %s.", len(missing), missing[0])
    return dict(paired)


def gather(
    videos: Sequence[Found], captions: Mapping[Found, list[str]] | None, store: Store, recipe: Recipe
) -> tuple[list[Video], list[Video], list[str]]:
    """The videos to train on and to hold out, with the teacher's features, and those that are unreadable."""
    assert recipe["fit"]
    to_train = Cut(recipe["fps"], recipe["fit"], recipe["train_interleave"] + 1, recipe["clips_per_video"])
    to_compare = Cut(_HELD_OUT_FPS, recipe["fit"], _HELD_OUT_FRAMES, _CLIPS_PER_HELD_OUT, motion=True)
    wanted = _count_held_out(len(videos), recipe)
    training, held_out, unreadable, short = list[Video](), list[Video](), list[str](), list[str]()
    shuffled = [videos[index] for index in np.random.default_rng(recipe["seed"]).permutation(len(videos))]
    for found in tqdm(shuffled, "teacher", leave=False, disable=None):
        holding = len(held_out) < wanted
        if not holding and captions is not None and found not in captions:
            continue
        texts = () if holding or captions is None else captions[found]
        try:
            video = store.add_video(found.source, to_compare if holding else to_train, texts)
        except VideoError as error:
            logger.error("%s", error)
            unreadable.append(found.source)
            continue
        if video.clips:
            (held_out if holding else training).append(video)
        else:
            short.append(found.source)
    if short:
        logger.warning("Videos too short for one clip are left out: %d, such as %s.", len(short), short[0])
    if not training:
        counts = {"held out": len(held_out), "unreadable": len(unreadable), "too short": len(short)}
        counts["without a caption"] = len(videos) - sum(counts.values())
        causes = ", ".join(f"{count} {cause}" for cause, count in counts.items() if count)
        remedy = "Give more videos" + (f", or a lower {mention('hold_out')}." if held_out else ".")
        if short:
            remedy = (
                f"A clip needs {to_train.frames} frames at {to_train.fps:g} a second: give longer videos, "
                f"a higher {mention('fps')} or a lower {mention('train_interleave')}."
            )
        raise RvitError(f"No video is left to train on: {causes}. {remedy}")
    if captions is not None and not _has_two_captions(training):
        raise RvitError(f"The training videos share one caption, and {mention('loss', 'ce')} needs more.")
    return training, held_out, unreadable


def _count_held_out(videos: int, recipe: Recipe) -> int:
    usual = min(max(1, round(videos * _HELD_OUT_SHARE)), _MOST_HELD_OUT)
    return usual if recipe["hold_out"] is None else recipe["hold_out"]


def _has_two_captions(videos: Sequence[Video]) -> bool:
    first = videos[0].caption_features()[0]
    return any((video.caption_features() != first).any() for video in videos)
