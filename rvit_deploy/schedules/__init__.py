"""Decides, in NumPy, which pass each frame gets, and which patches a P-frame keeps."""

from rvit_deploy.schedules.fixed import SCHEDULES, FixedSchedule, Schedule
from rvit_deploy.schedules.keep import KEEP_STRATEGIES, Keep
from rvit_deploy.schedules.planner import PlannedFrame, Planner

__all__ = [
    "KEEP_STRATEGIES",
    "SCHEDULES",
    "FixedSchedule",
    "Keep",
    "PlannedFrame",
    "Planner",
    "Schedule",
]
