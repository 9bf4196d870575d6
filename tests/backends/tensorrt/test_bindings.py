"""Our builder and runtime, run on the names and signatures of the real TensorRT 10, 11 and RTX bindings.

RVIT_TENSORRT_BINDINGS names a folder with the subfolders 10 and 11. See docs/development.md.
"""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, nullcontext
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest

from rvit_deploy.backends import Plans, is_build_output
from rvit_deploy.backends.cuda.protocols import GraphSetup
from rvit_deploy.backends.tensorrt import build as building
from rvit_deploy.backends.tensorrt import compiler
from rvit_deploy.backends.tensorrt import executor as runtime
from rvit_deploy.backends.tensorrt.bindings import TensorRt
from rvit_deploy.bundle import Bundle, input_ports, output_ports
from rvit_deploy.errors import BackendError, OutputError
from tests.backends.tensorrt.gpus import gpu
from tests.backends.tensorrt.stand_in import StandIn

GPU = gpu(8, 9)
ADDRESSES = {"patches": 256, "positions": 512, "i_features": 768, "features": 1024}
# What the bindings link against. They import without NVIDIA's libraries once something defines these.
SYMBOLS = (
    "createInferBuilder_INTERNAL",
    "createInferRefitter_INTERNAL",
    "createInferRuntime_INTERNAL",
    "createNvOnnxParserRefitter_INTERNAL",
    "createNvOnnxParser_INTERNAL",
    "getBuilderPluginRegistry",
    "getNvOnnxParserVersion",
    "getPluginRegistry",
    "initLibNvInferPlugins",
)


def empty_libraries(version, folder):
    source = "".join(f"void *{symbol}(void) {{ return 0; }}\n" for symbol in SYMBOLS)
    for name in (f"lib{stem}.so.{version}" for stem in ("nvinfer", "nvinfer_plugin", "nvonnxparser")):
        command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{name}", "-o", folder / name, "-x", "c", "-"]
        subprocess.run(command, input=source, text=True, check=True)
        yield folder / name


@pytest.fixture(scope="module", params=["10", "11", "rtx"])
def bindings(request, tmp_path_factory):
    version, environment = request.param, dict(os.environ)
    if version == "rtx":
        if not find_spec("tensorrt_rtx"):
            pytest.skip("needs tensorrt-rtx-cu13")
        arguments = ["tensorrt_rtx"]
    else:
        folder = Path(os.environ.get("RVIT_TENSORRT_BINDINGS", "")) / version
        if not (folder / "tensorrt_bindings").is_dir() or not shutil.which("cc"):
            pytest.skip(f"needs cc, and TensorRT's bindings in $RVIT_TENSORRT_BINDINGS/{version}")
        environment["PYTHONPATH"] = str(folder)
        arguments = ["tensorrt_bindings", *empty_libraries(version, tmp_path_factory.mktemp("libraries"))]
    command = [sys.executable, Path(__file__).with_name("describe_bindings.py"), *arguments]
    description = json.loads(
        subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout
    )
    assert version == "rtx" or description["version"].startswith(f"{version}.")
    return "TensorRT-RTX" if version == "rtx" else "TensorRT", description


@pytest.fixture
def trt(bindings, monkeypatch):
    name, description = bindings
    module = StandIn(description)
    module.library = TensorRt(module, name, module.__version__)
    monkeypatch.setattr(building, "load_tensorrt", lambda: module.library)
    for user in (compiler, runtime):
        monkeypatch.setattr(user, "use_gpu", nullcontext)
    return module


@pytest.fixture
def build(residual_bundle, tmp_path):
    return lambda **options: building.build_plans(
        Bundle(residual_bundle), gpu=GPU, engine_cache=tmp_path, **options
    )


@pytest.fixture
def load(trt, residual_bundle, tmp_path):
    """Loads the P graph for stream 77, with its scratch memory at 2048."""
    bundle = Bundle(residual_bundle)
    device = SimpleNamespace(gpu=GPU, allocate=lambda size, owner: 2048, synchronize_stream=bool)

    def program(owner=None):
        setup = GraphSetup(
            device=device,
            role="p",
            precision="fp16",
            inputs=input_ports(bundle.manifest, "p", "fp16"),
            outputs=output_ports(bundle.manifest, "p", "fp16"),
            stream=77,
            owner=owner or ExitStack(),
            captures=False,
        )
        return runtime.TensorRtProgram(Plans(trt.library, bundle, "fp16", GPU, tmp_path), setup)

    return program


