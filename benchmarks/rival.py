"""A model's own library and preprocessing, in a bundle's size. It needs the `export` extra."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import open_clip
import torch
from torch import Tensor

from rvit_deploy.bundle import Manifest
from rvit_deploy.checks.model_speed import siglip_tower
from rvit_deploy.errors import OptionError
from rvit_deploy.utils import Array

_MODELS = {(768, 32): "ViT-B-32-quickgelu", (768, 16): "ViT-B-16-quickgelu", (1024, 14): "ViT-L-14-quickgelu"}


class Rival:
    """Eager open_clip, or transformers for SigLIP. Only `pretrained` SigLIP has real weights."""

    preprocess: Callable[[Any], Tensor]  # takes a Pillow image

    def __init__(
        self, manifest: Manifest, dtype: torch.dtype = torch.float32, *, pretrained: bool = False
    ) -> None:
        vision, self._dtype = manifest.vision, dtype
        if vision.pooling == "attention":
            load = import_module("transformers").AutoModel.from_pretrained
            tower = (load(manifest.source).vision_model if pretrained else siglip_tower(vision)).to(dtype)
            self.name = "transformers"
            processor = import_module("transformers").SiglipImageProcessor(
                size={"height": vision.image_size, "width": vision.image_size},
                resample={"bilinear": 2, "bicubic": 3}[manifest.preprocessing.resize],
            )
            self.preprocess = lambda image: processor(image, return_tensors="pt").pixel_values[0]
            self._model: Callable[[Tensor], Tensor] = lambda batch: tower(batch).pooler_output
        elif name := _MODELS.get((vision.width, vision.patch_size)):
            model, _, self.preprocess = open_clip.create_model_and_transforms(name)
            self.name, self._model = "open_clip", model.eval().to(dtype).encode_image
        else:
            raise OptionError(
                "The rival is SigLIP, or CLIP B/32, B/16 or L/14. Give a bundle of one of those."
            )

    def encode(self, batch: Tensor | Array) -> Tensor:
        with torch.inference_mode():
            return torch.nn.functional.normalize(self._model(torch.as_tensor(batch).to(self._dtype)).float())
