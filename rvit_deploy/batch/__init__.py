"""Runs over many videos: finding them, resuming, Ray, and segments."""

from rvit_deploy.batch.content import Content, check_unchanged, read_content, sample_of, stamp_of
from rvit_deploy.batch.encoding import FolderRun
from rvit_deploy.batch.folders import (
    STANDARD_INPUT,
    Found,
    Paths,
    find_files,
    holds_videos,
    name_urls_apart,
    reads_once,
)
from rvit_deploy.batch.names import full_path, match_videos, plain_name
from rvit_deploy.batch.old_readers import why_misread
from rvit_deploy.batch.on_ray import check_address
from rvit_deploy.batch.run import Run
from rvit_deploy.batch.worker import (
    Job,
    OnSeconds,
    Outcome,
    Stored,
    Worker,
    differences,
    options_of,
    other_films,
)
