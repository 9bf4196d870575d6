"""A model's files, in a folder or on the Hugging Face hub."""

import json
from pathlib import Path
from typing import Any

from rvit_deploy.errors import DownloadError, ExportError

_PROBE_SECONDS = 5


class Repository:
    def __init__(self, name: str, *, on_hub: bool) -> None:
        self.name = name
        self._on_hub = on_hub

    def find(self, file: str) -> Path | None:
        """The file's local path, or None if the model has no such file."""
        if self._on_hub:
            return self._download(file)
        path = Path(self.name, file)
        return path if path.is_file() else None

    def get(self, *files: str) -> Path:
        """The first of `files` that the model has."""
        for file in files:
            if path := self.find(file):
                return path
        if self._on_hub:
            raise DownloadError(f"Cannot fetch {self.name}: the hub does not serve its {files[0]}.")
        raise ExportError(f"{self.name} has no {' or '.join(files)}.")

    def read_json(self, file: str) -> dict[str, Any]:
        """The file's object, which is empty if there is no such file."""
        path = self.find(file)
        try:
            content = json.loads(path.read_bytes()) if path else {}
        except (OSError, ValueError) as error:
            raise ExportError(f"Cannot read {file} of {self.name}: {error}") from error
        if not isinstance(content, dict):
            raise ExportError(f"Cannot read {file} of {self.name}: it is not a JSON object.")
        return content

    def _download(self, file: str) -> Path | None:
        import huggingface_hub as hub
        from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError

        try:
            cached = hub.try_to_load_from_cache(self.name, file)
            if cached is None:
                # A download retries for minutes when the hub is out of reach. This fails in seconds.
                try:
                    hub.get_hf_file_metadata(hub.hf_hub_url(self.name, file), timeout=_PROBE_SECONDS)
                except HfHubHTTPError as error:
                    if error.response.status_code != 404:
                        raise
            elif not isinstance(cached, str):  # the cache remembers that there is no such file
                return None
            return Path(hub.hf_hub_download(self.name, file))
        except RepositoryNotFoundError as error:
            raise DownloadError(
                f"Cannot fetch {self.name}: it is not a folder, and the hub has no such model open to you."
            ) from error
        except Exception as error:  # the hub passes on its HTTP client's errors, whichever that is
            if any(
                isinstance(e, HfHubHTTPError) and e.response.status_code == 404
                for e in (error, error.__cause__)
            ):
                return None
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            raise DownloadError(f"Cannot fetch {self.name}: {cause}") from error
