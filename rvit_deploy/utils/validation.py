"""Checks on arguments, with errors that give the bad value and the allowed ones."""

import os
from collections.abc import Collection
from fractions import Fraction
from functools import cache
from typing import Annotated, Any

import numpy as np
from annotated_types import Ge, Le
from pydantic import TypeAdapter, ValidationError

from rvit_deploy.errors import OptionError, mention
from rvit_deploy.utils.log import logger
from rvit_deploy.utils.machine import usable_cores

MAX_BATCH_SIZE = 4096
_MAX_THREADS = 64  # on a machine with fewer cores than this


def check_choice(name: str, value: object, allowed: Collection[str]) -> None:
    if not isinstance(value, str) or value not in allowed:
        raise OptionError(f"{mention(name)} cannot be {value!r}.", f"Choose from: {', '.join(allowed)}.")


def check(name: str, value: object, kind: Any) -> Any:
    """`value` as a plain Python value of the type `kind`, or an OptionError that names the option."""
    try:
        return _adapter(kind).validate_python(_plain(value), strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        rule = first["msg"].replace("Input should", "Each number should" if first["loc"] else "It should")
        rule = "It has too few numbers" if first["type"] == "missing" else rule
        raise OptionError(f"{mention(name)} cannot be {value!r}.", f"{rule}.") from None


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind, config={"allow_inf_nan": False})


def _plain(value: object) -> object:
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    if isinstance(value, Fraction):
        return float(value)
    return value.item() if isinstance(value, np.generic) else value


def check_count(name: str, value: object, minimum: int = 1) -> int:
    return int(check(name, value, Annotated[int, Ge(minimum)]))


def check_number(name: str, value: object, least: float = 0, most: float = 3600) -> float:
    return float(check(name, value, Annotated[float, Ge(least), Le(most)]))


def check_threads(threads: object) -> int:
    """The number of threads to use. None gives the cores that the process may use."""
    if threads is None:
        return usable_cores()
    return lowered("threads", check_count("threads", threads), max(_MAX_THREADS, os.cpu_count() or 1))


def lowered(name: str, value: int, limit: int) -> int:
    """Cap a number that changes no result, with a warning. Past `limit` it would only exhaust the machine."""
    if value > limit:
        logger.warning(
            "%s is lowered from %d to the limit, %d. The results are the same.", name, value, limit
        )
    return min(value, limit)
