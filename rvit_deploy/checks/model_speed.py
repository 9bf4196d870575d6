"""{full ViT, ResidualViT} x {eager PyTorch, our backend}, on the same frames. It needs torch."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rvit_deploy.backends import Backend, Step, uses_gpu
from rvit_deploy.backends.torch.eager import EagerBackend
from rvit_deploy.bundle import Bundle, VisionConfig
from rvit_deploy.checks.timing import frames_per_round, plan_frames, split_into_calls, time_in_turns
from rvit_deploy.model.rebuild import rebuild_vision
from rvit_deploy.plots.figure import saved_figure
from rvit_deploy.runtime import Batcher
from rvit_deploy.utils import Array, Floats, Pixels, require_extra

FULL, RESIDUAL = "full ViT", "ResidualViT"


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


def measure_model(
    bundle: Bundle,
    backend: Backend,
    pictures: Sequence[Pixels],
    *,
    batch_sizes: Sequence[int],
    interleave: int,
    rounds: int,
    device: int = 0,
    on_turn: Callable[[], object] = bool,
) -> list[Speed]:
    """Time `backend` against eager PyTorch on the same device (FP32 on a CPU, else FP16), and close it."""
    manifest, speeds = bundle.manifest, []
    in_order = manifest.p_encoder == "cached"
    with ExitStack() as cleanup:
        ours = cleanup.enter_context(closing(Batcher(backend, in_order=in_order)))
        vit, precision = rebuild_vision(bundle), "fp32"
        if uses_gpu(backend.name):
            vit, precision = vit.half().to(f"cuda:{device}"), "fp16"
        eager = EagerBackend(vit, precision=precision, batch_size=max(batch_sizes))
        runners: list[tuple[Backend, Batcher]] = [
            (eager, cleanup.enter_context(closing(Batcher(eager, in_order=in_order)))),
            (backend, ours),
        ]
        entries = [
            (model, n, *runner) for model, n in ((FULL, 0), (RESIDUAL, interleave)) for runner in runners
        ]
        if open_rival := LIBRARY_RIVALS.get(manifest.vision.pooling):
            rival = open_rival(
                manifest.vision, like=vit.patch_positions, precision=precision, batch_size=max(batch_sizes)
            )
            entries.insert(
                0, (FULL, 0, rival, cleanup.enter_context(closing(Batcher(rival, in_order=False))))
            )
        lanes = {
            batcher: cleanup.enter_context(batcher.lane()) for batcher in {entry[3] for entry in entries}
        }
        for size in batch_sizes:
            count = frames_per_round(size, interleave)
            contenders = {}
            for model, n, each, batcher in entries:
                frames = plan_frames(
                    pictures, count, manifest.vision, kept=manifest.kept_patches, interleave=n
                )
                contenders[model, each.name, each.precision] = split_into_calls(
                    batcher, lanes[batcher], frames, size
                )
            timings = time_in_turns(contenders, rounds=rounds, on_turn=on_turn)
            speeds += [
                Speed(
                    model=model,
                    backend=name,
                    precision=used,
                    batch_size=size,
                    frames_per_second=count / timing.round_seconds,
                    p50_ms=1000 * timing.call_seconds(50),
                    p99_ms=1000 * timing.call_seconds(99),
                    speed_up=timing.speed_up_over(next(iter(timings.values()))),
                )
                for (model, name, used), timing in timings.items()
            ]
    return speeds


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


def plot_speed(speeds: list[Speed], title: str, path: Path) -> None:
    curves: dict[tuple[str, str], list[Speed]] = defaultdict(list)
    for speed in speeds:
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
        figure.suptitle(title)
