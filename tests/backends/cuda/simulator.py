"""A device that runs queued work on the CPU, in any order that its streams and events allow.

Its addresses are real, so ONNX Runtime and torch can use them. Its kernel is the real one, built with gcc.
"""

import ctypes
import itertools
import random
import shutil
import subprocess
import tempfile
import threading
import unittest
from collections import Counter, deque
from contextlib import contextmanager
from functools import cache
from importlib.resources import files
from pathlib import Path

import numpy as np

from rvit_deploy.backends import Gpu
from rvit_deploy.backends.cuda.protocols import BLOCK_THREADS
from rvit_deploy.errors import BackendError

GPU = Gpu(
    index=0,
    name="Simulated",
    compute_capability=(9, 0),
    multiprocessors=132,
    memory_bytes=2**33,
    driver_version="13.0",
)

_KERNEL_ON_CPU = """
#define __global__
static thread_local struct { unsigned x, y, z; } blockIdx, blockDim, threadIdx;
#include "copy_state.cu"
extern "C" void launch(unsigned x, unsigned y, unsigned z, unsigned threads, const u64* a) {
    blockDim.x = threads;
    for (blockIdx.z = 0; blockIdx.z < z; blockIdx.z++)
        for (blockIdx.y = 0; blockIdx.y < y; blockIdx.y++)
            for (blockIdx.x = 0; blockIdx.x < x; blockIdx.x++)
                for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++)
                    copy_state(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10]);
}
"""


def compile_library(source, *flags):
    if not shutil.which("g++"):
        raise unittest.SkipTest("needs g++")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "library.so"
        command = ["g++", "-O1", "-shared", "-fPIC", *flags, "-x", "c++", "-", "-o", path]
        subprocess.run(command, input=source, text=True, check=True)
        return ctypes.CDLL(str(path))


@cache
def _kernel():
    return compile_library(_KERNEL_ON_CPU, f"-I{files('rvit_deploy') / 'assets'}")


def at(address, size_bytes):
    return np.frombuffer((ctypes.c_uint8 * size_bytes).from_address(address), np.uint8)


class _Mark:
    """One recording of an event."""

    reached = False


