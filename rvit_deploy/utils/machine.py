"""What this process may use: cores and memory, which a container limits, and optional packages."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path, PurePosixPath

from rvit_deploy.errors import RvitError


def usable_cores(root: Path = Path("/")) -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = _cgroup_numbers(root, "cpu", ("cpu.cfs_quota_us", "cpu.cfs_period_us"), ("cpu.max",))
    return min([allowed, *(math.ceil(numbers[0] / numbers[-1]) for numbers in quotas)])


@cache
def usable_memory_bytes(root: Path = Path("/")) -> int:
    # Windows has no sysconf, and is taken to have 8 GB.
    fitted = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 8 << 30
    limits = _cgroup_numbers(root, "memory", ("memory.limit_in_bytes",), ("memory.max",))
    return min([fitted, *(numbers[0] for numbers in limits)])


def _cgroup_numbers(
    root: Path, controller: str, version_1_files: tuple[str, ...], version_2_files: tuple[str, ...]
) -> Iterator[list[int]]:
    """The numbers in these files, for each control group with a limit, from this process's up to the top."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        files = version_1_files if controllers else version_2_files
        path = PurePosixPath(group.lstrip("/"))
        for ancestor in (path, *path.parents):
            folder = root / "sys/fs/cgroup" / (controller if controllers else "") / ancestor
            with suppress(OSError, ValueError):  # no such file, or a limit of "max"
                numbers = [int(word) for file in files for word in (folder / file).read_text().split()]
                if numbers and min(numbers) > 0:
                    yield numbers


def require_extra(extra: str, *modules: str) -> None:
    """Raise unless all of `modules`, which the extra brings, can be imported."""
    missing = [module for module in modules if find_spec(module) is None]
    if missing:
        # pip takes the copy that is installed, from a wheel or a checkout, and adds what its extra needs.
        raise RvitError(f"This needs {', '.join(missing)}.", f'Run: pip install "rvit-deploy[{extra}]"')


def require_export() -> None:
    require_extra("export", "torch", "open_clip", "onnx", "onnxscript", "safetensors", "gdown")
