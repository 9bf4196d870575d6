import json
import logging
import os
import subprocess
import sys
from contextlib import closing, nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest

from rvit_deploy import BackendError, Encoder, OptionError
from rvit_deploy.backends import NoGpuError, PlanError, Plans, choice, open_backend
from rvit_deploy.backends.cuda import onnx_executor, probe
from rvit_deploy.backends.tensorrt import bindings, build
from rvit_deploy.bundle import Bundle
from rvit_deploy.checks import doctor
from rvit_deploy.utils import SAMPLE_VIDEO
from tests.backends.cuda.simulator import GPU, SimulatedDevice

TENSORRT = bindings.TensorRt(None, "TensorRT", "11.4")


def raising(error):
    def call(*arguments):
        raise error

    return call


@pytest.fixture
def no_gpu(monkeypatch):
    for module in (choice, doctor):
        monkeypatch.setattr(module, "find_gpu", raising(NoGpuError("There is no NVIDIA driver.")))


@pytest.fixture
def usable(monkeypatch):
    """A machine with a GPU. The backends put in this set have libraries that start."""
    names, device = set(), SimulatedDevice()

    def check(name, gpu):
        if name not in names:
            raise BackendError(f"{name} is absent.", "Install it.")

    for module in (choice, doctor):
        monkeypatch.setattr(module, "find_gpu", lambda index: GPU)
        monkeypatch.setattr(module, "open_device", lambda gpu, driver: device)
    monkeypatch.setattr(choice, "check_library", check)
    for module in (choice, bindings):
        monkeypatch.setattr(module, "load_tensorrt", lambda: TENSORRT)
    return names


def auto(path):
    with closing(
        open_backend(Bundle(path), backend="auto", precision=None, batch_size=None, threads=1)
    ) as backend:
        return backend.name, backend.precision


@pytest.mark.parametrize("name", choice.GPU_BACKENDS)
def test_with_no_gpu_a_named_backend_exits_1_with_the_cause(cached_bundle, tmp_path, name):
    command = [
        sys.executable,
        "-m",
        "rvit_deploy",
        "encode",
        SAMPLE_VIDEO,
        "--bundle",
        cached_bundle,
        "--backend",
        name,
    ]
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([*command, "-o", tmp_path], env=hidden, capture_output=True, text=True)
    assert done.returncode == 1
    (cause,) = done.stderr.splitlines()
    assert cause.startswith(f"Error: The {name} backend needs an NVIDIA GPU. The")
    assert cause.endswith("To use the CPU, pass --backend cpu.")
    assert not list(tmp_path.iterdir())


@pytest.mark.usefixtures("no_gpu")
def test_auto_takes_the_cpu_only_if_nothing_asks_for_a_gpu(cached_bundle, caplog):
    with caplog.at_level(logging.INFO):
        assert auto(cached_bundle) == ("cpu", "fp32")
    assert "cpu, because there is no NVIDIA GPU" in caplog.text
    with pytest.raises(BackendError, match="device needs an NVIDIA GPU"):
        Encoder(cached_bundle, device=0)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"backend": "cpu", "device": 0}, "device is for a GPU"),
        ({"backend": "cpu", "cuda_driver": "pycuda"}, "cuda_driver is for a GPU"),
        ({"backend": "cpu", "engine_cache": "plans"}, "engine_cache is for a GPU"),
        ({"backend": "torch", "engine_cache": "plans"}, "TensorRT's plans"),
        ({"device": -1}, "device cannot be -1"),
        ({"device": "cuda:0"}, "device cannot be 'cuda:0'"),
        ({"cuda_driver": "cupy"}, "Choose from: cuda-bindings, pycuda"),
        ({"backend": "cuda", "precision": "fp8"}, "has no fp8 graphs"),
    ],
)
def test_bad_options_are_refused_before_a_gpu_is_sought(cached_bundle, options, said):
    with pytest.raises(OptionError, match=said):
        Encoder(cached_bundle, **options)


