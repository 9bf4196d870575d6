"""Finds the commands, sends the library's log to standard error, and turns errors into exit codes."""

import io
import logging
import os
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

import click
from tqdm import tqdm

from rvit_deploy.cli import loading
from rvit_deploy.errors import OptionError, RvitError, as_flag
from rvit_deploy.utils import logger


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        modules = pkgutil.iter_modules([str(Path(__file__).with_name("commands"))])
        return [module.name for module in modules]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        with loading():
            command: click.Command = import_module(f"rvit_deploy.cli.commands.{cmd_name}").command
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="rvit-deploy")
def program() -> None:
    """Turn video into dense CLIP features, and find the moment that a sentence describes."""


class _AboveProgressBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.capitalize()}: " if record.levelno > logging.INFO else ""
        errors = [each for each in record.args or () if isinstance(each, RvitError)]
        text = errors[0].worded(as_flag) if errors and record.msg == "%s" else record.getMessage()
        tqdm.write(prefix + text, file=sys.stderr)


@contextmanager
def _logging_to_stderr() -> Iterator[None]:
    handler, level = _AboveProgressBar(), logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False  # some libraries give the root logger a handler, which would repeat every line
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = True


def run(command: click.Command) -> None:
    """Run a command on the process's arguments, and exit. RVIT_DEBUG=1 lets tracebacks through."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # queries and file names may hold what its encoding lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    with _logging_to_stderr():
        try:
            command.main()
        except Exception as error:
            if os.environ.get("RVIT_DEBUG") == "1":
                raise
            if _was_interrupted(error):
                click.echo("Aborted!", err=True)
            elif isinstance(error, RvitError):
                logger.error("%s", error)
            else:
                logger.error("%r. This is a bug; RVIT_DEBUG=1 shows where.", error)
            sys.exit(2 if isinstance(error, OptionError) else 1)


def _was_interrupted(error: Exception) -> bool:
    """A compiled module that Ctrl-C stops while it loads raises ImportError, with the interrupt behind it."""
    return isinstance(error, ImportError) and isinstance(
        error.__cause__ or error.__context__, KeyboardInterrupt
    )
