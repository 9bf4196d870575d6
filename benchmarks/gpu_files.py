"""From file to features on a GPU and all the cores, with and without NVDEC, against PyAV and PyTorch in FP16.

The rival has a decoding process for each core, and runs the full ViT eagerly. Run it from the checkout:
python -m benchmarks.gpu_files --bundle BUNDLE VIDEO...
"""

import argparse
import logging
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, as_completed
from contextlib import ExitStack
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rvit_deploy import Encoder
from rvit_deploy.backends import Backend, Gpu, find_gpu
from rvit_deploy.backends.choice import BACKENDS
from rvit_deploy.bundle import Bundle
from rvit_deploy.checks.plain_loop import centre_square, sampled_pictures
from rvit_deploy.checks.timing import time_in_turns
from rvit_deploy.errors import RvitError, VideoError
from rvit_deploy.options import SourceOptions
from rvit_deploy.utils import Pixels, usable_cores

FPS, BATCH_SIZE = 3, 64
TARGET = 4
RIVAL = "PyAV + PyTorch"
OURS: dict[str, SourceOptions] = {
    "ours": {},
    "ours, NVDEC": {"decoder": "nvdec"},
    "ours, the paper's schedule": {"interleave": 2, "keep": "change"},
}


class Work(NamedTuple):
    rows: int
    cpu_seconds: float


def decode(path: Path, side: int) -> tuple[Pixels, float]:
    """The rival's worker. It converts and resizes the sampled frames alone, and also gives its CPU time."""
    began = time.process_time()
    pictures = [centre_square(picture, side) for _, picture in sampled_pictures(path, fps=FPS, threads=1)]
    return np.stack(pictures), time.process_time() - began


def open_rival(bundle: Bundle, gpu: Gpu | None) -> Backend:
    # Imported here, or each of the rival's workers would load torch.
    from rvit_deploy.backends.torch import executor
    from rvit_deploy.backends.torch.eager import EagerBackend
    from rvit_deploy.model.rebuild import rebuild_vision, to_precision

    vit = rebuild_vision(bundle)
    if gpu:
        executor.check_torch(gpu)
        vit = to_precision(vit, "fp16").half().to(executor.torch_device(gpu))
    return EagerBackend(vit, precision="fp16" if gpu else "fp32", batch_size=BATCH_SIZE)


def run_rival(model: Backend, workers: Executor, videos: Sequence[Path], side: int) -> Work:
    rows, cpu_seconds = 0, -time.process_time()
    waiting: list[Pixels] = []
    for count, done in enumerate(as_completed(workers.submit(decode, each, side) for each in videos), 1):
        pictures, seconds = done.result()
        waiting.extend(pictures)
        cpu_seconds += seconds
        while len(waiting) >= (1 if count == len(videos) else BATCH_SIZE):
            rows += len(model.submit("I", {"pixels": waiting[:BATCH_SIZE]}, []).result())
            del waiting[:BATCH_SIZE]
    return Work(rows, cpu_seconds + time.process_time())


def run_ours(encoder: Encoder, videos: Sequence[Path], options: SourceOptions) -> Work:
    rows, began = 0, time.process_time()
    for result in encoder.encode_many(videos, **options):
        if result.features is None:
            raise result.error or VideoError("It gave no features.")
        rows += len(result.features)
    return Work(rows, time.process_time() - began)


def measure(arguments: argparse.Namespace, cleanup: ExitStack) -> None:
    bundle, cores = Bundle(arguments.bundle), arguments.threads
    gpu = None if arguments.backend == "cpu" else find_gpu(arguments.device)
    # Two files a worker, so that the rival's are all busy. Each file is listed equally often.
    videos = arguments.videos * -(-2 * cores // len(arguments.videos))
    options = {"backend": arguments.backend, "threads": cores, "device": gpu.index if gpu else None}
    encoder = cleanup.enter_context(Encoder(bundle.path, **options))
    settings = encoder.encode(videos[0], end=1).metadata["settings"]
    workers = cleanup.enter_context(ProcessPoolExecutor(cores, get_context("spawn")))
    print(f"{gpu or 'No GPU: a rehearsal'}, {cores} cores, {len(videos)} files, {FPS} frames a second")
    print(f"{bundle.path}: {settings['backend']}, {settings['precision']}, {settings['schedule']} schedule")

    runs: dict[str, Callable[[], Work]] = {}
    for name, choices in OURS.items():
        try:
            run_ours(encoder, videos[:1], {**choices, "end": 1})
            runs[name] = partial(run_ours, encoder, videos, {**choices, "fps": FPS})
        except VideoError as error:
            print(f"Left out: {name}. {error}")
    side = bundle.manifest.vision.image_size
    runs = {RIVAL: partial(run_rival, open_rival(bundle, gpu), workers, videos, side)} | runs
    work: dict[str, list[Work]] = {name: [] for name in runs}

    def turn(name: str) -> None:
        work[name].append(runs[name]())

    timings = time_in_turns({name: [partial(turn, name)] for name in runs}, rounds=arguments.rounds)
    print("\n| Contender | Rows | Rows/s | Cores busy | Speed-up |\n|---|---|---|---|---|")
    for name, timing in timings.items():
        rows, seconds = work[name][-1].rows, timing.round_seconds
        busy = np.median([each.cpu_seconds for each in work[name][1:]]) / seconds
        speed_up = timing.speed_up_over(timings[RIVAL])
        print(f"| {name} | {rows} | {rows / seconds:.0f} | {busy:.1f} of {cores} | {speed_up:.2f}x |")
    print(f"\nThe target is {TARGET}x. Where nearly all cores are busy, the host is the limit, not the GPU.")


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", nargs="+", type=Path)
    parser.add_argument("--bundle", type=Path, help="default: $RVIT_BUNDLE, or the only one in engines/")
    parser.add_argument("--backend", choices=BACKENDS, default="auto", help="cpu rehearses with no GPU")
    parser.add_argument("--device", type=int, default=0)
    parser.add_argument("--threads", type=int, default=usable_cores(), help="ours, and the rival's workers")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args(words)
    if min(arguments.rounds, arguments.threads) < 1:
        parser.error("--rounds and --threads must be 1 or more")
    logging.basicConfig(format="%(levelname)s: %(message)s")
    try:
        with ExitStack() as cleanup:
            measure(arguments, cleanup)
    except RvitError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
