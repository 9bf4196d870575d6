"""Runs over many videos: finding them, resuming, Ray, and segments."""

from rvit_deploy.batch.encoding import FolderRun, name_urls_apart
from rvit_deploy.batch.folders import STANDARD_INPUT, Found, Paths, find_files, reads_once
from rvit_deploy.batch.names import full_path, match_videos, plain_name
from rvit_deploy.batch.on_ray import LOCAL, check_address, results_apart
from rvit_deploy.batch.run import Run
from rvit_deploy.batch.worker import Job, Outcome, Worker
