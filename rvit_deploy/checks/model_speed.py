"""{full ViT, ResidualViT} x {eager PyTorch, our backend}, on the same frames. It needs torch."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Any, Unpack

import torch

from rvit_deploy.backends import Backend, open_backend, uses_gpu
from rvit_deploy.backends.torch.eager import EagerBackend
from rvit_deploy.bundle import Bundle, VisionConfig
from rvit_deploy.checks.timing import (
    Calls,
    batch_calls,
    frames_per_round,
    plan_frames,
    skipped_without_memory,
    time_in_turns,
)
from rvit_deploy.errors import BackendError, mention
from rvit_deploy.model.rebuild import rebuild_vision
from rvit_deploy.model.towers import ViT
from rvit_deploy.options import BackendOptions, EncoderOptions, validated
from rvit_deploy.plots.figure import saved_figure
from rvit_deploy.utils import check_threads, logger, require_extra
from rvit_deploy.video import VideoOptions, VideoReader

FULL, RESIDUAL = "full ViT", "ResidualViT"
_CPU_BATCH_SIZES = (1, 3, 12)
_GPU_BATCH_SIZES = (1, 3, 6, 12, 24, 48, 96, 192)
_PICTURES = 48
_HEADER = "batch  model        backend            frames/s     p50 ms     p99 ms  speed-up"


@dataclass(frozen=True, kw_only=True)
class Speed:
    model: str
    backend: str
    precision: str
    batch_size: int  # in output frames, I and P together
    frames_per_second: float
    p50_ms: float  # of one batch
    p99_ms: float
    speed_up: float  # at this batch size, over the full ViT in its own library, or else in our eager module


@dataclass(frozen=True)
class ModelResult:
    model: str
    p_encoder: str
    interleave: int
    threads: int
    rounds: int
    results: list[Speed]
    skipped_batch_sizes: list[int]  # for want of memory

    @property
    def title(self) -> str:
        return f"{self.model}; {self.p_encoder}, N={self.interleave}, {self.threads} threads"

    def describe(self) -> str:
        rows = [
            f"{row.batch_size:5}  {row.model:13}{row.backend + ' ' + row.precision:18}"
            f"{row.frames_per_second:9.1f}{row.p50_ms:11.1f}{row.p99_ms:11.1f}{row.speed_up:9.2f}x"
            for row in self.results
        ]
        return "\n".join([self.title, _HEADER, *rows])


def measure_model(
    video: str | Path,
    sizes: Sequence[int],
    interleave: int,
    rounds: int | None,
    on_turn: Callable[[], object],
    **options: Unpack[EncoderOptions],
) -> ModelResult:
    """Time our backend against eager PyTorch on the same device: in FP32 on a CPU, and else in FP16."""
    bundle, threads = Bundle(options.pop("bundle", None)), check_threads(options.get("threads"))
    for warning in bundle.warnings:
        logger.warning(warning)
    manifest, vision = bundle.manifest, bundle.manifest.vision
    with VideoReader(
        video, VideoOptions(), size=vision.image_size, motion_grid=None, threads=threads
    ) as reader:
        pictures = [sample.pixels for sample in islice(reader, _PICTURES)]
    torch.set_num_threads(threads)
    options |= {"threads": threads, "batch_size": max(sizes or _GPU_BATCH_SIZES)}
    ours = open_backend(bundle, **validated(BackendOptions, options))
    on_gpu = uses_gpu(ours.name)
    sizes = sizes or (_GPU_BATCH_SIZES if on_gpu else _CPU_BATCH_SIZES)
    rounds = rounds or (30 if on_gpu else 5)
    speeds, skipped = list[Speed](), list[int]()
    with ExitStack() as cleanup:
        calls = {ours: cleanup.enter_context(batch_calls(ours, vision))}
        rivals = open_rivals(bundle, max(sizes), (options.get("device") or 0) if on_gpu else None)
        calls |= {rival: cleanup.enter_context(batch_calls(rival, vision)) for rival in rivals}
        for size in sizes:
            count = frames_per_round(size, interleave)
            contenders: dict[tuple[str, Backend], Calls] = {}
            for model, p_frames, backends in ((FULL, 0, rivals), (RESIDUAL, interleave, rivals[-1:])):
                frames = plan_frames(pictures, count, vision, kept=manifest.kept_patches, interleave=p_frames)
                for backend in (*backends, ours):
                    contenders[model, backend] = calls[backend](frames, size)
            timings = {}
            with skipped_without_memory(size, skipped):
                timings = time_in_turns(contenders, rounds=rounds, on_turn=on_turn)
            speeds += [
                Speed(
                    model=model,
                    backend=backend.name,
                    precision=backend.precision,
                    batch_size=size,
                    frames_per_second=count / timing.round_seconds,
                    p50_ms=1000 * timing.call_seconds(50),
                    p99_ms=1000 * timing.call_seconds(99),
                    speed_up=timing.speed_up_over(timings[FULL, rivals[0]]),
                )
                for (model, backend), timing in timings.items()
            ]
    if not speeds:
        raise BackendError(
            "No batch size fits in memory.", f"Use a smaller {mention('batch_size')} or backbone."
        )
    return ModelResult(manifest.source, manifest.p_encoder, interleave, threads, rounds, speeds, skipped)


def open_rivals(bundle: Bundle, batch_size: int, device: int | None) -> list[Backend]:
    """SigLIP's own library, for a SigLIP, and then our eager module. With no `device`, on the CPU."""
    gpu = None if device is None else f"cuda:{device}"
    if gpu and not torch.cuda.is_available():
        raise BackendError("This torch cannot use the GPU, so there is no rival.", "Install one with CUDA.")
    vit = rebuild_vision(bundle).half().to(gpu) if gpu else rebuild_vision(bundle)
    kinds = [TransformersBackend, EagerBackend] if vit.config.pooling == "attention" else [EagerBackend]
    return [kind(vit, precision="fp16" if gpu else "fp32", batch_size=batch_size) for kind in kinds]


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


