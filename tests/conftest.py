import hashlib
import os
import shutil
import signal
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import pytest
from filelock import FileLock
from hypothesis import settings

import rvit_deploy
from tests import tiny

# These tests are of the CPU and of a simulated GPU. `make test-gpu` runs those of a real one.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
# Some tests import ONNX Runtime, or start programs that do, before the package can say so.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# No test asks the authors' host for a checkpoint. Nothing listens on this port.
os.environ["RVIT_CHECKPOINT_MIRROR"] = "http://127.0.0.1:9"
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # the test processes already fill the cores
# A shell's background job inherits an ignored SIGINT, and some tests press Ctrl-C.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """With RVIT_REQUIRE_ALL=1, a test that skips for want of a program or a model fails."""
    report = yield
    # pytest-xdist cannot send the lone surrogates that stand for a file name's undecodable bytes.
    report.sections = [
        (name, text.encode(errors="backslashreplace").decode()) for name, text in report.sections
    ]
    if report.skipped and os.environ.get("RVIT_REQUIRE_ALL") == "1":
        report.outcome = "failed"
        report.longrepr = f"RVIT_REQUIRE_ALL=1 allows no skip. {report.longrepr[-1]}"
    return report


@pytest.fixture(autouse=True)
def _ordinary_priority():
    """Run as root, the SVT-AV1 encoder leaves its caller at real-time priority, which starves the others."""
    yield
    if hasattr(os, "sched_setscheduler"):
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


@pytest.fixture(scope="session")
def export_once(request):
    """`export_once(name, write)` gives a bundle that `write(path)` makes. Tests must not change it.

    It stays in pytest's cache until the package, the tests' models or a library that exports changes.
    """
    package, tests = Path(rvit_deploy.__file__).parent, Path(__file__).parent
    layers = ("bundle", "export", "features", "model", "schedules", "text", "utils", "video", "assets")
    sources = [path for layer in layers for path in (package / layer).rglob("*.*") if path.suffix != ".pyc"]
    sources += [
        package / "options.py",
        tests / "conftest.py",
        tests / "tiny.py",
        tests / "model/originals.py",
        tests / "export/models.py",
    ]
    libraries = (
        "torch",
        "onnx",
        "onnx-ir",
        "onnxscript",
        "open-clip-torch",
        "transformers",
        "tokenizers",
        "av",
    )
    code = b"".join(path.read_bytes() for path in sorted(sources))
    key = hashlib.sha256(code + " ".join(map(version, libraries)).encode()).hexdigest()[:12]
    cache = request.config.cache.mkdir("bundles")

    def bundle(name, write):
        path = cache / f"{key}-{name}"
        with FileLock(cache / f"{name}.lock"):  # another test process may be writing it
            if not path.exists():
                for old in cache.glob(f"{'?' * len(key)}-{name}"):
                    if time.time() - old.stat().st_mtime > 3600:  # a younger one may be in use by another run
                        shutil.rmtree(old, ignore_errors=True)
                write(path)
        return path

    return bundle


@pytest.fixture(scope="session")
def residual_bundle(export_once):
    """A tiny CLIP with seeded weights and a text tower."""
    return export_once("residual", lambda path: tiny.export(tiny.backbone("residual"), path))


@pytest.fixture(scope="session")
def cached_bundle(export_once):
    """The same image tower as `residual_bundle`, with no text tower."""
    return export_once("cached", lambda path: tiny.export(tiny.backbone("cached", text=False), path))


@pytest.fixture(scope="session")
def siglip_bundle(export_once):
    """A tiny SigLIP with seeded weights, `cached`, in every precision."""
    return export_once(
        "siglip", lambda path: tiny.export(tiny.siglip("cached"), path, precisions=("fp16", "int8"))
    )


@pytest.fixture(scope="session", params=["residual", "cached", "siglip"])
def bundle(request):
    return request.getfixturevalue(f"{request.param}_bundle")


@pytest.fixture(scope="session")
def ffmpeg():
    """Runs the ffmpeg program, and returns its standard output."""
    if not shutil.which("ffmpeg"):
        pytest.skip("needs the ffmpeg program")

    def run(*arguments):
        command = ["ffmpeg", "-v", "error", "-nostdin", "-y", *map(str, arguments)]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout

    return run


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs rvit-deploy in this process. The result has `code`, `out` and `err`."""
    from rvit_deploy.cli._program import program, run

    def call(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["rvit-deploy", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            run(program)
        out, err = capsys.readouterr()
        assert "This is a bug" not in err
        return SimpleNamespace(code=stopped.value.code, out=out, err=err)

    return call


@pytest.fixture
def flags(cached_bundle):
    return ["--bundle", str(cached_bundle), "--backend", "cpu", "--threads", "1"]


@pytest.fixture
def encode(cli, flags, tmp_path, monkeypatch):
    """Encodes `videos` into `out`, both in the working folder. A later flag overrides an earlier one."""
    monkeypatch.chdir(tmp_path)
    return lambda *more, source="videos": cli("encode", source, "-o", "out", *flags, *more)


@pytest.fixture(scope="session")
def encoder(residual_bundle):
    with rvit_deploy.Encoder(residual_bundle, backend="cpu", threads=1) as opened:
        yield opened
