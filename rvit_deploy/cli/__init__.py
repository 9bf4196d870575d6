"""The `rvit-deploy` program. Each module without a leading underscore is the command of that name."""

from rvit_deploy.cli._program import main, run

__all__ = ["main", "run"]
