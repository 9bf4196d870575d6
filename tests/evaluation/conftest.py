import json
import shutil
from dataclasses import asdict

import numpy as np
import pytest

from rvit_deploy import Encoder
from rvit_deploy.bundle import LABELS, MANIFEST, describe_file

COLOURS = {"red": (255, 0, 0), "lime": (0, 255, 0), "blue": (0, 0, 255), "white": (255, 255, 255)}
COLOURS |= {"black": (0, 0, 0), "yellow": (255, 255, 0), "cyan": (0, 255, 255)}


@pytest.fixture
def write(tmp_path):
    def to_file(content, name="data.txt"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return to_file


@pytest.fixture(scope="session")
def colour_bundle(cached_bundle, tmp_path_factory):
    """A tiny classifier with known answers: each label's vector is the feature of that colour."""
    path = shutil.copytree(cached_bundle, tmp_path_factory.mktemp("colours") / "bundle")
    with Encoder(path, backend="cpu", threads=1) as encoder:
        vectors = encoder.encode_image([np.full((64, 64, 3), rgb, np.uint8) for rgb in COLOURS.values()])
    np.savez(path / LABELS, labels=list(COLOURS), vectors=np.stack([each.vector for each in vectors]))
    manifest = json.loads((path / MANIFEST).read_text())
    manifest["files"][LABELS] = asdict(describe_file(path / LABELS))
    (path / MANIFEST).write_text(json.dumps(manifest))
    return path
