"""ONNX Runtime on the CPU. `submit` returns once the batch has run."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from functools import cache

import numpy as np

from rvit_deploy.backends.cpu.host_slots import HostSlots
from rvit_deploy.backends.cpu.side_by_side import parts_at_once, run_parts, split_rows
from rvit_deploy.backends.onnx_session import open_session
from rvit_deploy.backends.protocol import MAX_LANES, Step, role_of
from rvit_deploy.bundle import Bundle, state_ports
from rvit_deploy.utils import Array, Floats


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

    def submit(
        self, step: Step, inputs: Mapping[str, Sequence[Array]], slots: Sequence[int]
    ) -> Future[Floats]:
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
