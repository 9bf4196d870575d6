"""The library's errors. Each gives the value at fault, the cause and, if there is one, the remedy."""

from collections.abc import Callable
from typing import TypeAlias

# Writes an option, and the value to give it if there is one, as a front end's users would type them.
Spelling: TypeAlias = Callable[[str, str | None], str]


def as_keyword(option: str, value: str | None) -> str:
    return option if value is None else f"{option}={value!r}"


def as_flag(option: str, value: str | None) -> str:
    return f"--{option.replace('_', '-')} {value or ''}".strip()


class RvitError(Exception):
    """The base of every error that this library raises on purpose.

    Attributes:
        cause: What went wrong, in a sentence or two.
        remedy: What to do about it, or None. `{option}` in it stands for `option` and its `value`.
        option: The keyword that is at fault, or that the remedy sets; or None.
        value: What the remedy sets `option` to, or None.
    """

    def __init__(
        self,
        cause: str = "",
        remedy: str | None = None,
        *,
        option: str | None = None,
        value: str | None = None,
    ) -> None:
        self.cause, self.remedy, self.option, self.value = cause, remedy, option, value
        super().__init__(self.worded(as_keyword))

    def advice(self, spell: Spelling) -> str | None:
        """The remedy, in a front end's spelling."""
        if self.remedy and self.option:
            return self.remedy.replace("{option}", spell(self.option, self.value))
        return self.remedy

    def worded(self, spell: Spelling) -> str:
        """The whole message, in a front end's spelling."""
        cause = self.cause
        if self.option and cause.startswith(f"{self.option} "):
            cause = spell(self.option, None) + cause.removeprefix(self.option)
        return f"{cause} {self.advice(spell)}" if self.remedy else cause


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
