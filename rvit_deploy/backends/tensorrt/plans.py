"""The files of plans and caches, and whether a plan is ready, missing, stale or damaged.

A plan's name says all that it depends on, and ends in the checksum of its own bytes. So it needs no file
beside it, one rename publishes it, and NVIDIA's tools open it as it is.
"""

import hashlib
import os
import re
import shlex
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self, TypeAlias

from rvit_deploy.backends.cuda.probe import Gpu
from rvit_deploy.backends.tensorrt.bindings import TensorRt
from rvit_deploy.bundle import Bundle, Role, describe_file
from rvit_deploy.errors import BackendError, OptionError, mention
from rvit_deploy.utils import staged_file

EngineCache: TypeAlias = str | os.PathLike[str] | None

MAX_BATCH_SIZE = 64
# A plan's first optimisation profile takes every batch. A second, if it has one, is for those up to this.
SMALL_BATCH_SIZE = 8
# What TensorRT-RTX builds for when it is given no GPU: all that it supports from Ampere on.
PORTABLE = "sm80up"
LOCK = ".build.lock"
_DIGITS = 12
# Marks an FP16 plan whose matrix products sum in FP32, with TF32 off. One without it is stale.
_FP32_SUMS = "_sum32"
_NAME = re.compile(r"(\w+)\.(\w+)\.(sm\w+)\.(.+)\.b([1-9]\d*)\.([0-9a-f]{12})\.([0-9a-f]{12})\.plan")


@dataclass(frozen=True)
class PlanName:
    role: str
    precision: str  # the graph's own, which is fp32 for one that could not be FP16, and how it sums
    architecture: str  # with the GPU's model, except for TensorRT-RTX
    library: str
    max_batch_size: int  # the optimisation profiles follow from it
    graph: str  # a checksum of the graph and its weights
    content: str = ""

    def __str__(self) -> str:
        profile = f"{self.architecture}.{self.library}.b{self.max_batch_size}"
        return f"{self.role}.{self.precision}.{profile}.{self.graph}.{self.content}.plan"

    @classmethod
    def parse(cls, name: str) -> Self | None:
        if not (match := _NAME.fullmatch(name)):
            return None
        role, precision, architecture, library, batch, graph, content = match.groups()
        return cls(role, precision, architecture, library, int(batch), graph, content)

    @property
    def timing_cache(self) -> str:
        return f"{self.architecture}.{self.library}.timing-cache"

    @property
    def target(self) -> str:
        return f"{self.architecture}, {self.library}, {self.precision}"

    def runtime_cache(self, gpu: Gpu) -> str:
        """TensorRT-RTX's kernels for this plan. They fit one model of GPU, even if the plan is portable."""
        return f"{self.role}.{self.precision}.{_gpu_model(gpu)}.{self.library}.{self.graph}.runtime-cache"

    def serves_as(self, other: "PlanName") -> bool:
        """Whether both are of one graph, architecture and library."""
        return replace(self, max_batch_size=other.max_batch_size, content=other.content) == other


class PlanError(BackendError):
    """A plan that is not ready. Its `state` is missing, stale or cut."""

    def __init__(self, cause: str, remedy: str = "", state: str = "missing") -> None:
        super().__init__(cause, remedy)
        self.state = state


