"""Makes and saves figures without pyplot, whose global state belongs to the calling application."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from rvit_deploy.errors import OptionError
from rvit_deploy.utils import check_writable, require_extra, staged_file

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FORMATS = (".png", ".svg", ".pdf", ".jpg", ".jpeg")
# Control characters and noncharacters, which XML forbids, and the bytes of a name that is not UTF-8.
_UNDRAWABLE = re.compile("[\0-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def check_plot_path(path: Path) -> None:
    """Check matplotlib, the suffix and the folder, so that a run fails before its long work."""
    require_extra("plot", "matplotlib")
    if path.suffix.lower() not in _FORMATS:
        raise OptionError(f"Cannot draw to {path}. End its name with one of: {', '.join(_FORMATS)}.")
    check_writable(path.parent)


@contextmanager
def saved_figure(path: Path, width_inches: float, height_inches: float) -> Iterator[Figure]:
    check_plot_path(path)
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.text import Text

    # Titles hold users' queries, in which a dollar sign is no formula and any script may appear.
    style = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "font.size": 9}
    with rc_context(style), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure = Figure(figsize=(width_inches, height_inches), layout="constrained")
        yield figure
        for text in figure.findobj(Text):
            text.set_text(_UNDRAWABLE.sub(lambda found: ascii(found[0])[1:-1], text.get_text()))
        with staged_file(path) as stream:
            figure.savefig(stream, format=path.suffix[1:].lower(), dpi=110)
