"""Decides, in NumPy, which frames are I or P, and which patches a P-frame keeps."""

from rvit_deploy.planning.keep import KEEP_STRATEGIES, Keep
from rvit_deploy.planning.planner import PlannedFrame, Planner

__all__ = ["KEEP_STRATEGIES", "Keep", "PlannedFrame", "Planner"]
