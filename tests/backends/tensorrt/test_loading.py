import sys

import pytest

from rvit_deploy.backends import NoGpuError
from rvit_deploy.backends.tensorrt import bindings, build
from rvit_deploy.errors import BackendError


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes these modules, given as source text, the only TensorRT that is installed."""

    def write(**modules):
        for name in ("tensorrt", "tensorrt_rtx"):
            monkeypatch.setitem(sys.modules, name, None)
            if name in modules:
                del sys.modules[name]
                (tmp_path / f"{name}.py").write_text(modules[name])
        monkeypatch.syspath_prepend(tmp_path)

    # The real loader's cache stays as it is: TensorRT holds on to its first logger.
    monkeypatch.setattr(bindings, "load_tensorrt", bindings.load_tensorrt.__wrapped__)
    monkeypatch.setattr(build, "load_tensorrt", bindings.load_tensorrt)
    return write


def test_tensorrt_is_preferred(install):
    install(tensorrt="__version__ = '10.3.0'", tensorrt_rtx="__version__ = '1.7'")
    assert str(bindings.load_tensorrt()) == "TensorRT 10.3.0"


@pytest.mark.parametrize(
    ("modules", "cause"),
    [
        ({}, "not installed"),
        ({"tensorrt": "__version__ = '8.6.1'"}, "TensorRT 8.6.1 is too old"),
        ({"tensorrt": "raise ImportError('no libnvinfer.so')"}, "does not load: no libnvinfer.so"),
    ],
)
def test_an_unusable_library_gives_the_install_command(install, modules, cause):
    install(**modules)
    with pytest.raises(BackendError, match=rf"(?s){cause}.*pip install"):
        bindings.load_tensorrt()


def test_tensorrt_proper_does_not_build_without_a_gpu(install, monkeypatch, cli, residual_bundle, tmp_path):
    def no_gpu(device):
        raise NoGpuError("There is no NVIDIA driver.")

    install(tensorrt="__version__ = '11.4.0'")
    monkeypatch.setattr(build, "find_gpu", no_gpu)
    result = cli("build", "--bundle", residual_bundle, "--engine-cache", tmp_path / "plans")
    assert result.code == 1
    assert "There is no NVIDIA driver. TensorRT 11.4.0 builds only on the GPU" in result.err
    assert not (tmp_path / "plans").exists()
