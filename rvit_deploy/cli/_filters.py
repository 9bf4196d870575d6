"""The flags that give a library's videos tags, or choose among them."""

from collections.abc import Callable

import click

from rvit_deploy.cli._options import Function


def _pairs(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    tags: dict[str, str] = {}
    for text in given:
        key, equals, value = text.partition("=")
        if not (key and equals):
            raise click.BadParameter(f"{text!r} is not KEY=VALUE.")
        if tags.setdefault(key, value) != value:
            raise click.BadParameter(f"{key!r} is given two values, and a video has only one.")
    return tags


def tag_flag(meaning: str) -> Callable[[Function], Function]:
    return click.option("--tag", "tags", metavar="KEY=VALUE", multiple=True, callback=_pairs, help=meaning)


folder_flag = click.option("--folder", metavar="PATH", help="Only the library's videos below this folder.")
