"""The `rvit-deploy` program.

This file imports next to nothing, because Ctrl-C prints a traceback until `main` has started.
"""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

TYPE_CHECKING = False  # `typing` itself takes longer to import than the rest of this file
if TYPE_CHECKING:
    import click

__all__ = ["main", "run"]


def main() -> None:
    # Unwinds like Ctrl-C, so that no partial file stays behind.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with loading():
        from rvit_deploy.cli._program import program
    run(program)


def run(command: "click.Command") -> None:
    """Run a command on the process's arguments, and exit. RVIT_DEBUG=1 lets tracebacks through."""
    from rvit_deploy.cli import _program

    _program.run(command)


@contextmanager
def loading() -> Iterator[None]:
    """Let Ctrl-C end the process at once. There is nothing to undo yet, and imports garble the exception."""
    is_ours = (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    )
    if is_ours:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        if is_ours:
            signal.signal(signal.SIGINT, signal.default_int_handler)
