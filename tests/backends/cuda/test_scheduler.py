"""The real scheduler on the simulated device, against the CPU backend."""

import ast
import itertools
import logging
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rvit_deploy import BackendError, Encoder
from rvit_deploy.backends import open_backend
from rvit_deploy.backends.cuda import scheduler
from rvit_deploy.backends.cuda.stage import batch_sizes
from rvit_deploy.bundle import Bundle
from tests import tiny
from tests.backends.cuda.simulator import GPU, SimulatedDevice
from tests.backends.cuda.stand_ins import machine_with
from tests.backends.cuda.workload import collect, random_calls, rows_for, submit_all

pytestmark = pytest.mark.slow

TOLERANCE = 2e-5
UPLOAD, I_STREAM, P_STREAM, DOWNLOAD = range(4)
seeds = st.integers(0, 2**32 - 1)
eagerness = st.sampled_from([0, 0.3, 0.7, 1])


def delivery_threads():
    return [thread for thread in threading.enumerate() if thread.name == "rvit-delivery"]


@contextmanager
def simulated(path, device, batch_size, **options):
    """Afterwards, nothing may be left: no memory, stream, event, engine or thread."""
    before = delivery_threads()
    with machine_with(device, **options) as engines:
        backend = open_backend(
            Bundle(path), backend="tensorrt", precision="fp32", batch_size=batch_size, threads=1
        )
        with closing(backend):
            yield backend
    device.check_clean()
    assert all(engine.closed for engine in engines)
    assert delivery_threads() == before


@pytest.fixture(scope="module")
def manifest(bundle):
    return Bundle(bundle).manifest


@pytest.fixture(scope="module")
def on_cpu(bundle):
    with closing(
        open_backend(Bundle(bundle), backend="cpu", precision="fp32", batch_size=32, threads=1)
    ) as backend:
        yield lambda calls: collect(submit_all(backend, calls))


def group(manifest, rows, seed, steps="IP"):
    generator = np.random.default_rng(seed)
    return [(step, rows_for(step, manifest, rows, generator), list(range(rows))) for step in steps]


@given(seeds, st.integers(1, 12), eagerness, st.booleans(), st.sampled_from([2, 5, 64]))
@settings(max_examples=25)
def test_ragged_calls_give_the_cpu_features(bundle, manifest, on_cpu, seed, size, eager, graphs, limit):
    calls = random_calls(manifest, size, 14, seed, text=bool(manifest.text))
    device = SimulatedDevice(seed, eagerness=eager, has_graphs=graphs)
    with simulated(bundle, device, size, max_batch_size=limit) as backend:
        futures = submit_all(backend, calls)
    assert all(future.done() for future in futures), "closing finishes what was submitted"
    np.testing.assert_allclose(collect(futures), on_cpu(calls), atol=TOLERANCE)
    assert bool(device.made["graph"]) == graphs


@given(seeds, st.integers(1, 9), st.integers(0, 4), st.lists(st.integers(1, 16), min_size=2, max_size=4))
@settings(max_examples=8)
def test_several_videos_at_once_give_the_cpu_features(bundle, seed, size, interleave, lengths):
    videos = [tiny.changing_frames(length, seed + index) for index, length in enumerate(lengths)]
    device = SimulatedDevice(seed)

    def encode_all(**options):
        with Encoder(bundle, precision="fp32", threads=1, **options) as encoder, ThreadPoolExecutor() as pool:
            jobs = [
                pool.submit(encoder.encode_frames, v, interleave=interleave, keep="change") for v in videos
            ]
            return np.concatenate([job.result(60).features for job in jobs])

    with machine_with(device):
        found = encode_all(backend="tensorrt", batch_size=size)
    device.check_clean()
    np.testing.assert_allclose(found, encode_all(backend="cpu"), atol=TOLERANCE)


