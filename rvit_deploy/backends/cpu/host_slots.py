"""Slot storage for the CPU backend. It avoids copies, since under `cached` a slot is megabytes."""

from collections.abc import Sequence

import numpy as np

from rvit_deploy.bundle import Port, token_rows
from rvit_deploy.errors import BackendError
from rvit_deploy.utils import Array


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
