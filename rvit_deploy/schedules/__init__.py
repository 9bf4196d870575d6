"""Decides, in NumPy, which pass each frame gets, and which patches a P-frame keeps."""

from rvit_deploy.schedules.anchors import calibrate_quality
from rvit_deploy.schedules.planner import (
    PlannedFrame,
    Planner,
    keep_changed,
    keep_uniform,
    pass_cost,
    to_patches,
)
from rvit_deploy.schedules.protocol import Row, Setup, make_schedule
from rvit_deploy.schedules.quality import QualitySchedule
