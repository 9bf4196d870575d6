"""Connects to a Ray cluster, or starts a local Ray that talks to nothing but this machine."""

import logging
import os
import re
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TextIO

from rvit_deploy.errors import BackendError, OptionError
from rvit_deploy.video import source_name

LOCAL = "local"
_ADDRESS = re.compile(r"auto|(\[[0-9a-fA-F:]+\]|[\w.-]+):\d{1,5}")
_NO_REPORTS = {"RAY_USAGE_STATS_ENABLED": "0"}
_QUIET = {"RAY_DATA_LOG_LEVEL": "CRITICAL", "RAY_BACKEND_LOG_LEVEL": "fatal"}  # unless the user sets them
# Despite its name, this is what keeps Ray on loopback on Linux too. Ray reads it when it is imported.
_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def check_address(address: str) -> None:
    if address.startswith("ray://"):
        cause = "Ray Data does not run over ray://."
        raise OptionError(cause, "Run on a node of the cluster, with {option}.", option="ray", value="auto")
    cause, remedy = (
        f"ray took {source_name(address)} for its address",
        "If it is a video, put {option} after the videos.",
    )
    if not _ADDRESS.fullmatch(address):
        raise OptionError(f"{cause}, which must be HOST:PORT or auto.", remedy, option="ray")
    if os.path.exists(address):  # noqa: PTH110 (never raises)
        raise OptionError(
            f"{cause}, but there is also such a file or folder.",
            f"{remedy} If not, run from another folder.",
            option="ray",
        )


@contextmanager
def ray_session(address: str, *, local_cpus: int) -> Iterator[None]:
    from unittest.mock import patch

    forced = _NO_REPORTS | (_LOOPBACK if address == LOCAL else {})
    with patch.dict(os.environ, _QUIET | dict(os.environ) | forced), ExitStack() as stack:
        import ray

        stack.callback(ray.shutdown)
        before = signal.getsignal(signal.SIGTERM)
        try:
            if address == LOCAL:
                _start_local(local_cpus)
            else:
                ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except Exception as error:  # Ray has no common base for these
            cause = " ".join(str(error).split()).rstrip(".")
            raise BackendError(f"Cannot use Ray at {address}: {cause}.") from error
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, before)  # Ray has put its own in place
        yield


@contextmanager
def results_apart() -> Iterator[TextIO]:
    """Redirect standard output, where Ray prints even from C++, to standard error. Yields the original."""
    sys.stdout.flush()
    with os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors="replace") as results:
        os.dup2(2, 1)
        try:
            yield results
        finally:
            sys.stdout.flush()
            os.dup2(results.fileno(), 1)


def _start_local(cpus: int) -> None:
    from unittest.mock import patch

    import ray
    from ray._private import node, ray_constants

    if ray_constants.ENABLE_RAY_CLUSTER:
        raise RuntimeError("it was imported too early to be kept on loopback")
    # Even with the dashboard and usage reporting off, Ray starts an API server that asks the metadata
    # addresses of three clouds where it is running. No option stops that, and Ray Data needs no such server.
    with patch.object(node.Node, "start_api_server", lambda *_, **__: None):
        ray.init(
            LOCAL,
            num_cpus=cpus,
            resources={"TPU": 0},  # finding one would also ask a metadata address
            object_store_memory=256 << 20,  # it holds only the names of files
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
        )
