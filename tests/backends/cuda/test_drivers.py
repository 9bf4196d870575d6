"""Our CUDA calls, against the real bindings, cuda.h, pycuda's source and NVIDIA's assembler."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from importlib.resources import files
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from rvit_deploy.backends.cuda import probe
from rvit_deploy.backends.cuda.drivers import PycudaDevice
from rvit_deploy.backends.cuda.protocols import Device
from tests.backends.cuda.simulator import GPU

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]
ASSETS = files("rvit_deploy") / "assets"


def python(*arguments, **environment):
    command = [sys.executable, "-X", "faulthandler", "-m", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)


def rehearse(*arguments):
    pytest.importorskip("cuda.bindings")
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("needs Linux and g++")
    done = python("tests.backends.cuda.rehearsal", *arguments)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def test_the_probe_reads_the_driver(cached_bundle):
    rehearse("probe", cached_bundle)


def test_every_call_passes_through_the_real_cuda_bindings(cached_bundle):
    rehearse("every_call", "cuda-bindings", cached_bundle)


def test_gpu_tests_and_benchmark_need_only_torch_numpy_and_cuda_bindings():
    printed = rehearse("bare_machine")
    assert printed.count("| ResidualViT, torch |") == 4
    assert printed.count("| full ViT, torch.compile |") == 4


@pytest.mark.parametrize(("required", "code", "said"), [("0", 0, "needs a GPU"), ("1", 1, "allows no skip")])
def test_without_a_gpu_its_tests_skip_unless_one_is_required(required, code, said):
    arguments = ["unittest", "discover", "-v", "-s", "tests/gpu", "-t", "."]
    done = python(*arguments, RVIT_REQUIRE_GPU=required, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == code
    assert done.stderr.count(said) >= int(re.search(r"Ran (\d+) tests", done.stderr)[1]) > 0


def test_the_probes_numbers_are_the_drivers():
    driver = pytest.importorskip("cuda.bindings.driver")
    names = [driver.CUresult(n).name for n in (probe._STUB_LIBRARY, probe._NO_DEVICE, *probe._REMEDIES)]
    assert [name.removeprefix("CUDA_ERROR_") for name in names] == [
        *("STUB_LIBRARY", "NO_DEVICE", "OUT_OF_MEMORY"),
        *("NOT_INITIALIZED", "DEVICE_UNAVAILABLE", "SYSTEM_DRIVER_MISMATCH"),
    ]
    assert driver.CUstreamCaptureMode(probe._CAPTURE_THREAD_LOCAL).name.endswith("THREAD_LOCAL")


def test_the_probe_names_each_function_as_cuda_h_does():
    """ctypes gets no help from the header, which renames some functions to `_v2`."""
    found = [path for folder in sys.path for path in Path(folder).glob("nvidia/*/include/cuda.h")]
    if not found:
        pytest.skip("needs cuda.h, which comes with a CUDA build of torch")
    header = found[0].read_text()
    for name in set(re.findall(r"\bcu[A-Z][a-z]\w+", Path(probe.__file__).read_text())):
        plain = name.removesuffix("_v2")
        assert f"CUDAAPI {plain}(" in header
        renamed = re.search(rf"#define {plain} +(\w+)", header)
        assert name == (renamed[1] if renamed else plain)


def test_the_ptx_was_made_from_the_source_that_the_simulator_runs():
    digest = hashlib.sha256((ASSETS / "copy_state.cu").read_bytes()).hexdigest()
    assert digest in (ASSETS / "copy_state.ptx").read_text(), "run scripts/make_ptx.py"


@pytest.mark.parametrize("architecture", ["sm_75", "sm_87", "sm_90", "sm_120"])
def test_the_ptx_assembles(architecture, tmp_path):
    if not shutil.which("ptxas"):
        pytest.skip("needs ptxas")
    if architecture not in subprocess.run(["ptxas", "--help"], capture_output=True, text=True).stdout:
        pytest.skip(f"needs a ptxas that knows {architecture}")
    command = ["ptxas", "--warning-as-error", "-arch", architecture, "-o", tmp_path / "cubin"]
    subprocess.run([*command, ASSETS / "copy_state.ptx"], check=True)
    assert b"copy_state" in (tmp_path / "cubin").read_bytes()


# What we call in pycuda, and the function in its source that takes the call.
PYCUDA_FUNCTIONS = {
    "init": r"void init",
    "Device": r"device \*make_device",
    "retain_primary_context": r"device::retain_primary_context",
    "push": r"void context_push",
    "pop": r"static void pop",
    "mem_alloc": r"device_allocation \*mem_alloc_wrap",
    "pagelocked_empty": r"py::handle<> numpy_empty",
    "free": r"void free",
    "Stream": r"\n +stream",
    "Event": r"\n +event",
    "module_from_buffer": r"module \*module_from_buffer",
    "get_function": r"function get_function",
    "prepare": r"def function_prepare",
    "prepared_async_call": r"def function_prepared_async_call",
    "memcpy_htod_async": r"void py_memcpy_htod_async",
    "memcpy_dtoh_async": r"void py_memcpy_dtoh_async",
    "memcpy_dtod_async": r"void +py_memcpy_dtod_async",
    "memset_d8_async": r"void +py_memset_d8_async",
    "record": r"event \*record",
    "wait_for_event": r"void wait_for_event",
    "synchronize": r"void synchronize",
}
# Parameters that our call does not spell out: the object itself, or those with a default.
PYCUDA_IMPLICIT = {"init": 1, "push": 1, "pagelocked_empty": 2, "module_from_buffer": 2, "prepare": 2}


def pycuda_calls():
    """Use every method of the device on a driver that only records."""
    driver, block = mock.MagicMock(), np.zeros(4, np.uint8)
    driver.pagelocked_empty.return_value = mock.MagicMock(spec=["base"])
    driver.attach_mock(driver.pagelocked_empty.return_value, "pinned")
    device = mock.Mock(wraps=PycudaDevice(GPU, driver))
    with device.current(), ExitStack() as owner:
        address, stream, event = (
            device.allocate(4, owner),
            device.create_stream(owner),
            device.create_event(owner),
        )
        device.allocate_pinned(4, owner)
        device.load_kernel(b"", "name", owner)((1, 1, 1), [0], stream)
        device.upload(address, block, stream)
        device.download(block, address, stream)
        device.copy(address, address, 4, stream)
        device.zero(address, 4, stream)
        device.record(event, stream)
        device.wait(stream, event)
        device.synchronize_event(event)
        device.synchronize_stream(stream)
    methods = {name for name in vars(Device) if not name.startswith("_")}
    assert methods - {call[0] for call in device.mock_calls} == {"capture"}
    calls = [(path.rpartition(".")[2], arguments) for path, arguments, _ in driver.mock_calls]
    return [(name, arguments) for name, arguments in calls if not name.startswith("_")]


def test_every_pycuda_call_is_in_its_source():
    if not (folder := os.environ.get("RVIT_PYCUDA_SOURCE")):
        pytest.skip("needs pycuda's unpacked source distribution, in RVIT_PYCUDA_SOURCE")
    wrapper, library, module = (
        (Path(folder) / name).read_text()
        for name in ("src/wrapper/wrap_cudadrv.cpp", "src/cpp/cuda.hpp", "pycuda/driver.py")
    )
    calls = pycuda_calls()
    assert {name for name, _ in calls} == set(PYCUDA_FUNCTIONS)
    for name, arguments in calls:
        exposed = rf'"{name}"|DEF_SIMPLE_\w+\({name}[,)]|Function\.{name} ='
        assert re.search(exposed, wrapper + module), name
        listed = re.search(PYCUDA_FUNCTIONS[name] + r"\(([^)]*)\)", wrapper + library + module)[1]
        parameters = [each for each in listed.split(",") if each.strip() and "**" not in each]
        implicit = 1 if name == "prepared_async_call" else PYCUDA_IMPLICIT.get(name, 0)
        assert len(parameters) == len(arguments) + implicit, name
        for parameter, argument in zip(parameters[::-1], arguments[::-1], strict=False):
            if "stream" in parameter:
                assert "Stream()" in repr(argument), name
    for name in ("DISABLE_TIMING", "BLOCKING_SYNC", "event_flags", "handle", "Context", "__int__"):
        assert f'"{name}"' in wrapper
    for name in ("Error", "MemoryError"):
        assert f"DECLARE_EXC({name}," in wrapper
