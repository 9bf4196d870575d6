"""ResidualViT on our GPU backends, against the full ViT in eager PyTorch FP16 and under torch.compile.

With no --bundle it times the torch backend on a --shape with seeded weights, and needs only torch, NumPy and
cuda-bindings. Run it from the checkout: python -m benchmarks.gpu_speed
"""

import argparse
import json
import logging
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from rvit_deploy.backends import GPU_BACKENDS, Backend, find_gpu, open_backend, open_device
from rvit_deploy.backends.cuda.backend import GpuBackend
from rvit_deploy.backends.self_check import Reference
from rvit_deploy.backends.torch import executor as torch_executor
from rvit_deploy.backends.torch.eager import EagerBackend
from rvit_deploy.backends.torch.executor import TorchExecutor, check_torch
from rvit_deploy.bundle import (
    Bundle,
    Manifest,
    Role,
    VisionConfig,
    input_ports,
    roles,
    state_ports,
    text_port,
)
from rvit_deploy.bundle.architecture import P_ENCODERS
from rvit_deploy.checks.timing import (
    Calls,
    Frames,
    batch_calls,
    frames_per_round,
    plan_frames,
    skipped_without_memory,
    time_in_turns,
)
from rvit_deploy.errors import RvitError
from rvit_deploy.model.backbone import Backbone, Blueprint, assemble, describe, seeded_weights
from rvit_deploy.model.rebuild import rebuild_vision, to_precision
from rvit_deploy.model.towers import StepModule, ViT
from rvit_deploy.utils import Array