def test_auto_says_what_it_passed_over(cached_bundle, usable, caplog):
    usable |= {"tensorrt", "torch"}
    with caplog.at_level(logging.INFO):
        assert auto(cached_bundle) == ("torch", "fp16")
    for part in ("Backend: torch in fp16 on GPU 0", "Run: rvit-deploy build", "cuda is absent"):
        assert part in caplog.text


def test_auto_prefers_tensorrt_when_its_plans_are_ready(cached_bundle, usable, monkeypatch):
    usable.update(choice.GPU_BACKENDS)
    assert auto(cached_bundle)[0] == "cuda"
    monkeypatch.setattr(Plans, "find", Plans.name)
    assert auto(cached_bundle)[0] == "tensorrt"


@pytest.mark.parametrize(("state", "warns"), [("missing", False), ("stale", True), ("cut", True)])
def test_auto_warns_when_it_passes_over_plans_that_were_built(
    cached_bundle, usable, monkeypatch, caplog, state, warns
):
    usable.update(choice.GPU_BACKENDS)
    monkeypatch.setattr(Plans, "find", raising(PlanError("It is old.", "Run: rvit-deploy build", state)))
    with caplog.at_level(logging.WARNING):
        assert auto(cached_bundle)[0] == "cuda"
    assert ("not TensorRT: It is old. Run: rvit-deploy build" in caplog.text) == warns


@pytest.mark.parametrize("name", ["auto", *choice.GPU_BACKENDS])
@pytest.mark.parametrize("expected", ["fp16", "fp32"])
def test_a_gpu_never_takes_the_int8_that_a_bundle_prefers_on_a_cpu(siglip_bundle, usable, name, expected):
    usable.update(choice.GPU_BACKENDS)
    bundle = Bundle(siglip_bundle)
    graphs = {key: bundle.manifest.graphs[key] for key in ("int8", "fp32", expected)}
    defaults = replace(bundle.manifest.defaults, cpu_precision="int8")
    bundle.manifest = replace(bundle.manifest, graphs=graphs, defaults=defaults)
    with closing(open_backend(bundle, backend=name, precision=None, batch_size=None, threads=1)) as backend:
        assert backend.precision == expected


@pytest.mark.usefixtures("usable")
def test_auto_fails_on_a_gpu_that_nothing_can_use(cached_bundle):
    with pytest.raises(BackendError, match=r"(?s)No backend can use GPU 0.*backend='cpu'.*torch is absent"):
        auto(cached_bundle)


def test_onnx_runtime_is_not_allowed_its_cpu_session():
    """With no GPU, the real library is asked for CUDA and answers with the CPU."""
    script = """
import contextlib
from rvit_deploy.backends.cuda import onnx_executor
from tests.backends.cuda.simulator import GPU
onnx_executor.use_gpu = contextlib.nullcontext
onnx_executor.check_provider(GPU)
"""
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, "-c", script], env=hidden, capture_output=True, text=True)
    assert "rvit_deploy.errors.BackendError: " in done.stderr
    assert not done.stdout


def test_the_providers_check_passes_on_one_that_works(monkeypatch):
    sessions, create = [], onnx_executor.create_session
    monkeypatch.setattr(onnx_executor, "PROVIDER", "CPUExecutionProvider")
    monkeypatch.setattr(onnx_executor, "use_gpu", nullcontext)
    monkeypatch.setattr(onnx_executor, "_preload_libraries", bool)
    monkeypatch.setattr(
        onnx_executor, "create_session", lambda *a: sessions.append(create(*a)) or sessions[0]
    )
    onnx_executor.check_provider(GPU)
    assert [port.name for port in sessions[0].get_outputs()] == ["y"]


def examined(cli, *arguments):
    done = cli("doctor", "--json", *arguments)
    report = json.loads(done.out)
    assert done.code == (0 if report["healthy"] else 1)
    assert all(finding["remedy"] for finding in report["findings"] if finding["status"] == "fault")
    return report["backend"], {finding["subject"]: finding for finding in report["findings"]}


def faults(findings):
    return [subject for subject, finding in findings.items() if finding["status"] == "fault"]


