import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rvit_deploy import BackendError
from rvit_deploy.backends import MAX_LANES
from rvit_deploy.runtime import Batcher
from rvit_deploy.schedules import PlannedFrame
from tests.backend_double import PATIENCE, WatchedBackend, eventually


class Adder:
    """A P step gives its slot's value plus its own, and under `cached` keeps the sum."""

    name, precision = "adder", "fp32"

    def __init__(self, batch_size, cached=True):
        self.batch_size, self.cached, self.state = batch_size, cached, {}

    def submit(self, step, inputs, slots):
        rows = np.stack(inputs["value"])
        assert len(rows) <= self.batch_size
        assert len(set(slots)) == len(slots) or not self.cached
        if step == "P":
            rows = rows + [self.state[slot] for slot in slots]
        if step == "I" or self.cached:
            self.state.update(zip(slots, rows, strict=False))
        done = Future()
        done.set_result(rows)
        return done

    def release(self, slot):
        self.state.pop(slot, None)

    def close(self):
        pass


def frame(kind, value=1):
    return PlannedFrame(kind, {"value": np.array([value], np.float32)}, starts_group=kind == "I")


def start(batch_size=4, *, later=False, cached=True):
    backend = WatchedBackend(Adder(batch_size, cached), later)
    return closing(Batcher(backend, in_order=cached)), backend


@given(
    steps=st.lists(st.tuples(st.integers(0, 3), st.sampled_from("IPPf")), min_size=1, max_size=60),
    batch_size=st.integers(1, 9),
    cached=st.booleans(),
    later=st.booleans(),
)
def test_each_row_comes_from_its_own_group_in_any_order_of_lanes(steps, batch_size, cached, later):
    running, backend = start(batch_size, later=later, cached=cached)
    state, expected, results = {}, [], []
    with running as batcher:
        with ExitStack() as stack:
            lanes = [stack.enter_context(batcher.lane()) for _ in range(4)]
            for value, (lane, kind) in enumerate(steps, 1):
                if kind == "f":
                    batcher.flush()
                    continue
                kind = kind if lane in state else "I"
                expected.append(value + (state[lane] if kind == "P" else 0))
                if kind == "I" or cached:
                    state[lane] = expected[-1]
                results.append(lanes[lane].put(frame(kind, value)))
        assert [result.result(PATIENCE)[0] for result in results] == expected
        eventually(lambda: not backend.held)
    assert backend.broken_rules == []


def test_the_slots_suffice_with_every_lane_open():
    running, backend = start(5)
    with running as batcher, ExitStack() as stack:
        lanes = [stack.enter_context(batcher.lane()) for _ in range(MAX_LANES)]
        results = [lane.put(frame(kind)) for kind in "IPIIP" for lane in lanes]
        batcher.flush()
        assert [result.result(PATIENCE)[0] for result in results[-MAX_LANES:]] == [2] * MAX_LANES
    assert backend.broken_rules == []


def test_frames_of_several_lanes_wait_to_share_a_batch():
    running, backend = start(3)
    with running as batcher, ExitStack() as stack:
        results = [stack.enter_context(batcher.lane()).put(frame("I")) for _ in range(3)]
        results[0].result(PATIENCE)
        assert backend.calls == [("I", 3)]


def test_a_deadline_starts_less_than_a_batch():
    running, _ = start(100)
    with running as batcher, batcher.lane() as lane:
        result = lane.put(frame("I", 7))
        lane.flush(1e6)
        lane.flush(0.01)
        assert result.result(PATIENCE) == 7


def test_a_lane_is_waited_for_unless_none_can_come_free():
    running, _ = start()
    with running as batcher, ExitStack() as stack, ThreadPoolExecutor(1) as pool:
        for _ in range(MAX_LANES - 1):
            stack.enter_context(batcher.lane(lasting=True))
        with batcher.lane():
            last = pool.submit(stack.enter_context, batcher.lane(lasting=True))
            assert not last.done()
        last.result(PATIENCE)
        with pytest.raises(BackendError, match=f"{MAX_LANES} streams open"), batcher.lane():
            pass


def test_a_backend_that_answers_later_is_not_flooded():
    running, backend = start(2, later=True)
    answer, unanswered, answered = threading.Event(), [], []
    backend.before = lambda step: unanswered.append(len(backend.calls) - len(answered))
    backend.after = lambda step, rows: answer.wait(PATIENCE) and (answered.append(1) or rows)
    with running as batcher, ThreadPoolExecutor(1) as pool:
        rows = pool.submit(batcher.run, "I", [frame("I").inputs] * 100)
        eventually(lambda: len(backend.calls) >= 4)
        answer.set()
        assert len(rows.result(PATIENCE)) == 100
    assert max(unanswered) == 4


