"""The files of plans and caches, and whether a plan is ready, missing, stale or damaged.

A plan's name says all that it depends on, and ends in the checksum of its own bytes. So it needs no file
beside it, one rename publishes it, and NVIDIA's tools open it as it is.
"""

import hashlib
import os
import re
import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self, TypeAlias

from rvit_deploy.backends.cuda.probe import Gpu
from rvit_deploy.backends.tensorrt.bindings import TensorRt
from rvit_deploy.bundle import Bundle, Role, describe_file, roles
from rvit_deploy.errors import BackendError, OptionError, mention
from rvit_deploy.utils import staged_file

EngineCache: TypeAlias = str | os.PathLike[str] | None
State: TypeAlias = Literal["ready", "missing", "stale", "cut"]

MAX_BATCH_SIZE = 64
# What TensorRT-RTX builds for when it is given no GPU: all that it supports from Ampere on.
PORTABLE = "sm80up"
LOCK = ".build.lock"
_DIGITS = 12
# Marks an FP16 plan whose matrix products sum in FP32, with TF32 off. Earlier releases' plans lack it.
_FP32_SUMS = "_sum32"
_NAME = re.compile(r"(\w+)\.(\w+)\.(sm\w+)\.(.+)\.b([1-9]\d*)\.([0-9a-f]{12})\.([0-9a-f]{12})\.plan")


@dataclass(frozen=True)
class PlanName:
    role: str
    precision: str  # the graph's own, which is fp32 for one that could not be FP16, and how it sums
    architecture: str  # with the GPU's model, except for TensorRT-RTX
    library: str
    max_batch_size: int  # the optimisation profile follows from it
    graph: str  # a checksum of the graph and its weights
    content: str = ""

    def __str__(self) -> str:
        target = f"{self.architecture}.{self.library}.b{self.max_batch_size}"
        return f"{self.role}.{self.precision}.{target}.{self.graph}.{self.content}.plan"

    @classmethod
    def parse(cls, name: str) -> Self | None:
        if not (match := _NAME.fullmatch(name)):
            return None
        role, precision, architecture, library, batch, graph, content = match.groups()
        return cls(role, precision, architecture, library, int(batch), graph, content)

    @property
    def timing_cache(self) -> str:
        return f"{self.architecture}.{self.library}.timing-cache"

    def runtime_cache(self, gpu: Gpu) -> str:
        """TensorRT-RTX's kernels for this plan. They fit one model of GPU, even if the plan is portable."""
        return f"{self.role}.{self.precision}.{_gpu_model(gpu)}.{self.library}.{self.graph}.runtime-cache"

    def holding(self, plan: bytes | memoryview) -> Self:
        """This name, with the checksum of `plan`."""
        return replace(self, content=hashlib.sha256(plan).hexdigest()[:_DIGITS])

    def serves_as(self, other: "PlanName") -> bool:
        """Whether both are of one graph, architecture and library."""
        return replace(self, max_batch_size=other.max_batch_size, content=other.content) == other


@dataclass(frozen=True, kw_only=True)
class PlanState:
    role: Role
    state: State
    path: Path | None = None  # of the plan, if it is ready or cut
    max_batch_size: int | None = None  # likewise
    cause: str | None = None  # None when ready
    remedy: str | None = None  # the command that builds it; None when ready


def plan_folder(bundle: Bundle, engine_cache: EngineCache) -> Path:
    return bundle.folder if engine_cache is None else Path(engine_cache)


def _architecture(gpu: Gpu) -> str:
    return "sm{}{}".format(*gpu.compute_capability)


def _gpu_model(gpu: Gpu) -> str:
    """Such as sm89_nvidia_l4_58sm. GPUs of one name may differ in their number of SMs."""
    words = re.findall(r"[a-z0-9]+", gpu.name.lower())
    return "_".join([_architecture(gpu), *words, f"{gpu.multiprocessors}sm"])


def plan_name(
    bundle: Bundle,
    role: Role,
    precision: str,
    gpu: Gpu | None,
    library: TensorRt,
    max_batch_size: int = MAX_BATCH_SIZE,
) -> PlanName:
    graph = bundle.graph(role, precision)
    checksums = "".join(bundle.manifest.files[name].sha256 for name in (graph.file, graph.weights))
    # TensorRT times its kernels on the GPU that builds. TensorRT-RTX chooses them when it loads the plan.
    target = _architecture if library.is_rtx else _gpu_model
    return PlanName(
        role=role,
        precision=graph.precision + _FP32_SUMS * (graph.precision == "fp16"),
        architecture=target(gpu) if gpu else PORTABLE,
        library=f"{library.name.lower()}-{library.version}",
        max_batch_size=max_batch_size,
        graph=hashlib.sha256(checksums.encode()).hexdigest()[:_DIGITS],
    )


