"""ONNX Runtime on the CPU. `submit` returns once the batch has run."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from rvit_deploy.architecture import Role
from rvit_deploy.arrays import Array, Floats
from rvit_deploy.backends.onnx_session import open_session
from rvit_deploy.backends.protocol import MAX_LANES, Step
from rvit_deploy.backends.side_by_side import parts_at_once, run_parts, split_rows
from rvit_deploy.bundle import Bundle
from rvit_deploy.errors import BackendError
from rvit_deploy.graph_io import state_ports


class CpuBackend:
    name = "cpu"

    def __init__(self, bundle: Bundle, *, precision: str, batch_size: int, threads: int) -> None:
        self.precision, self.batch_size = precision, batch_size
        self._bundle, self._threads = bundle, threads
        self._at_once = parts_at_once(threads)
        self._sessions: dict[Role, Any] = {}
        self._pool: dict[str, Array] = {}
        self._written: set[int] = set()

    def submit(
        self, step: Step, inputs: Mapping[str, Sequence[Array]], slots: Sequence[int]
    ) -> Future[Floats]:
        role = self._role(step, slots)
        if step == "P" and (empty := set(slots) - self._written):
            raise BackendError(f"A P step named slots that no I step has written: {sorted(empty)}.")
        count = len(next(iter(inputs.values())))
        parts = split_rows(count, self._tokens(step), threads=self._threads, at_once=self._at_once)
        batches = [{name: np.stack(rows[part]) for name, rows in inputs.items()} for part in parts]
        if step == "P":
            for part, batch in zip(parts, batches, strict=True):
                batch.update((name, pool[_rows(slots[part])]) for name, pool in self._pool.items())

        outputs = run_parts(self._session(role), batches, self._at_once)
        for part, batch, (features, *cache) in zip(parts, batches, outputs, strict=True):
            if step == "P" and cache:
                self._update(slots[part], batch["positions"], cache)
            elif step == "I" and slots:
                self._write(slots[part], cache or [features])
        done: Future[Floats] = Future()
        done.set_result(np.concatenate([features for features, *_ in outputs]))
        return done

    def release(self, slot: int) -> None:
        self._written.discard(slot)

    def close(self) -> None:
        self._sessions.clear()
        self._pool.clear()

    def _role(self, step: Step, slots: Sequence[int]) -> Role:
        if step == "I":
            return "i_cached" if slots and self._bundle.manifest.p_encoder == "cached" else "i"
        return "p" if step == "P" else "text"

    def _tokens(self, step: Step) -> int:
        manifest = self._bundle.manifest
        if step == "text":
            assert manifest.text
            return manifest.text.context_length
        vision = manifest.vision
        return 1 + (vision.patches if step == "I" else math.ceil(vision.p_tokens(manifest.kept_patches)))

    def _session(self, role: Role) -> Any:
        if role not in self._sessions:
            graph = self._bundle.graph(role, self.precision)
            self._sessions[role] = open_session(self._bundle, graph, self._threads)
        return self._sessions[role]

    def _write(self, slots: Sequence[int], state: list[Array]) -> None:
        if not self._pool:
            # The system gives these pages only when they are written, so an unused slot costs nothing.
            for port in state_ports(self._bundle.manifest, self.precision):
                self._pool[port.name] = np.empty((self.batch_size + MAX_LANES, *port.shape), port.dtype)
        for pool, rows in zip(self._pool.values(), state, strict=True):
            pool[_rows(slots)] = rows
        self._written.update(slots)

    def _update(self, slots: Sequence[int], positions: Array, updates: list[Array]) -> None:
        tokens = np.pad(positions + 1, ((0, 0), (1, 0)))
        for pool, new in zip(self._pool.values(), updates, strict=True):
            pool[np.array(slots)[:, None], :, tokens] = new.swapaxes(1, 2)


def _rows(slots: Sequence[int]) -> slice | list[int]:
    """A slice where the slots are consecutive, as they mostly are, so that the state is not copied."""
    run = range(slots[0], slots[0] + len(slots))
    return slice(run.start, run.stop) if list(slots) == list(run) else list(slots)
