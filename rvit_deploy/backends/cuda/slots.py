"""Slot storage in device memory, and the kernel that copies state between slots and a batch."""

import math
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from importlib.resources import files

from rvit_deploy.backends.cuda.protocols import BLOCK_THREADS, Device
from rvit_deploy.backends.cuda.stage import Layout, row_bytes
from rvit_deploy.bundle import Port
from rvit_deploy.errors import BackendError

_SLOTS_IN_SLAB = 4
_RESERVED_SHARE = 1 / 16  # of the GPU's memory


class SlotPool:
    """Slots are reserved at the start, up to a share of the GPU. Past that, the pool grows as they are used.

    One slot may be 25 MB, and one video needs far fewer than the protocol allows.
    """

    def __init__(self, device: Device, ports: Sequence[Port], prefix_tokens: int, owner: ExitStack) -> None:
        self._prefix_tokens = prefix_tokens
        self._device, self._owner, self._port = device, owner, ports[0]  # the ports all have one shape
        self.slot_bytes = len(ports) * row_bytes(self._port)
        self._taken: dict[int, int] = {}
        self._free: list[int] = []
        ptx = (files("rvit_deploy") / "assets/copy_state.ptx").read_bytes()
        self._kernel = device.load_kernel(ptx, "copy_state", self._owner)

    def reserve(self, count: int) -> None:
        """Allocate up to `count` slots in all, so that no batch has to. A full GPU is no fault yet."""
        affordable = int(self._device.gpu.memory_bytes * _RESERVED_SHARE / self.slot_bytes)
        if (missing := min(count, affordable) - len(self._free) - len(self._taken)) > 0:
            with suppress(MemoryError):
                self._grow(missing)

    def claim(self, slots: Sequence[int]) -> list[int]:
        """Allocate the slots that an I step is to write, and return their device addresses."""
        for slot in slots:
            if slot not in self._taken:
                if not self._free:
                    self._grow(_SLOTS_IN_SLAB)
                self._taken[slot] = self._free.pop()
        return self.find(slots)

    def find(self, slots: Sequence[int]) -> list[int]:
        if empty := set(slots) - self._taken.keys():
            raise BackendError(f"A P step named slots that no I step has written: {sorted(empty)}.")
        return [self._taken[slot] for slot in slots]

    def release(self, slot: int) -> None:
        if slot in self._taken:
            self._free.append(self._taken.pop(slot))

    def move(
        self, batch: Layout, rows: int, stream: int, *, slots: int, to_slots: bool, positions: int = 0
    ) -> None:
        """Queue the copy. `slots` and `positions` are device arrays: see assets/copy_state.cu."""
        heads, slot_tokens = (*self._port.shape[:-1], 1, 1)[:2]  # an I-feature is one head of one token
        token_bytes = row_bytes(self._port) // (heads * slot_tokens)
        batch_bytes = row_bytes(batch.ports[0])
        unit = 16 if token_bytes % 16 == 0 else 2
        grid = (math.ceil(batch_bytes / unit / BLOCK_THREADS), len(batch.ports), rows)
        shape = (heads, slot_tokens, batch_bytes // (heads * token_bytes), token_bytes // unit, unit)
        stride = batch.size_bytes // len(batch.ports)
        self._kernel(
            grid,
            (slots, positions, batch.address, stride, *shape, int(to_slots), self._prefix_tokens),
            stream,
        )

    def _grow(self, count: int) -> None:
        slab = self._device.allocate(count * self.slot_bytes, self._owner)
        self._free += range(slab, slab + count * self.slot_bytes, self.slot_bytes)
