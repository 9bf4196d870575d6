"""Encodes many files, and a long one, and prints what the process holds after each as JSON.

    python -m tests.video.leaks BUNDLE FILES FRAMES

A program of its own, so that other tests' threads and memory do not count. For Linux.
"""

import json
import logging
import re
import sys
import time
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

from rvit_deploy import Encoder
from tests.video.clips import numbered, write


def held():
    status = Path("/proc/self/status").read_text()
    now, peak = (int(re.search(rf"{name}:\s*(\d+)", status)[1]) / 1024 for name in ("VmRSS", "VmHWM"))
    threads, handles = (len(list(Path("/proc/self", name).iterdir())) for name in ("task", "fd"))
    return {"mb": now, "peak_mb": peak, "threads": threads, "handles": handles, "cpu": time.process_time()}


def mixed_files(folder):
    frames = numbered(12, 320, 240)
    good = [write(folder / name, frames) for name in ("h264.mp4", "h264.ts", "vp9.webm", "mpeg4.avi")]
    data = write(folder / "whole.mkv", frames).read_bytes()
    for name, content in {"cut.mkv": data[:-900], "empty.mp4": b"", "noise.mp4": data[::-1]}.items():
        (folder / name).write_bytes(content)
    # These fail while their decoder runs.
    write(folder / "gap.mkv", frames[:4], "vp9.webm", times=[0, 1, 90_000, 90_001])
    bad = ["cut.mkv", "empty.mp4", "noise.mp4", "gap.mkv", "absent.mp4", "."]
    return good + [folder / name for name in bad]


def main(bundle, files, frames):
    logging.disable()
    report, errors = {}, []
    with TemporaryDirectory() as scratch, Encoder(bundle, backend="cpu", threads=2) as encoder:
        folder = Path(scratch)
        once = write(folder / "short.h264", numbered(int(frames), 320, 240))
        (folder / "long.h264").write_bytes(once.read_bytes() * 10)
        sources = mixed_files(folder)
        Path("/proc/self/clear_refs").write_text("5")  # starts the peak afresh
        for name, path in (("warm", once), ("short", once), ("long", folder / "long.h264")):
            report[f"{name}_rows"] = len(encoder.encode(path).features)
            report[name] = held()
        for name, count in (("few", 50), ("many", int(files))):
            results = encoder.encode_many(islice(cycle(sources), count), strict=True)
            errors += [result.error for result in results if result.error]  # kept, as a report would
            report[name] = held()
    print(json.dumps(report | {"errors": len(errors)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
