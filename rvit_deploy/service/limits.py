"""Resource limits, for each request and for the whole server."""

from dataclasses import dataclass

MEGABYTE = 1_000_000

MIN_FPS = 0.001
MAX_SERVED_FPS = 60
MAX_MOMENTS = 1000
MAX_FORM_FIELDS = 32

MAX_TEXTS = 256
MAX_TEXT_CHARACTERS = 2000
MAX_TEXT_BODY_BYTES = MEGABYTE
ACTIVE_TEXT_REQUESTS = 4
QUEUED_TEXT_REQUESTS = 60

MAX_PICTURE_BYTES = 30 * MEGABYTE
MAX_LISTED_VIDEOS = 1000
MAX_THUMBNAIL_SIDE, CLIP_SIDE, MAX_CLIP_SECONDS = 1920, 960, 30
MAX_LIBRARY_SECONDS = 120
# For each of the library's queues, its active requests and those that may wait.
LIBRARY_PLACES = {"search": (2, 62), "picture": (2, 14), "thumbnail": (2, 126), "clip": (2, 6)}

MIN_BYTES_A_SECOND = 10_000
RETRY_SECONDS = 2


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The limits that the flags of `serve` can change."""

    max_upload_mb: int = 1000
    max_frames: int = 25_000
    max_active: int = 8
    max_queued: int = 24
    max_work_seconds: int = 3600
    stall_seconds: int = 30
