"""Searches videos, feature files or a library, and exports the hits."""

from rvit_deploy.searching.exports import as_csv, as_text, as_vtt, cut_clip
from rvit_deploy.searching.workflow import Files, open_collection
