"""Finds the picture between the bars that two frames share."""

import numpy as np

from rvit_deploy.utils import Array, Floats

_BLACK_LEVEL, _SPREAD = 24, 2
# Of a thumbnail. The bars may carry a logo or subtitles, and the picture may have some of their colour.
_LEAST_BARS, _LEAST_PICTURE, _LEAST_LINES = 0.1, 0.1, 8
_PLAIN_BARS, _FILLED_PICTURE = 0.8, 0.95


def find_picture(before: Floats, after: Floats) -> tuple[slice, slice] | None:
    """The picture's rows and columns in two `[3, side, side]` thumbnails, or None if they have no bars."""
    both = np.concatenate([before, after])
    if picture := _on_plain_ground(both):
        return picture
    # A dark picture fills no rectangle, but black bars of one width at both ends still give it away.
    rows, columns = _between_black_bars(both, (0, 2)), _between_black_bars(both, (0, 1))
    return (rows or slice(None), columns or slice(None)) if rows or columns else None


def _on_plain_ground(planes: Array) -> tuple[slice, slice] | None:
    """A rectangle anywhere, with the colour of a corner all around it."""
    colours = [planes[:, y, x, None, None] for y in (0, -1) for x in (0, -1)]
    if not (colours := [each for each in colours if abs(each[:3] - each[3:]).max() < _SPREAD]):
        return None
    shown = min((abs(planes - each).max(0) >= _SPREAD for each in colours), key=np.count_nonzero)
    if not _LEAST_PICTURE < shown.mean() < 1 - _LEAST_BARS:
        return None
    rows, columns = _fullest_run(shown.mean(1)), _fullest_run(shown.mean(0))
    inside = shown[rows, columns]
    if (
        min(inside.shape) < _LEAST_LINES
        or inside.mean() < _FILLED_PICTURE
        or shown.sum() - inside.sum() >= (1 - _PLAIN_BARS) * (shown.size - inside.size)
    ):
        return None
    return _without_edges(rows, len(shown)), _without_edges(columns, len(shown))


def _fullest_run(shares: Array) -> slice:
    """The longest run of lines that show nearly as much as any."""
    edges = np.flatnonzero(np.diff(shares > 0.8 * shares.max(), prepend=False, append=False))
    first, after = max(edges.reshape(-1, 2).tolist(), key=lambda run: run[1] - run[0])
    return slice(first, after)


def _between_black_bars(planes: Array, across: tuple[int, int]) -> slice | None:
    """None unless there is a bar at both ends, and a quarter of the picture between them."""
    is_bar = (planes.max(across) < _BLACK_LEVEL) & (np.ptp(planes, across) < _SPREAD)
    width, lines = min(int(is_bar.argmin()), int(is_bar[::-1].argmin())), len(is_bar)
    return _without_edges(slice(width, lines - width), lines) if 0 < width < 3 * lines // 8 else None


def _without_edges(picture: slice, lines: int) -> slice:
    """The line after a bar is partly bar."""
    return slice(picture.start + (picture.start > 0), picture.stop - (picture.stop < lines))
