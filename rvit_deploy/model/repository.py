"""A model's files, in a folder or on the Hugging Face hub."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, RepositoryNotFoundError

from rvit_deploy.errors import DownloadError, ExportError

Settings = dict[str, Any]  # a JSON object

_PROBE_SECONDS = 5
_REMEDY = "Check the name and the network, or give a folder with the model's files."


class Repository:
    def __init__(self, name: str, *, on_hub: bool) -> None:
        self.name = name
        self._on_hub = on_hub
        self._commit: str | None = None  # of the first file from the hub, so that the rest belong with it

    def find(self, *files: str) -> Path | None:
        """The path of one of the alternative `files`, or None if the model has none of them.

        One that is in the hub's cache comes first, so a model that was fetched before needs no network.
        """
        if not self._on_hub:
            return next(filter(Path.is_file, (Path(self.name, file) for file in files)), None)
        try:
            path = self._fetch(files)
        except RepositoryNotFoundError as error:
            raise DownloadError(
                f"Cannot fetch {self.name}: it is not a folder, and the hub has no such model open to you. "
                "Check the name, or set HF_TOKEN."
            ) from error
        except Exception as error:  # the hub passes on its HTTP client's errors, whichever that is
            raise DownloadError(
                f"Cannot fetch {files[0]} of {self.name}: {describe_failure(error)}. {_REMEDY}"
            ) from error
        if path:
            self._commit = self._commit or path.parent.name
        return path

    def get(self, *files: str) -> Path:
        if path := self.find(*files):
            return path
        if self._on_hub:
            raise DownloadError(f"Cannot fetch {self.name}: the hub does not serve its {files[0]}. {_REMEDY}")
        raise ExportError(f"{self.name} has no {' or '.join(files)}.")

    def read_json(self, *files: str, required: bool = False) -> Settings:
        """The JSON object in one of the alternative `files`, or an empty one if there is no such file."""
        if not (path := self.get(*files) if required else self.find(*files)):
            return {}
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise ExportError(f"Cannot read {path.name} of {self.name}: {error}") from error
        if not isinstance(content, dict):
            raise ExportError(f"Cannot read {path.name} of {self.name}: it is not a JSON object.")
        return content

    def _fetch(self, files: tuple[str, ...]) -> Path | None:
        cache = {file: hub.try_to_load_from_cache(self.name, file, revision=self._commit) for file in files}
        for cached in cache.values():
            if isinstance(cached, str):
                return Path(cached)
        # The cache also remembers some of the files that the model does not have.
        for file in (file for file, cached in cache.items() if cached is None):
            url = hub.hf_hub_url(self.name, file, revision=self._commit)
            try:
                # A download retries for minutes when the hub is out of reach, and this fails in seconds.
                with suppress(EntryNotFoundError):  # the download notes that in the cache
                    hub.get_hf_file_metadata(url, timeout=_PROBE_SECONDS)
                return Path(hub.hf_hub_download(self.name, file, revision=self._commit))
            except HfHubHTTPError as error:
                if error.response.status_code != 404 or isinstance(error, RepositoryNotFoundError):
                    raise
        return None


def describe_failure(error: BaseException) -> str:
    """The root cause of a failed download in a few words, from the HTTP client's exception chain."""
    link: BaseException | None = error
    while link:
        if status := getattr(getattr(link, "response", None), "status_code", None):
            return f"the server answered HTTP {status}"
        if isinstance(link, TimeoutError):
            return "the server did not answer in time"
        if isinstance(link, OSError) and link.strerror:
            return link.strerror
        link = link.__cause__ or link.__context__
    return " ".join(str(error).split()).partition(". ")[0][:200].rstrip(".") or type(error).__name__