@pytest.mark.usefixtures("no_gpu")
def test_doctor_finds_no_fault_in_having_no_gpu(cli, cached_bundle):
    backend, findings = examined(cli, "--bundle", cached_bundle)
    assert (backend, faults(findings)) == ("cpu", [])
    assert "cpu, because there is no NVIDIA GPU" in cli("doctor", "--bundle", cached_bundle).out
    assert faults(examined(cli, "--bundle", cached_bundle, "--device", 0)[1]) == ["gpu", "auto"]


@pytest.mark.usefixtures("no_gpu")
def test_doctor_reports_a_bad_bundle_and_clashing_wheels(cli, tmp_path, monkeypatch):
    names = ("onnxruntime", "onnxruntime_gpu", "onnxruntime-extensions")
    installed = [SimpleNamespace(name=name, version="1.0") for name in names]
    monkeypatch.setattr(doctor.metadata, "distributions", lambda: installed)
    _, findings = examined(cli, "--bundle", tmp_path)
    assert faults(findings) == ["onnxruntime", "bundle"]
    assert "uninstall -y onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu" in str(findings)


def test_doctor_reports_plans_and_agrees_with_auto(cli, cached_bundle, usable):
    assert examined(cli, "--bundle", cached_bundle)[0] is None
    usable |= {"tensorrt", "cuda"}
    backend, findings = examined(cli, "--bundle", cached_bundle)
    assert backend == auto(cached_bundle)[0] == "cuda"
    assert faults(findings) == ["plan i", "plan i_cached", "plan p"]
    assert findings["plan p"]["remedy"].startswith("Run: rvit-deploy build")
    assert findings["backend torch"]["remedy"] == "Install it."
    assert "13.0" in findings["driver"]["detail"]


OLD_DRIVER = replace(GPU, driver_version="12.8")


def test_doctor_faults_a_driver_that_is_too_old_for_the_installed_wheels(cli, usable, monkeypatch, tmp_path):
    pytest.importorskip("cuda.bindings")
    monkeypatch.chdir(tmp_path)  # doctor would also examine a bundle in the checkout's engines/
    usable.add("torch")
    monkeypatch.setattr(doctor, "find_gpu", lambda index: OLD_DRIVER)
    _, findings = examined(cli)
    assert faults(findings) == ["driver"]
    assert "up to CUDA 12.8, and CUDA 13 is needed by cuda-bindings" in findings["driver"]["detail"]
    assert findings["driver"]["remedy"] == "Upgrade the driver to 580 or later."


@pytest.mark.parametrize(
    ("driver", "installed", "status"),
    [
        ("12.8", {"cuda-bindings": "12.9.4", "tensorrt-cu12-libs": "10.9"}, "ok"),
        ("12.8", {"cuda-bindings": "12.9.4", "tensorrt": "10.3"}, "ok"),  # JetPack's names no CUDA
        ("12.8", {"cuda-bindings": "12.9.4", "onnxruntime-gpu": "1.32.0"}, "note"),
        ("12.8", {"cuda-bindings": "12.9.4", "tensorrt-cu13-libs": "11.4"}, "fault"),
        ("13.0", {"cuda-bindings": "13.5.1", "tensorrt-cu13-libs": "11.4"}, "ok"),
    ],
)
def test_only_a_wheel_for_a_later_major_cuda_counts(cli, usable, monkeypatch, driver, installed, status):
    def find(name):
        requires = ['nvidia-cuda-runtime~=13.0; extra == "cuda"']
        return SimpleNamespace(version=installed[name], requires=requires) if name in installed else None

    monkeypatch.setattr(probe, "_find", find)
    monkeypatch.setattr(doctor, "find_gpu", lambda index: replace(GPU, driver_version=driver))
    assert examined(cli)[1]["driver"]["status"] == status


def test_no_library_starts_on_a_driver_that_is_too_old_for_it(cached_bundle, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    for start in (
        lambda: choice.check_library("tensorrt", OLD_DRIVER),
        lambda: choice.check_library("cuda", OLD_DRIVER),
        lambda: build.build_plans(Bundle(cached_bundle), gpu=OLD_DRIVER, engine_cache=tmp_path),
    ):
        with pytest.raises(BackendError, match=r"CUDA 13 is needed by .* Upgrade the driver to 580"):
            start()
