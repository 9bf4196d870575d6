"""Zero-shot action recognition: a video is the mean of a few evenly spread frames."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from rvit_deploy.batch import Found, find_files, reads_once
from rvit_deploy.bundle import LABELS, Bundle
from rvit_deploy.encoder import Encoder
from rvit_deploy.errors import OptionError, RvitError, VideoError, mention
from rvit_deploy.evaluation.labels import (
    Labelled,
    classes_of,
    read_labels,
    truth_from_folders,
    truth_from_rows,
)
from rvit_deploy.features import Features
from rvit_deploy.options import MAX_FPS, EncoderOptions, FilePath, SourceOptions, among
from rvit_deploy.utils import Floats, logger
from rvit_deploy.video import MAX_ROWS, is_url, open_video, source_name

RANKS = (1, 5)
# Class names are actions ("playing guitar") or things ("archery"), so there are wordings for both.
TEMPLATES = (
    "{}",
    "a video of {}.",
    "a photo of {}.",
    "a still from a video about {}.",
    "a short clip that shows {}.",
    "a video of a person {}.",
    "a photo of someone {}.",
    "footage of people {}.",
    "a person is {}.",
    "a home video of someone doing {}.",
)
# UCF101 writes "ApplyEyeMakeup", which CLIP's tokenizer would read as one unknown word.
_CAPITALISED_WORD = re.compile(r"(?<=[a-z]{2})(?=[A-Z][a-z])")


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
        raise OptionError(f"{mention('frames')} cannot be {frames}. The limit is {MAX_ROWS:,}.")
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


def has_text_tower(bundle: FilePath | None) -> bool:
    """Whether the bundle has a text tower. False for a classifier with labels; with neither, it raises."""
    manifest = Bundle(bundle).manifest
    if not manifest.text and LABELS not in manifest.files:
        raise OptionError(
            f"{manifest.source} has no text tower and no labels, so it cannot read words. "
            "Use a SigLIP or CLIP bundle."
        )
    return manifest.text is not None


def class_vectors(encoder: Encoder, classes: Sequence[Labelled], *, templates: bool) -> Floats:
    """A unit row for each class: the mean of its prompts, or without `templates` the classifier's own."""
    rows = []
    for each in classes:
        words = _CAPITALISED_WORD.sub(" ", each.label.replace("_", " "))
        texts = [template.format(words) for template in TEMPLATES] if templates else [each.label]
        try:
            rows.append(unit_mean(encoder.pipeline.queries.vectors(texts)))
        except OptionError as error:
            raise each.line.error(str(error)) from None
    return np.stack(rows)


def unit_mean(rows: Floats) -> Floats:
    mean: Floats = rows.mean(axis=0)
    return mean / np.linalg.norm(mean).item()
