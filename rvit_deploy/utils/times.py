"""Wall-clock times as text."""

from datetime import UTC, datetime


def utc_text(unix_seconds: float) -> str:
    return datetime.fromtimestamp(unix_seconds, UTC).isoformat(timespec="microseconds")
