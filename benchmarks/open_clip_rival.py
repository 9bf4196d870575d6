"""open_clip's own model and preprocessing, in a bundle's size. It needs the `export` extra."""

from collections.abc import Callable
from typing import Any

import open_clip
import torch
from torch import Tensor

from rvit_deploy.architecture import VisionConfig
from rvit_deploy.errors import OptionError

_MODELS = {(768, 32): "ViT-B-32-quickgelu", (768, 16): "ViT-B-16-quickgelu", (1024, 14): "ViT-L-14-quickgelu"}


class OpenClipRival:
    """Eager FP32. Its weights are random, which does not change its speed."""

    def __init__(self, vision: VisionConfig) -> None:
        if (vision.width, vision.patch_size) not in _MODELS:
            raise OptionError(
                "The rival is open_clip's B/32, B/16 or L/14. Give a bundle of one of those sizes."
            )
        self.name = _MODELS[vision.width, vision.patch_size]
        model, _, preprocess = open_clip.create_model_and_transforms(self.name)
        self._model = model.eval()
        self.preprocess: Callable[[Any], Tensor] = preprocess  # takes a Pillow image

    def encode(self, batch: Tensor) -> Tensor:
        with torch.inference_mode():
            features: Tensor = self._model.encode_image(batch, normalize=True)
        return features
