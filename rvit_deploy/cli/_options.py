"""Makes flags from the declarations in `options.py`, and holds the others that several commands share."""

import os
from collections.abc import Callable, Collection
from functools import reduce
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

import click

from rvit_deploy.backends import BACKEND_NAMES, CUDA_DRIVERS
from rvit_deploy.errors import as_flag
from rvit_deploy.options import Option, declared

Function = TypeVar("Function", bound=Callable[..., Any])

PATH = click.Path(path_type=Path, readable=False)
_CHOICES = {"backend": BACKEND_NAMES, "cuda_driver": CUDA_DRIVERS}


class WholeNumbers(click.ParamType[tuple[int, ...]]):
    def __init__(self, name: str = "N,N,...") -> None:
        self.name = name

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> tuple[int, ...]:
        try:
            return tuple(int(part) for part in value.split(","))
        except ValueError:
            self.fail(f"{value!r} is not whole numbers with commas between them.", param, ctx)


def together(*options: Callable[[Function], Function]) -> Callable[[Function], Function]:
    return lambda function: reduce(lambda wrapped, option: option(wrapped), reversed(options), function)


def option_flags(
    kind: type, *only: str, without: Collection[str] = (), **defaults: object
) -> Callable[[Function], Function]:
    """A flag for each option of a class, or for those named. One that is not given is None."""
    names = [name for name in only or declared(kind) if name not in without]
    return together(*(_flag(name, *declared(kind)[name], defaults.get(name)) for name in names))


def _flag(name: str, hint: Any, option: Option, default: object) -> Callable[[Function], Function]:
    flag, kind = as_flag(name), click.Choice(_CHOICES[name]) if name in _CHOICES else _click_type(hint)
    notes = [f"under {each}" + (f": {value}" if value else "") for each, value in option.schedules.items()]
    notes += [f"default: {option.default}"] * bool(option.default and not default)
    meaning = option.meaning + (f"  [{'; '.join(notes)}]" if notes else "")
    if kind is bool:
        return click.option(
            flag + f"/--no-{flag[2:]}" * (option.default is not False),
            is_flag=True,
            default=None,
            help=meaning,
        )
    return click.option(flag, type=kind, default=default, help=meaning)


def _click_type(hint: Any) -> Any:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Literal:
        return click.Choice(arguments)
    if origin is tuple:
        return WholeNumbers("X,Y,W,H")
    if os.PathLike[str] in arguments:
        return PATH
    return _click_type(arguments[0]) if arguments else hint


json_flag = click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
query_flags = together(
    click.option("--query", multiple=True, help="A sentence, or a classifier's label. May be repeated."),
    click.option("--image", type=PATH, multiple=True, help="A picture to look for. May be repeated."),
)
