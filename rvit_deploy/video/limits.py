"""Limits far above real use. They stop a damaged header or timestamp from costing hours or gigabytes."""

from rvit_deploy.errors import VideoError

MAX_PIXELS = 100_000_000
MAX_PICTURE_BYTES = 1 << 29
MAX_ROWS = 5_000_000
MAX_GAP_SECONDS = 3600
LONG_GAP_SECONDS = 60
MAX_LONG_GAPS_SECONDS = 6 * 3600
MAX_READ_ERRORS_IN_A_ROW = 100
NETWORK_TIMEOUT_SECONDS = 30.0


def check_rows(rows: float) -> None:
    if rows > MAX_ROWS:
        raise VideoError(f"It gives over {MAX_ROWS:,} rows, the limit. Lower fps, or use start and end.")


def check_picture_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise VideoError(f"Its {width}x{height} picture is over the limit of {MAX_PIXELS:,} pixels.")
