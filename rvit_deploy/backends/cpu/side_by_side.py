"""Data parallelism on the CPU: runs the parts of a batch concurrently, on a session's own threads.

Threads that share every operator wait for each other hundreds of times in a pass, and all of them stall
whenever a decoder takes the core of one. A thread with a part of its own waits for nothing, and a small part
stays in the cache. One that has no part left helps the others with their operators, as it would anyway.
"""

import math
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait
from itertools import pairwise
from typing import Any

from rvit_deploy.utils import Array

# Each part reads every weight, which takes too large a share of a smaller one's time.
_LEAST_TOKENS = 192


def parts_at_once(threads: int) -> int:
    """How many parts may run concurrently, for sessions that the calling thread will own.

    ONNX Runtime lets go of a session that `run_async` has used only when the main thread next runs Python.
    In a host whose other threads open and close the encoders that may be never, and models would pile up.
    """
    return threads if threading.current_thread() is threading.main_thread() else 1


def split_rows(rows: int, tokens_a_row: int, *, threads: int, at_once: int) -> list[slice]:
    """Split a batch into parts. It stays whole unless it has enough tokens for every thread."""
    parts = rows // math.ceil(_LEAST_TOKENS * threads / at_once / tokens_a_row)
    parts = parts if parts >= at_once else 1
    return [slice(*ends) for ends in pairwise(rows * part // parts for part in range(parts + 1))]


def run_parts(session: Any, parts: Sequence[Mapping[str, Array]], at_once: int) -> list[list[Array]]:
    """Run the parts and return each one's outputs. The calling thread runs some, and waits for all."""
    run = _Run(session, parts)
    for _ in range(at_once - 1):
        run.start_elsewhere()
    while (index := run.take()) is not None:
        run.here(index)
    run.here(len(parts) - 1)
    wait(run.results)
    return [result.result() for result in run.results]


class _Run:
    def __init__(self, session: Any, parts: Sequence[Mapping[str, Array]]) -> None:
        self._session, self._parts = session, parts
        self.results = [Future[list[Array]]() for _ in parts]
        # The last is the caller's: the session's threads can help it with that, but it cannot help them.
        self._waiting = deque(range(len(parts) - 1))

    def take(self) -> int | None:
        try:
            return self._waiting.popleft()
        except IndexError:
            return None

    def here(self, index: int) -> None:
        try:
            self.results[index].set_result(self._session.run(None, self._parts[index]))
        except Exception as error:
            self.results[index].set_exception(error)

    def start_elsewhere(self) -> None:
        if (index := self.take()) is not None:
            try:
                self._session.run_async(None, self._parts[index], self._deliver, index)
            except Exception as error:
                self.results[index].set_exception(error)

    def _deliver(self, outputs: list[Array], index: int, error: str) -> None:
        self.start_elsewhere()
        if error:
            self.results[index].set_exception(RuntimeError(error))
        else:
            self.results[index].set_result(outputs)
