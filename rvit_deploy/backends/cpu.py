"""The `cpu` backend: ONNX Runtime on the host. `submit` returns once the batch has run.

Threads that share every operator wait for each other hundreds of times in a pass, and all of them stall
whenever a decoder takes the core of one. A thread with a part of its own waits for nothing, and a small part
stays in the cache. One that has no part left helps the others with their operators, as it would anyway.
"""

import math
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

from rvit_deploy.backends.onnx_session import open_session
from rvit_deploy.backends.protocol import MAX_LANES, Inputs, Step, role_of
from rvit_deploy.bundle import Bundle, Port, state_ports, token_rows
from rvit_deploy.errors import BackendError
from rvit_deploy.utils import Array, Floats

# Each part reads every weight, which takes too large a share of a smaller one's time.
_LEAST_TOKENS = 192


class CpuBackend:
    name = "cpu"

    def __init__(self, bundle: Bundle, *, precision: str, batch_size: int, threads: int) -> None:
        self.precision, self.batch_size = precision, batch_size
        self._bundle, self._threads = bundle, threads
        self._at_once = parts_at_once(threads)
        # Each graph is loaded on first use.
        self._session = cache(lambda role: open_session(bundle, bundle.graph(role, precision), threads))
        ports = state_ports(bundle.manifest, precision)
        self._slots = HostSlots(
            ports,
            slots=batch_size + MAX_LANES,
            batch_size=batch_size,
            prefix_tokens=bundle.manifest.vision.prefix_tokens,
        )

    def submit(self, step: Step, inputs: Inputs, slots: Sequence[int]) -> Future[Floats]:
        state = self._slots.read(slots) if step == "P" else {}
        count = len(next(iter(inputs.values())))
        parts = split_rows(count, self._tokens(step), threads=self._threads, at_once=self._at_once)
        batches = [
            {name: np.stack(rows[part]) for name, rows in inputs.items()}
            | {name: rows[part] for name, rows in state.items()}
            for part in parts
        ]
        session = self._session(role_of(step, slots, self._bundle.manifest.p_encoder))
        outputs = run_parts(session, batches, self._at_once)
        if step == "I" and slots:
            kept = [keys_values or [features] for features, *keys_values in outputs]
            self._slots.write(slots, [row for arrays in kept for row in zip(*arrays, strict=True)])
        for part, batch, (_, *keys_values) in zip(parts, batches, outputs, strict=True):
            if step == "P" and keys_values:
                self._slots.update(slots[part], batch["positions"], keys_values)
        done: Future[Floats] = Future()
        done.set_result(np.concatenate([features for features, *_ in outputs]))
        return done

    def release(self, slot: int) -> None:
        self._slots.release(slot)

    def close(self) -> None:
        self._session.cache_clear()
        self._slots.clear()

    def _tokens(self, step: Step) -> int:
        manifest = self._bundle.manifest
        if step == "text":
            assert manifest.text
            return manifest.text.context_length
        vision = manifest.vision
        patches = vision.patches if step == "I" else math.ceil(vision.p_tokens(manifest.kept_patches))
        return vision.prefix_tokens + patches


class HostSlots:
    def __init__(self, ports: Sequence[Port], *, slots: int, batch_size: int, prefix_tokens: int) -> None:
        self._prefix = prefix_tokens
        self._ports, self._slots, self._batch_size = ports, slots, batch_size
        self._pools: list[Array] = []
        self._gathered: list[Array] = []
        self._stored: set[int] = set()
        self._fresh: dict[int, Sequence[Array]] = {}  # still in the latest I step's outputs

    def write(self, slots: Sequence[int], rows: Sequence[Sequence[Array]]) -> None:
        """Record each slot's state. The copy is deferred, so a group with no P step is never copied."""
        self._store(list(self._fresh))  # or one slow video's row would hold a whole batch's memory
        self._fresh = dict(zip(slots, rows, strict=True))

    def read(self, slots: Sequence[int]) -> dict[str, Array]:
        """The state inputs of a P step, one row for each slot. They are valid until the next call."""
        self._store([slot for slot in dict.fromkeys(slots) if slot in self._fresh])
        if empty := set(slots) - self._stored:
            raise BackendError(f"A P step named slots that no I step has written: {sorted(empty)}.")
        first, count = slots[0], len(slots)
        if list(slots) == list(range(first, first + count)):
            state = [pool[first : first + count] for pool in self._pools]
        else:
            # Into memory that is kept, since new pages cost several times the copy. `clip` skips a buffer.
            self._gathered = self._gathered or self._allocate(self._batch_size)
            state = [
                pool.take(slots, 0, out[:count], mode="clip")
                for pool, out in zip(self._pools, self._gathered, strict=True)
            ]
        return {port.name: rows for port, rows in zip(self._ports, state, strict=True)}

    def update(self, slots: Sequence[int], positions: Array, updates: Sequence[Array]) -> None:
        """Replace the prefix tokens' keys and values, and those at `positions`, in slots that were read."""
        tokens = token_rows(positions, self._prefix)
        for pool, new in zip(self._pools, updates, strict=True):
            pool[np.array(slots)[:, None], :, tokens] = new.swapaxes(1, 2)

    def release(self, slot: int) -> None:
        self._stored.discard(slot)
        self._fresh.pop(slot, None)

    def clear(self) -> None:
        self._pools, self._gathered, self._stored, self._fresh = [], [], set(), {}

    def _store(self, slots: Sequence[int]) -> None:
        for slot in slots:
            self._pools = self._pools or self._allocate(self._slots)
            for pool, row in zip(self._pools, self._fresh.pop(slot), strict=True):
                pool[slot] = row
            self._stored.add(slot)

    def _allocate(self, rows: int) -> list[Array]:
        """The OS maps pages on first write, so an unused row costs no memory."""
        return [np.empty((rows, *port.shape), port.dtype) for port in self._ports]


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
