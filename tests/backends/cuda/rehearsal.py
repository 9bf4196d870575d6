"""Programs that test_drivers.py runs in a fresh process, on the fake driver: `python -m` this, and a name."""

import re
import sys
import unittest
from contextlib import closing
from functools import cache
from pathlib import Path
from unittest import mock

# What a machine with only the packages of docs/gpus.md lacks, of all that this project can use.
ABSENT = (
    *("click", "ftfy", "gdown", "huggingface_hub", "hypothesis", "matplotlib", "onnx", "onnxruntime"),
    *("onnxscript", "open_clip", "PIL", "pytest", "safetensors", "scipy", "tensorrt", "tensorrt_rtx", "timm"),
    *("tokenizers", "torchvision", "tqdm", "transformers"),
)


@cache  # the C library calls back into it for ever
def start_driver():
    from tests.backends.cuda.fake_driver import FakeDriver
    from tests.backends.cuda.simulator import SimulatedDevice

    return FakeDriver(SimulatedDevice())


def bare_machine():
    """`make test-gpu` and `make bench-gpu`, but for their full-size model."""
    sys.modules.update(dict.fromkeys(ABSENT))
    device = start_driver().device  # before torch, which may load a real one
    from benchmarks import gpu_speed
    from tests import tiny
    from tests.backends.cuda.stand_ins import torch_on

    with torch_on(device):
        tests = unittest.defaultTestLoader.discover("tests/gpu", top_level_dir=".")
        assert not unittest.defaultTestLoader.errors, unittest.defaultTestLoader.errors
        tests = unittest.defaultTestLoader.loadTestsFromName("tests.gpu.test_torch_backend.TestTiny")
        result = unittest.TextTestRunner().run(tests)
        assert result.wasSuccessful()
        assert not result.skipped
        with (
            mock.patch.dict(gpu_speed.SHAPES, {"L/14": tiny.VISION}),
            mock.patch("torch.compile", lambda module: module),
        ):
            for p_encoder in ("residual", "cached"):
                gpu_speed.main(["--batch-sizes", "3", "6", "--rounds", "1", "--p-encoder", p_encoder])
    device.check_clean()


def every_call(cuda_driver, path):
    """The scheduler through a real binding: features, a full GPU, and a fault on the device."""
    import numpy as np
    import pytest

    from rvit_deploy import BackendError
    from rvit_deploy.backends import open_backend
    from rvit_deploy.backends.cuda import drivers as over_bindings
    from rvit_deploy.bundle import Bundle
    from tests.backends.cuda.stand_ins import tensorrt_on
    from tests.backends.cuda.workload import collect, random_calls, submit_all

    driver, bundle = start_driver(), Bundle(path)
    device, calls = driver.device, random_calls(bundle.manifest, 5, 20, 0)
    driver.host_is_capturing = cuda_driver == "cuda-bindings"

    def run(name, **options):
        with closing(
            open_backend(bundle, backend=name, precision="fp32", batch_size=5, threads=1, **options)
        ) as backend:
            return collect(submit_all(backend, calls))

    with tensorrt_on(device):
        np.testing.assert_allclose(run("tensorrt", cuda_driver=cuda_driver), run("cpu"), atol=2e-5)
        assert driver.capture_mode == 0
        device.check_clean()
        if cuda_driver == "cuda-bindings":
            used = set(re.findall(r"_cuda\.(cu\w+)", Path(over_bindings.__file__).read_text()))
            assert used - driver.called == {"cuGraphInstantiate"}  # cuda.h renames it to ...WithFlags
        device.free_bytes = 1000
        with pytest.raises(BackendError, match="out of memory at batch size 2"):
            run("tensorrt", cuda_driver=cuda_driver)
        device.check_clean()
    device.free_bytes = float("inf")
    with (
        tensorrt_on(device, after_run=lambda *_: 1 / 0),
        pytest.raises(BackendError, match=r"GPU 0 \(Simulated.* failed"),
    ):
        run("tensorrt", cuda_driver=cuda_driver)
    device.check_clean()


def probe(path):
    import pytest

    from rvit_deploy import BackendError, Encoder
    from rvit_deploy.backends import NoGpuError, find_gpu

    driver = start_driver()
    assert find_gpu() == driver.device.gpu
    with pytest.raises(BackendError, match="There is no GPU 1: the NVIDIA driver finds 1"):
        find_gpu(1)
    for driver.init_status, said in ((100, "finds no GPU"), (34, "stub")):
        with pytest.raises(NoGpuError, match=said):
            find_gpu()
        Encoder(path).close()
    driver.init_status = 803
    with pytest.raises(BackendError, match=r"(?s)unusable.*error 803.*reboot.*backend='cpu'"):
        Encoder(path)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
