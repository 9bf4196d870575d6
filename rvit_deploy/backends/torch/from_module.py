"""The torch backend on a module in memory, for a GPU machine that has no bundle and cannot export one."""

import numpy as np
import torch

from rvit_deploy.backends.cuda.backend import GpuBackend
from rvit_deploy.backends.cuda.drivers import open_device
from rvit_deploy.backends.cuda.probe import find_gpu
from rvit_deploy.backends.self_check import Reference
from rvit_deploy.backends.torch.executor import TorchExecutor, check_torch
from rvit_deploy.bundle import Manifest, Role, input_ports, roles, state_ports, text_port
from rvit_deploy.model.backbone import Backbone, describe
from rvit_deploy.model.rebuild import to_precision
from rvit_deploy.model.steps import StepModule
from rvit_deploy.utils import Array

_REFERENCE_ROWS = 3


def open_module(
    backbone: Backbone,
    *,
    precision: str,
    batch_size: int,
    drop: float | None = None,
    device: int = 0,
    cuda_driver: str | None = None,
) -> GpuBackend:
    """The backbone stays as it is, in FP32 on the CPU, where it gives the reference for the self-check."""
    gpu = find_gpu(device)
    check_torch(gpu)
    cuda, manifest = open_device(gpu, cuda_driver), describe(backbone, drop)
    executor = TorchExecutor(
        cuda, manifest, precision, lambda role: to_precision(_tower(backbone, role), precision)
    )
    return GpuBackend(
        cuda,
        executor,
        manifest,
        lambda: _reference(backbone, manifest),
        precision=precision,
        batch_size=batch_size,
    )


def _tower(backbone: Backbone, role: Role) -> torch.nn.Module:
    return backbone.text if role == "text" and backbone.text else backbone.vision


def _reference(backbone: Backbone, manifest: Manifest) -> Reference:
    generator, vision, kept = np.random.default_rng(0), manifest.vision, manifest.kept_patches
    rows, side = _REFERENCE_ROWS, vision.image_size
    arrays: dict[str, Array] = {
        "pixels": generator.integers(0, 256, (rows, side, side, 3), np.uint8),
        "patches": generator.integers(0, 256, (rows, kept, vision.patch_values), np.uint8),
        "positions": np.stack([generator.permutation(vision.patches)[:kept] for _ in range(rows)]),
    }
    if text := manifest.text:
        ids, table = (
            generator.integers(0, text.vocabulary_size, (rows, text.context_length)),
            backbone.token_table,
        )
        arrays[text_port(text).name] = ids if table is None else table[ids].astype(np.float32)
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    for role in roles(manifest):
        with torch.inference_mode():
            step = StepModule(_tower(backbone, role), role, manifest.p_encoder)
            features, *cache = step(*(tensors[port.name] for port in input_ports(manifest, role)))
        arrays[f"{role}_features"] = features.numpy()
        if role == ("i_cached" if manifest.p_encoder == "cached" else "i"):
            tensors.update(
                zip((port.name for port in state_ports(manifest)), cache or [features], strict=True)
            )
    return arrays