def fail(*_):
    raise RuntimeError("the\ndevice fell off")


@pytest.mark.parametrize("later", [False, True])
@pytest.mark.parametrize(
    ("hook", "fault", "message"),
    [
        ("before", fail, "The adder backend failed: the device fell off"),
        ("after", fail, "the device fell off"),
        ("after", lambda step, rows: rows[:0], "0 rows for 1"),
        ("after", lambda step, rows: None, "The adder backend failed"),
        ("after", lambda step, rows: rows * np.nan, "The I graph gave NaN"),
    ],
)
def test_a_failed_i_step_fails_its_group_and_no_other(hook, fault, message, later):
    running, backend = start(later=later)
    sound = getattr(backend, hook)
    setattr(backend, hook, lambda step, *rows: (fault if step == "I" else sound)(step, *rows))
    with running as batcher:
        with batcher.lane() as lane:
            results = [lane.put(frame(kind)) for kind in "IPP"]
        for result in results:
            with pytest.raises(BackendError, match=message):
                result.result(PATIENCE)
        setattr(backend, hook, sound)
        with batcher.lane() as lane:
            results = [lane.put(frame(kind)) for kind in "IPP"]
        assert [result.result(PATIENCE)[0] for result in results] == [1, 2, 3]
        eventually(lambda: not backend.held)


def test_a_failing_release_does_not_end_the_worker(caplog):
    running, backend = start(1)
    backend.inner.release = fail
    with running as batcher, batcher.lane() as lane:
        assert [lane.put(frame(kind)).result(PATIENCE)[0] for kind in "IPIP"] == [1, 2, 1, 2]
    assert "the device fell off" in caplog.text


def test_closing_fails_what_waits_and_refuses_more():
    running, backend = start(100)
    with running as batcher, batcher.lane() as lane:
        waiting = lane.put(frame("I"))
        batcher.close()
        with pytest.raises(BackendError, match="closed"):
            waiting.result(PATIENCE)
        with pytest.raises(BackendError, match="closed"):
            lane.put(frame("P"))
    assert (backend.calls, backend.closed) == ([], 1)


def test_a_lane_alone_may_start_on_a_few_frames_and_the_rounds_then_double():
    running, backend = start(10)
    with running as batcher:
        for _ in range(2):
            with batcher.lane(first_round=3) as lane:
                results = [lane.put(frame("I")) for _ in range(29)]
                results[-1].result(PATIENCE)
            eventually(lambda: not backend.held)
    assert [rows for _, rows in backend.calls] == [3, 6, 10, 10] * 2


def test_a_lane_that_joins_another_leaves_the_batches_full():
    running, backend = start(10)
    with running as batcher, batcher.lane(), batcher.lane(first_round=3) as lane:
        results = [lane.put(frame("I")) for _ in range(10)]
        results[-1].result(PATIENCE)
    assert backend.calls == [("I", 10)]


@pytest.mark.parametrize(("files", "passes"), [(6, 2), (3, 8)])
def test_a_gpus_batch_waits_for_most_of_the_files_or_many_passes(monkeypatch, files, passes):
    monkeypatch.setattr("rvit_deploy.runtime.batcher._GATHER_SECONDS", PATIENCE)
    backend = WatchedBackend(Adder(64), False)
    with closing(Batcher(backend, in_order=True, gathers=True)) as batcher, ExitStack() as stack:
        lanes, rows = [stack.enter_context(batcher.lane()) for _ in range(8)], []
        for lane in lanes[:files]:
            rows += [lane.put(PlannedFrame("I", frame("I").inputs)) for _ in range(passes)]
            lane.flush()
        assert all(row.result(PATIENCE) == 1 for row in rows)
        assert backend.calls == [("I", files * passes)]


def test_a_file_does_not_wait_long_for_others_that_stand_still():
    with closing(Batcher(Adder(64), in_order=True, gathers=True)) as batcher, ExitStack() as stack:
        lane, *_ = [stack.enter_context(batcher.lane()) for _ in range(8)]
        row = lane.put(frame("I"))
        lane.flush()
        assert row.result(PATIENCE) == 1
