"""The server's life cycle: listen, warm up, serve, and drain on shutdown."""

import ipaddress
import os
import socket
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack
from errno import EADDRNOTAVAIL, EAFNOSUPPORT
from typing import Any, TypeAlias

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from rvit_deploy.errors import OptionError, RvitError, mention
from rvit_deploy.service.access import KEY_VARIABLE
from rvit_deploy.service.app import create_app
from rvit_deploy.service.library_routes import load_index
from rvit_deploy.service.queues import limit_free_memory
from rvit_deploy.service.state import Service
from rvit_deploy.utils import logger, stopping_on_signals

Address: TypeAlias = tuple[socket.AddressFamily, tuple[Any, ...]]


def resolve(host: str, port: int, *, has_key: bool) -> list[Address]:
    """The addresses to bind, IPv4 first. The host is resolved once, so the loopback check covers them all."""
    try:
        found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    except (OSError, UnicodeError) as error:
        cause = f"{mention('host')} cannot be {host!r}: {error}."
        raise OptionError(cause, "Give an address of this machine.") from None
    if not has_key and not all(ipaddress.ip_address(where[0]).is_loopback for *_, where in found):
        raise OptionError(
            f"{mention('host')} {host!r} is open to other machines, so it needs a key.",
            f"Set {KEY_VARIABLE} to a long secret, or use {mention('host', '127.0.0.1')}.",
        )
    return sorted({(family, where) for family, *_, where in found})


def serve(service: Service, addresses: list[Address]) -> None:
    """Return after SIGTERM or Ctrl-C, once the admitted requests are answered. Raise if the model fails."""

    def stop() -> None:
        server.should_exit = True

    def warm_up() -> None:
        if service.library:
            load_index(service, service.library)
        service.check()
        if service.ready:
            logger.info("Ready.")

    limit_free_memory()
    config = uvicorn.Config(
        create_app(service),
        http=_connections(service.limits["stall_seconds"]),
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_graceful_shutdown=service.limits["max_work_seconds"],
    )
    server = uvicorn.Server(config)
    service.stop = stop
    warming = threading.Thread(target=warm_up, name="rvit-warm-up")
    # After draining, uvicorn raises the signal again. Our handler absorbs it, so a clean stop exits 0.
    with stopping_on_signals(stop), ExitStack() as cleanup:
        for queue in service.queues:
            cleanup.callback(queue.pool.shutdown, cancel_futures=True)
        sockets = [cleanup.enter_context(each) for each in _listen(addresses)]
        access = "with a key" if service.key else "no key"
        for each in sockets:
            logger.info("Listening on %s, %s.", _url(each.getsockname()), access)
        logger.info("Uploads are spooled in %s.", tempfile.gettempdir())
        warming.start()
        server.run(sockets)
    warming.join()
    if service.failure:
        raise service.failure


def _connections(stall_seconds: float) -> type[H11Protocol]:
    """Before it exits, uvicorn waits for every client to read all that was written to it."""

    class Connection(H11Protocol):
        def shutdown(self) -> None:
            super().shutdown()
            self._drop_if_behind(0, 0)

        def _drop_if_behind(self, before: int, still_seconds: int) -> None:
            """A download can be asked for again, so it gets a second. The result of work may stall longer."""
            if self not in self.connections:
                return
            unsent = self.transport.get_write_buffer_size()
            still_seconds = still_seconds + 1 if unsent and unsent == before else 0
            if still_seconds >= stall_seconds or (unsent and before and self.scope["method"] == "GET"):
                self.transport.abort()
            else:
                self.loop.call_later(1, self._drop_if_behind, unsent, still_seconds)

    return Connection


def _listen(addresses: list[Address]) -> Iterator[socket.socket]:
    for index, (family, where) in enumerate(addresses):
        try:
            listener = socket.create_server(where, family=family)
        except OSError as error:
            # `localhost` names ::1 even on a machine that has no IPv6, where uvicorn's binding can fail.
            if index and error.errno in (EADDRNOTAVAIL, EAFNOSUPPORT):
                continue
            cause = f"Cannot listen on {_url(where)}: {os.strerror(error.errno or 0)}."
            raise RvitError(cause, f"Choose another {mention('host')} or {mention('port')}.") from error
        # Connections inherit it. Without it, a reply's body waits for its header to be acknowledged.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        yield listener


def _url(where: tuple[Any, ...]) -> str:
    host, port = where[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
