"""Turns a data set's sentences and class names into vectors."""

import re
from collections.abc import Sequence

import numpy as np

from rvit_deploy.bundle import LABELS, Bundle
from rvit_deploy.encoder import Encoder
from rvit_deploy.errors import OptionError
from rvit_deploy.evaluation.label_lists import Labelled
from rvit_deploy.options import FilePath
from rvit_deploy.utils import Floats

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
