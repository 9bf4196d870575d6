"""Admission middleware: checks the key, size, readiness and queue capacity before the body is read."""

import asyncio
import time
import traceback
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import TypeVar

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rvit_deploy.service.access import check_host, check_key
from rvit_deploy.service.limits import MEGABYTE, MIN_BYTES_A_SECOND
from rvit_deploy.service.queues import Metrics, Queue
from rvit_deploy.service.refusals import CLIENT_LEFT, Refusal, server_failed
from rvit_deploy.utils import logger

T = TypeVar("T")


class ReplyStalled(Exception):
    """The client has stopped reading."""


class Patience:
    """A timeout that waiting uses up and transferred bytes refill, so a very slow transfer times out too."""

    def __init__(self, seconds: float) -> None:
        self._most = self._left = seconds

    async def wait_for(self, step: Awaitable[T]) -> T:
        began = time.monotonic()
        async with asyncio.timeout(self._left):
            result = await step
        self._left -= time.monotonic() - began
        return result

    def earn(self, count: int) -> None:
        self._left = min(self._most, self._left + count / MIN_BYTES_A_SECOND)


class Exchange:
    """Wraps ASGI's `receive` and `send` for one request. `on_end` is called before the reply's last bytes."""

    def __init__(
        self, headers: Headers, receive: Receive, send: Send, *, max_bytes: int, stall_seconds: float
    ) -> None:
        self._receive, self._send = receive, send
        self._max_bytes, self._stall_seconds = max_bytes, stall_seconds
        self._declared = int(headers.get("content-length", 0))  # uvicorn has checked that it is a number
        self._unread = self._declared > 0 or "transfer-encoding" in headers
        self._received = 0
        self._upload, self._reply = Patience(stall_seconds), Patience(stall_seconds)
        self.on_end: Callable[[], object] = lambda: None
        self.status: int | None = None
        self.ended = False

    def check_size(self) -> None:
        if max(self._declared, self._received) > self._max_bytes:
            raise Refusal(413, f"The request is over the limit of {self._max_bytes / MEGABYTE:,g} MB.")

    async def receive(self) -> Message:
        if not self._unread:
            return await self._receive()
        try:
            message = await self._upload.wait_for(self._receive())
        except TimeoutError:
            raise Refusal(
                408,
                f"The upload stopped for {self._stall_seconds:g} s, "
                f"or stayed under {MIN_BYTES_A_SECOND:,} bytes a second.",
            ) from None
        self._unread = message.get("more_body", False)
        if message["type"] == "http.disconnect":
            raise Refusal(CLIENT_LEFT, "The client left.")
        self._received += len(message.get("body", b""))
        self._upload.earn(len(message.get("body", b"")))
        self.check_size()
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            if self._unread:
                message = {**message, "headers": [*message["headers"], (b"connection", b"close")]}
        elif not message.get("more_body"):
            self.ended = True
            self.on_end()
            if self._unread and self.status != 408:
                await self._send_in_time({**message, "more_body": True})
                await self._discard_upload()
                message = {"type": "http.response.body"}
        await self._send_in_time(message)

    async def _send_in_time(self, message: Message) -> None:
        try:
            await self._reply.wait_for(self._send(message))
        except TimeoutError:
            raise ReplyStalled from None
        self._reply.earn(len(message.get("body", b"")))

    async def _discard_upload(self) -> None:
        """Drain the unread body. Most clients read only after sending it all, and would see a reset."""
        with suppress(TimeoutError):
            async with asyncio.timeout(self._stall_seconds):
                while (await self._receive()).get("more_body"):
                    pass


@dataclass(frozen=True)
class Gate:
    """ASGI middleware. FastAPI's own dependencies would run only after the whole upload is on disk."""

    app: ASGIApp
    key: bytes | None
    open_routes: Collection[str]
    queues: Mapping[str, Queue]  # by route
    check_ready: Callable[[], None]
    stall_seconds: float
    metrics: Metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        route, began = scope["path"], time.monotonic()
        queue = self.queues.get(route) if scope["method"] == "POST" else None
        exchange = Exchange(
            Headers(scope=scope),
            receive,
            send,
            max_bytes=queue.max_body_bytes if queue else 0,
            stall_seconds=self.stall_seconds,
        )
        try:
            with suppress(ReplyStalled, asyncio.CancelledError):
                await self._answer(scope, exchange, queue)
        finally:
            if queue:
                status = exchange.status if exchange.ended else CLIENT_LEFT
                seconds = time.monotonic() - began
                self.metrics.requests.labels(route, status).inc()
                if status == 200:
                    self.metrics.seconds.labels(route).observe(seconds)
                logger.info("POST %s %s %.2f s", route, status, seconds)

    async def _answer(self, scope: Scope, exchange: Exchange, queue: Queue | None) -> None:
        try:
            with ExitStack() as place:
                if self.key is None:
                    check_host(scope)
                elif scope["path"] not in self.open_routes:
                    check_key(scope, self.key)
                if queue:
                    exchange.check_size()
                    self.check_ready()
                    place.enter_context(queue.place())
                    # Free the place before the reply ends, so the client's next request cannot find it taken.
                    exchange.on_end = place.close
                await self.app(scope, exchange.receive, exchange.send)
                return
        except ReplyStalled:
            raise
        except Refusal as refusal:
            reply = refusal.reply()
        except asyncio.CancelledError:  # uvicorn has waited as long as it may after SIGTERM
            reply = Refusal(
                503, "The server is stopping, and could not wait for this request. Try again."
            ).reply()
        except Exception:
            logger.error("This is a bug.\n%s", traceback.format_exc())
            reply = server_failed().reply()
        if exchange.status is None:
            await reply(scope, exchange.receive, exchange.send)
