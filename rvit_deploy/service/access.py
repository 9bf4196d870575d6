"""The service's API key, and the sockets that it listens on."""

import hmac
import ipaddress
import os
import re
import socket
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from errno import EADDRNOTAVAIL, EAFNOSUPPORT
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from itsdangerous import BadSignature, TimestampSigner
from starlette.requests import HTTPConnection
from starlette.responses import Response
from starlette.types import Scope

from rvit_deploy.errors import OptionError, RvitError
from rvit_deploy.service.refusals import Refusal
from rvit_deploy.utils import logger

KEY_VARIABLE = "RVIT_API_KEY"


class Address(NamedTuple):
    family: socket.AddressFamily
    where: tuple[Any, ...]


def read_key() -> bytes | None:
    given = os.environ.get(KEY_VARIABLE)
    if given is not None and not given.strip():
        logger.warning("%s is empty, which is no key.", KEY_VARIABLE)
    return os.fsencode((given or "").strip()) or None


def check_origins(origins: Iterable[str], *, has_key: bool) -> list[str]:
    """Each as a browser sends it, since they are compared as text."""
    checked = []
    for origin in origins:
        if origin == "*" and not has_key:
            raise OptionError(f"--cors-origin '*' lets every website call this server. Set {KEY_VARIABLE}.")
        plain = re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin.lower().removesuffix("/"))
        if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9._:\[\]-]+", plain):
            raise OptionError(
                f"--cors-origin cannot be {origin!r}. Give a scheme and a host, as in https://example.com."
            )
        checked.append(plain)
    return checked


def resolve(host: str, port: int, *, has_key: bool) -> list[Address]:
    """The addresses to bind. The host is resolved once, so the loopback check covers exactly these."""
    try:
        found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    except (OSError, UnicodeError) as error:
        raise OptionError(f"--host cannot be {host!r}: {error}. Give an address of this machine.") from None
    addresses = list(dict.fromkeys(Address(family, where) for family, *_, where in found))
    if not has_key and not all(ipaddress.ip_address(each.where[0]).is_loopback for each in addresses):
        raise OptionError(
            f"--host {host!r} is open to other machines, so it needs a key. "
            f"Set {KEY_VARIABLE} to a long secret, or use --host 127.0.0.1."
        )
    return addresses


@contextmanager
def listen(addresses: list[Address]) -> Iterator[list[socket.socket]]:
    with ExitStack() as cleanup:
        sockets: list[socket.socket] = []
        for left, (family, where) in zip(reversed(range(len(addresses))), addresses, strict=True):
            try:
                sockets.append(cleanup.enter_context(socket.create_server(where, family=family)))
            except OSError as error:
                # `localhost` names ::1 even on a machine that has no IPv6.
                if error.errno in (EADDRNOTAVAIL, EAFNOSUPPORT) and (sockets or left):
                    continue
                raise RvitError(
                    f"Cannot listen on {url_of(where)}: {os.strerror(error.errno or 0)}. "
                    "Choose another --host or --port."
                ) from error
        for each in sockets:
            # Connections inherit it. Without it, a reply's body waits for its header to be acknowledged.
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        yield sockets


def url_of(where: tuple[Any, ...]) -> str:
    host, port = where[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


LIBRARY = "/v1/library"
_MEDIA = f"{LIBRARY}/videos/"
_COOKIE_SECONDS = 12 * 3600


def check_key(scope: Scope, key: bytes) -> None:
    request = HTTPConnection(scope)
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer" and hmac.compare_digest(token.encode("latin-1").strip(), key):
        return
    if scope["method"] in ("GET", "HEAD") and scope["path"].startswith(_MEDIA):
        with suppress(BadSignature):
            TimestampSigner(key).unsign(request.cookies.get(_cookie_name(key), ""), _COOKIE_SECONDS)
            return
    raise Refusal(401, "The key is missing or wrong. Send the header `Authorization: Bearer KEY`.")


def set_media_cookie(response: Response, key: bytes, *, secure: bool) -> None:
    """An <img> or a <video> can send no header. With no path, the cookie is for the library's routes."""
    value = TimestampSigner(key).sign("media").decode()
    response.set_cookie(_cookie_name(key), value, path=None, secure=secure, httponly=True, samesite="strict")


def check_host(scope: Scope) -> None:
    """With no key, any website could read the library by pointing its own name at 127.0.0.1."""
    if scope["path"] != "/" and not scope["path"].startswith(LIBRARY):
        return
    host = HTTPConnection(scope).headers.get("host", "")
    with suppress(ValueError):
        name = urlsplit(f"//{host}").hostname or ""
        if "@" not in host and (name == "localhost" or ipaddress.ip_address(name).is_loopback):
            return
    raise Refusal(403, f"With no key, Host must be localhost or a loopback address, not {host!r:.80}.")


def _cookie_name(key: bytes) -> str:
    """Browsers share cookies between a host's ports, where two servers may have two keys."""
    return f"rvit_media_{hmac.new(key, b'name', 'sha256').hexdigest()[:8]}"
