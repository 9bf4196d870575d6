"""Zero-shot action recognition: a video is the mean of a few evenly spread frames."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from rvit_deploy.batch import Found, find_files, reads_once
from rvit_deploy.encoder import Encoder
from rvit_deploy.errors import OptionError, RvitError, VideoError
from rvit_deploy.evaluation.label_lists import Labelled
from rvit_deploy.evaluation.labels import classes_of, read_labels, truth_from_folders, truth_from_rows
from rvit_deploy.evaluation.queries import class_vectors, has_text_tower, unit_mean
from rvit_deploy.features import Features
from rvit_deploy.options import MAX_FPS, EncoderOptions, SourceOptions, among
from rvit_deploy.utils import Floats
from rvit_deploy.video import MAX_ROWS, is_url, open_video, source_name

logger = logging.getLogger(__name__)

RANKS = (1, 5)


@dataclass(frozen=True, kw_only=True)
class Verdict:
    video: str
    truth: str | None
    ranked: list[tuple[str, float]]  # the best labels with their cosines; none if the video is unreadable


def classify(
    videos: list[Found], labels: Path, *, truth: Path | None, frames: int, **keywords: Any
) -> Iterator[Verdict]:
    """Rank the classes in `labels` for each video. An unreadable one is logged, and gets no ranking."""
    if frames > MAX_ROWS:
        raise OptionError(f"frames cannot be {frames}. The limit is {MAX_ROWS:,}.", option="frames")
    arguments, options = among(EncoderOptions, keywords), among(SourceOptions, keywords)
    rows = read_labels(labels)
    distinct = classes_of(rows)
    classes = [each.label for each in distinct]
    if truth:
        answers = _true_labels(read_labels(truth), distinct, videos)
        if not answers:
            raise RvitError(f"{truth} names none of the {len(videos)} videos. Give their file names in it.")
    else:
        answers = _true_labels(rows if any(row.video for row in rows) else None, distinct, videos)
    templates = has_text_tower(arguments.get("bundle"))
    with Encoder(**arguments) as encoder:
        vectors = class_vectors(encoder, distinct, templates=templates)
        for video in videos:
            try:
                ranked = rank_classes(encode_evenly(encoder, video.source, frames, options), classes, vectors)
            except VideoError as error:
                logger.error("%s", error)
                ranked = []
            yield Verdict(video=source_name(video.source), truth=answers.get(video), ranked=ranked)


def find_videos(sources: Sequence[str]) -> list[Found]:
    """The videos to classify, without duplicates. Pipes and cameras are refused."""
    for source in filter(reads_once, sources):
        raise OptionError(
            f"classify reads a video twice, and {source_name(source)} is a pipe or a camera. "
            "Save it to a file."
        )
    found = find_files(sources)
    return list(
        {
            each.source if is_url(each.source) else Path(each.source).absolute(): each for each in found
        }.values()
    )


def _true_labels(
    rows: list[Labelled] | None, classes: list[Labelled], videos: list[Found]
) -> dict[Found, str]:
    answers = truth_from_rows(rows, classes, videos) if rows else truth_from_folders(classes, videos)
    if answers and not rows:
        logger.info("The true labels are the names of the videos' folders.")
    if (rows or answers) and (unlabelled := [video for video in videos if video not in answers]):
        logger.warning(
            "%s has no true label, so accuracy leaves it out. Videos like it: %d of %d.",
            *(source_name(unlabelled[0].source), len(unlabelled), len(videos)),
        )
    return answers


def encode_evenly(encoder: Encoder, source: str, frames: int, options: SourceOptions) -> Features:
    """Split the video into `frames` equal parts, and encode the middle frame of each."""
    settings = encoder.pipeline.settings(options).video
    threads = encoder.pipeline.threads
    # A header may give no duration or a wrong one, so a first pass decodes the video to measure it.
    with open_video(source, replace(settings, fps=1e-6), size=16, motion_grid=None, threads=threads) as video:
        for _ in video:
            pass
    step = (video.end_seconds - settings.start) / frames
    spread: SourceOptions = {
        "start": settings.start + step / 2,
        "end": video.end_seconds,
        "fps": min(1 / step, MAX_FPS),
    }
    return encoder.encode(source, **options | spread)


def rank_classes(features: Features, classes: Sequence[str], vectors: Floats) -> list[tuple[str, float]]:
    cosines = vectors @ unit_mean(features.features)
    return [(classes[row], float(cosines[row])) for row in np.argsort(-cosines, kind="stable")[: max(RANKS)]]


def accuracy(verdicts: Sequence[Verdict]) -> dict[int, float]:
    """Percentages by rank, among the videos that have a true label. Empty if none has."""
    judged = [verdict for verdict in verdicts if verdict.truth is not None]
    return {
        rank: 100 * sum(each.truth in dict(each.ranked[:rank]) for each in judged) / len(judged)
        for rank in RANKS
        if judged
    }