def test_the_stand_in_refuses_what_the_bindings_lack(trt):
    made = trt.Builder(trt.library.log)
    with pytest.raises(AttributeError, match="build_engine"):
        made.build_engine()
    with pytest.raises(AssertionError, match="fits none"):
        made.create_network("explicit batch")
    with pytest.raises(AssertionError, match="cannot be set"):
        made.create_builder_config().max_workspace_size = 1
    assert hasattr(trt.BuilderFlag, "FP16") == trt.__version__.startswith("10.")


def test_a_plan_is_built_loaded_and_run(trt, build, load):
    build(max_batch_size=8)
    assert ("patches", (1, 10, 192), (4, 10, 192), (8, 10, 192)) in trt.arguments("set_shape")
    program = load(owner := ExitStack())
    assert trt.arguments("deserialize_cuda_engine") == [(b"made by build_serialized_network",)]
    assert program.max_batch_size == 8
    launch = program.bind([8, 3], ADDRESSES)[3]
    assert trt.arguments("set_device_memory") == [(2048, 4096)] * 2
    launch()
    launch()
    shapes = {"patches": (3, 10, 192), "positions": (3, 10), "i_features": (3, 24)}
    assert dict(trt.arguments("set_input_shape")) == shapes
    assert dict(trt.arguments("set_tensor_address")) == ADDRESSES
    assert trt.calls[-2:] == [("execute_async_v3", (77,))] * 2
    owner.close()
    with pytest.raises(KeyError):  # a freed context is never reached
        launch()


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_no_plan_uses_tf32(trt, build, precision):
    build(precision=precision)
    assert trt.arguments("clear_flag") == [("BuilderFlag.TF32",)] * 3


def test_small_batches_have_a_profile_of_their_own(trt, build, load):
    build()
    batches = [(name, *(shape[0] for shape in shapes)) for name, *shapes in trt.arguments("set_shape")]
    assert [rows for name, *rows in batches if name == "pixels"] == [[1, 32, 64], [1, 4, 8]]
    assert [rows for name, *rows in batches if name == "token_ids"] == [[1, 1, 64]]
    trt.calls.clear()
    load().bind([10, 8], ADDRESSES)
    names = ("set_optimization_profile_async", "set_input_shape")
    calls = [arguments for name, arguments in trt.calls if name in names and arguments[0] in (1, "positions")]
    assert calls == [("positions", (10, 10)), (1, 77), ("positions", (8, 10))]


def test_a_plan_with_one_profile_as_earlier_releases_built_it_serves_every_batch(trt, build, load):
    build()
    trt.properties["num_optimization_profiles"] = 1
    assert list(load().bind([64, 1], ADDRESSES)) == [64, 1]
    assert not trt.arguments("set_optimization_profile_async")


def test_products_of_two_activations_are_widened_only_where_attention_stays_fused(trt, build):
    build()
    assert bool(trt.arguments("add_cast")) != trt.__version__.startswith("10.")
    compiler.sum_in_fp32(trt, trt.Builder(trt.library.log).create_network(0), weights_only=False)
    assert {kind for _, kind in trt.arguments("add_cast")} == {"DataType.HALF", "DataType.FLOAT"}
    assert trt.arguments("set_input")


@pytest.mark.parametrize(("version", "fuses"), [("10.16.1", False), ("11.2.9", False), ("11.3.0.1", True)])
def test_fp32_attention_fuses_from_11_3_on(version, fuses):
    assert TensorRt(None, "TensorRT", version).fuses_fp32_attention == fuses


def test_every_version_counts_its_fused_attention(trt, build, monkeypatch):
    def call(name, *rest, plain=trt.call):
        if name == "build_serialized_network" and trt.arguments("profiling_verbosity"):
            layers = [
                "Name: _gemm_mha_v2_myl0_9, LayerType: kgen, TacticName: _gemm_mha_v2_0x1, StreamId: 0",
                "Name: matmul_myl0_10, LayerType: kgen, TacticName: _gemm_mha_v2_0x1, StreamId: 0",
                "Name: linear_myl0_11, LayerType: gemm, Inputs: [ { Name: mha_out } ], TacticName: xmma",
            ]
            trt.logger.log(trt.logger.Severity.VERBOSE, "\n".join(["Layers:", *layers * 2]))
        return plain(name, *rest)

    monkeypatch.setattr(trt, "call", call)
    assert build()[0].fused_attention == 2


