"""One graph's device buffers, and the ring of pinned host buffers that feeds them."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from queue import SimpleQueue

import numpy as np

from rvit_deploy.backends.cuda.protocols import Device, GraphSetup, Program
from rvit_deploy.bundle import Port, Role
from rvit_deploy.utils import Array

_ALIGNMENT = 256  # which TensorRT demands of every tensor
RING_LENGTH = 4
SLOTS = Port("slots", (), "uint64")  # the address of each row's slot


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


def batch_sizes(role: Role, capacity: int) -> list[int]:
    """The sizes that batches are padded to, in rising order. Each costs a capture and a check at the start.

    For frames they are exact up to 8, and then four to each doubling. Those lie just above a third and two
    thirds of a power of two, which is how the paper's schedule divides such a batch between I and P.
    Queries mostly come alone, so text has only the powers of four.
    """
    doublings = range(4, capacity.bit_length() + 1)
    if role == "text":
        sizes = [4**power for power in range(capacity.bit_length())]
    else:
        sizes = [
            *range(1, 9),
            *(-(-step * 2**power // 32) for power in doublings for step in (19, 22, 26, 32)),
        ]
    return [size for size in sizes if size < capacity] + [capacity]


class RingEntry:
    """The staging buffers and events for one batch in flight."""

    def __init__(self, device: Device, inputs: Layout, features: Layout, owner: ExitStack) -> None:
        self.host_inputs = device.allocate_pinned(inputs.size_bytes, owner)
        self.host_inputs.fill(0)
        self.input_views = inputs.views(self.host_inputs)
        self.device_inputs = device.allocate(inputs.size_bytes, owner)
        self.device_features = device.allocate(features.size_bytes, owner)
        self.host_features = features.views(device.allocate_pinned(features.size_bytes, owner))["features"]
        self.uploaded, self.computed, self.downloaded = (device.create_event(owner) for _ in range(3))


class Stage:
    """One graph, ready for each of `sizes`, and its buffers, whose addresses a CUDA graph needs fixed.

    Rows past the end of a batch hold zeros or an earlier batch's values. Both are valid inputs, no row
    affects another, and their results are never read.
    """

    def __init__(self, setup: GraphSetup, program: Program, state: list[Port], sizes: list[int]) -> None:
        device, owner, capacity = setup.device, setup.owner, sizes[-1]
        self.stream, self.sizes, self.capacity = setup.stream, sizes, capacity
        # The largest input comes last, so that one copy takes all that a batch needs and little more.
        from_host = sorted((port for port in setup.inputs if port not in state), key=row_bytes)
        self.inputs = Layout([SLOTS, *from_host], capacity)
        self.state_in = Layout([port for port in setup.inputs if port in state], capacity)
        self.features = Layout(setup.outputs[:1], capacity)
        self.state_out = Layout(setup.outputs[1:], capacity)
        self.addresses: dict[str, int] = {}
        for layout in (self.inputs, self.state_in, self.features, self.state_out):
            if layout.ports:
                layout.address = device.allocate(layout.size_bytes, owner)
                device.zero(layout.address, layout.size_bytes, self.stream)
                self.addresses |= {name: layout.address + offset for name, offset in layout.offsets.items()}
        self.slots_address = self.addresses.pop(SLOTS.name)
        self.ring: SimpleQueue[RingEntry] = SimpleQueue()
        for _ in range(RING_LENGTH):
            self.ring.put(RingEntry(device, self.inputs, self.features, owner))
        # The largest size first: a lack of memory shows at once, and the smaller sizes reuse its memory.
        self.launches = program.bind(sizes[::-1], self.addresses)
        owner.callback(self.launches.clear)

    def padded_size(self, rows: int) -> int:
        return next(size for size in self.sizes if size >= rows)
