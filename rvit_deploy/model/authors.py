"""Fetches and caches the ResidualViT checkpoints that the paper's authors publish."""

import os
import sys
import zipfile
from pathlib import Path

from rvit_deploy.errors import DownloadError
from rvit_deploy.model.backbone import Weights
from rvit_deploy.model.tensors import read_tensors
from rvit_deploy.output import staged_file

# Linked from the README of github.com/Soldelli/residualvit.
_DRIVE_IDS = {
    "B/32": "1Kc7da_MnsLgcKY43mIAyO1FBC1S9YHum",
    "B/16": "1Rne6o-O4_bZ4Cn62HhobqMHofaeJyo56",
    "L/14": "1LiMYhOhCFb5dkSXnm-Obrc1VnkdV-9Ht",
}
_TIMEOUT_SECONDS = (10, 60)  # to connect, and between bytes


def cache_folder() -> Path:
    if folder := os.environ.get("RVIT_CACHE"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rvit-deploy")


def read_authors_checkpoint(size: str) -> tuple[Weights, Path]:
    """The state dict for B/32, B/16 or L/14, and its cached file. Only a readable file is cached."""
    import gdown

    name = f"residualvit-{size.replace('/', '').lower()}.pt"
    path = cache_folder() / name
    if path.exists():
        return read_tensors(path), path
    mirror = os.environ.get("RVIT_CHECKPOINT_MIRROR")
    url = f"{mirror.rstrip('/')}/{name}" if mirror else f"https://drive.google.com/uc?id={_DRIVE_IDS[size]}"
    try:
        with staged_file(path) as stream:
            gdown.download(
                url, stream, quiet=not sys.stderr.isatty(), use_cookies=False, timeout=_TIMEOUT_SECONDS
            )
            stream.flush()
            if not zipfile.is_zipfile(stream.name):
                raise DownloadError("the server sent something that is not a checkpoint")
    except Exception as error:  # gdown passes on the errors of requests and of the file system
        cause = " ".join(str(error).split())[:200].rstrip(".") or type(error).__name__
        raise DownloadError(
            f"Cannot fetch the authors' {size} checkpoint from {url}: {cause}.\n"
            "Download it yourself and pass --checkpoint FILE, or use --p-encoder cached, which needs none."
        ) from error
    return read_tensors(path), path
