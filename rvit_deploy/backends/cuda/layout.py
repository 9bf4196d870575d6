"""The memory layout of a graph's inputs or outputs: aligned offsets within one buffer."""

import math
from collections.abc import Sequence

import numpy as np

from rvit_deploy.bundle import Port
from rvit_deploy.utils import Array

_ALIGNMENT = 256  # which TensorRT demands of every tensor


def row_bytes(port: Port) -> int:
    return math.prod(port.shape) * np.dtype(port.dtype).itemsize


class Layout:
    """One array after another, each with room for `capacity` rows. A smaller batch uses their first rows."""

    def __init__(self, ports: Sequence[Port], capacity: int) -> None:
        self.ports, self._capacity = ports, capacity
        self.address = 0  # of the block that the graph uses, once it is allocated
        self.offsets: dict[str, int] = {}
        self.size_bytes = 0
        for port in ports:
            self.offsets[port.name] = self.size_bytes
            self.size_bytes += -(-capacity * row_bytes(port) // _ALIGNMENT) * _ALIGNMENT

    def used_bytes(self, rows: int) -> int:
        """The length of the block up to the end of the last array's first `rows`."""
        return self.offsets[self.ports[-1].name] + rows * row_bytes(self.ports[-1])

    def views(self, block: Array) -> dict[str, Array]:
        return {
            port.name: np.ndarray((self._capacity, *port.shape), port.dtype, block, self.offsets[port.name])
            for port in self.ports
        }