@given(seeds, st.integers(1, 6), st.integers(0, 25))
@settings(max_examples=8)
def test_an_encoder_closed_in_mid_video_fails_the_call_and_frees_everything(bundle, seed, size, count):
    device = SimulatedDevice(seed)
    with (
        machine_with(device),
        Encoder(bundle, backend="tensorrt", precision="fp32", batch_size=size) as encoder,
    ):

        def frames():
            yield from tiny.changing_frames(count)
            encoder.close()
            yield from tiny.changing_frames(2)

        with pytest.raises(BackendError, match="closed"):
            encoder.encode_frames(frames(), keep="change")
    device.check_clean()


@given(seeds, eagerness, st.integers(0, 20), st.sampled_from(["before_run", "after_run"]))
@settings(max_examples=20)
def test_after_an_error_every_call_is_right_or_fails(bundle, manifest, on_cpu, seed, eager, when, where):
    """An error while queueing costs only that call. One on the device is for good, as on a GPU."""
    runs = itertools.count()

    def fail(*_):
        if next(runs) == when:
            raise BackendError("planted")

    device, outcomes = SimulatedDevice(seed, eagerness=eager, has_graphs=False), []
    groups = [group(manifest, 1 + index % 3, seed + index, "IPP") for index in range(7)]
    with simulated(bundle, device, 3, max_batch_size=2, **{where: fail}) as backend:
        for calls in groups:
            try:
                outcomes.append(submit_all(backend, calls))
            except BackendError:
                outcomes.append(None)
    failed = 0
    for calls, futures in zip(groups, outcomes, strict=True):
        if futures is None or any(isinstance(future.exception(0), BackendError) for future in futures):
            failed += 1
        else:
            np.testing.assert_allclose(collect(futures), on_cpu(calls), atol=TOLERANCE)
    assert failed == 1 if where == "before_run" else failed >= 1


def waits_in_the_scheduler():
    calls = [
        node for node in ast.walk(ast.parse(Path(scheduler.__file__).read_text())) if type(node) is ast.Call
    ]
    return sorted(node.lineno for node in calls if getattr(node.func, "attr", "") == "wait")


def survives_every_order(bundle, manifest, on_cpu, sabotage):
    """Queue two groups on the same slots at once, and run them with each stream in turn first and last."""
    calls = group(manifest, 3, 1, "IPP") + group(manifest, 3, 2, "IPP")
    for turn, direction in itertools.product(range(4), (1, -1)):
        device = SimulatedDevice(eagerness=0, order=[(turn + direction * n) % 4 for n in range(4)])
        with simulated(bundle, device, 3) as backend:
            collect(submit_all(backend, group(manifest, 3, 0)))
            sabotage(device)
            with device.held():
                futures = submit_all(backend, calls)
        if any(future.exception() for future in futures):
            return False
        if not np.allclose(collect(futures), on_cpu(calls), atol=TOLERANCE):
            return False
    return True


def test_every_order_is_safe_with_all_the_waits(bundle, manifest, on_cpu):
    assert len(waits_in_the_scheduler()) == 4
    assert survives_every_order(bundle, manifest, on_cpu, lambda device: None)


@pytest.mark.parametrize("line", waits_in_the_scheduler())
def test_no_event_wait_can_be_removed(bundle, manifest, on_cpu, line):
    def remove(device):
        device.ignored_wait = lambda: sys._getframe(2).f_lineno == line

    assert not survives_every_order(bundle, manifest, on_cpu, remove)


def test_the_host_cannot_skip_its_wait_for_the_download(bundle, manifest, on_cpu):
    def remove(device):
        device.synchronize_event = lambda event: None

    assert not survives_every_order(bundle, manifest, on_cpu, remove)