L14 = VisionConfig(
    width=1024,
    layers=24,
    heads=16,
    mlp_width=4096,
    activation="quick_gelu",
    norm_eps=1e-5,
    feature_size=768,
    image_size=224,
    patch_size=14,
    pre_norm=True,
    projection=True,
)
SIGLIP_B16 = VisionConfig(
    width=768,
    layers=12,
    heads=12,
    mlp_width=3072,
    activation="gelu_tanh",
    norm_eps=1e-6,
    feature_size=768,
    image_size=224,
    patch_size=16,
    pre_norm=False,
    projection=False,
    pooling="attention",
    prefix_tokens=0,
)
SHAPES = {"L/14": L14, "SigLIP-B/16": SIGLIP_B16}
BATCH_SIZES = [3, 4, 6, 8, 16, 32, 64, 128, 256]
INTERLEAVE, DROP = 2, 0.85
EAGER = "full ViT, eager"
TARGET = 2.3  # over EAGER, at the largest batch size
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
    executor = TorchExecutor(lambda role: to_precision(_tower(backbone, role), precision), manifest.p_encoder)
    return GpuBackend(
        "torch",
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


def parse_arguments(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bundle", type=Path, help="time this bundle, on --backends")
    parser.add_argument("--backends", nargs="+", choices=GPU_BACKENDS, help="default: all, with --bundle")
    parser.add_argument("--p-encoder", choices=P_ENCODERS, help="with no --bundle; default: residual")
    parser.add_argument("--shape", choices=SHAPES, default="L/14", help="with no --bundle")
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=BATCH_SIZES)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--device", type=int, default=0)
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    arguments = parser.parse_args(words)
    if arguments.p_encoder if arguments.bundle else arguments.backends:
        parser.error("--backends needs --bundle, and --p-encoder is for use without it")
    if min(arguments.rounds, *arguments.batch_sizes) < 1:
        parser.error("--rounds and --batch-sizes must be 1 or more")
    return arguments


def open_ours(arguments: argparse.Namespace, cleanup: ExitStack) -> tuple[ViT, int, list[Backend]]:
    """The FP32 module, the patches that a P-frame keeps, and our backends."""
    options = {"precision": "fp16", "batch_size": max(arguments.batch_sizes), "device": arguments.device}
    backends: list[Backend] = []
    if arguments.bundle:
        bundle = Bundle(arguments.bundle)
        for name in arguments.backends or GPU_BACKENDS:
            backends.append(
                cleanup.enter_context(closing(open_backend(bundle, backend=name, threads=1, **options)))
            )
        return rebuild_vision(bundle), bundle.manifest.kept_patches, backends
    shape = SHAPES[arguments.shape]
    widths = () if arguments.p_encoder == "cached" else (shape.width,)
    blueprint = Blueprint(vision=replace(shape, residual_widths=widths))
    backbone = assemble(blueprint, seeded_weights(blueprint), "seeded", random_weights=True)
    backends.append(cleanup.enter_context(closing(open_module(backbone, drop=DROP, **options))))
    return backbone.vision, shape.kept_patches(DROP), backends


def compile_rival(vit: ViT, batch_size: int) -> Backend | None:
    """In the default mode, which compiles for the first batch size and then once more for all others."""
    side, began = vit.config.image_size, time.perf_counter()
    try:
        backend = EagerBackend(cast(ViT, torch.compile(vit)), precision="fp16", batch_size=batch_size)
        for rows in (batch_size, batch_size + 1):
            backend.submit("I", {"pixels": [np.zeros((side, side, 3), np.uint8)] * rows}, []).result()
    except Exception as error:  # it needs Triton and a C compiler, and fails in many ways without them
        print(f"torch.compile failed, and is left out: {str(error)[:300]}")
        return None
    print(f"torch.compile took {time.perf_counter() - began:.0f} s, which is not timed.")
    return backend


def measure(arguments: argparse.Namespace, place: torch.device) -> list[dict[str, Any]]:
    with ExitStack() as cleanup:
        vit, kept, ours = open_ours(arguments, cleanup)
        vision, largest = vit.config, max(arguments.batch_sizes)
        half = to_precision(vit, "fp16").half().to(place)
        # Each backend, with the interleave of each of its contenders.
        entries: list[tuple[Backend, dict[str, int]]] = [
            (EagerBackend(half, precision="fp16", batch_size=largest), {EAGER: 0})
        ]
        if not arguments.no_compile and (compiled := compile_rival(half, largest)):
            entries.append((compiled, {"full ViT, torch.compile": 0}))
        entries += [(b, {f"full ViT, {b.name}": 0, f"ResidualViT, {b.name}": INTERLEAVE}) for b in ours]
        contenders: dict[str, tuple[Callable[[Frames, int], Calls], int]] = {}
        for backend, names in entries:
            split = cleanup.enter_context(batch_calls(backend, vision))
            contenders |= {name: (split, interleave) for name, interleave in names.items()}

        side = vision.image_size
        pictures = list(np.random.default_rng(0).integers(0, 256, (16, side, side, 3), np.uint8))
        print("\n| Batch | Contender | Frames/s | p50 ms | p99 ms | Speed-up |\n|---|---|---|---|---|---|")
        rows = []
        for size in sorted(set(arguments.batch_sizes)):
            count = frames_per_round(size, INTERLEAVE)
            frames = {
                n: plan_frames(pictures, count, vision, kept=kept, interleave=n) for n in (0, INTERLEAVE)
            }
            calls = {name: split(frames[n], size) for name, (split, n) in contenders.items()}
            timings = {}
            with skipped_without_memory(size, []):
                timings = time_in_turns(calls, rounds=arguments.rounds, warm_up=2)
            for name, timing in timings.items():
                row = {
                    "batch_size": size,
                    "contender": name,
                    "frames_per_second": round(count / timing.round_seconds),
                    "p50_ms": round(1000 * timing.call_seconds(50), 2),
                    "p99_ms": round(1000 * timing.call_seconds(99), 2),
                    "speed_up": round(timing.speed_up_over(timings[EAGER]), 3),
                }
                print("|", " | ".join(map(str, row.values())), "|", flush=True)
                rows.append(row)
        return rows


def main(words: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(words)
    logging.basicConfig(format="%(levelname)s: %(message)s")
    try:
        gpu = find_gpu(arguments.device)
        torch_executor.check_torch(gpu)
        model = arguments.bundle or f"seeded {arguments.shape}, {arguments.p_encoder or 'residual'}"
        setting = f"{gpu}, driver for CUDA {gpu.driver_version}, torch {torch.__version__}, FP16, {model}"
        print(setting)
        rows = measure(arguments, torch_executor.torch_device(gpu))
    except RvitError as error:
        sys.exit(f"Error: {error}")
    print()
    for name in dict.fromkeys(row["contender"] for row in rows if row["contender"].startswith("ResidualViT")):
        gains = [row["speed_up"] for row in rows if row["contender"] == name]
        print(
            f"{name}: {gains[-1]:.2f}x at the largest batch (target {TARGET}x), "
            f"{min(gains):.2f}x at worst (target: over 1x)"
        )
    if arguments.json:
        arguments.json.write_text(json.dumps({"setting": setting, "rows": rows}, indent=2) + "\n")


if __name__ == "__main__":
    main()
