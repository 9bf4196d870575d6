"""Searches videos, feature files or a library, and exports the hits."""

from rvit_deploy.searching.exports import as_csv, as_vtt, cut_clips
from rvit_deploy.searching.workflow import Files, open_collection