def is_build_output(name: str) -> bool:
    """Whether building or loading a plan made this file. A killed process may leave a partial one."""
    return name == LOCK or bool(
        _NAME.fullmatch(name)
        or re.fullmatch(r"sm.+\.timing-cache|\w+\.\w+\.sm.+\.runtime-cache|\.rvit-\w+\.partial", name)
    )


def list_plans(folder: Path) -> list[PlanName]:
    try:
        return [name for path in sorted(folder.iterdir()) if (name := PlanName.parse(path.name))]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise BackendError(f"Cannot read {folder}: {error.strerror}.") from error


def is_whole(folder: Path, name: PlanName) -> bool:
    """Whether the plan's bytes match the checksum in its name."""
    path = folder / str(name)
    try:
        return describe_file(path).sha256.startswith(name.content)
    except FileNotFoundError:  # a broken link, or a build has just replaced it
        return False
    except OSError as error:
        raise BackendError(f"Cannot read {path}: {error.strerror}.") from error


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
    if precision not in bundle.manifest.graphs:
        manifest = bundle.manifest
        cause = f"{bundle.path} has no {precision} graphs, only {', '.join(manifest.graphs)}."
        if precision not in ("fp32", "fp16", "int8"):
            raise OptionError(cause)
        flags = ["--backbone", manifest.source, "--p-encoder", manifest.p_encoder, "-o", str(bundle.path)]
        command = shlex.join(
            ["rvit-deploy", "export", *flags, "--precision", ",".join([*manifest.graphs, precision])]
        )
        raise OptionError(
            f"{cause}\nTo add them, run this, with any other flags that made the bundle: {command}"
        )
    return precision


def gpu_precision(bundle: Bundle, precision: str | None) -> str:
    precision = check_precision(bundle, precision or default_precision(bundle))
    if precision not in ("fp32", "fp16"):
        raise OptionError("A GPU runs fp32 or fp16.", f"For {precision}, use {mention('backend', 'cpu')}.")
    return precision


def plan_state(
    bundle: Bundle, role: Role, precision: str, gpu: Gpu | None, library: TensorRt, engine_cache: EngineCache
) -> PlanState:
    """Find one graph's plan and verify its checksum. With no GPU, look for TensorRT-RTX's portable plan."""
    folder, wanted = plan_folder(bundle, engine_cache), plan_name(bundle, role, precision, gpu, library)
    accepted = [wanted]
    capability = gpu.compute_capability if gpu else (0, 0)
    if library.is_rtx and capability >= (8, 0) and library.rtx_target(capability) is not None:
        accepted.append(replace(wanted, architecture=PORTABLE))
    precisions = (wanted.precision, wanted.precision.removesuffix(_FP32_SUMS))
    present = [name for name in list_plans(folder) if name.role == role and name.precision in precisions]
    fitting = [name for target in accepted for name in present if name.serves_as(target)]
    if name := next((name for name in fitting if is_whole(folder, name)), None):
        return PlanState(
            role=role, state="ready", path=folder / str(name), max_batch_size=name.max_batch_size
        )

    place = bundle.path if engine_cache is None else folder
    closest = max(fitting or present, key=lambda name: name.graph == wanted.graph, default=wanted)
    remedy = build_command(bundle, precision, gpu, engine_cache, closest.max_batch_size)
    if fitting:
        return PlanState(
            role=role,
            state="cut",
            path=folder / str(closest),
            max_batch_size=closest.max_batch_size,
            cause=f"{place / str(closest)} is cut short or altered",
            remedy=remedy,
        )
    cause = f"{place} has no {role} engine for this GPU ({wanted.architecture}, {library})"
    if closest.graph != wanted.graph:
        cause += ", only one of another model or export"
    elif closest.precision != wanted.precision:
        cause += ", only one from an earlier release, which may sum in FP16"
    elif gpu and present and (closest.architecture, closest.library) == (_architecture(gpu), wanted.library):
        cause += f", only one from an earlier release, for an unknown {closest.architecture} GPU"
    elif present:
        cause += f", only one for {closest.architecture} and {closest.library}"
    return PlanState(role=role, state="stale" if present else "missing", cause=cause, remedy=remedy)


def plan_states(
    bundle: Bundle, precision: str, gpu: Gpu | None, library: TensorRt, engine_cache: EngineCache
) -> dict[Role, PlanState]:
    return {
        role: plan_state(bundle, role, precision, gpu, library, engine_cache)
        for role in roles(bundle.manifest)
    }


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
