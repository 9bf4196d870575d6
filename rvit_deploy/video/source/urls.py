"""Tells URLs from paths, and gives a source a name that is safe to show."""

import hashlib
import os
import re
from functools import lru_cache
from urllib.parse import unquote

from rvit_deploy.errors import OptionError
from rvit_deploy.utils import ARRAY_SUFFIX, SEARCHABLE_SUFFIXES, VIDEO_SUFFIXES
from rvit_deploy.video.options import Source

_CAMERA_SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps")
# `gate=rtsp://...` is a URL with the user's own name for it.
URL = re.compile(
    r"(?:(?P<name>[^\0-\x1f/\\=:@?]+)=)?(?P<scheme>[a-z][a-z0-9+.-]+)://(?P<address>.*)", re.I | re.DOTALL
)
# A URL that was mistyped, quoted or put through Path has the same secrets, unless a file has that name.
_NEARLY_URL = re.compile(
    r"(?:[^:]*=)?\W*(?P<scheme>https?|rtsps?|rtmps?)(?::/*|/{2,})(?P<address>.*)", re.I | re.DOTALL
)
_HOST = re.compile(r"(\[[0-9a-f:.]+\]|[^:@]*)(:\d+)?", re.IGNORECASE)
_SHOWN_SUFFIXES = {*VIDEO_SUFFIXES, *SEARCHABLE_SUFFIXES, ARRAY_SUFFIX}  # features are named after videos
_TAG = re.compile(r"~[0-9a-f]{4}")


def is_url(source: Source) -> bool:
    return isinstance(source, str) and URL.fullmatch(source) is not None


def is_camera(source: Source) -> bool:
    """Whether the source is an RTSP or RTMP URL, which makes it live by default."""
    url = URL.fullmatch(source) if isinstance(source, str) else None
    return url is not None and url["scheme"].lower() in _CAMERA_SCHEMES


def source_name(source: Source) -> str:
    """A name that is safe to log. A URL has its user's name for it, or its host, a tag and a video's name."""
    if isinstance(source, str | os.PathLike):
        name = os.fsdecode(source)
    elif hasattr(source, "read"):
        given = getattr(source, "name", None)
        name = given if isinstance(given, str) else "<file object>"
    else:
        raise OptionError(
            f"The source cannot be a {type(source).__name__}. Give a path, a URL or a binary file object."
        )
    if url := URL.fullmatch(name):
        name = url["name"] or _without_secrets(url["scheme"], url["address"])
    elif (url := _NEARLY_URL.fullmatch(name)) and not os.path.lexists(name):
        name = _without_secrets(url["scheme"], url["address"])
    # A file name that is not UTF-8 would make printing it fail.
    return name.encode(errors="backslashreplace").decode()


def url_file_name(url: str) -> str:
    """What a URL's outputs are called: its user's name for it, its video's name, or its host and tag."""
    _, is_unnamed, name = source_name(url).rpartition("://")
    if is_unnamed:
        _, has_path, last = name.rpartition("/")
        name = (
            unquote(last)
            if has_path and not _TAG.fullmatch(last)
            else "-".join(re.findall(r"\w[\w.]*", name))
        )
    return name.strip(". ") or "video"


def _without_secrets(scheme: str, address: str) -> str:
    host = _HOST.fullmatch(re.split(r"[/?#]", address)[0])
    # `admin:1234` before a password's unescaped / or # reads like a host and its port.
    if "@" in address and (not host or (host[2] and not re.search(r"[.\[]|^localhost$", host[1]))):
        # A password may hold an unescaped / or ?, and a path or query an @. Where both could be so, hide all.
        if host or re.search(r"(?s)@.*[/?#;].*@|[/?#;].*=.*@", address):
            return f"{scheme}://..."
        address = address.rpartition("@")[2]
    server, _, path = re.split(r"[?#;&]", address)[0].partition("/")
    folders, _, file = re.sub(r"(?i)%2f|%5c", "/", path).rpartition("/")
    is_video = os.path.splitext(file)[1].lower() in _SHOWN_SUFFIXES  # noqa: PTH122
    # A camera's last part is as often its key, or fields such as `pw=1234.264`.
    if not is_video or scheme.lower() in _CAMERA_SCHEMES or re.search("[=:&?]", unquote(file)):
        folders, file = path.rstrip("/"), ""
    return f"{scheme}://" + "/".join(filter(None, (server, _tag(folders), file)))


@lru_cache(maxsize=4096)
def _tag(path: str) -> str:
    """Tells one host's paths apart, the same in every run.

    A path may hold a secret. So no field's value goes into the tag, and it is short and slow to make.
    """
    if not (path := path.partition("=")[0]) or _TAG.fullmatch(path):
        return path
    digest = hashlib.scrypt(path.encode(errors="replace"), salt=b"rvit", n=1 << 13, r=8, p=1, dklen=2)
    return f"~{digest.hex()}"