def test_rtx_kernels_carry_over_unless_their_file_is_damaged_or_refused(trt, build, load, tmp_path):
    def start():
        load().bind([3], ADDRESSES)
        return trt.arguments("deserialize")

    build()
    assert not start()
    caches = list(tmp_path.glob("*.runtime-cache"))
    assert len(caches) == trt.library.is_rtx
    for cache in caches:
        assert is_build_output(cache.name)
        whole, written = cache.read_bytes(), cache.stat().st_ino
        assert start() == [(b"made by serialize",)]
        assert cache.stat().st_ino == written, "a cache that has not changed is not written again"
        cache.write_bytes(whole[:-1])
        assert len(start()) == 1
        assert cache.read_bytes() == whole
        trt.failing["deserialize"] = "from another driver"
        assert len(start()) == 2


def test_rtx_kernels_that_cannot_be_saved_cost_only_a_warning(trt, build, load, monkeypatch, caplog):
    def refuse(path, data):
        raise OutputError(f"Cannot write {path}: Read-only file system.")

    build()
    monkeypatch.setattr(runtime, "write_cache", refuse)
    load().bind([3], ADDRESSES)
    assert ("writable engine cache" in caplog.text) == trt.library.is_rtx


def test_timings_carry_over_unless_their_file_is_damaged(trt, build, tmp_path):
    build()
    if trt.library.is_rtx:
        assert not trt.arguments("create_timing_cache")
        return
    assert trt.arguments("create_timing_cache") == [(b"",), *[(b"made by serialize",)] * 2]
    (cache,) = tmp_path.glob("*.timing-cache")
    cache.write_bytes(cache.read_bytes()[:-1])
    build(force=True)
    assert trt.arguments("create_timing_cache")[3] == (b"",)
    trt.failing["set_timing_cache"] = "from another GPU"
    assert all(outcome.built for outcome in build(force=True))


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("Builder", "could not start: broken"),
        ("parse_from_file", "could not read .*i.fp16.onnx"),
        ("add_optimization_profile", "refused batches of 1 to 64"),
        ("build_serialized_network", "could not build i.fp16.onnx: broken"),
    ],
)
def test_a_failed_build_gives_its_cause_and_no_plan(trt, build, tmp_path, method, message):
    trt.failing[method] = "broken"
    with pytest.raises(BackendError, match=message):
        build()
    assert not list(tmp_path.glob("*.plan"))


@pytest.mark.parametrize(
    "method",
    [
        "Runtime",
        "deserialize_cuda_engine",
        "create_execution_context",
        "set_optimization_profile_async",
        "set_device_memory",
        "set_input_shape",
        "set_tensor_address",
        "execute_async_v3",
    ],
)
def test_no_failure_at_run_time_goes_unseen(trt, build, load, method):
    build()
    for logged, error, message in [
        ("Error Code 3: broken", BackendError, "Error Code 3: broken"),
        ("Error Code 2: OutOfMemory (no further information)", MemoryError, "too little free memory"),
    ]:
        trt.failing[method] = logged
        with pytest.raises(error, match=message):
            load().bind([3], ADDRESSES)


def test_a_missing_or_cut_plan_never_reaches_tensorrt(trt, build, load, residual_bundle, tmp_path):
    remedy = f"Run: rvit-deploy build --bundle {residual_bundle} --engine-cache {tmp_path}"
    with pytest.raises(BackendError, match="no p engine for this GPU") as missing:
        load()
    plan = build()[1].path
    plan.write_bytes(plan.read_bytes()[:-1])
    with pytest.raises(BackendError, match="cut short") as cut:
        load()
    assert str(missing.value).endswith(remedy)
    assert str(cut.value).endswith(remedy)
    assert not trt.arguments("Runtime")
    assert [outcome.built for outcome in build()] == [False, True, False]
    load()


def test_another_batch_size_replaces_the_plans(trt, build, load, tmp_path):
    build(max_batch_size=8)
    assert not any(outcome.built for outcome in build())
    assert all(outcome.built for outcome in build(max_batch_size=16))
    assert len(list(tmp_path.glob("*.plan"))) == 3
    assert load().max_batch_size == 16
