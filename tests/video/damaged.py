"""Encodes seeded cuts and overwrites of a folder's videos, and prints a line of JSON for each.

    python -m tests.video.damaged BUNDLE FOLDER CASES

A program of its own, so that a crash, a hang or a runaway allocation ends only this.
"""

import json
import resource
import signal
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import av
import numpy as np

from rvit_deploy import Encoder
from rvit_deploy.errors import VideoError
from rvit_deploy.video.decode import runs

CASE_CPU_SECONDS = 20
CASE_SECONDS = 120
MEMORY_BYTES = 2 << 30


def spoil(data, generator):
    at, length = generator.integers(len(data)), generator.choice([1, 8, 64, 512])
    how = generator.choice(["cut", "noise", "zeros"])
    if how == "cut":
        return data[:at]
    patch = generator.bytes(length) if how == "noise" else bytes(int(length))
    return (data[:at] + patch + data[at + length :])[: len(data)]


def complaints(path):
    """What FFmpeg raises, flags or logs as an error in a plain decode on one thread, and its frames."""
    found, frames = [], 0
    level = av.logging.get_level()
    av.logging.set_level(av.logging.ERROR)
    with (
        av.logging.Capture(local=False) as lines,
        suppress(av.FFmpegError, IndexError),
        path.open("rb") as file,
        av.open(file, metadata_errors="ignore") as container,
    ):
        stream = container.streams.video[0]
        if stream.codec_context:
            stream.codec_context.thread_count = 1
        for packet in container.demux(stream):
            try:
                for frame in packet.decode():
                    frames += 1
                    found += ["corrupt frame"] * frame.is_corrupt
            except av.FFmpegError as error:
                found.append(error.strerror)
    av.logging.set_level(level)
    return found + [text for _, _, text in lines], frames


def damage_warnings(features):
    return [text for text in features.metadata["warnings"] if "damaged" in text]


def main(bundle, folder, cases):
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    originals = sorted(Path(folder).iterdir())
    encoders = [Encoder(bundle, backend="cpu", threads=threads) for threads in (1, 2)]
    with encoders[0], encoders[1], TemporaryDirectory() as scratch:
        for seed in range(int(cases)):
            signal.alarm(CASE_SECONDS)
            signal.setitimer(signal.ITIMER_PROF, CASE_CPU_SECONDS)
            generator, original = np.random.default_rng(seed), originals[seed % len(originals)]
            path = Path(scratch) / original.name
            path.write_bytes(spoil(original.read_bytes(), generator))
            case = {"seed": seed, "name": original.name}
            try:
                encoder = encoders[generator.integers(2)]
                keep = ["motion", "change"][generator.integers(2)]
                features = encoder.encode(path, keep=keep)
                case["seconds"] = features.metadata["duration_seconds"]
                if not damage_warnings(features):
                    # Damage may go unseen only in frames that were skipped, and that changed no row.
                    with mock.patch.object(runs, "CODECS", ()):
                        full = encoder.encode(path, keep=keep)
                    if np.allclose(features.features, full.features, atol=1e-4):
                        features = full
                case["warnings"] = damage_warnings(features)
            except VideoError as error:
                case["error"] = str(error)
            case["complaints"], case["frames"] = complaints(path)
            print(json.dumps(case), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
