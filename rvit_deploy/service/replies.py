"""Streams features as JSON or as an .npz file, in chunks, so that no reply is held whole as text."""

import io
import json
import re
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
from fastapi import Request

from rvit_deploy.features import Features
from rvit_deploy.service.refusals import Refusal

JSON, NPZ = "application/json", "application/x-npz"
_PIECE_BYTES = 1 << 18
_NUMBER_BYTES = 14


def as_json(features: Features) -> Iterator[bytes]:
    rows, size = features.features.shape
    # Nine digits give back the same float32.
    template = b"[" + b",".join([b"%.9g"] * size) + b"]"
    step = max(1, _PIECE_BYTES // (size * _NUMBER_BYTES))
    for first in range(0, rows, step):
        piece = b",".join(template % tuple(row) for row in features.features[first : first + step].tolist())
        yield (b"," if first else b'{"features":[') + piece
    rest = {
        "times_seconds": features.times_seconds.tolist(),
        "kinds": features.kinds.tolist(),
        "metadata": features.metadata,
    }
    yield b"]," + json.dumps(rest, separators=(",", ":")).encode().removeprefix(b"{")


def as_npz(features: Features) -> Iterator[bytes]:
    file = io.BytesIO()
    np.savez(file, allow_pickle=False, **vars(features) | {"metadata": json.dumps(features.metadata)})
    yield from in_pieces(file)


def in_pieces(file: BinaryIO) -> Iterator[bytes]:
    """From its beginning. The file is then closed."""
    with file:
        file.seek(0)
        while piece := file.read(_PIECE_BYTES):
            yield piece


WRITERS = {JSON: as_json, NPZ: as_npz, "application/octet-stream": as_npz}


async def accepted_type(request: Request) -> str:
    """The media type that the Accept header prefers. A named type beats a wildcard, and JSON wins a tie."""
    accept, weights = ",".join(request.headers.getlist("accept")), {}
    for entry in (accept.strip() or "*/*").lower().split(","):
        weight = re.search(r";\s*q\s*=\s*([01]?\.\d+|[01])", entry)
        weights[entry.partition(";")[0].strip()] = float(weight[1]) if weight else 1.0

    def preference(kind: str) -> tuple[float, bool]:
        return weights.get(kind, weights.get("application/*", weights.get("*/*", 0.0))), kind in weights

    best = max(WRITERS, key=preference)
    if not preference(best)[0]:
        raise Refusal(406, f"Accept cannot be {accept!r:.80}. Choose from: {', '.join(WRITERS)}.")
    return best
