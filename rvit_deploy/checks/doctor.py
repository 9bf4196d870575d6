"""Checks the machine, the installed libraries and a bundle's plans, and gives a remedy for each fault."""

import os
import re
from dataclasses import dataclass
from importlib import metadata
from typing import Literal, TypeAlias, Unpack

from rvit_deploy.backends import (
    CUDA_DRIVERS,
    Gpu,
    NoGpuError,
    PlanError,
    Plans,
    check_driver,
    choice,
    find_gpu,
    gpu_precision,
    open_device,
)
from rvit_deploy.backends.tensorrt import bindings
from rvit_deploy.bundle import Bundle, Role, roles
from rvit_deploy.errors import BackendError, BundleError, OptionError, RvitError, as_flag
from rvit_deploy.options import EncoderOptions

# A note is something absent that is not needed to run.
Status: TypeAlias = Literal["ok", "note", "fault"]

_PACKAGES = ("rvit-deploy", "numpy", "av", "torch", *CUDA_DRIVERS)
# What a driver that is too old for them amounts to. onnxruntime-gpu comes with every install, used or not.
_CUDA_WHEELS: dict[tuple[str, ...], Status] = {
    ("cuda-bindings", "tensorrt", "tensorrt-rtx"): "fault",
    ("onnxruntime-gpu",): "note",
}
_ONNX_RUNTIME_WHEEL = re.compile(r"onnxruntime(-(gpu|openvino|directml|qnn|rocm|migraphx|training))?")


@dataclass(frozen=True)
class Finding:
    subject: str
    status: Status
    detail: str
    remedy: str | None = None


@dataclass(frozen=True)
class Diagnosis:
    backend: str | None  # that `auto` would pick; None if it would fail
    findings: list[Finding]

    @property
    def healthy(self) -> bool:
        return all(finding.status != "fault" for finding in self.findings)


def examine(**options: Unpack[EncoderOptions]) -> Diagnosis:
    gpu, on_gpu = _find_gpu(options.get("device"))
    opened, on_bundle = _open_bundle(options.get("bundle"))
    engine_cache = options.get("engine_cache")
    tensorrt = _tensorrt()
    findings = [*on_gpu, *map(_package, _PACKAGES), _onnx_runtime_wheels(), tensorrt, on_bundle]
    precision = gpu_precision(opened, options.get("precision")) if opened else "fp16"
    if opened and tensorrt.status == "ok" and (gpu or bindings.load_tensorrt().is_rtx):
        plans = Plans(bindings.load_tensorrt(), opened, precision, gpu, engine_cache)
        findings += [_plan(plans, role) for role in roles(opened.manifest)]
    if gpu is None:
        if on_gpu[0].status == "fault":
            return Diagnosis(None, [*findings, Finding("auto", "fault", "Fails.", "Pass --backend cpu.")])
        return Diagnosis("cpu", [*findings, Finding("auto", "ok", "cpu, because there is no NVIDIA GPU.")])

    findings += [_backend(name, gpu) for name in choice.GPU_BACKENDS]
    try:
        with open_device(gpu, options.get("cuda_driver")).current():
            name, _ = choice.choose(gpu, opened, precision, engine_cache)
    except BackendError as error:
        return Diagnosis(None, [*findings, _explain("auto", "fault", error)])
    return Diagnosis(name, [*findings, Finding("auto", "ok", f"{name}, the first backend that can run.")])


def _explain(subject: str, status: Status, error: RvitError) -> Finding:
    return Finding(subject, status, error.cause, error.advice(as_flag))


def _find_gpu(device: int | None) -> tuple[Gpu | None, list[Finding]]:
    try:
        gpu = find_gpu(device or 0)
    except NoGpuError as error:
        remedy = "If there is a GPU, install its driver; in Docker, pass --gpus all."
        return None, [Finding("gpu", "note" if device is None else "fault", str(error), remedy)]
    except BackendError as error:
        return None, [_explain("gpu", "fault", error)]
    return gpu, [_driver(gpu), Finding("gpu", "ok", str(gpu))]


def _driver(gpu: Gpu) -> Finding:
    for wheels, status in _CUDA_WHEELS.items():
        try:
            check_driver(gpu, *wheels)
        except BackendError as error:
            return _explain("driver", status, error)
    return Finding("driver", "ok", f"Runs up to CUDA {gpu.driver_version}.")


def _open_bundle(path: str | os.PathLike[str] | None) -> tuple[Bundle | None, Finding]:
    try:
        bundle = Bundle(path)
        for name in bundle.manifest.files:
            bundle.verified(name)
    except (OptionError, BundleError) as error:
        return None, _explain("bundle", "note" if isinstance(error, OptionError) else "fault", error)
    manifest = bundle.manifest
    detail = f"{bundle.path}: {manifest.source}, `{manifest.p_encoder}`, {', '.join(manifest.graphs)}."
    status: Status = "note" if bundle.warnings else "ok"
    return bundle, Finding("bundle", status, " ".join([detail, *bundle.warnings]))


def _package(name: str) -> Finding:
    try:
        return Finding(name, "ok", metadata.version(name))
    except metadata.PackageNotFoundError:
        return Finding(name, "note", "Not installed.")


def _onnx_runtime_wheels() -> Finding:
    installed = {
        (each.name or "").lower().replace("_", "-"): each.version for each in metadata.distributions()
    }
    wheels = sorted(name for name in installed if _ONNX_RUNTIME_WHEEL.fullmatch(name))
    detail = ", ".join(f"{name} {installed[name]}" for name in wheels)
    if len(wheels) == 1:
        return Finding("onnxruntime", "ok", detail)
    if not wheels:
        return Finding("onnxruntime", "fault", "Not installed.", "Run: pip install onnxruntime")
    kept = "onnxruntime-gpu" if "onnxruntime-gpu" in wheels else wheels[-1]
    remedy = f"Run: pip uninstall -y {' '.join(wheels)} && pip install {kept}"
    return Finding("onnxruntime", "fault", f"{detail} overwrite each other's files.", remedy)


def _tensorrt() -> Finding:
    try:
        return Finding("tensorrt", "ok", str(bindings.load_tensorrt()))
    except BackendError as error:
        return _explain("tensorrt", "fault" if bindings.is_installed() else "note", error)


def _plan(plans: Plans, role: Role) -> Finding:
    subject = f"plan {role}"
    try:
        return Finding(subject, "ok", f"Ready, for batches of up to {plans.find(role).max_batch_size}.")
    except PlanError as error:
        status: Status = "fault" if plans.gpu or error.state == "cut" else "note"
        return Finding(subject, status, f"{error.state.capitalize()}: {error.cause}", error.remedy)
    except BackendError as error:
        return _explain(subject, "fault", error)


def _backend(name: str, gpu: Gpu) -> Finding:
    try:
        choice.check_library(name, gpu)
    except BackendError as error:
        return _explain(f"backend {name}", "note", error)
    return Finding(f"backend {name}", "ok", "Its library can start.")
