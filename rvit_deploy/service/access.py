"""Who may call: the API key, the cookie that stands in for it, and the allowed origins and hosts."""

import hmac
import ipaddress
import os
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from urllib.parse import urlsplit

from itsdangerous import BadSignature, TimestampSigner
from starlette.requests import HTTPConnection
from starlette.responses import Response
from starlette.types import Scope

from rvit_deploy.errors import OptionError, mention
from rvit_deploy.service.refusals import Refusal
from rvit_deploy.utils import logger

KEY_VARIABLE = "RVIT_API_KEY"
LIBRARY = "/v1/library"
VIDEOS = f"{LIBRARY}/videos/"
VIDEO = f"{VIDEOS}{{video_id:path}}"
_COOKIE_SECONDS = 12 * 3600
# A hidden tab's timers run once a minute.
_TAB_COOKIE, _TAB_SECONDS = "rvit_tab_", 150


def read_key() -> bytes | None:
    given = os.environ.get(KEY_VARIABLE)
    if given is not None and not given.strip():
        logger.warning("%s is empty, which is no key.", KEY_VARIABLE)
    return os.fsencode((given or "").strip()) or None


def check_origins(origins: Iterable[str], *, has_key: bool) -> list[str]:
    """Each as a browser sends it, since they are compared as text."""
    checked, option = [], mention("cors_origin")
    for origin in origins:
        if origin == "*" and not has_key:
            raise OptionError(f"{option} '*' lets every website call this server.", f"Set {KEY_VARIABLE}.")
        plain = re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin.lower().removesuffix("/"))
        if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9._:\[\]-]+", plain):
            raise OptionError(f"{option} cannot be {origin!r}.", "Give one like https://example.com.")
        checked.append(plain)
    return checked


def check_key(scope: Scope, key: bytes) -> None:
    request = HTTPConnection(scope)
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer" and hmac.compare_digest(token.encode("latin-1").strip(), key):
        return
    if scope["method"] in ("GET", "HEAD") and scope["path"].startswith(VIDEOS):
        for name, value in request.cookies.items():
            is_tabs = name != _cookie_name(key)
            holder, seconds = (name, _TAB_SECONDS) if is_tabs else ("media", _COOKIE_SECONDS)
            with suppress(BadSignature):
                if TimestampSigner(key).unsign(value, seconds).decode() == holder:
                    return
    raise Refusal(401, "The key is missing or wrong. Send the header `Authorization: Bearer KEY`.")


def set_media_cookie(response: Response, key: bytes, *, secure: bool, tab: str | None = None) -> None:
    """An <img> or a <video> can send no header. With no path, the cookie is for the library's routes.

    A tab's cookie is brief, and its script may delete it when the tab is closed or locked.
    """
    name, seconds = (_TAB_COOKIE + tab, _TAB_SECONDS) if tab else (_cookie_name(key), None)
    value = TimestampSigner(key).sign(name if tab else "media").decode()
    response.set_cookie(name, value, seconds, path=None, secure=secure, httponly=not tab, samesite="strict")


def check_local(scope: Scope, origins: Collection[str]) -> None:
    """With no key, any website could make a browser call the server, or point its own name at 127.0.0.1."""
    headers = HTTPConnection(scope).headers
    host, origin, site = headers.get("host", ""), headers.get("origin"), headers.get("sec-fetch-site")
    if not _is_loopback(host):
        raise Refusal(403, f"With no key, Host must be localhost or a loopback address, not {host!r:.80}.")
    if site in ("same-origin", "none") or origin in (*origins, f"http://{host}", f"https://{host}"):
        return
    # A link, a picture or a player names no origin. The last two may be those of an allowed site.
    reads = scope["method"] in ("GET", "HEAD") and (origins or headers.get("sec-fetch-dest") == "document")
    if origin is None and (site is None or reads):
        return
    cause = "With no key, a website may call only if --cors-origin names it"
    raise Refusal(403, f"{cause}, and this one is {origin or 'unnamed':.80}.", code="forbidden_origin")


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        name = urlsplit(f"//{host}").hostname or ""
        return "@" not in host and (name == "localhost" or ipaddress.ip_address(name).is_loopback)
    return False


def _cookie_name(key: bytes) -> str:
    """Browsers share cookies between a host's ports, where two servers may have two keys."""
    return f"rvit_media_{hmac.new(key, b'name', 'sha256').hexdigest()[:8]}"
