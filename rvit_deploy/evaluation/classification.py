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
from rvit_deploy.evaluation import labels
from rvit_deploy.features import Features
from rvit_deploy.grounding import RANKS
from rvit_deploy.options import MAX_FPS, EncoderOptions, FilePath, SourceOptions, among
from rvit_deploy.utils import Floats, logger
from rvit_deploy.video import MAX_ROWS, VideoReader, is_url, source_name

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


@dataclass(frozen=True)
class Verdict:
    video: str
    true_label: str | None
    scores: dict[str, float]  # the cosines of the best labels, best first; none if the video is unreadable


def classify(
    videos: list[Found], label_file: Path, *, truth: Path | None, frames: int, **keywords: Any
) -> Iterator[Verdict]:
    """Rank the file's classes for each video. An unreadable one is logged, and gets no ranking."""
    if frames > MAX_ROWS:
        raise OptionError(f"{mention('frames')} cannot be {frames}. The limit is {MAX_ROWS:,}.")
    rows = labels.read_labels(label_file)
    classes = labels.classes_of(rows)
    if truth or any(row.video for row in rows):
        answers = labels.truth_from_rows(labels.read_labels(truth) if truth else rows, classes, videos)
    elif answers := labels.truth_from_folders(classes, videos):
        logger.info("The true labels are the names of the videos' folders.")
    if truth and not answers:
        raise RvitError(f"{truth} names none of the {len(videos)} videos. Give their file names in it.")
    if answers and (rest := [source_name(video.source) for video in videos if video not in answers]):
        logger.warning("%s has no true label, so accuracy omits it. Videos like it: %d.", rest[0], len(rest))
    templates = has_text_tower(keywords.get("bundle"))
    with Encoder(**among(EncoderOptions, keywords)) as encoder:
        vectors = np.stack([_class_vector(encoder, each, templates=templates) for each in classes])
        for video in videos:
            try:
                features = encode_evenly(encoder, video.source, frames, among(SourceOptions, keywords))
            except VideoError as error:
                logger.error("%s", error)
                scores = {}
            else:
                cosines = vectors @ _unit_mean(features.features)
                best = np.argsort(-cosines, kind="stable")[: max(RANKS)]
                scores = {classes[row].label: float(cosines[row]) for row in best}
            yield Verdict(source_name(video.source), answers.get(video), scores)


def find_videos(sources: Sequence[str]) -> list[Found]:
    """The videos to classify, without duplicates. Pipes and cameras are refused."""
    for name in map(source_name, filter(reads_once, sources)):
        raise OptionError(f"classify reads a video twice, and {name} is a pipe or a camera. Save it first.")
    found = find_files(sources)
    by_place = {each.source if is_url(each.source) else Path(each.source).absolute(): each for each in found}
    return list(by_place.values())


def encode_evenly(encoder: Encoder, source: str, frames: int, options: SourceOptions) -> Features:
    """Split the video into `frames` equal parts, and encode the middle frame of each."""
    settings = encoder.pipeline.settings(options).video
    threads = encoder.pipeline.threads
    # A header may give no duration or a wrong one, so a first pass decodes the video to measure it.
    with VideoReader(
        source, replace(settings, fps=1e-6), size=16, motion_grid=None, threads=threads
    ) as video:
        for _ in video:
            pass
    step = (video.end_seconds - settings.start) / frames
    spread = SourceOptions(start=settings.start + step / 2, end=video.end_seconds, fps=min(1 / step, MAX_FPS))
    return encoder.encode(source, **options | spread)


def accuracy(verdicts: Sequence[Verdict], rank: int) -> float:
    """The percentage of the videos whose true label is among the first `rank`."""
    return 100 * sum(each.true_label in list(each.scores)[:rank] for each in verdicts) / len(verdicts)


def has_text_tower(bundle: FilePath | None) -> bool:
    """Whether the bundle has a text tower. False for a classifier with labels; with neither, it raises."""
    manifest = Bundle(bundle).manifest
    if not manifest.text and LABELS not in manifest.files:
        raise OptionError(f"{manifest.source} cannot read words: it has no text tower. Use SigLIP or CLIP.")
    return manifest.text is not None


def _class_vector(encoder: Encoder, row: labels.Labelled, *, templates: bool) -> Floats:
    """The mean of a class's prompts, or without `templates` the classifier's own vector."""
    words = _CAPITALISED_WORD.sub(" ", row.label.replace("_", " "))
    texts = [template.format(words) for template in TEMPLATES] if templates else [row.label]
    try:
        return _unit_mean(encoder.pipeline.queries.vectors(texts))
    except OptionError as error:
        raise row.line.error(str(error)) from None


def _unit_mean(rows: Floats) -> Floats:
    mean: Floats = rows.mean(axis=0)
    return mean / np.linalg.norm(mean).item()
