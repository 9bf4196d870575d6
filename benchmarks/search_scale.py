"""Time and peak memory of `rvit-deploy search` on generated features, beside the time to read the files.

python benchmarks/search_scale.py --bundle BUNDLE [--hours 100,1000] [--video-minutes 30] [--format parquet]

The features take the bundle's size: 512 for B/32, whose weights may be random. The scratch folder must be on
a disk, and not on a tmpfs. A first size of one file (--hours 0.5,100,1000) shows what starting costs.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import numpy as np

from rvit_deploy import Encoder, Features, Query
from rvit_deploy.cli._options import PATH, option_flags
from rvit_deploy.cli._program import run
from rvit_deploy.options import EncoderOptions
from rvit_deploy.video import describe_source_file

FPS = 3
TEXT = "a person reads a book"
PLANTED_ROWS = 30
# Started from a small process, since a child's peak memory begins at its parent's.
MEASURE = """
import resource, subprocess, sys
code = subprocess.call(sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(code)
"""


def write_video(path: Path, pool: np.ndarray, rows: int, query: Query, *, planted: bool) -> None:
    """Rows are drawn from a pool of random ones. A planted video shows the query in its middle."""
    vectors = pool[np.random.default_rng(list(path.name.encode())).integers(len(pool), size=rows)]
    if planted:
        vectors[rows // 2 : rows // 2 + PLANTED_ROWS] = (
            query.calibration.direction if query.calibration else query.vector
        )
    metadata = {"format_version": 1, "fingerprint": query.fingerprint, "source": path.stem}
    # Search looks for each video, to warn if it has changed. Hidden, these stand-ins are not searched.
    video = path.parent / ".videos" / path.stem
    video.parent.mkdir(exist_ok=True)
    video.touch()
    metadata["source_file"] = describe_source_file(video)
    features = Features(
        features=vectors,
        times_seconds=np.arange(rows) / FPS,
        kinds=np.resize(["I", "P", "P"], rows),
        metadata=metadata | {"settings": {"fps": FPS}},
    )
    features.save(path)


def leave_cache(paths: list[Path]) -> None:
    """So that every size is read from the disk, and not only those that outgrow the memory."""
    for path in paths:
        with path.open("rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def time_reading(paths: list[Path]) -> float:
    leave_cache(paths)
    buffer, began = bytearray(2 << 20), time.perf_counter()
    for path in paths:
        with path.open("rb", buffering=0) as stream:
            while stream.readinto(buffer):
                pass
    return time.perf_counter() - began


def time_search(paths: list[Path], planted: set[str], bundle: Path | None) -> tuple[float, float]:
    """Seconds and megabytes of the whole command, with its start and its text tower."""
    leave_cache(paths)
    search = ["search", str(paths[0].parent), "--query", TEXT, "--backend", "cpu", "--json"]
    search += ["--top", str(len(planted)), *(["--bundle", str(bundle)] if bundle else [])]
    began = time.perf_counter()
    command = [sys.executable, "-c", MEASURE, sys.executable, "-m", "rvit_deploy", *search]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, process_group=0) as process:
        try:
            output = process.communicate()[0]
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    seconds = time.perf_counter() - began
    if process.returncode:
        raise click.ClickException(f"The search ended with exit code {process.returncode}.")
    moments, _, kilobytes = output.strip().rpartition("\n")
    if (found := {moment["video"] for moment in json.loads(moments)}) != planted:
        raise click.ClickException(f"The best moments are in {found}, and were planted in {planted}.")
    return seconds, int(kilobytes) * 1024 / 1e6


@click.command(help=__doc__)
@option_flags(EncoderOptions, "bundle")
@click.option("--hours", default="100,1000", help="The sizes of the library.")
@click.option("--video-minutes", type=click.FloatRange(1), default=30.0)
@click.option("--format", "file_format", type=click.Choice(["npz", "parquet"]), default="npz")
@click.option(
    "--scratch", type=PATH, help="Where the features lie meanwhile.  [default: the temporary folder]"
)
def main(
    bundle: Path | None, hours: str, video_minutes: float, file_format: str, scratch: Path | None
) -> None:
    with Encoder(bundle, backend="cpu") as encoder:
        query = encoder.encode_text(TEXT)[0]
    pool = np.random.default_rng(0).standard_normal((1 << 14, len(query.vector)), np.float32)
    pool /= np.linalg.norm(pool, axis=1, keepdims=True)
    rows = round(video_minutes * 60 * FPS)
    counts = sorted(max(round(float(size) * 60 / video_minutes), 1) for size in hours.split(","))
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        if (needed := counts[-1] * rows * pool[0].nbytes * 1.02) > shutil.disk_usage(folder).free:
            raise click.ClickException(f"It needs {needed / 1e9:.0f} GB. Lower --hours, or give --scratch.")
        click.echo(f"{file_format}, {pool.shape[1]} dimensions, {FPS} frames a second, read from the disk\n")
        click.echo(
            "| Hours | Files | Size | Just reading | Search | Peak memory |\n|---|---|---|---|---|---|"
        )
        paths: list[Path] = []
        planted: set[str] = set()
        for count in counts:
            while len(paths) < count:
                paths.append(Path(folder, f"{len(paths):07}.mp4.{file_format}"))
                # In the first file and the last, so that a search which stops early is found out.
                if len(paths) in (1, count):
                    planted.add(paths[-1].stem)
                write_video(paths[-1], pool, rows, query, planted=paths[-1].stem in planted)
            gigabytes = sum(path.stat().st_size for path in paths) / 1e9
            reading, (searching, megabytes) = time_reading(paths), time_search(paths, planted, bundle)
            click.echo(
                f"| {count * video_minutes / 60:,g} | {count:,} | {gigabytes:.1f} GB | {reading:.1f} s "
                f"| {searching:.1f} s | {megabytes:.0f} MB |"
            )


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # unwinds, so the features go
    run(main)
