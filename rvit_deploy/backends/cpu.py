"""ONNX Runtime on the CPU. Each batch runs at once, in the calling thread."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from rvit_deploy.architecture import Role
from rvit_deploy.arrays import Array, Floats
from rvit_deploy.backends.onnx_session import open_session
from rvit_deploy.backends.protocol import MAX_LANES, Step
from rvit_deploy.bundle import Bundle
from rvit_deploy.errors import BackendError
from rvit_deploy.graph_io import state_ports


class CpuBackend:
    name = "cpu"

    def __init__(self, bundle: Bundle, *, precision: str, batch_size: int, threads: int) -> None:
        self.precision, self.batch_size = precision, batch_size
        self._bundle, self._threads = bundle, threads
        self._cached = bundle.manifest.p_encoder == "cached"
        self._sessions: dict[Role, Any] = {}
        self._pool: dict[str, Array] = {}
        self._written: set[int] = set()

    def submit(
        self, step: Step, inputs: Mapping[str, Sequence[Array]], slots: Sequence[int]
    ) -> Future[Floats]:
        batch = {name: np.stack(rows) for name, rows in inputs.items()}
        done: Future[Floats] = Future()
        if step == "P":
            done.set_result(self._p_step(batch, slots))
        elif slots:
            done.set_result(self._i_step(batch, slots))
        else:
            done.set_result(self._run("text" if step == "text" else "i", batch)[0])
        return done

    def release(self, slot: int) -> None:
        self._written.discard(slot)

    def close(self) -> None:
        self._sessions.clear()
        self._pool.clear()

    def _i_step(self, batch: dict[str, Array], slots: Sequence[int]) -> Floats:
        if not self._pool:
            # The system gives these pages only when they are written, so an unused slot costs nothing.
            for port in state_ports(self._bundle.manifest, self.precision):
                self._pool[port.name] = np.empty((self.batch_size + MAX_LANES, *port.shape), port.dtype)
        features, *cache = self._run("i_cached" if self._cached else "i", batch)
        for pool, state in zip(self._pool.values(), cache or [features], strict=True):
            pool[_rows(slots)] = state
        self._written.update(slots)
        return features

    def _p_step(self, batch: dict[str, Array], slots: Sequence[int]) -> Floats:
        if empty := set(slots) - self._written:
            raise BackendError(f"A P step named slots that no I step has written: {sorted(empty)}.")
        features, *updates = self._run(
            "p", batch | {name: pool[_rows(slots)] for name, pool in self._pool.items()}
        )
        if updates:
            tokens = np.pad(batch["positions"] + 1, ((0, 0), (1, 0)))
            for pool, new in zip(self._pool.values(), updates, strict=True):
                pool[np.array(slots)[:, None], :, tokens] = new.swapaxes(1, 2)
        return features

    def _run(self, role: Role, inputs: dict[str, Array]) -> list[Array]:
        if role not in self._sessions:
            graph = self._bundle.graph(role, self.precision)
            self._sessions[role] = open_session(self._bundle, graph, self._threads)
        outputs: list[Array] = self._sessions[role].run(None, inputs)
        return outputs


def _rows(slots: Sequence[int]) -> slice | list[int]:
    """A slice where the slots are consecutive, as they mostly are, so that the state is not copied."""
    run = range(slots[0], slots[0] + len(slots))
    return slice(run.start, run.stop) if list(slots) == list(run) else list(slots)
