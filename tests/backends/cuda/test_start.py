"""A graph is captured, checked and given its memory before its first batch, and never without need."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from rvit_deploy import BackendError, Encoder, VideoError
from rvit_deploy.backends import MAX_LANES, open_backend
from rvit_deploy.backends.cuda.scheduler import Scheduler
from rvit_deploy.backends.cuda.slots import SlotPool
from rvit_deploy.bundle import Bundle
from rvit_deploy.utils import SAMPLE_VIDEO
from tests import tiny
from tests.backends.cuda.simulator import GPU, SimulatedDevice
from tests.backends.cuda.stand_ins import machine_with
from tests.backends.cuda.workload import collect, random_calls, rows_for, submit_all


def opened(path, name="tensorrt", batch_size=12):
    return closing(
        open_backend(Bundle(path), backend=name, precision="fp32", batch_size=batch_size, threads=1)
    )


def step(path, kind, rows, slots=()):
    return kind, rows_for(kind, Bundle(path).manifest, rows, np.random.default_rng(rows)), list(slots)


@pytest.mark.parametrize("name", ["tensorrt", "cuda", "torch"])
def test_after_a_row_with_a_slot_and_one_without_no_batch_captures_allocates_frees_or_drains(
    cached_bundle, name, monkeypatch
):
    device, size = SimulatedDevice(), 5
    calls = [step(cached_bundle, "I", rows) for rows in (4, 1, 5, 2, 3)]
    calls += random_calls(Bundle(cached_bundle).manifest, size, 12, seed=0)
    calls += [step(cached_bundle, "I", 1, [slot]) for slot in range(size + 2, size + MAX_LANES)]
    with machine_with(device, name), opened(cached_bundle, name, size) as backend:
        collect(submit_all(backend, [step(cached_bundle, "I", 1), step(cached_bundle, "I", 1, [0])]))
        backend.release(0)
        before = device.made.copy(), device.frees
        with monkeypatch.context() as patch:
            patch.setattr(Scheduler, "_drain", None)
            found = collect(submit_all(backend, calls))
        assert (device.made, device.frees) == before
    device.check_clean()
    with opened(cached_bundle, "cpu", size) as cpu:
        np.testing.assert_allclose(found, collect(submit_all(cpu, calls)), atol=2e-5)


@pytest.mark.parametrize("name", ["tensorrt", "torch"])
def test_loading_a_graph_frees_nothing(residual_bundle, name):
    device = SimulatedDevice()
    with machine_with(device, name), opened(residual_bundle, name, 2) as backend:
        collect(submit_all(backend, [step(residual_bundle, "I", 1, [0]), step(residual_bundle, "text", 1)]))
        assert device.made["graph"] == 6
        assert not device.frees


def test_onnx_runtime_does_not_capture_the_text_graph_which_may_load_beside_decoders(residual_bundle):
    with machine_with(SimulatedDevice(), "cuda") as providers, opened(residual_bundle, "cuda", 2) as backend:
        collect(submit_all(backend, [step(residual_bundle, "I", 1, [0]), step(residual_bundle, "text", 1)]))
    assert [options["enable_cuda_graph"] for _, options in providers] == ["1", "1", "0"]


def test_tensorrts_kernels_are_saved_once_every_size_is_compiled(residual_bundle):
    with machine_with(SimulatedDevice()) as engines, opened(residual_bundle, batch_size=6) as backend:
        submit_all(backend, [step(residual_bundle, "I", 1, [0])])
        assert [engine.contexts_when_saved for engine in engines] == [6, 6]


@pytest.mark.parametrize("size", [1, 7, 12])
@pytest.mark.parametrize(
    ("role", "output", "blamed"),
    [("i", 0, "i"), ("i_cached", 0, "i_cached"), ("i_cached", -1, "p"), ("p", 0, "p")],
)
def test_a_fault_in_one_batch_sizes_last_row_is_found(cached_bundle, role, output, blamed, size):
    def spoil(ran, results):
        if (ran, len(results[0])) == (role, size):
            results[output][-1] = np.nan

    calls = [
        step(cached_bundle, "I", 2),
        step(cached_bundle, "I", 2, [0, 1]),
        step(cached_bundle, "P", 2, [0, 1]),
    ]
    with (
        machine_with(SimulatedDevice(), after_run=spoil),
        opened(cached_bundle) as backend,
        pytest.raises(BackendError, match=rf"The {blamed} graph gave NaN .*\(batch of {size}, tensorrt"),
    ):
        submit_all(backend, calls)


def test_a_cuda_graph_that_does_nothing_is_found(cached_bundle):
    device = SimulatedDevice()
    capture = device.capture

    def lose_one(launch, stream, owner):
        replay = capture(launch, stream, owner)
        return bool if device.made["graph"] == 4 else replay  # the I graph's batch of one

    device.capture = lose_one
    with (
        machine_with(device),
        opened(cached_bundle, batch_size=4) as backend,
        pytest.raises(BackendError, match=r"The i graph gave cosine .*batch of 1,"),
    ):
        submit_all(backend, [step(cached_bundle, "I", 4)])


def test_graphs_are_checked_again_after_halving(cached_bundle):
    state = []

    def run_out_once(role):
        if state == ["full"]:
            state.append("halved")
            raise MemoryError

    def spoil(role, results):
        results[0][:] *= np.nan if "halved" in state else 1

    calls = [step(cached_bundle, "I", 4)]
    with (
        machine_with(SimulatedDevice(has_graphs=False), before_run=run_out_once, after_run=spoil),
        opened(cached_bundle, batch_size=4) as backend,
    ):
        collect(submit_all(backend, calls))
        state.append("full")
        with pytest.raises(BackendError, match="gave NaN"):
            submit_all(backend, calls)


def test_slots_are_reserved_up_to_a_sixteenth_of_the_gpu_and_then_grow(cached_bundle):
    slot_bytes = 2 * 2 * 65 * 32 * 4
    device = SimulatedDevice(gpu=replace(GPU, memory_bytes=16 * 10 * slot_bytes))
    with machine_with(device), opened(cached_bundle, batch_size=2) as backend:
        allocations = []
        for slot in range(11):
            collect(submit_all(backend, [step(cached_bundle, "I", 1, [slot])]))
            allocations.append(device.made["memory"])
    assert allocations == [allocations[0]] * 10 + [allocations[0] + 1]


@pytest.mark.parametrize("call", ["encode", "stream"])
def test_every_graph_is_captured_before_nvdec_opens_its_source(cached_bundle, tmp_path, call):
    device = SimulatedDevice()
    with machine_with(device), Encoder(cached_bundle, backend="tensorrt", batch_size=2) as encoder:
        with pytest.raises(VideoError):
            list(getattr(encoder, call)(tmp_path / "absent.mp4", decoder="nvdec"))
        assert device.made["graph"] == 6


def test_a_file_under_the_quality_schedule_loads_one_graph_and_no_slot(bundle, monkeypatch):
    ran, frames = set(), tiny.changing_frames(4)
    with (
        machine_with(SimulatedDevice(), before_run=ran.add),
        Encoder(bundle, backend="tensorrt", precision="fp32", batch_size=2) as encoder,
        Encoder(bundle, backend="cpu", precision="fp32", threads=1) as cpu,
    ):
        with monkeypatch.context() as patch:
            patch.setattr(SlotPool, "_grow", None)
            encoder.encode(SAMPLE_VIDEO, schedule="quality", end=2)
        assert ran == {"i"}
        late, expected = (each.encode_frames(frames, interleave=1, keep="change") for each in (encoder, cpu))
    np.testing.assert_allclose(late.features, expected.features, atol=2e-5)


@pytest.mark.parametrize("pushed", [True, False])
def test_once_a_live_source_is_open_no_call_loads_an_image_graph(cached_bundle, tmp_path, pushed):
    device = SimulatedDevice()
    with machine_with(device), Encoder(cached_bundle, backend="tensorrt", batch_size=2) as encoder:
        if pushed:
            encoder.open_stream().close()
        else:
            with pytest.raises(VideoError):
                list(encoder.stream(tmp_path / "absent.mp4", live=True))
        before = device.made.copy()
        for interleave in (0, 1):
            encoder.encode_frames(tiny.changing_frames(2), interleave=interleave)
        assert device.made == before