class TransformersBackend(EagerBackend):
    """Runs only the full pass, with the shape, device and dtype of its ViT."""

    name = "transformers"

    def __init__(self, vit: ViT, *, precision: str, batch_size: int) -> None:
        super().__init__(vit, precision=precision, batch_size=batch_size)
        self._tower = siglip_tower(vit.config).to(vit.device, vit.patch_positions.dtype)

    def _full_pass(self, pixels: torch.Tensor) -> torch.Tensor:
        scaled = pixels.permute(0, 3, 1, 2).to(self._vit.patch_positions.dtype) / 127.5 - 1
        return torch.nn.functional.normalize(self._tower(scaled).pooler_output.float())


def plot_speed(result: ModelResult, path: Path) -> None:
    curves: dict[tuple[str, str], list[Speed]] = defaultdict(list)
    for speed in result.results:
        curves[speed.model, speed.backend].append(speed)
    with saved_figure(path, 9, 3.6) as figure:
        latency, rate = figure.subplots(1, 2)
        for (model, backend), points in curves.items():
            sizes = [point.batch_size for point in points]
            style = "o" + ("--" if backend == "eager" else "-") + ("C7" if model == FULL else "C0")
            label = f"{model}, {backend} {points[0].precision}"
            latency.plot(sizes, [point.p50_ms for point in points], style, label=label)
            rate.plot(sizes, [point.frames_per_second for point in points], style)
        for axes, name in ((latency, "milliseconds a batch (median)"), (rate, "frames a second")):
            axes.set(xscale="log", xlabel="batch size, in output frames", ylabel=name, ylim=(0, None))
            axes.set_xticks(sizes, [str(size) for size in sizes])
            axes.minorticks_off()
        latency.legend(frameon=False)
        figure.suptitle(result.title)
