"""Real plans, which TensorRT-RTX builds with no GPU."""

import re
import shutil
import signal
import subprocess
import sys
import threading
from collections import Counter
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path

import pytest

from rvit_deploy.backends import Plans
from rvit_deploy.backends.tensorrt import build, compiler
from rvit_deploy.backends.tensorrt.bindings import TensorRt, load_tensorrt
from rvit_deploy.backends.tensorrt.plans import LOCK
from rvit_deploy.bundle import Bundle
from rvit_deploy.errors import BackendError
from rvit_deploy.export import workflow
from tests.backends.tensorrt.gpus import gpu
from tests.export.models import reuse_traces, variant

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not find_spec("tensorrt_rtx") or bool(find_spec("tensorrt")),
        reason="needs tensorrt-rtx-cu13, and not TensorRT, which would be used in its place",
    ),
]
SCRIPT = Path(__file__).parents[3] / "export" / "build_engines.py"


def test_a_read_only_bundle_of_links_builds_into_a_cache(cli, cached_bundle, tmp_path):
    bundle, cache = tmp_path / "bundle", tmp_path / "cache" / "plans"
    bundle.mkdir()
    for file in cached_bundle.iterdir():
        (bundle / file.name).symlink_to(file)
    bundle.chmod(0o555)
    result = cli("build", "--bundle", bundle, "--engine-cache", cache, "--threads", 1)
    bundle.chmod(0o755)

    assert result.code == 0
    assert result.out.count("(2 of 2 attention layers fused)") == 3
    assert [line for line in result.err.splitlines() if line.startswith("Warning")] == [
        f"Warning: {warning}" for warning in Bundle(bundle).warnings
    ]
    assert {file.name for file in bundle.iterdir()} == {file.name for file in cached_bundle.iterdir()}
    plans = Plans(load_tensorrt(), Bundle(bundle), "fp16", build.choose_gpu(None), cache)
    assert {plans.path(plans.find(role)) for role in ("i", "i_cached", "p")} == set(cache.glob("*.plan"))
    assert cli("build", "--bundle", bundle, "--engine-cache", cache).out.count("Up to date") == 3


def test_siglips_attention_is_fused_in_its_pool_too(cli, siglip_bundle, tmp_path):
    result = cli("build", "--bundle", siglip_bundle, "--engine-cache", tmp_path, "--threads", 1)
    assert result.out.count("(3 of 3 attention layers fused)") == 3
    assert result.out.count("(2 of 2 attention layers fused)") == 1


@pytest.mark.parametrize("role", ["i", "p", "text"])
def test_every_product_sums_in_fp32_and_the_casts_are_fused_away(siglip_bundle, tmp_path, monkeypatch, role):
    widen, library, inputs = compiler.sum_in_fp32, load_tensorrt(), []

    def compile_with(rewrite):
        def watch(trt, network, **options):
            rewrite(trt, network, **options)
            layers = map(network.get_layer, range(network.num_layers))
            products = [layer for layer in layers if layer.type == trt.LayerType.MATRIX_MULTIPLY]
            inputs.append({layer.get_input(index).dtype.name for layer in products for index in (0, 1)})

        monkeypatch.setattr(compiler, "sum_in_fp32", watch)
        with library.listening() as transcript:
            compiler.compile_plan(
                Plans(library, Bundle(siglip_bundle), "fp16", None, tmp_path), role, 4, 1, None
            )
        return Counter(re.findall(r"LayerType: \w+|Datatype: \w+", transcript.layers))

    plain = compile_with(lambda *_, **__: None)
    widened = compile_with(widen)
    assert not widened - plain
    assert set(plain - widened) <= {"Datatype: Half"}  # the queries' scale may be folded away too
    assert plain["Datatype: Half"] > plain["Datatype: Float"]
    assert inputs == [{"HALF", "FLOAT"}, {"FLOAT"}]


def test_for_an_older_tensorrt_only_attentions_products_stay_in_fp16(siglip_bundle, tmp_path, monkeypatch):
    widen, narrow = compiler.sum_in_fp32, []

    def watch(trt, network, **options):
        widen(trt, network, **options)
        for layer in map(network.get_layer, range(network.num_layers)):
            if layer.type == trt.LayerType.MATRIX_MULTIPLY and layer.get_input(0).dtype.name == "HALF":
                narrow.append(len(layer.get_input(0).shape))

    monkeypatch.setattr(compiler, "sum_in_fp32", watch)
    monkeypatch.setattr(TensorRt, "fuses_fp32_attention", False)
    plans = Plans(load_tensorrt(), Bundle(siglip_bundle), "fp16", None, tmp_path)
    assert compiler.compile_plan(plans, "p", 4, 1, None)[1] == 3
    assert narrow == [4] * 6  # two in each layer, of [batch, heads, tokens, width]


