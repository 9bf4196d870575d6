"""The protocol through which the file formats see Features, which avoids an import cycle."""

import json
import os
from typing import Any, Protocol

from rvit_deploy.errors import FeaturesError
from rvit_deploy.utils import Array

FORMAT_VERSION = 1


class Columns(Protocol):
    @property
    def features(self) -> Array: ...
    @property
    def times_seconds(self) -> Array: ...
    @property
    def kinds(self) -> Array: ...
    @property
    def metadata(self) -> dict[str, Any]: ...


def stored_metadata(features: Columns, path: str | os.PathLike[str]) -> str:
    try:
        return json.dumps(features.metadata | {"format_version": FORMAT_VERSION})
    except (TypeError, ValueError) as error:
        raise FeaturesError(f"Cannot write {path}: its metadata is not JSON ({error}).") from error
