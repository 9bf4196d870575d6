"""The model alone on a CPU, N=2, against its own library in eager FP32 at its best batch size.

python benchmarks/model_speed.py BUNDLE...    (of one size; BUNDLE:int8 picks a precision)
"""

from contextlib import ExitStack
from functools import partial
from itertools import islice

import click
import torch
from multiply_adds import multiply_adds
from rival import Rival

from rvit_deploy.backends import open_backend
from rvit_deploy.bundle import Bundle
from rvit_deploy.checks.timing import Calls, batch_calls, frames_per_round, plan_frames, time_in_turns
from rvit_deploy.cli import run
from rvit_deploy.utils import SAMPLE_VIDEO, usable_cores
from rvit_deploy.video import VideoOptions, VideoReader

_CEILING_SIDE = 2048


@click.command(help=__doc__)
@click.argument("paths", nargs=-1, required=True)
@click.option("--rival-batch", "rival_sizes", type=int, multiple=True, default=[1, 2, 4, 8, 16, 32])
@click.option("--batch-size", type=int, help="Ours.  [default: the backend's own]")
@click.option("--rounds", default=5)
def main(paths: tuple[str, ...], rival_sizes: tuple[int, ...], batch_size: int | None, rounds: int) -> None:
    bundles, threads = [Bundle(path.removesuffix(":int8")) for path in paths], usable_cores()
    torch.set_num_threads(threads)
    side = bundles[0].manifest.vision.image_size
    with VideoReader(SAMPLE_VIDEO, VideoOptions(), size=side, motion_grid=None, threads=threads) as video:
        pictures = [sample.pixels for sample in islice(video, 48)]

    rival = Rival(bundles[0].manifest)
    calls = {size: [partial(rival.encode, torch.randn(size, 3, side, side))] for size in rival_sizes}
    calls[min(calls)][0]()
    rates = {size: size / t.round_seconds for size, t in time_in_turns(calls, rounds=2, warm_up=0).items()}
    best = max(rates, key=lambda size: rates[size])
    print(
        f"{rival.name}, frames a second by batch size:",
        {size: round(rate, 2) for size, rate in rates.items()},
    )

    with ExitStack() as cleanup:
        repeats = max(1, 8 // best)
        contenders: dict[str, Calls] = {rival.name: calls[best] * repeats}
        counts, work = {rival.name: best * repeats}, {}
        for path, bundle in zip(paths, bundles, strict=True):
            manifest = bundle.manifest
            precision = "int8" if path.endswith(":int8") else "fp32"
            backend = open_backend(
                bundle, backend="cpu", precision=precision, batch_size=batch_size, threads=threads
            )
            name = f"{path} ({manifest.p_encoder})"
            counts[name] = frames_per_round(backend.batch_size, 2)
            i_work, p_work = multiply_adds(manifest.vision, manifest.kept_patches, as_paper=False)
            work[name] = (i_work + 2 * p_work) / 3
            frames = plan_frames(
                pictures, counts[name], manifest.vision, kept=manifest.kept_patches, interleave=2
            )
            split = cleanup.enter_context(batch_calls(backend, manifest.vision))
            contenders[name] = split(frames, backend.batch_size)
        square = torch.randn(_CEILING_SIDE, _CEILING_SIDE)
        timings = time_in_turns(
            contenders | {"ceiling": [partial(torch.mm, square, square)] * 3}, rounds=rounds
        )
    ceiling = _CEILING_SIDE**3 / min(min(calls) for calls in timings.pop("ceiling").rounds)
    print(f"The fastest FP32 matrix product: {ceiling / 1e9:.1f} billion multiply-adds a second")
    for name, timing in timings.items():
        ratio = timing.speed_up_over(timings[rival.name]) * counts[name] / counts[rival.name]
        print(f"{name}: {counts[name] / timing.round_seconds:.2f} frames a second, {ratio:.2f}x", end="")
        print(
            f", {work[name] * counts[name] / timing.round_seconds / ceiling:.0%} of that"
            if name in work
            else ""
        )


if __name__ == "__main__":
    run(main)
