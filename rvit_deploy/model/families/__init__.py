"""One loader for each family of models. To add a family, write its module and list it in `FAMILIES`."""

from collections.abc import Mapping
from typing import Any, Protocol

from rvit_deploy.errors import ExportError
from rvit_deploy.model.backbone import Blueprint, RawWeights
from rvit_deploy.model.families import clip, siglip, vit
from rvit_deploy.model.repository import Repository, Settings
from rvit_deploy.model.tensors import unsupported


class Family(Protocol):
    """A module that reads one kind of `transformers` model, given its files and its `config.json`."""

    def read_blueprint(self, repository: Repository, config: Settings) -> Blueprint:
        """The model's shape and preprocessing. It fetches no weights, so a refusal is quick."""

    def read_weights(self, repository: Repository, config: Settings, blueprint: Blueprint) -> RawWeights:
        """Its tensors our modules' names."""


# By `model_type`. SigLIP 2's fixed-resolution models are of the type `siglip` too.
FAMILIES: dict[str, Family] = {"clip": clip, "siglip": siglip, "vit": vit, "dinov2": vit}
_REFUSED = {"siglip2": "a SigLIP 2 NaFlex model, with a varying number of patches"}


def family_of(name: str, model_type: str) -> Family:
    if model_type in FAMILIES:
        return FAMILIES[model_type]
    kind = _REFUSED.get(model_type, f"a {model_type!r} model")
    raise unsupported(name, f"is {kind}", f"It takes {', '.join(FAMILIES)}, at a fixed resolution.")
