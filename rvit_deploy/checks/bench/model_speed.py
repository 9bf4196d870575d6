"""{full ViT, ResidualViT} x {eager PyTorch, our backend}, on the same frames. It needs torch."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass

from rvit_deploy.backends import Backend, uses_gpu
from rvit_deploy.backends.torch.eager import EagerBackend
from rvit_deploy.bundle import Bundle
from rvit_deploy.checks.bench.contenders import frames_per_round, plan_frames, split_into_calls
from rvit_deploy.checks.bench.rivals import LIBRARY_RIVALS
from rvit_deploy.checks.bench.timing import time_in_turns
from rvit_deploy.model.rebuild import rebuild_vision
from rvit_deploy.runtime import Batcher
from rvit_deploy.utils import Pixels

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