def test_the_next_groups_i_graph_need_not_wait_for_this_groups_p_graph(bundle, manifest):
    ran = []
    device = SimulatedDevice(eagerness=0, order=[UPLOAD, I_STREAM, P_STREAM, DOWNLOAD])
    with simulated(bundle, device, 3, after_run=lambda role, results: ran.append(role[0])) as backend:
        collect(submit_all(backend, group(manifest, 3, 0)))
        ran.clear()
        with device.held():
            futures = submit_all(backend, group(manifest, 3, 1) + group(manifest, 3, 2))
        collect(futures)
    assert ran == ["i", "i", "p", "p"]


def test_state_never_leaves_the_device(bundle, manifest, monkeypatch):
    device, downloaded = SimulatedDevice(), []
    with simulated(bundle, device, 4) as backend:
        collect(submit_all(backend, group(manifest, 4, 0)))
        download = device.download
        monkeypatch.setattr(
            device, "download", lambda to, *rest: (downloaded.append(to.shape), download(to, *rest))
        )
        collect(submit_all(backend, group(manifest, 4, 0, "IPP")))
    assert downloaded == [(4, manifest.vision.feature_size)] * 3


def test_a_small_gpu_takes_keys_and_values_a_few_rows_at_a_time(cached_bundle):
    slot_bytes = 2 * 2 * 65 * 32 * 4
    device = SimulatedDevice(gpu=replace(GPU, memory_bytes=32 * 3 * slot_bytes))
    sizes = set()
    with simulated(
        cached_bundle, device, 8, after_run=lambda role, results: sizes.add((role, len(results[0])))
    ) as backend:
        collect(submit_all(backend, group(Bundle(cached_bundle).manifest, 8, 0)))
    assert {size for role, size in sizes if role != "i"} == {1, 2, 3}


@pytest.mark.parametrize("when", range(7))
def test_out_of_memory_halves_the_batch_and_keeps_the_slots(bundle, manifest, on_cpu, caplog, when):
    runs, calls = itertools.count(), group(manifest, 8, 0, "IPP")

    def fill_up(role):
        if next(runs) == 2 * when:
            raise MemoryError

    with simulated(bundle, SimulatedDevice(has_graphs=False), 8, before_run=fill_up) as backend:
        found = collect(submit_all(backend, calls * 2))
        assert backend.batch_size == 4
    np.testing.assert_allclose(found, on_cpu(calls * 2), atol=TOLERANCE)
    warnings = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert warnings == [f"{GPU} is out of memory. Halving the batch size to 4."]


def test_halving_fits_a_gpu_that_is_a_little_too_small_and_no_smaller(bundle, manifest, on_cpu):
    calls, roomy = group(manifest, 4, 0), SimulatedDevice()
    roomy.free_bytes = 2**30
    with simulated(bundle, roomy, 16) as backend:
        collect(submit_all(backend, calls))
        needed = 2**30 - roomy.free_bytes

    tight, tiny_gpu = SimulatedDevice(), SimulatedDevice()
    tight.free_bytes, tiny_gpu.free_bytes = 0.8 * needed, 0.2 * needed
    with simulated(bundle, tight, 16) as backend:
        np.testing.assert_allclose(collect(submit_all(backend, calls)), on_cpu(calls), atol=TOLERANCE)
    with (
        simulated(bundle, tiny_gpu, 16) as backend,
        pytest.raises(BackendError, match="memory at batch size 8"),
    ):
        submit_all(backend, calls)


@given(st.integers(1, 2000), st.integers(0, 100))
def test_padding_is_under_a_quarter_and_within_capacity(rows, room):
    sizes = batch_sizes("i", rows + room)
    assert sizes == sorted(set(sizes))
    assert sizes[-1] == rows + room
    assert min(size for size in sizes if size >= rows) <= rows * 1.25


def test_a_batch_of_64_needs_20_graphs_and_its_thirds_are_hardly_padded():
    assert len(batch_sizes("p", 64)) == 20
    assert {22, 44, 88, 176} < set(batch_sizes("p", 256))
    assert batch_sizes("text", 64) == [1, 4, 16, 64]
