"""Embeds ordinary sentences and a few phrases, from which the runtime calibrates confidence."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from rvit_deploy.model.backbone import Backbone, build_tower
from rvit_deploy.model.text import TextTower
from rvit_deploy.text.phrases import embed_phrases
from rvit_deploy.text.sentences import SentenceTokenizer
from rvit_deploy.utils import SAMPLE_VIDEO, Floats

# Written for this project. None is a caption of any data set.
_SENTENCES = SAMPLE_VIDEO.with_name("sentences.txt")
_BATCH_SIZE = 16


def write_bank(backbone: Backbone, tokenizer: SentenceTokenizer | None, pictures: Floats, path: Path) -> None:
    """`pictures` are the features of unrelated ones. A classifier's labels stand in for the sentences."""
    arrays = {"texts": pictures[:0] if backbone.label_vectors is None else backbone.label_vectors.numpy()}
    if backbone.text and tokenizer:
        embed = partial(_embed, backbone.text, tokenizer)
        arrays = {"texts": embed(_SENTENCES.read_text(encoding="utf-8").splitlines())} | embed_phrases(embed)
    halves = {name: rows.astype(np.float16) for name, rows in (arrays | {"pictures": pictures}).items()}
    np.savez(path, allow_pickle=False, **halves)


@torch.inference_mode()
def _embed(tower: TextTower, tokenizer: SentenceTokenizer, sentences: list[str]) -> Floats:
    (tokens,) = map(torch.from_numpy, tokenizer.batch(sentences).values())
    if tower.config.causal and tower.config.pooling == "end_token":  # then padding changes nothing
        length = max(map(tokenizer.count_tokens, sentences))
        weights = tower.state_dict() | {"positions": tower.positions[:length]}
        tower = build_tower(TextTower, replace(tower.config, context_length=length), weights)
        tokens = tokens[:, :length]
    return torch.cat([tower(batch) for batch in torch.split(tokens, _BATCH_SIZE)]).numpy()
