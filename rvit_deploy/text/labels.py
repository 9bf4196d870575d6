"""Label lookup for classifier backbones, which have no text tower: a label's weights are its query."""

import difflib
import unicodedata
from collections import defaultdict
from pathlib import Path

import numpy as np

from rvit_deploy.errors import OptionError, mention
from rvit_deploy.utils import Floats, load_arrays, logger


def _names(label: str) -> tuple[str, ...]:
    names = unicodedata.normalize("NFKC", label).casefold().split(",")
    return tuple(" ".join(name.split()) for name in names if name.strip())


class Labels:
    def __init__(self, file: Path) -> None:
        content = load_arrays(file)
        self._labels: list[str] = content["labels"].tolist()
        self._vectors: Floats = content["vectors"]
        self._by_label: dict[tuple[str, ...], list[int]] = defaultdict(list)
        self._by_name: dict[str, list[int]] = defaultdict(list)
        for row, label in enumerate(self._labels):
            self._by_label[_names(label)].append(row)
            for name in set(_names(label)):
                self._by_name[name].append(row)

    def vector(self, text: str) -> Floats:
        """The unit vector of the label that `text` matches in full, or by one of its synonyms."""
        names = _names(text)
        name = ", ".join(names)
        rows = self._by_label.get(names) or self._by_name.get(name)
        if not rows:
            containing = [known for known in self._by_name if f" {name} " in f" {known} "]
            near = containing[:5] or difflib.get_close_matches(name[:80], list(self._by_name), 5, 0.5)
            raise OptionError(
                f"{text[:80]!r} is not one of this classifier's {len(self._labels)} labels, and it has no "
                f"text tower. Try: {', '.join(near or list(self._by_name)[:5])}.",
                f"Or search by picture, with {mention('image')}.",
            )
        if len(rows) > 1:
            meant = "; ".join(f"{self._labels[row]} (class {row})" for row in rows)
            logger.warning("%r names %d labels, so the query is their mean: %s.", text, len(rows), meant)
        total: Floats = self._vectors[rows].sum(axis=0)
        return total / np.linalg.norm(total).item()
