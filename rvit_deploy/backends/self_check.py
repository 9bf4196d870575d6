"""Startup self-check for GPU backends: compares each graph's output with the bundle's reference."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import TypeAlias

import numpy as np

from rvit_deploy.backends.protocol import Inputs
from rvit_deploy.bundle import REFERENCE, Bundle, Manifest, Role, input_ports
from rvit_deploy.utils import Array, Floats, Indices, load_arrays

MIN_COSINE = 0.999

# Each graph's inputs by name, and under `<role>_features` what the FP32 torch module gave for them.
Reference: TypeAlias = Mapping[str, Array]
Start: TypeAlias = Callable[[Role, Inputs, Sequence[int]], Future[Floats]]


def read_reference(bundle: Bundle) -> Reference:
    return load_arrays(bundle.verified(REFERENCE))


def private_slots(reference: Reference) -> range:
    """The slots that the self-check uses. They are negative, so that no caller's slot is touched."""
    return range(-len(reference["pixels"]), 0)


def worst_cosine(
    role: Role, sizes: Sequence[int], manifest: Manifest, reference: Reference, start: Start
) -> tuple[float, int]:
    """The lowest cosine between a graph's output and the reference, or NaN, and the batch size that gave it.

    Each size has a CUDA graph of its own, so each is filled with the reference rows, repeated. Equal rows
    share a slot, and write the same values to it. For the P graph, I steps first write the slots, so the slot
    copies are checked too.
    """
    slots, cached = private_slots(reference), manifest.p_encoder == "cached"

    def run(role: Role, rows: Indices, names: Sequence[str], with_slots: bool) -> Future[Floats]:
        inputs = {name: list(reference[name][rows]) for name in names}
        return start(role, inputs, [slots[row] for row in rows] if with_slots else [])

    runs = []
    for turn, size in enumerate((len(slots), *sizes)):
        # Each turn starts at another row, or a graph that wrote nothing would pass on the last output.
        rows = (turn + np.arange(size)) % len(slots)
        if role != "p":
            runs.append((rows, run(role, rows, [port.name for port in input_ports(manifest, role)], False)))
            continue
        if cached or not turn:  # only a P step shows whether a size's keys and values are right
            run("i_cached" if cached else "i", rows, ["pixels"], True)
        # The same frame gives the same features twice, unless the first step updated the wrong rows.
        runs += [(rows, run(role, rows, ["patches", "positions"], True)) for _ in range(1 + cached)]
    cosines = [_lowest_cosine(result.result(), reference[f"{role}_features"][rows]) for rows, result in runs]
    worst = int(np.argmin(cosines))  # the first NaN, if there is one
    return cosines[worst], len(runs[worst][0])


def _lowest_cosine(found: Floats, expected: Array) -> float:
    expected = expected.astype(np.float64)
    with np.errstate(all="ignore"):
        cosines = (found * expected).sum(1) / np.linalg.norm(found, axis=1) / np.linalg.norm(expected, axis=1)
    return float(cosines.min())