class SimulatedDevice:
    """`eagerness` is the chance that work runs before anyone waits for it.

    `order` ranks streams by when they were made, and the first that can run does; without it the choice is
    random. `ignored_wait(stream, event)` says which waits to leave out.
    """

    def __init__(self, seed=0, *, eagerness=0.3, order=None, has_graphs=True, gpu=GPU):
        self.gpu, self.has_graphs = gpu, has_graphs
        self.ignored_wait = lambda: False
        self.free_bytes = float("inf")
        self.live = {}  # everything that was made and not yet freed
        self.made = Counter()
        self.frees = 0  # each may wait for the whole device
        self.history = []  # the stream of each piece of work, as it ran
        self.fault = None  # as on a GPU, every call fails once there is one
        self.misuse = []
        self._random, self._eagerness, self._order = random.Random(seed), eagerness, order
        self._lock = threading.Condition()
        self._thread = threading.local()
        self._numbers = itertools.count(16, 16)
        self._queues, self._marks, self._captures = {}, {}, {}
        self._pinned = set()
        self._held = False
        self._kernel = _kernel()

    @contextmanager
    def current(self):
        self._thread.depth = getattr(self._thread, "depth", 0) + 1
        try:
            yield
        finally:
            self._thread.depth -= 1

    @contextmanager
    def held(self):
        """Nothing runs inside the block, so that all of its work is queued at once."""
        self._held = True
        try:
            yield
        finally:
            with self._lock:
                self._held = False
                self._lock.notify_all()

    def allocate(self, size_bytes, owner):
        if size_bytes > self.free_bytes:
            raise MemoryError("simulated")
        address = self._memory(size_bytes, owner)
        self.free_bytes -= size_bytes
        owner.callback(lambda: setattr(self, "free_bytes", self.free_bytes + size_bytes))
        return address

    def allocate_pinned(self, size_bytes, owner):
        address = self._memory(size_bytes, owner)
        self._pinned.add(address)
        owner.callback(self._pinned.remove, address)
        return self.live[address]

    def create_stream(self, owner):
        stream = self._make("stream", owner)
        with self._lock:
            self._queues[stream] = deque()
        return stream

    def create_event(self, owner):
        return self._make("event", owner)

    def load_kernel(self, ptx, name, owner):
        self._require(f".entry {name}(".encode() in ptx, "no such kernel")
        self._make("kernel", owner)

        def launch(grid, arguments, stream):
            self._require(len(arguments) == ptx.count(b".param .u64"), "wrong number of arguments")
            values = (ctypes.c_uint64 * len(arguments))(*arguments)
            self.enqueue(stream, lambda: self._run_kernel(grid, values))

        return launch

    def capture(self, launch, stream, owner):
        self._require(self.has_graphs, "a capture without graphs")
        self.begin_capture(stream)
        try:
            launch()
        finally:
            work = self.end_capture(stream)
        graph = self._make("graph", owner)
        return lambda: self.replay(graph, work, stream)

    def begin_capture(self, stream):
        self._captures[stream] = []

    def end_capture(self, stream):
        return self._captures.pop(stream)

    def replay(self, graph, work, stream):
        self._require(graph in self.live, "a freed graph")
        self.enqueue(stream, lambda: [piece() for piece in work])

    def upload(self, target, source, stream):
        self._transfer(target, source.ctypes.data, source.nbytes, stream, (False, True))

    def download(self, target, source, stream):
        self._transfer(target.ctypes.data, source, target.nbytes, stream, (True, False))

    def copy(self, target, source, size_bytes, stream):
        self._transfer(target, source, size_bytes, stream, (False, False))

    def zero(self, target, size_bytes, stream):
        self.enqueue(stream, lambda: self.view(target, size_bytes).fill(0))

    def record(self, event, stream):
        self._require(event in self.live, "a freed event")
        mark = self._marks[event] = _Mark()
        self.enqueue(stream, lambda: setattr(mark, "reached", True))

    def wait(self, stream, event):
        if not self.ignored_wait() and event in self._marks:
            self.enqueue(stream, self._marks[event])

    def synchronize_event(self, event):
        mark = self._marks[event]
        with self._lock:
            self._lock.wait(0.001)  # a GPU takes its time, in which the host queues more
        self._run_until(lambda: mark.reached)

    def synchronize_stream(self, stream):
        self._run_until(lambda: not self._queues[stream])

    def enqueue(self, stream, work):
        self._check_call()
        self._require(stream in self.live, "a freed stream")
        if stream in self._captures:
            self._captures[stream].append(work)
            return
        with self._lock:
            self._queues[stream].append(work)
            while not self._held and self._random.random() < self._eagerness and self._step():
                pass

    def view(self, address, size_bytes, pinned=False):
        for start, block in tuple(self.live.items()):
            if isinstance(block, np.ndarray) and start <= address <= start + len(block) - size_bytes:
                self._require((start in self._pinned) == pinned, "the wrong kind of memory")
                return block[address - start :][:size_bytes]
        raise BackendError("an illegal address")

    def check_clean(self):
        assert not self.misuse, self.misuse
        assert not self.live, f"{len(self.live)} things were not freed"

    def _run_kernel(self, grid, values):
        """Check first what the kernel will touch, since a wild write would end the test run."""
        slots, positions, batch, stride, heads, slot_tokens, tokens, units, unit, _, prefix = values
        _, tensors, rows = grid
        self.view(batch + (tensors - 1) * stride, rows * heads * tokens * units * unit)
        for address in self.view(slots, 8 * rows).view(np.uint64).tolist():
            self.view(address, tensors * heads * slot_tokens * units * unit)
            self._require(address % unit == batch % unit == stride % unit == 0, "a misaligned address")
        if (
            positions
            and self.view(positions, 8 * rows * (tokens - prefix)).view(np.uint64).max()
            >= slot_tokens - prefix
        ):
            raise BackendError("an illegal address")
        self._kernel.launch(*grid, BLOCK_THREADS, values)

    def _transfer(self, target, source, size_bytes, stream, pinned):
        def move():
            self.view(target, size_bytes, pinned[0])[:] = self.view(source, size_bytes, pinned[1])

        self.enqueue(stream, move)

    def _memory(self, size_bytes, owner):
        block = np.full(size_bytes + 255, 0xFF, np.uint8)  # NaN as floats, and out of range as indices
        block = block[-block.ctypes.data % 256 :][:size_bytes]
        return self._make("memory", owner, block.ctypes.data, block)

    def _make(self, kind, owner, number=None, content=None):
        self._check_call()
        self._require(not self._captures, f"a {kind} made during a capture")
        number = number or next(self._numbers)
        self.live[number] = kind if content is None else content
        self.made[kind] += 1
        owner.callback(self._free, number)
        return number

    def _free(self, number):
        self._require(getattr(self._thread, "depth", 0), "freed with no context")
        self._require(self.fault or not any(self._queues.values()), "freed while work was queued")
        self.frees += 1
        del self.live[number]

    def _run_until(self, done):
        self._check_call()
        with self._lock:
            self._lock.wait_for(lambda: not self._held)
            while not done():
                if not self._step():
                    self._check_call()
                    self._require(False, "deadlock")
        self._check_call()

    def _step(self):
        queues = list(self._queues.items())
        ready = [n for n, (_, queue) in enumerate(queues) if queue and getattr(queue[0], "reached", True)]
        if self.fault or not ready:
            return False
        chosen = min(ready, key=self._order.index) if self._order else self._random.choice(ready)
        if callable(work := queues[chosen][1].popleft()):
            self.history.append(chosen)
            try:
                work()
            except Exception as error:
                self.fault = error
        return True

    def _check_call(self):
        self._require(getattr(self._thread, "depth", 0), "a call with no context")
        if self.fault:
            raise BackendError(f"The simulated GPU failed: {self.fault!r}")

    def _require(self, condition, what):
        if not condition:
            self.misuse.append(what)
            raise AssertionError(what)
