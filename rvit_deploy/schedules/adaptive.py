"""`adaptive` is the quality schedule, with a budget by default."""

from rvit_deploy.schedules.quality import make

__all__ = ["make"]
