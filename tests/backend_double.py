"""A backend that wraps the CPU's, checks the protocol's rules, and misbehaves on request."""

import queue
import threading
import time
from concurrent.futures import Future
from contextlib import contextmanager
from unittest import mock

from rvit_deploy import Encoder
from rvit_deploy.backends import MAX_LANES, open_backend

# Far longer than anything takes, even on a loaded machine. It only turns a hang into a failure.
PATIENCE = 90


class WatchedBackend:
    """`before(step)` may block or raise, and `after(step, rows)` gives the result. With `later`, another
    thread completes the futures, as a GPU's does."""

    def __init__(self, inner, later):
        self.name, self.precision, self.batch_size = inner.name, inner.precision, inner.batch_size
        self.inner, self.calls, self.held, self.broken_rules, self.closed = inner, [], set(), [], 0
        self.before, self.after = (lambda step: None), (lambda step, rows: rows)
        self._answers = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._answer, daemon=True) if later else None
        if later:
            self._thread.start()

    def submit(self, step, inputs, slots):
        self.calls.append((step, len(next(iter(inputs.values())))))
        if step == "I":
            if self.held & set(slots) or not all(0 <= slot < self.batch_size + MAX_LANES for slot in slots):
                self.broken_rules.append(("I", slots))
            self.held |= set(slots)
        elif not self.held >= set(slots):
            self.broken_rules.append((step, slots))
        self.before(step)
        answer = (Future(), step, self.inner.submit(step, inputs, slots).result())
        self._answers.put(answer) if self._thread else self._complete(*answer)
        return answer[0]

    def release(self, slot):
        self.held.remove(slot)
        self.inner.release(slot)

    def close(self):
        if self._thread:
            self._answers.put(None)
            self._thread.join()
        self.closed += 1
        self.inner.close()

    def _answer(self):
        while answer := self._answers.get():
            self._complete(*answer)

    def _complete(self, future, step, rows):
        try:
            future.set_result(self.after(step, rows))
        except Exception as error:
            future.set_exception(error)


@contextmanager
def watched(bundle, *, later=False, **options):
    """An Encoder, and its backend."""
    made = []

    def wrap(*arguments, **keywords):
        made.append(WatchedBackend(open_backend(*arguments, **keywords), later))
        return made[0]

    with mock.patch("rvit_deploy.encoder.open_backend", wrap):
        encoder = Encoder(bundle, **{"backend": "cpu", "threads": 1} | options)
    with encoder:
        yield encoder, made[0]
    assert made[0].broken_rules == []
    assert made[0].closed == 1


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.01)
    return result


def our_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("rvit-")}
