"""`Event`: what `watch` yields, prints and posts."""

import json
from dataclasses import asdict, dataclass
from typing import Literal

from rvit_deploy.grounding import Reason


@dataclass(frozen=True, kw_only=True)
class Event:
    """The start or the end of one occurrence of a query.

    Attributes:
        event: `start` or `end`. Every start is followed by one end.
        query: The sentence, or the picture's file name.
        video: The source, without a URL's secrets.
        start_seconds, end_seconds: For a file, as a player shows them. For a camera, from the run's first
            frame. A start has no `end_seconds` yet.
        confidence: From 0 to 1: the highest so far.
        start_utc, end_utc: The same times in ISO 8601, if the source is live.
        reason: Why it ended: `gone`, `outage`, `max_seconds`, or `stopped` at the end of the source or run.
        id: Random, and the same in a start and its end.
        snapshot: The path of the best frame so far, if snapshots are kept.
    """

    event: Literal["start", "end"]
    query: str
    video: str
    start_seconds: float
    end_seconds: float | None
    confidence: float
    start_utc: str | None
    end_utc: str | None
    reason: Reason | None
    id: str
    snapshot: str | None


def json_line(event: Event) -> str:
    return json.dumps(asdict(event))
