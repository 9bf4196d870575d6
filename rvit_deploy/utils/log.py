"""The package's one logger."""

import logging

logger = logging.getLogger("rvit_deploy")
