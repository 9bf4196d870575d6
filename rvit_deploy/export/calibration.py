"""What export calibrates on: pictures for INT8, and sentences for confidence."""

import os
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from rvit_deploy.batch import find_files
from rvit_deploy.bundle import CALIBRATION, LABELS, TOKEN_TABLE, TOKENIZER, Manifest
from rvit_deploy.model.backbone import Backbone, build_tower
from rvit_deploy.model.towers import TextTower
from rvit_deploy.options import FilePath
from rvit_deploy.text.phrases import embed_phrases
from rvit_deploy.text.sentences import SentenceTokenizer
from rvit_deploy.utils import SAMPLE_VIDEO, VIDEO_SUFFIXES, Floats, Pixels
from rvit_deploy.video import open_for, read_picture

_PICTURE_SUFFIXES = frozenset({".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"})
_MOST_PICTURES, _FROM_THE_CLIP = 32, 8
# Written for this project. None is a caption of any data set.
_SENTENCES = SAMPLE_VIDEO.with_name("sentences.txt")
_BATCH_SIZE = 16


def calibration_pictures(source: FilePath | None, manifest: Manifest) -> Pixels:
    """`[N, size, size, 3]`, spread over a folder's videos and pictures, or else over the embedded clip.

    A dark and a black one come last, since any video may fade out.
    """
    files = find_files([os.fspath(source or SAMPLE_VIDEO)], VIDEO_SUFFIXES | _PICTURE_SUFFIXES)
    files = files[:: -(-len(files) // _MOST_PICTURES)]
    per_video = _MOST_PICTURES // len(files) if source else _FROM_THE_CLIP
    pictures, size, usual = [], manifest.vision.image_size, manifest.preprocessing
    for file in files:
        if file.name.suffix.lower() in _PICTURE_SUFFIXES:
            pictures.append(read_picture(file.source, size=size, fit=usual.fit, resize=usual.resize))
        else:
            pictures += _from_video(file.source, manifest, per_video)
    return np.stack([*pictures, pictures[0] // 16, np.zeros_like(pictures[0])])


def _from_video(source: str, manifest: Manifest, count: int) -> list[Pixels]:
    with open_for(manifest, source) as video:
        step = max((video.expected_seconds or count) / count, 0.01)
    # A video often opens on black.
    with open_for(manifest, source, start=step / 2 * (step > 1), fps=1 / step) as video:
        return [sample.pixels for sample in islice(video, count)]


def write_queries(
    backbone: Backbone, tokenizer: SentenceTokenizer | None, pictures: Floats, folder: Path
) -> None:
    """Write what makes a query and calibrates its confidence. `pictures` are features of unrelated ones."""
    arrays = {"texts": pictures[:0]}
    if backbone.token_table is not None:
        np.save(folder / TOKEN_TABLE, backbone.token_table)
    if backbone.label_vectors is not None:  # a classifier's labels stand in for the sentences
        arrays["texts"] = backbone.label_vectors.numpy()
        np.savez(folder / LABELS, labels=backbone.blueprint.labels, vectors=arrays["texts"])
    if backbone.text and tokenizer:
        (folder / TOKENIZER).write_text(backbone.blueprint.read_vocabulary(), encoding="utf-8")
        embed = partial(_embed, backbone.text, tokenizer)
        arrays = {"texts": embed(_SENTENCES.read_text(encoding="utf-8").splitlines())} | embed_phrases(embed)
    halves = {name: rows.astype(np.float16) for name, rows in (arrays | {"pictures": pictures}).items()}
    np.savez(folder / CALIBRATION, allow_pickle=False, **halves)


@torch.inference_mode()
def _embed(tower: TextTower, tokenizer: SentenceTokenizer, sentences: list[str]) -> Floats:
    (tokens,) = map(torch.from_numpy, tokenizer.batch(sentences).values())
    if tower.config.causal and tower.config.pooling == "end_token":  # then padding changes nothing
        length = max(map(tokenizer.count_tokens, sentences))
        weights = tower.state_dict() | {"positions": tower.positions[:length]}
        tower = build_tower(TextTower, replace(tower.config, context_length=length), weights)
        tokens = tokens[:, :length]
    return torch.cat([tower(batch) for batch in torch.split(tokens, _BATCH_SIZE)]).numpy()
