"""Ways to look into a library's folder that do not go through the package."""

import json
from pathlib import Path

import numpy as np

LIBRARY = Path("li#b?r%20ary 'é")


def indexed_keys(library=LIBRARY):
    return {key for path in (library / "index").glob("*.npy") for key in np.load(path)["video"].tolist()}


def holders(library, *secrets):
    """The files whose name or content has one of these texts, in any encoding, or of these bytes."""
    texts = [form for each in secrets if isinstance(each, str) for form in (each, json.dumps(each)[1:-1])]
    needles = [text.encode(codec, "surrogatepass") for text in texts for codec in ("utf-8", "utf-32-le")]
    needles += [each for each in secrets if isinstance(each, bytes)]
    files = {path: path.name.encode() + path.read_bytes() for path in library.rglob("*") if path.is_file()}
    return [path.name for path, content in files.items() if any(needle in content for needle in needles)]


def rows(library=LIBRARY):
    return sorted(len(np.load(path)["features"]) for path in (library / "features").glob("*.npz"))
