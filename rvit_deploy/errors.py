"""The library's errors. Each gives the value at fault, the cause and, if there is one, the remedy."""

import re
from collections.abc import Callable
from typing import TypeAlias

# Writes an option, and the value to give it if there is one, as a front end's users would type them.
Spelling: TypeAlias = Callable[[str, str | None], str]
_MENTION = re.compile(r"\0(.+?)=(.+?)??\0")  # no path holds that character, and users' other text is quoted


def as_keyword(option: str, value: str | None = None) -> str:
    return f"{option}={value!r}" if value else option


def as_flag(option: str, value: str | None = None) -> str:
    return f"--{option.replace('_', '-')} {value or ''}".strip()


def mention(option: str, value: str = "") -> str:
    """An option within an error's text. Python, the program and the service each spell it their own way."""
    return f"\0{option}={value}\0"


def spelled(text: str, spell: Spelling = as_keyword) -> str:
    return _MENTION.sub(lambda found: spell(found[1], found[2]), text)


class RvitError(Exception):
    """The base of every error that this library raises on purpose.

    Attributes:
        cause: What went wrong, in a sentence or two.
        remedy: What to do about it, or None. `{option}` in it stands for `option` and its `value`.
        option: The keyword that the remedy sets, or that is at fault; or None.
        value: What the remedy sets `option` to, or None.
    """

    def __init__(self, cause: str = "", remedy: str = "") -> None:
        self._cause, self._remedy = cause, remedy
        found = _MENTION.search(remedy) or _MENTION.search(cause)
        self.option: str | None = found[1] if found else None
        self.value: str | None = found[2] if found else None
        self.cause, self.remedy = spelled(cause), spelled(_MENTION.sub("{option}", remedy, 1)) or None
        super().__init__(self.worded(as_keyword))

    def advice(self, spell: Spelling) -> str | None:
        """The remedy, in a front end's spelling."""
        return spelled(self._remedy, spell) or None

    def worded(self, spell: Spelling) -> str:
        """The whole message, in a front end's spelling."""
        return spelled(f"{self._cause} {self._remedy}" if self._remedy else self._cause, spell)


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