def test_two_processes_build_each_plan_once(residual_bundle, tmp_path):
    bundle = shutil.copytree(residual_bundle, tmp_path / "bundle")
    command = [sys.executable, SCRIPT, "--bundle", bundle, "--threads", "1"]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    output = "".join(process.communicate(timeout=600)[0] for process in processes)

    assert [process.returncode for process in processes] == [0, 0]
    built = re.findall(r"Built (.*) \(2 of 2 attention layers fused\)", output)
    assert sorted(Path(path).name.split(".")[0] for path in built) == ["i", "p", "text"]
    assert sorted(re.findall(r"Up to date: (.*)", output)) == sorted(built)
    added = {file for file in bundle.iterdir() if not (residual_bundle / file.name).exists()}
    assert added - {bundle / LOCK} == set(map(Path, built))


def test_export_ends_in_plans_where_there_is_a_gpu_and_can_run_again(
    cli, residual_bundle, tmp_path, monkeypatch
):
    reuse_traces(monkeypatch, residual=residual_bundle)
    monkeypatch.setattr("rvit_deploy.model.load.load_backbone", lambda *_, **__: variant("residual"))
    monkeypatch.setattr(compiler, "use_gpu", nullcontext)
    monkeypatch.setattr(workflow, "find_gpu", lambda: gpu(8, 9))
    arguments = [
        "export",
        "--backbone",
        "any",
        "-o",
        tmp_path / "bundle",
        "--precision",
        "fp32",
        "--threads",
        1,
    ]
    assert cli(*arguments).code == 0
    plans = sorted(plan.name.split(".tensorrt")[0] for plan in tmp_path.glob("bundle/*.plan"))
    assert plans == ["i.fp32.sm89", "p.fp32.sm89"]

    monkeypatch.setattr(workflow, "find_gpu", lambda: gpu(9, 0))
    result = cli(*arguments)
    assert result.code == 1
    assert re.search(r"does not support .*sm90.*\nThe bundle itself is whole", result.err)
    assert not list(tmp_path.glob("bundle/*.plan"))
    assert list(Bundle(tmp_path / "bundle").manifest.graphs) == ["fp32"]


def test_ctrl_c_stops_a_build_and_leaves_no_plan(residual_bundle, tmp_path):
    phases = []

    def interrupt(phase, done, steps):
        phases.append(phase)
        if len(phases) == 1:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        build.build_plans(Bundle(residual_bundle), gpu=None, engine_cache=tmp_path, progress=interrupt)
    assert phases
    assert {file.name for file in tmp_path.iterdir()} <= {LOCK}


def test_a_graph_that_does_not_parse_gives_the_parsers_cause(residual_bundle, tmp_path, monkeypatch):
    graph = tmp_path / "odd.onnx"
    graph.write_bytes((residual_bundle / "i.fp16.onnx").read_bytes().replace(b"Softmax", b"Softmix"))
    shutil.copy(residual_bundle / "image.fp16.safetensors", tmp_path)
    monkeypatch.setattr(Bundle, "verified", lambda self, name: graph)
    with pytest.raises(BackendError, match=r"could not read .*i\.fp16\.onnx.*Softmix"):
        build.build_plans(Bundle(residual_bundle), gpu=None, engine_cache=tmp_path)


def test_wrong_calls_and_folders_are_refused(cli, residual_bundle, tmp_path):
    (tmp_path / "file").touch()
    result = cli("build", "--bundle", residual_bundle, "--engine-cache", tmp_path / "file" / "plans")
    assert (result.code, result.out) == (1, "")
    assert "Give --engine-cache a folder that can be written" in result.err
    result = cli("build", "--bundle", residual_bundle, "--precision", "int4")
    assert result.code == 2
    assert "has no int4 graphs, only fp32, fp16" in result.err
    assert cli("build", "--bundle", residual_bundle, "--max-batch-size", 0).code == 2
    assert cli("build", "--bundle", residual_bundle, "--device", 999).code == 1
