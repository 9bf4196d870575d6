"""Searches videos, feature files or a library, and exports the hits."""

from rvit_deploy.searching.exports import (
    as_csv,
    as_otio,
    as_text,
    as_vtt,
    cut_clip,
    place_in_source,
    require_otio,
    span_at_cuts,
)
from rvit_deploy.searching.workflow import Files, open_collection
