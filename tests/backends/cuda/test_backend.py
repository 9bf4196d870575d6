"""Each real executor on the simulated device, and the checks that come before any result."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from rvit_deploy import BackendError, Encoder
from rvit_deploy.backends import open_backend
from rvit_deploy.backends.cuda import onnx_executor
from rvit_deploy.backends.cuda.slots import SlotPool
from rvit_deploy.bundle import Bundle
from tests import tiny
from tests.backends.cuda.simulator import SimulatedDevice
from tests.backends.cuda.stand_ins import machine_with
from tests.backends.cuda.workload import collect, random_calls, rows_for, submit_all


def opened(path, name="tensorrt", precision="fp32"):
    return closing(open_backend(Bundle(path), backend=name, precision=precision, batch_size=4, threads=1))


def compare_with_cpu(path, name, precision, has_graphs):
    manifest, device = Bundle(path).manifest, SimulatedDevice(has_graphs=has_graphs)
    calls = random_calls(manifest, 4, 16, 3, text=bool(manifest.text))
    with machine_with(device, name), opened(path, name, precision) as backend:
        found = collect(submit_all(backend, calls))
        assert (backend.name, backend.precision) == (name, precision or "fp16")
    device.check_clean()
    with opened(path, "cpu") as cpu:
        return np.abs(found - collect(submit_all(cpu, calls))).max()


@pytest.mark.parametrize("has_graphs", [True, False])
@pytest.mark.parametrize("name", ["cuda", "torch"])
def test_executor_gives_the_cpu_features(bundle, name, has_graphs):
    assert compare_with_cpu(bundle, name, "fp32", has_graphs) < 2e-5


@pytest.mark.parametrize("name", ["tensorrt", "cuda", "torch"])
def test_fp16_is_the_default_and_keeps_fp16_state(cached_bundle, name):
    assert 0 < compare_with_cpu(cached_bundle, name, None, True) < 5e-3


def test_two_torch_backends_in_one_process_take_turns_to_capture(cached_bundle):
    device, calls = SimulatedDevice(), random_calls(Bundle(cached_bundle).manifest, 4, 10, 0)
    with (
        machine_with(device, "torch"),
        opened(cached_bundle, "torch") as one,
        opened(cached_bundle, "torch") as other,
        ThreadPoolExecutor(2) as pool,
    ):
        found = list(pool.map(lambda backend: collect(submit_all(backend, calls)), (one, other)))
    device.check_clean()
    np.testing.assert_allclose(*found, atol=2e-5)


def test_onnx_runtime_knows_every_option_of_ours(cached_bundle):
    """An unknown one stops the provider from starting, and with no GPU it never parses them."""
    import onnxruntime

    libraries = list(Path(onnxruntime.__file__).parent.glob("capi/*onnxruntime_providers_cuda.*"))
    if not libraries:
        pytest.skip("needs onnxruntime-gpu")
    with machine_with(SimulatedDevice(), "cuda") as providers, opened(cached_bundle, "cuda") as backend:
        submit_all(backend, random_calls(Bundle(cached_bundle).manifest, 1, 1, 0))
    options, library = providers[0][1], libraries[0].read_bytes()
    assert [name for name in options if f"{name}\0".encode() not in library] == []
    assert options["enable_skip_layer_norm_strict_mode"] == "1"


def test_text_alone_loads_no_image_graph(residual_bundle):
    with machine_with(SimulatedDevice()) as engines, Encoder(residual_bundle, backend="tensorrt") as encoder:
        assert not engines
        encoder.encode_text("a door opens")
        assert len(engines) == 1


@pytest.mark.parametrize(
    ("damage", "said"),
    [(lambda x: x * np.nan, "gave NaN"), (lambda x: x + 0.02, r"cosine 0\.99\d+, under 0.999")],
)
@pytest.mark.parametrize(("role", "step"), [("i", "I"), ("p", "P"), ("text", "text")])
def test_a_graph_that_misses_the_reference_never_serves(residual_bundle, role, step, damage, said):
    def spoil(ran, results):
        if ran == role:
            results[0][-1] = damage(results[0][-1])

    manifest, generator = Bundle(residual_bundle).manifest, np.random.default_rng(0)
    with machine_with(SimulatedDevice(), after_run=spoil), opened(residual_bundle) as backend:
        for _ in range(2):
            if step == "P":
                backend.submit("I", rows_for("I", manifest, 1, generator), [0])
            with pytest.raises(BackendError, match=f"The {role} graph .*{said}"):
                backend.submit(step, rows_for(step, manifest, 1, generator), [0] if step == "P" else [])


def test_the_self_check_finds_state_that_is_not_moved(cached_bundle, monkeypatch):
    monkeypatch.setattr(SlotPool, "move", lambda *arguments, **options: None)
    with (
        machine_with(SimulatedDevice()),
        Encoder(cached_bundle, backend="tensorrt", precision="fp32") as encoder,
        pytest.raises(BackendError, match="The p graph gave cosine"),
    ):
        encoder.encode_frames(tiny.changing_frames(3))


@pytest.mark.parametrize(
    ("slots", "position", "said"),
    [
        ([0, 5], 0, r"no I step has written: \[5\]"),
        ([0, 0], 0, "a slot twice"),
        ([0], 0, "1 slots for 2 rows"),
        ([0, 1], 64, "outside the 64 patches"),
        ([0, 1], -1, "outside the 64 patches"),
    ],
)
def test_a_bad_p_step_never_reaches_the_device(cached_bundle, slots, position, said):
    manifest, generator, device = Bundle(cached_bundle).manifest, np.random.default_rng(0), SimulatedDevice()
    with machine_with(device), opened(cached_bundle) as backend:
        backend.submit("I", rows_for("I", manifest, 2, generator), [0, 1])
        bad = rows_for("P", manifest, 2, generator)
        bad["positions"][1][0] = position
        with pytest.raises(BackendError, match=said):
            backend.submit("P", bad, slots)
        assert np.isfinite(
            backend.submit("P", rows_for("P", manifest, 2, generator), [0, 1]).result(60)
        ).all()
    with pytest.raises(BackendError, match="closed"):
        backend.submit("P", bad, slots)


def test_a_failed_capture_is_said_once_for_each_graph_and_costs_only_speed(cached_bundle, caplog):
    def refuse(*arguments):
        raise BackendError("planted")

    device = SimulatedDevice()
    device.capture = refuse
    with machine_with(device), Encoder(cached_bundle, backend="tensorrt", precision="fp32") as encoder:
        assert len(encoder.encode_frames(tiny.changing_frames(5), interleave=1)) == 5
    assert caplog.text.count("Going on without CUDA graphs") == 2


def test_onnx_runtime_drops_cuda_graphs_only_when_it_refuses_them(cached_bundle, monkeypatch, caplog):
    with machine_with(SimulatedDevice(), "cuda") as providers:
        start = onnx_executor.open_session

        def refuse_graphs(*arguments):
            if arguments[-1][1]["enable_cuda_graph"] == "1":
                raise RuntimeError(
                    "This session cannot use the graph capture feature as requested by the user"
                )
            return start(*arguments)

        with (
            monkeypatch.context() as patch,
            Encoder(cached_bundle, backend="cuda", precision="fp32") as encoder,
        ):
            patch.setattr(onnx_executor, "open_session", refuse_graphs)
            encoder.encode_frames(tiny.changing_frames(2), interleave=0)
    assert [options["enable_cuda_graph"] for _, options in providers] == ["0"]
    assert "Going on without CUDA graphs" in caplog.text
