"""The limits that the flags of `serve` can change."""

from typing import Annotated, TypedDict

from pydantic import Field, NonNegativeInt, PositiveInt

from rvit_deploy.backends import MAX_LANES
from rvit_deploy.options import Option


class Limits(TypedDict):
    max_upload_mb: Annotated[PositiveInt, Option("The largest request.", 1000)]
    max_frames: Annotated[PositiveInt, Option("The most sampled frames in one request.", 25_000)]
    max_active: Annotated[PositiveInt, Field(le=MAX_LANES), Option("Videos that are encoded at once.", 8)]
    max_queued: Annotated[NonNegativeInt, Option("Others that may upload or wait. The next gets 429.", 24)]
    max_work_seconds: Annotated[PositiveInt, Option("The longest that one video may take to encode.", 3600)]
    stall_seconds: Annotated[PositiveInt, Option("How long an upload or a reply may stand still.", 30)]
