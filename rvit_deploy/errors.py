"""The library's errors. Each gives the value at fault, the cause and, if there is one, the remedy."""

import re
from collections.abc import Callable
from typing import TypeAlias

# Writes an option, and the value to give it if there is one, as a front end's users would type them.
Spelling: TypeAlias = Callable[[str, str], str]
_MENTION = re.compile(r"\0(.+?)=(.*?)\0")  # no path holds that character, and users' other text is quoted


def as_keyword(option: str, value: str = "") -> str:
    return f"{option}={value!r}" if value else option


def as_flag(option: str, value: str = "") -> str:
    return f"--{option.replace('_', '-')} {value}".strip()


def mention(option: str, value: str = "") -> str:
    """An option within an error's text. Python, the program and the service each spell it their own way."""
    return f"\0{option}={value}\0"


def spelled(text: str, spell: Spelling = as_keyword) -> str:
    return _MENTION.sub(lambda found: spell(found[1], found[2]), text)


class RvitError(Exception):
    """The base of every error that this library raises on purpose.

    Attributes:
        cause, remedy: What went wrong, and what to do about it. `spelled` makes either fit to print.
        option: The first keyword that they mention, or None.
    """

    def __init__(self, cause: str = "", remedy: str = "") -> None:
        self.cause, self.remedy = cause, remedy
        self.option = found[1] if (found := _MENTION.search(cause + remedy)) else None
        super().__init__(self.worded(as_keyword))

    def worded(self, spell: Spelling) -> str:
        """The whole message, in a front end's spelling."""
        return spelled(f"{self.cause} {self.remedy}" if self.remedy else self.cause, spell)


class OptionError(RvitError, ValueError):
    """An argument that the call does not accept."""


class VideoError(RvitError):
    """A video or picture that cannot be read."""


class BundleError(RvitError):
    """A bundle that is missing, damaged or from a later release."""


class FeaturesError(RvitError):
    """Features that are unreadable, or that belong to another model."""


class ExportError(RvitError):
    """Weights that cannot be represented, or an export that failed its own checks."""


class DownloadError(ExportError):
    """Weights that could not be fetched."""


class BackendError(RvitError):
    """A backend that cannot start, or that failed while it ran."""


class OutputError(RvitError):
    """A result that cannot be written."""