@dataclass(frozen=True)
class Plans:
    """A bundle's plans for one precision, GPU and library. With no GPU, TensorRT-RTX's portable ones."""

    library: TensorRt
    bundle: Bundle
    precision: str
    gpu: Gpu | None
    engine_cache: EngineCache

    @property
    def folder(self) -> Path:
        return self.bundle.folder if self.engine_cache is None else Path(self.engine_cache)

    def name(self, role: Role, max_batch_size: int = MAX_BATCH_SIZE) -> PlanName:
        graph, files = self.bundle.graph(role, self.precision), self.bundle.manifest.files
        checksums = files[graph.file].sha256 + files[graph.weights].sha256
        # TensorRT times its kernels on the GPU that builds. TensorRT-RTX chooses them when it loads the plan.
        target = _architecture if self.library.is_rtx else _gpu_model
        return PlanName(
            role=role,
            precision=graph.precision + _FP32_SUMS * (graph.precision == "fp16"),
            architecture=target(self.gpu) if self.gpu else PORTABLE,
            library=f"{self.library.name.lower()}-{self.library.version}",
            max_batch_size=max_batch_size,
            graph=hashlib.sha256(checksums.encode()).hexdigest()[:_DIGITS],
        )

    def path(self, name: PlanName) -> Path:
        return self.folder / str(name)

    def remedy(self, name: PlanName) -> str:
        command = build_command(self.bundle, self.precision, self.gpu, self.engine_cache, name.max_batch_size)
        return f"Run: {command}"

    def find(self, role: Role) -> PlanName:
        """The graph's plan, with its checksum verified. Raises a PlanError if none is ready."""
        wanted = self.name(role)
        accepted = [wanted]
        capability = self.gpu.compute_capability if self.gpu else (0, 0)
        if self.library.is_rtx and capability >= (8, 0) and self.library.rtx_target(capability) is not None:
            accepted.append(replace(wanted, architecture=PORTABLE))
        precisions = (wanted.precision, wanted.precision.removesuffix(_FP32_SUMS))
        try:
            present = [name for name in self._list() if name.role == role and name.precision in precisions]
            fitting = [name for target in accepted for name in present if name.serves_as(target)]
            if ready := next(filter(self._is_whole, fitting), None):
                return ready
        except OSError as error:
            raise BackendError(f"Cannot read {error.filename or self.folder}: {error.strerror}.") from error

        place = self.bundle.path if self.engine_cache is None else self.folder
        closest = max(fitting or present, key=lambda name: name.graph == wanted.graph, default=wanted)
        if fitting:
            raise PlanError(f"{place / str(closest)} is cut short or altered.", self.remedy(closest), "cut")
        cause = f"{place} has no {role} engine for this GPU ({wanted.target})"
        if not present:
            raise PlanError(f"{cause}.", self.remedy(wanted))
        other = f"for {closest.target}" if closest.graph == wanted.graph else "of another model or export"
        raise PlanError(f"{cause}, only one {other}.", self.remedy(closest), "stale")

    def publish(self, name: PlanName, plan: bytes | memoryview) -> Path:
        """Write a plan, and remove those that it replaces. Others stay: machines may share the folder."""
        name = replace(name, content=hashlib.sha256(plan).hexdigest()[:_DIGITS])
        with staged_file(self.path(name)) as stream:
            stream.write(plan)
        for other in self._list():
            if other != name and other.serves_as(name):
                with suppress(OSError):
                    self.path(other).unlink()
        return self.path(name)

    def _list(self) -> list[PlanName]:
        files = sorted(self.folder.iterdir()) if self.folder.is_dir() else []
        return [name for file in files if (name := PlanName.parse(file.name))]

    def _is_whole(self, name: PlanName) -> bool:
        try:
            return describe_file(self.path(name)).sha256.startswith(name.content)
        except FileNotFoundError:  # a broken link, or a build has just replaced it
            return False


def _architecture(gpu: Gpu) -> str:
    return "sm{}{}".format(*gpu.compute_capability)


def _gpu_model(gpu: Gpu) -> str:
    """Such as sm89_nvidia_l4_58sm. GPUs of one name may differ in their number of SMs."""
    words = re.findall(r"[a-z0-9]+", gpu.name.lower())
    return "_".join([_architecture(gpu), *words, f"{gpu.multiprocessors}sm"])


def is_build_output(name: str) -> bool:
    """Whether building or loading a plan made this file. A killed process may leave a partial one."""
    return name == LOCK or bool(
        _NAME.fullmatch(name)
        or re.fullmatch(r"sm.+\.timing-cache|\w+\.\w+\.sm.+\.runtime-cache|\.rvit-\w+\.partial", name)
    )


def build_command(
    bundle: Bundle,
    precision: str,
    gpu: Gpu | None,
    engine_cache: EngineCache,
    max_batch_size: int = MAX_BATCH_SIZE,
) -> str:
    words = ["rvit-deploy", "build", "--bundle", str(bundle.path)]
    if precision != default_precision(bundle):
        words += ["--precision", precision]
    if gpu and gpu.index:
        words += ["--device", str(gpu.index)]
    if max_batch_size != MAX_BATCH_SIZE:
        words += ["--max-batch-size", str(max_batch_size)]
    if engine_cache is not None:
        words += ["--engine-cache", os.fspath(engine_cache)]
    return shlex.join(words)


def default_precision(bundle: Bundle) -> str:
    return "fp16" if "fp16" in bundle.manifest.graphs else "fp32"


def check_precision(bundle: Bundle, precision: str) -> str:
    manifest = bundle.manifest
    if precision in manifest.graphs:
        return precision
    cause = f"{bundle.path} has no {precision} graphs, only {', '.join(manifest.graphs)}."
    if precision in ("fp32", "fp16", "int8"):
        words = ["rvit-deploy", "export", "--backbone", manifest.source, "--p-encoder", manifest.p_encoder]
        words += ["-o", str(bundle.path), "--precision", ",".join([*manifest.graphs, precision])]
        cause += f"\nTo add them, run this, with any other flags that made the bundle: {shlex.join(words)}"
    raise OptionError(cause)


def gpu_precision(bundle: Bundle, precision: str | None) -> str:
    precision = check_precision(bundle, precision or default_precision(bundle))
    if precision not in ("fp32", "fp16"):
        raise OptionError("A GPU runs fp32 or fp16.", f"For {precision}, use {mention('backend', 'cpu')}.")
    return precision


def read_cache(path: Path) -> bytes:
    """Empty if the file is missing or damaged: a cache only saves time."""
    try:
        saved = path.read_bytes()
    except OSError:
        return b""
    checksum, data = saved[:32], saved[32:]
    return data if hashlib.sha256(data).digest() == checksum else b""


def write_cache(path: Path, data: bytes) -> None:
    with staged_file(path) as stream:
        stream.write(hashlib.sha256(data).digest() + data)
