"""Decides, in NumPy, which pass each frame gets, and which patches a P-frame keeps."""

from rvit_deploy.schedules.calibration import calibrate_quality
from rvit_deploy.schedules.keep import keep_changed, keep_uniform, to_patches
from rvit_deploy.schedules.planner import PlannedFrame, Planner, pass_cost
from rvit_deploy.schedules.protocol import Passes, Row, Schedule, Setup, make_schedule
