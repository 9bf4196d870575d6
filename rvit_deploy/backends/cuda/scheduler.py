"""Chains upload, I, P and download on four streams. docs/development.md draws the order."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from functools import partial

import numpy as np

from rvit_deploy.backends.cuda.protocols import Device, Executor, GraphSetup
from rvit_deploy.backends.cuda.slots import SlotPool
from rvit_deploy.backends.cuda.stage import SLOTS, RingEntry, Stage, batch_sizes
from rvit_deploy.backends.protocol import Inputs
from rvit_deploy.bundle import Manifest, Role, input_ports, output_ports, state_ports
from rvit_deploy.errors import BackendError
from rvit_deploy.utils import DaemonPool, Floats

# A batch's keys and values may fill this share of the GPU. An executor may hold several copies of them.
_STATE_SHARE = 1 / 32


class Scheduler:
    """Call it from one thread, within `device.current()`. A background thread delivers the features."""

    def __init__(
        self, device: Device, executor: Executor, manifest: Manifest, precision: str, batch_size: int
    ) -> None:
        self.halved, self._batch_size = False, batch_size
        self._device, self._executor, self._manifest = device, executor, manifest
        self._precision = precision
        self._state = state_ports(manifest, self._own_precision("p"))
        self._stages: dict[Role, Stage] = {}
        self._stage_owner = ExitStack()
        self._deliverer = DaemonPool(1, "rvit-delivery")
        self._last_delivery: Future[Floats] | None = None
        with ExitStack() as owner:
            self._streams = [device.create_stream(owner) for _ in range(4)]
            self._upload, self._i, self._p, self._download = self._streams
            self._slots_written, self._slots_used = device.create_event(owner), device.create_event(owner)
            # The pool allocates later too, so it has a stack of its own, which `pop_all` does not empty.
            self.pool = SlotPool(
                device, self._state, manifest.vision.prefix_tokens, owner.enter_context(ExitStack())
            )
            self._owner = owner.pop_all()

    def load(self, role: Role) -> Stage:
        """Load and capture the graph, unless it is loaded. Its capacity may be less than the batch size."""
        if role not in self._stages:
            self._drain()
            owner = self._stage_owner.enter_context(ExitStack())
            try:
                self._stages[role] = self._create_stage(role, owner)
            except BaseException:
                self._drain()
                owner.close()
                raise
        return self._stages[role]

    def launch(self, stage: Stage, inputs: Inputs, slots: Sequence[int]) -> Future[Floats]:
        """Queue one batch, waiting only while the ring is full. If it raises, the batch may be sent again."""
        rows = len(next(iter(inputs.values())))
        addresses = self.pool.find(slots) if stage.state_in.ports else self.pool.claim(slots)
        entry = stage.ring.get()
        try:
            entry.input_views[SLOTS.name][: len(slots)] = addresses
            for port in stage.inputs.ports[1:]:
                np.stack(inputs[port.name], out=entry.input_views[port.name][:rows])
            self._enqueue(stage, entry, rows, stage.padded_size(rows), keeps_state=bool(slots))
        except BaseException:
            self._drain()  # what was queued may still read the entry
            stage.ring.put(entry)
            raise
        return self._later(partial(self._deliver, stage, entry, rows))

    def join(self, parts: Sequence[Future[Floats]]) -> Future[Floats]:
        """The features of several launches, one after another."""
        return self._later(lambda: np.concatenate([part.result() for part in parts]))

    def halve(self) -> None:
        """Free every graph; each loads again with half its capacity. The slots keep their state."""
        self._unload()
        self.halved = True

    def close(self) -> None:
        with self._owner:
            self._unload()
            self._deliverer.close()

    def _unload(self) -> None:
        """Freeing memory may wait for the whole device, so only closing and running out of memory do it."""
        self._drain()
        self._stages.clear()
        self._stage_owner.close()

    def _own_precision(self, role: Role) -> str:
        graphs = self._manifest.graphs  # the manifest of an in-memory module lists none
        return graphs[self._precision][role].precision if graphs else self._precision

    def _create_stage(self, role: Role, owner: ExitStack) -> Stage:
        precision = self._own_precision(role)
        setup = GraphSetup(
            device=self._device,
            role=role,
            precision=precision,
            inputs=input_ports(self._manifest, role, precision),
            outputs=output_ports(self._manifest, role, precision),
            stream=self._i if role in ("i", "i_cached") else self._p,
            owner=owner,
            captures=self._device.has_graphs,
        )
        program = self._executor(setup)
        capacity = min(self._batch_size, program.max_batch_size or self._batch_size)
        if role in ("i_cached", "p"):
            capacity = min(capacity, int(self._device.gpu.memory_bytes * _STATE_SHARE / self.pool.slot_bytes))
        sizes = batch_sizes(role, max(1, capacity // 2 if self.halved else capacity))
        return Stage(setup, program, self._state, sizes)

    def _enqueue(self, stage: Stage, entry: RingEntry, rows: int, size: int, *, keeps_state: bool) -> None:
        device, stream = self._device, stage.stream
        sent, features = stage.inputs.used_bytes(rows), entry.host_features[:rows]

        device.upload(entry.device_inputs, entry.host_inputs[:sent], self._upload)
        device.record(entry.uploaded, self._upload)

        device.wait(stream, entry.uploaded)
        device.copy(stage.inputs.address, entry.device_inputs, sent, stream)
        if stage.state_in.ports:
            self._p_step(stage, rows, size)
        else:
            stage.launches[size]()
        device.copy(entry.device_features, stage.features.address, features.nbytes, stream)
        device.record(entry.computed, stream)
        if keeps_state and not stage.state_in.ports:
            self._write_slots(stage, rows)

        device.wait(self._download, entry.computed)
        device.download(features, entry.device_features, self._download)
        device.record(entry.downloaded, self._download)

    def _write_slots(self, stage: Stage, rows: int) -> None:
        # Earlier P steps may still use these slots. Only this copy waits: the I graph ran beside them.
        self._device.wait(self._i, self._slots_used)
        state = stage.state_out if stage.state_out.ports else stage.features
        self.pool.move(state, rows, self._i, slots=stage.slots_address, to_slots=True)
        self._device.record(self._slots_written, self._i)

    def _p_step(self, stage: Stage, rows: int, size: int) -> None:
        self._device.wait(self._p, self._slots_written)
        self.pool.move(stage.state_in, rows, self._p, slots=stage.slots_address, to_slots=False)
        stage.launches[size]()
        if stage.state_out.ports:
            where = {"slots": stage.slots_address, "positions": stage.addresses["positions"]}
            self.pool.move(stage.state_out, rows, self._p, to_slots=True, **where)
        self._device.record(self._slots_used, self._p)

    def _later(self, call: Callable[[], Floats]) -> Future[Floats]:
        """Run `call` in the background, after all earlier ones."""
        self._last_delivery = self._deliverer.submit(call)
        return self._last_delivery

    def _deliver(self, stage: Stage, entry: RingEntry, rows: int) -> Floats:
        try:
            with self._device.current():
                self._device.synchronize_event(entry.downloaded)
            return entry.host_features[:rows].astype(np.float32)  # a copy, since the entry is used again
        finally:
            stage.ring.put(entry)

    def _drain(self) -> None:
        """Synchronise our four streams, not the whole device. A fault is left for the next call to raise."""
        if self._last_delivery:
            wait([self._last_delivery])
        for stream in self._streams:
            with suppress(BackendError):
                self._device.synchronize_stream(stream)
