"""From a video's samples to rows: settings, the pipeline, the batcher and live streams."""

from rvit_deploy.runtime.batcher import Batcher
from rvit_deploy.runtime.decoder_pool import EncodeResult, as_they_finish, encode_in_order
from rvit_deploy.runtime.pipeline import (
    DECODED_FRAME,
    FRAMES,
    Pipeline,
    Progress,
    log_warnings,
    why_no_motion,
)
from rvit_deploy.runtime.queries import QueryMaker
from rvit_deploy.runtime.row_collector import RowCollector
from rvit_deploy.runtime.settings import Settings
