"""The benchmark's baseline: the model as its original library runs it. It needs torch."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from importlib import import_module
from typing import Any

import numpy as np
import torch

from rvit_deploy.backends import Step
from rvit_deploy.bundle import VisionConfig
from rvit_deploy.utils import Array, Floats, require_extra


def siglip_tower(vision: VisionConfig) -> Any:
    """transformers' SigLIP image tower, in this shape, with random weights: they do not change its speed."""
    require_extra("export", "transformers")
    library = import_module("transformers")  # an import statement would have mypy read all of it
    config = library.SiglipVisionConfig(
        hidden_size=vision.width,
        intermediate_size=vision.mlp_width,
        num_hidden_layers=vision.layers,
        num_attention_heads=vision.heads,
        image_size=vision.image_size,
        patch_size=vision.patch_size,
    )
    return library.SiglipVisionModel(config).eval()


class TransformersBackend:
    """A backend over transformers that runs only the full pass, with the device and dtype of `like`."""

    name = "transformers"

    def __init__(self, vision: VisionConfig, *, like: torch.Tensor, precision: str, batch_size: int) -> None:
        self.precision, self.batch_size = precision, batch_size
        self._like, self._tower = like, siglip_tower(vision).to(like.device, like.dtype)

    def submit(
        self, step: Step, inputs: Mapping[str, Sequence[Array]], slots: Sequence[int]
    ) -> Future[Floats]:
        with torch.inference_mode():
            pixels = torch.from_numpy(np.stack(inputs["pixels"])).to(self._like.device).permute(0, 3, 1, 2)
            features = self._tower(pixels.to(self._like.dtype) / 127.5 - 1).pooler_output
            done: Future[Floats] = Future()
            done.set_result(torch.nn.functional.normalize(features.float()).cpu().numpy())
        return done

    def release(self, slot: int) -> None:
        """It keeps no state."""

    def close(self) -> None:
        """It holds nothing but its weights."""


# By pooling. A model that has none here is timed against our own module alone.
LIBRARY_RIVALS = {"attention": TransformersBackend}
