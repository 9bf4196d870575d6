"""Encodes videos with a device that takes no time, and prints the rows and the seconds as JSON.

    python benchmarks/null_device.py MODE CORES REPEATS VIDEO...

host.py runs it. It uses nothing that release 0.1 lacks, so PYTHONPATH can name a checkout of that.
Under MODE `batches` the device takes about an H100's time for L/14, and every video is open at once.
"""

import ctypes
import json
import os
import sys
import time
import zipfile
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import av
import numpy as np

from rvit_deploy import Encoder

MODES: dict[str, tuple[str, dict[str, Any]]] = {
    "default": ("cached", {"quality": 0.98}),
    "change": ("cached", {"keep": "change", "interleave": 2}),
    "no P-frames": ("cached", {"interleave": 0}),
    "motion": ("residual", {"keep": "motion", "interleave": 2}),
}
BARE, BATCHES = "bare decode", "batches"
SECONDS_A_BATCH, SECONDS_A_FRAME = 0.0015, 0.003
FPS, SIZE, FEATURE_SIZE = 3, 224, 512


class NullBackend:
    name, precision, batch_size = "null", "fp32", 64

    def submit(self, step: str, inputs: dict[str, list[Any]], slots: list[int]) -> Future[Any]:
        done = Future[Any]()
        done.set_result(np.full((len(next(iter(inputs.values()))), FEATURE_SIZE), FEATURE_SIZE**-0.5, "f4"))
        return done

    def release(self, slot: int) -> None:
        pass

    def close(self) -> None:
        pass


class TimedBackend(NullBackend):
    """Its features follow the pixels, so that the schedule asks for about as many passes as with a model."""

    def __init__(self) -> None:
        self.sizes: list[int] = []

    def submit(self, step: str, inputs: dict[str, list[Any]], slots: list[int]) -> Future[Any]:
        self.sizes.append(len(inputs["pixels"]))
        time.sleep(SECONDS_A_BATCH + SECONDS_A_FRAME * self.sizes[-1])
        rows = np.stack([each[::14, ::14, :2].ravel() for each in inputs["pixels"]]).astype("f4") - 64.5
        done = Future[Any]()
        done.set_result(rows / np.linalg.norm(rows, axis=1, keepdims=True))
        return done


def null_encoder(p_encoder: str, folder: Path, backend: NullBackend) -> Encoder:
    """On a sample bundle whose manifest is given the shape of CLIP B/16. Its graphs are never read."""
    with zipfile.ZipFile(Path(__file__).parents[1] / f"tests/samples/bundle-v1-{p_encoder}.zip") as archive:
        archive.extractall(folder)
    path = next(folder.rglob("manifest.json"))
    manifest = json.loads(path.read_text())
    manifest["vision"] |= {"image_size": SIZE, "patch_size": 16}
    manifest["quality"] = {"scale": 0.07, "precision_errors": {}}
    path.write_text(json.dumps(manifest | {"drop": 0.85, "kept_patches": 29}))
    with mock.patch("rvit_deploy.encoder.open_backend", return_value=backend):
        return Encoder(path.parent)


def bare_decode(path: str) -> None:
    with av.open(path) as container:
        container.streams.video[0].codec_context.thread_count = 1
        for _ in container.decode(video=0):
            pass


def measured(encoder: Encoder, mode: str, videos: list[str]) -> int:
    if mode == BARE:
        for path in videos:
            bare_decode(path)
        return 0
    if mode == BATCHES:
        with ThreadPoolExecutor(len(videos)) as pool:
            return sum(pool.map(lambda path: len(encoder.encode(path, quality=0.98)), videos))
    results = encoder.encode_many(videos, fps=FPS, **MODES[mode][1])
    rows = 0
    for result in results:
        assert result.features, result.error
        rows += len(result.features)
    return rows


def clocks() -> np.ndarray:
    """The seconds on the wall, of CPU, and of CPU without Python's lock, if lock_time.c is loaded."""
    released = 0
    with suppress(ValueError):
        released = ctypes.c_longlong.in_dll(ctypes.CDLL(None), "released_nanoseconds").value
    return np.array([time.perf_counter(), time.process_time(), released / 1e9])


def time_planning() -> list[float]:
    """Gives a list of the times for which schedules hold the lock."""
    spent: list[float] = []
    if not (released := getattr(ctypes.CDLL(None), "thread_released_nanoseconds", None)):
        return spent
    released.restype = ctypes.c_longlong

    def count(owner: type, name: str) -> None:
        method = getattr(owner, name)

        def counted(*arguments: Any, **keywords: Any) -> Any:
            began = time.thread_time() - released() / 1e9
            result = method(*arguments, **keywords)
            spent.append(time.thread_time() - released() / 1e9 - began)
            return result

        setattr(owner, name, counted)

    for name in ("add", "finish"):
        count(import_module("rvit_deploy.runtime.row_collector").RowCollector, name)
    return spent


def main(mode: str, cores: str, repeats: str, *videos: str) -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(cores)])
    p_encoder, options = MODES.get(mode, MODES["default"])
    backend = TimedBackend() if mode == BATCHES else NullBackend()
    with TemporaryDirectory() as folder, null_encoder(p_encoder, Path(folder), backend) as encoder:
        encoder.encode(videos[0], end=0.1, **options)  # loads the libraries
        planning = time_planning()
        began = clocks()
        rows = measured(encoder, mode, list(videos) * int(repeats))
        seconds, cpu, released = clocks() - began
    figures = {"rows": rows, "seconds": seconds, "cpu_seconds": cpu, "released_seconds": released}
    figures["planning_seconds"] = sum(planning)
    if isinstance(backend, TimedBackend):
        figures["mean_batch"] = np.mean(backend.sizes[1:])
    print(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
