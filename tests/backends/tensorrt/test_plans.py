import shlex
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rvit_deploy.backends import PlanError, Plans, gpu_precision
from rvit_deploy.backends.tensorrt.bindings import TensorRt
from rvit_deploy.backends.tensorrt.plans import PlanName
from rvit_deploy.bundle import Bundle
from rvit_deploy.errors import OptionError
from tests.backends.tensorrt.gpus import gpu

TENSORRT = TensorRt(None, "TensorRT", "11.4.0.106")
RTX = TensorRt(SimpleNamespace(ComputeCapability=SimpleNamespace(SM75=75, SM89=89)), "TensorRT-RTX", "1.7")
ADA = gpu(8, 9)
PLAN = bytes(range(200))


def put(folder, bundle, target=ADA, library=TENSORRT, precision="fp16", size=64):
    plans = Plans(library, bundle, precision, target, folder)
    return plans.publish(plans.name("i", size), PLAN)


def plan_state(bundle, role, precision, target, library, folder):
    try:
        return SimpleNamespace(
            state="ready", name=Plans(library, bundle, precision, target, folder).find(role)
        )
    except PlanError as error:
        return error


@pytest.fixture(scope="module")
def opened(residual_bundle):
    return Bundle(residual_bundle)


def test_each_role_has_its_own_state(opened, tmp_path):
    path = put(tmp_path, opened, size=8)
    (tmp_path / "someone-elses.plan").touch()
    states = {role: plan_state(opened, role, "fp16", ADA, TENSORRT, tmp_path) for role in ("i", "p", "text")}
    assert {role: found.state for role, found in states.items()} == {
        "i": "ready",
        "p": "missing",
        "text": "missing",
    }
    assert (str(states["i"].name), states["i"].name.max_batch_size) == (path.name, 8)
    assert plan_state(opened, "i", "fp32", ADA, TENSORRT, tmp_path).state == "missing"


@pytest.mark.parametrize(
    ("target", "library"),
    [
        (gpu(9, 0), TENSORRT),
        (replace(ADA, name="NVIDIA L40S"), TENSORRT),
        (replace(ADA, multiprocessors=60), TENSORRT),
        (ADA, replace(TENSORRT, version="11.4.0.107")),
        (ADA, RTX),
    ],
)
def test_a_plan_for_another_gpu_or_library_is_stale(opened, tmp_path, target, library):
    put(tmp_path, opened)
    found = plan_state(opened, "i", "fp16", target, library, tmp_path)
    assert found.state == "stale"
    assert "only one for sm89_test_58sm, tensorrt-11.4.0.106" in found.cause


def test_an_rtx_plan_serves_its_whole_architecture_and_its_kernels_one_model(opened, tmp_path):
    name, other = PlanName.parse(put(tmp_path, opened, ADA, RTX).name), replace(ADA, name="NVIDIA L40S")
    assert plan_state(opened, "i", "fp16", other, RTX, tmp_path).state == "ready"
    assert name.runtime_cache(ADA) != name.runtime_cache(other)


@pytest.mark.parametrize(
    ("precision", "library", "cause"),
    [
        ("fp16", TENSORRT, "fp16_sum32), only one for sm89, tensorrt-11.4.0.106, fp16."),
        ("fp16", RTX, "fp16_sum32), only one for sm89, tensorrt-rtx-1.7, fp16."),
        ("fp32", TENSORRT, "only one for sm89, tensorrt-11.4.0.106, fp32."),
        ("fp32", RTX, None),
    ],
)
def test_a_plan_of_release_dd5d820_is_used_only_if_it_is_the_same(
    opened, tmp_path, precision, library, cause
):
    path = put(tmp_path, opened, ADA, library, precision)
    now = PlanName.parse(path.name)
    path.rename(tmp_path / f"i.{precision}.sm89.{now.library}.b8.{now.graph}.{now.content}.plan")
    found = plan_state(opened, "i", precision, ADA, library, tmp_path)
    assert found.state == ("stale" if cause else "ready")
    if cause:
        assert found.cause.endswith(cause)
        assert "--max-batch-size 8" in found.remedy


@pytest.mark.parametrize("file", ["i.fp16.onnx", "image.fp16.safetensors"])
def test_a_plan_of_another_graph_or_other_weights_is_stale(residual_bundle, tmp_path, file):
    bundle = Bundle(residual_bundle)
    put(tmp_path, bundle)
    bundle.manifest.files[file] = replace(bundle.manifest.files[file], sha256="0" * 64)
    assert plan_state(bundle, "i", "fp16", ADA, TENSORRT, tmp_path).state == "stale"


@given(place=st.integers(0, len(PLAN) - 1), flip=st.integers(0, 255))
def test_any_cut_or_changed_byte_shows(opened, tmp_path_factory, place, flip):
    folder = tmp_path_factory.mktemp("plans")
    rest = bytes([PLAN[place] ^ flip]) + PLAN[place + 1 :] if flip % 2 else b""
    put(folder, opened).write_bytes(PLAN[:place] + rest)
    assert plan_state(opened, "i", "fp16", ADA, TENSORRT, folder).state == "cut"


@pytest.mark.parametrize(
    ("target", "state"), [(ADA, "ready"), (None, "ready"), (gpu(7, 5), "stale"), (gpu(9, 0), "stale")]
)
def test_a_portable_plan_serves_supported_gpus_from_ampere_on(opened, tmp_path, target, state):
    put(tmp_path, opened, None, RTX)
    assert plan_state(opened, "i", "fp16", target, RTX, tmp_path).state == state


def test_the_remedy_repeats_every_choice_and_can_be_pasted(opened, tmp_path):
    cache = tmp_path / "my plans"
    cache.mkdir()
    put(cache, opened, precision="fp32", size=8).write_bytes(b"")
    remedy = plan_state(opened, "i", "fp32", gpu(8, 9, index=1), TENSORRT, cache).remedy
    assert shlex.split(remedy) == [
        "Run:",
        *("rvit-deploy", "build", "--bundle", str(opened.path), "--precision", "fp32", "--device", "1"),
        *("--max-batch-size", "8", "--engine-cache", str(cache)),
    ]


@given(
    version=st.from_regex(r"[0-9]{1,2}(\.[0-9]{1,3}){1,3}(\.post1|b1|\+cu13)?", fullmatch=True),
    size=st.integers(1, 4096),
    model=st.sampled_from(["NVIDIA A100-SXM4-80GB MIG 1g.10gb", "Orin (nvgpu)"]) | st.text(max_size=40),
    library=st.sampled_from([TENSORRT, RTX]),
)
def test_names_read_back(opened, version, size, model, library):
    target, library = replace(ADA, name=model), replace(library, version=version)
    name = replace(Plans(library, opened, "fp16", target, None).name("p", size), content="0" * 12)
    assert PlanName.parse(str(name)) == name


def test_int8_graphs_are_not_for_a_gpu():
    bundle = SimpleNamespace(manifest=SimpleNamespace(graphs={"fp32": {}, "int8": {}}))
    assert gpu_precision(bundle, None) == "fp32"
    with pytest.raises(OptionError, match="For int8, use backend='cpu'"):
        gpu_precision(bundle, "int8")
