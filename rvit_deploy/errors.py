"""The library's errors. Each message gives the value at fault, the cause and, if there is one, the remedy."""


class RvitError(Exception):
    """The base of every error that this library raises on purpose."""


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
