"""Fetches and caches the ResidualViT checkpoints that the paper's authors publish."""

import os
import sys
from pathlib import Path

import gdown

from rvit_deploy.errors import DownloadError, ExportError, OutputError, mention
from rvit_deploy.model.backbone import Weights
from rvit_deploy.model.repository import describe_failure
from rvit_deploy.model.tensors import read_tensors
from rvit_deploy.utils import logger, staged_file

# Linked from the README of github.com/Soldelli/residualvit.
_DRIVE_IDS = {
    "B/32": "1Kc7da_MnsLgcKY43mIAyO1FBC1S9YHum",
    "B/16": "1Rne6o-O4_bZ4Cn62HhobqMHofaeJyo56",
    "L/14": "1LiMYhOhCFb5dkSXnm-Obrc1VnkdV-9Ht",
}
_TIMEOUT_SECONDS = (10, 60)  # to connect, and between bytes
_NOT_A_CHECKPOINT = "the server sent something that is not a checkpoint of plain tensors"


def cache_folder() -> Path:
    if folder := os.environ.get("RVIT_CACHE"):
        return Path(folder).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rvit-deploy")


def read_authors_checkpoint(size: str) -> tuple[Weights, Path]:
    """The state dict for B/32, B/16 or L/14, and its cached file. Only a readable file is cached."""
    name = f"residualvit-{size.replace('/', '').lower()}.pt"
    path = cache_folder() / name
    if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises in a folder that is closed to us)
        try:
            return read_tensors(path), path
        except ExportError as error:
            raise ExportError(
                str(error), f"Delete it to fetch it again, or pass a file as {mention('checkpoint')}."
            ) from error

    mirror = os.environ.get("RVIT_CHECKPOINT_MIRROR")
    url = f"{mirror.rstrip('/')}/{name}" if mirror else f"https://drive.google.com/uc?id={_DRIVE_IDS[size]}"
    logger.info("Fetching the authors' %s checkpoint into %s.", size, path.parent)
    try:
        with staged_file(path) as stream:
            quiet = not sys.stderr.isatty()
            gdown.download(url, stream, quiet=quiet, use_cookies=False, timeout=_TIMEOUT_SECONDS)
            stream.flush()
            return read_tensors(Path(stream.name)), path
    except OutputError as error:
        raise DownloadError(
            str(error), f"Set RVIT_CACHE to another folder, or pass a file as {mention('checkpoint')}."
        ) from error
    except Exception as error:  # gdown passes on the errors of requests
        cause = _NOT_A_CHECKPOINT if isinstance(error, ExportError) else describe_failure(error)
        raise DownloadError(
            f"Cannot fetch the authors' {size} checkpoint from {url}: {cause}.",
            f"Download it yourself, and pass it as {mention('checkpoint')}.",
        ) from error
