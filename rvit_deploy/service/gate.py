"""Admission middleware: checks the key, size, readiness and queue capacity before the body is read."""

import asyncio
import time
import traceback
from collections.abc import Awaitable, Callable, Collection
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import TypeVar

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rvit_deploy.service import metrics
from rvit_deploy.service.access import VIDEO, VIDEOS, check_key, check_local
from rvit_deploy.service.queues import Queue
from rvit_deploy.service.refusals import CLIENT_LEFT, Refusal, server_failed
from rvit_deploy.service.state import Service
from rvit_deploy.utils import logger

T = TypeVar("T")
MIN_BYTES_A_SECOND = 10_000
_PROBES = ("/health/live", "/health/ready")


class ReplyStalled(Exception):
    """The client has stopped reading."""


class TransferTimeout:
    """A timeout that waiting uses up and transferred bytes refill, so a very slow transfer times out too."""

    def __init__(self, seconds: float) -> None:
        self.seconds = self._left = seconds

    async def wait_for(self, step: Awaitable[T]) -> T:
        began = time.monotonic()
        async with asyncio.timeout(self._left):
            result = await step
        self._left -= time.monotonic() - began
        return result

    def refill(self, message: Message) -> None:
        self._left = min(self.seconds, self._left + len(message.get("body", b"")) / MIN_BYTES_A_SECOND)


class Exchange:
    """Wraps ASGI's `receive` and `send` for one request. `on_end` is called before the reply's last bytes."""

    def __init__(self, scope: Scope, receive: Receive, send: Send, max_mb: int, stall_seconds: float) -> None:
        self._receive, self._send, self._max_mb = receive, send, max_mb
        headers = Headers(scope=scope)
        self._declared = int(headers.get("content-length", 0))  # uvicorn has checked that it is a number
        self._uploading = self._declared > 0 or "transfer-encoding" in headers
        self._received = 0
        self._upload, self._reply = TransferTimeout(stall_seconds), TransferTimeout(stall_seconds)
        self.on_end: Callable[[], object] = lambda: None
        self.status: int | None = None
        self.ended = False

    def check_size(self) -> None:
        if max(self._declared, self._received) > self._max_mb * 1_000_000:
            raise Refusal(413, f"The request is over the limit of {self._max_mb:,} MB.")

    async def receive(self) -> Message:
        if not self._uploading:
            return await self._receive()
        try:
            message = await self._upload.wait_for(self._receive())
        except TimeoutError:
            cause = f"stopped for {self._upload.seconds:g} s, or stayed under {MIN_BYTES_A_SECOND:,} bytes/s"
            raise Refusal(408, f"The upload {cause}.") from None
        self._uploading = message.get("more_body", False)
        if message["type"] == "http.disconnect":
            raise Refusal(CLIENT_LEFT, "The client left.")
        self._received += len(message.get("body", b""))
        self._upload.refill(message)
        self.check_size()
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            if self._uploading:
                message = {**message, "headers": [*message["headers"], (b"connection", b"close")]}
        elif not message.get("more_body"):
            self.ended = True
            self.on_end()
            if self._uploading and self.status != 408:
                await self._send_in_time({**message, "more_body": True})
                await self._discard_upload()
                message = {"type": "http.response.body"}
        await self._send_in_time(message)

    async def _send_in_time(self, message: Message) -> None:
        try:
            await self._reply.wait_for(self._send(message))
        except TimeoutError:
            raise ReplyStalled from None
        self._reply.refill(message)

    async def _discard_upload(self) -> None:
        """Drain the unread body. Most clients read only after sending it all, and would see a reset."""
        with suppress(TimeoutError):
            async with asyncio.timeout(self._upload.seconds):
                while (await self._receive()).get("more_body"):
                    pass


@dataclass(frozen=True)
class Gate:
    """ASGI middleware. FastAPI's own dependencies would run only after the whole upload is on disk."""

    app: ASGIApp
    service: Service
    open_routes: Collection[str]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        method, route, began = scope["method"], scope["path"], time.monotonic()
        if route.startswith(VIDEOS):  # an id stays encoded until it is routed, and out of the log
            scope["path"], route = scope["raw_path"].decode("latin-1"), VIDEO
        queues = self.service.queues if method == ("PUT" if route == VIDEO else "POST") else []
        queue = next((each for each in queues if route in each.paths), None)
        max_mb = queue.max_body_mb if queue else 0
        exchange = Exchange(scope, receive, send, max_mb, self.service.limits["stall_seconds"])
        try:
            with suppress(ReplyStalled, asyncio.CancelledError):
                await self._answer(scope, exchange, queue)
        finally:
            if queue:
                route = route.replace(":path", "")
                status = exchange.status if exchange.ended else CLIENT_LEFT
                seconds = time.monotonic() - began
                metrics.requests.labels(route, status).inc()
                if status == 200:
                    metrics.request_seconds.labels(route).observe(seconds)
                logger.info("%s %s %s %.2f s", method, route, status, seconds)

    def _check_access(self, scope: Scope) -> None:
        if scope["path"] in _PROBES:
            return
        if self.service.key is None:
            check_local(scope, self.service.origins)
        elif scope["path"] not in self.open_routes:
            check_key(scope, self.service.key)

    async def _answer(self, scope: Scope, exchange: Exchange, queue: Queue | None) -> None:
        try:
            with ExitStack() as place:
                self._check_access(scope)
                if queue:
                    exchange.check_size()
                    self.service.require_ready()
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
            reply = Refusal(503, "The server is stopping, and cannot wait any longer. Try again.").reply()
        except Exception:
            logger.error("This is a bug.\n%s", traceback.format_exc())
            reply = server_failed().reply()
        if exchange.status is None:
            await reply(scope, exchange.receive, exchange.send)
