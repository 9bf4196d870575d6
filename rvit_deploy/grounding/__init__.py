"""From features and a query to ranked moments, in NumPy."""

from rvit_deploy.grounding.moments import Moment, ground, search

__all__ = ["Moment", "ground", "search"]
