"""Opens a bundle, and verifies each file's checksum before its first use."""

import hashlib
import json
import os
from pathlib import Path

from rvit_deploy.bundle.architecture import Role
from rvit_deploy.bundle.manifest import FORMAT_VERSION, FileEntry, GraphEntry, Manifest
from rvit_deploy.errors import BundleError, OptionError, mention

MANIFEST = "manifest.json"
TOKENIZER = "tokenizer.json"
TOKEN_TABLE = "token_table.npy"
LABELS = "labels.npz"
CALIBRATION = "calibration.npz"
REFERENCE = "reference.npz"
DEFAULT_FOLDER = Path("engines")


def describe_file(path: Path) -> FileEntry:
    with path.open("rb") as stream:
        digest = hashlib.file_digest(stream, "sha256")
    return FileEntry(size_bytes=path.stat().st_size, sha256=digest.hexdigest())


def default_bundle() -> Path:
    if path := os.environ.get("RVIT_BUNDLE"):
        return Path(path)
    found = sorted(path.parent for path in DEFAULT_FOLDER.glob(f"[!.]*/{MANIFEST}"))
    if len(found) == 1:
        return found[0]
    choice = f"several bundles ({', '.join(map(str, found))})" if found else "none"
    remedy = f"Pass {mention('bundle')}" + ("." if found else ", or run: rvit-deploy export")
    raise OptionError(f"No bundle was given, and engines/ has {choice}.", remedy)


class Bundle:
    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        path = default_bundle() if path is None else path
        if not isinstance(path, str | os.PathLike) or "\0" in str(path):
            raise OptionError(f"The bundle cannot be {path!r}. Give the path of its folder.")
        self.path = Path(path)
        self.folder = self.path.absolute()  # files are opened later, perhaps after a chdir
        self._verified: set[str] = set()
        self.manifest = self._read_manifest()
        # Sizes are checked at once, checksums when a file is first used: hashing a gigabyte takes a second.
        for name, entry in self.manifest.files.items():
            file = self.folder / name
            if not file.is_file():
                raise self.damaged(f"{name} is missing")
            if (size := file.stat().st_size) != entry.size_bytes:
                raise self.damaged(f"{name} has {size} bytes, not {entry.size_bytes}")

    @property
    def warnings(self) -> list[str]:
        """Warnings that go to the log, and into every result's metadata."""
        if self.manifest.random_weights:
            return ["This bundle has random weights: its results mean nothing, except for timing."]
        if self.manifest.collapsed:
            return ["This bundle's P-features have collapsed: they do not tell one scene from another."]
        return []

    def graph(self, role: Role, precision: str) -> GraphEntry:
        try:
            return self.manifest.graphs[precision][role]
        except KeyError:
            raise self.damaged(f"its manifest lists no {role} graph in {precision}") from None

    def verified(self, name: str) -> Path:
        file = self.folder / name
        if name not in self._verified:
            try:
                if describe_file(file) != self.manifest.files.get(name):
                    raise self.damaged(f"{name} does not match its checksum")
            except OSError as error:
                raise BundleError(f"Cannot read {self.path / name}: {error.strerror}.") from error
            self._verified.add(name)
        return file

    def damaged(self, cause: str) -> BundleError:
        return BundleError(f"The bundle {self.path} is damaged: {cause}.", "Copy or export it again.")

    def _read_manifest(self) -> Manifest:
        try:
            content = json.loads((self.folder / MANIFEST).read_bytes())
            version = content.get("format_version") if isinstance(content, dict) else None
            if isinstance(version, int) and version > FORMAT_VERSION:
                raise BundleError(
                    f"The bundle {self.path} has format version {version}, and this release reads up to "
                    f"{FORMAT_VERSION}.",
                    "Upgrade rvit-deploy.",
                )
            return Manifest.parse(content)
        except (FileNotFoundError, NotADirectoryError):
            cause = f"it has no {MANIFEST}" if self.folder.exists() else "there is no such folder"
            raise BundleError(
                f"{self.path} is not a bundle: {cause}.", "Make one with: rvit-deploy export"
            ) from None
        except OSError as error:
            raise BundleError(f"Cannot read {self.path / MANIFEST}: {error.strerror}.") from error
        except (OverflowError, RecursionError, ValueError) as error:
            raise self.damaged(f"{MANIFEST} is not valid ({error})") from error
