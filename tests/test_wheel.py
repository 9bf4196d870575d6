"""The plain install: a wheel with no extras, in an empty environment. And the CPU install."""

import json
import shutil
import subprocess
import sys
import tomllib
import venv
from itertools import chain
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from rvit_deploy import Encoder, ground
from rvit_deploy.utils import SAMPLE_VIDEO

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
INSTALL_CPU = ROOT / "scripts/install_cpu.py"


def call(*command, **options):
    return subprocess.run(
        [*map(str, command)], check=True, stdout=subprocess.PIPE, text=True, **options
    ).stdout


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    # Built from a copy, since setuptools would reuse stale files from the checkout's build folder.
    shutil.copytree(ROOT / "rvit_deploy", folder / "source/rvit_deploy")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder / "source")
    pip = (sys.executable, "-m", "pip", "--quiet")
    call(*pip, "wheel", "--no-deps", "--wheel-dir", folder, folder / "source")
    venv.create(folder / "venv")
    call(*pip, "--python", folder / "venv/bin/python", "install", "--no-compile", *folder.glob("*.whl"))
    yield folder / "venv/bin"
    shutil.rmtree(folder)


@pytest.mark.parametrize("bring", [shutil.copy, lambda source, target: Path(target).symlink_to(source)])
def test_encode_and_search_with_a_copied_or_linked_bundle(programs, residual_bundle, tmp_path, bring):
    shutil.copytree(residual_bundle, tmp_path / "bundle", copy_function=bring)
    flags = ("--bundle", "bundle", "--backend", "cpu")
    call(programs / "rvit-deploy", "encode", SAMPLE_VIDEO, "--end", "12", "-o", "out", *flags, cwd=tmp_path)
    found = call(
        programs / "rvit-deploy", "search", "out", "--query", "a cat", "--json", *flags, cwd=tmp_path
    )
    with Encoder(residual_bundle, backend="cpu") as encoder:
        best = ground(encoder.encode(SAMPLE_VIDEO, end=12), encoder.encode_text("a cat")[0])[0]
    first = json.loads(found)[0]
    assert (first["start_seconds"], first["score"]) == pytest.approx(
        (best.start_seconds, best.score), abs=1e-5
    )


def test_torch_is_absent_and_export_says_how_to_get_it(programs, tmp_path):
    probe = "import importlib.util; print(importlib.util.find_spec('torch'))"
    assert call(programs / "python", "-c", probe, cwd=tmp_path).strip() == "None"
    assert "search" in call(programs / "rvit-deploy", "--help", cwd=tmp_path)
    result = subprocess.run([programs / "rvit-deploy", "demo"], capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert 'pip install "rvit-deploy[export]"' in line


def test_the_cpu_install_is_small_and_whole(residual_bundle, tmp_path):
    venv.create(tmp_path / "venv", with_pip=True)
    programs = tmp_path / "venv/bin"
    call(programs / "python", INSTALL_CPU, cwd=tmp_path)
    call(programs / "pip", "check", cwd=tmp_path)
    assert sum(path.lstat().st_size for path in (tmp_path / "venv").rglob("*")) < 400e6
    search = ("search", SAMPLE_VIDEO, "--end", "4", "--query", "a cat", "--bundle", residual_bundle)
    assert json.loads(call(programs / "rvit-deploy", *search, "--json", cwd=tmp_path))
    result = subprocess.run([programs / "rvit-deploy", "demo"], capture_output=True, text=True, cwd=tmp_path)
    assert 'Run: pip install "rvit-deploy[export]"' in result.stderr
    plan = call(programs / "pip", "install", "--dry-run", "rvit-deploy[parquet]", cwd=tmp_path).splitlines()[
        -1
    ]
    assert "pyarrow" in plan
    assert "onnxruntime" not in plan
    shutil.rmtree(tmp_path / "venv")


@pytest.mark.parametrize(
    ("extras", "message"), [([], "has onnxruntime-gpu"), (["serve,cuda"], "no extra 'cuda'")]
)
def test_the_cpu_install_never_mixes_the_two_wheels(tmp_path, extras, message):
    venv.create(tmp_path)
    (packages,) = tmp_path.glob("lib/*/site-packages")
    (packages / "onnxruntime_gpu-1.32.0.dist-info").mkdir()
    result = subprocess.run([tmp_path / "bin/python", INSTALL_CPU, *extras], capture_output=True, text=True)
    assert result.returncode
    assert message in result.stderr


@pytest.mark.parametrize(
    ("system", "machine"),
    [("linux", "x86_64"), ("linux", "aarch64"), ("win32", "AMD64"), ("darwin", "arm64")],
)
def test_no_extra_brings_a_second_onnx_runtime(system, machine):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needs = map(Requirement, chain(project["dependencies"], *project["optional-dependencies"].values()))
    place = {"sys_platform": system, "platform_machine": machine}
    names = {need.name for need in needs if not need.marker or need.marker.evaluate(place)}
    assert len(names & {"onnxruntime", "onnxruntime-gpu"}) == 1
