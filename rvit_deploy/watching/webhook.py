"""Posts events to a URL in order, from a thread of its own, so that no receiver can stall encoding."""

import re
import time
from base64 import b64encode
from collections.abc import Callable
from http.client import HTTPException
from urllib.parse import unquote_to_bytes, urlsplit
from urllib.request import HTTPHandler, HTTPSHandler, OpenerDirector, ProxyHandler, Request, UnknownHandler

import tenacity
from pydantic import AnyHttpUrl

from rvit_deploy.errors import OptionError, mention
from rvit_deploy.utils import POLL_SECONDS, ClosableQueue, in_background, logger
from rvit_deploy.video import as_sentence, cause_of

TIMEOUT_SECONDS = 5.0
QUEUE_EVENTS = 1000
RETRY_SECONDS = 0.5, 10.0  # the first wait, which doubles up to the longest
ATTEMPTS = 60  # about ten minutes of waits
# At the end of a run: how long the receiver may accept nothing, and how long it has in all after a stop.
LAST_WAIT_SECONDS, STOP_WAIT_SECONDS = 60.0, 5.0
_TRY_AGAIN = {408, 425, 429, *range(500, 600)}
# In `me:123/x@host`, a password's unescaped / makes the login read as a host and its port.
_MISREAD_LOGIN = re.compile(r"[^/]*//[^./@\[]+:\d+[/\\?#].*@")


class Webhook:
    """A bounded queue of JSON bodies. `undelivered` counts those that were refused, dropped or left over."""

    def __init__(self, url: str) -> None:
        self._name, self._url, self._headers = _parse(url)
        # With no handler of redirects, which urllib would follow with a GET, and so drop the event.
        self._opener = OpenerDirector()
        for handler in (ProxyHandler(), HTTPHandler(), HTTPSHandler(), UnknownHandler()):
            self._opener.add_handler(handler)
        self._queue = ClosableQueue[str](QUEUE_EVENTS)  # the first is the one being posted
        self.undelivered, self._overflowing = 0, False
        self._progressed = 0.0
        self._last_cause: str | None = None

    def start(self) -> None:
        in_background(self._run, "rvit-webhook")

    def post(self, body: str) -> None:
        """Queue a body, or count it if the queue is full. It never waits."""
        with self._queue.changed:
            if not self._queue.put(body, wait=False):
                if not self._overflowing:
                    logger.warning("The queue of the webhook %s is full. New events are dropped.", self._name)
                self.undelivered, self._overflowing = self.undelivered + 1, True

    def close(self, is_stopped: Callable[[], bool]) -> None:
        """Wait a bounded time for the queue to drain, and count what is left. A second call does nothing."""
        if self._queue.is_closed:
            return
        self._progressed = unstopped = time.monotonic()
        with self._queue.changed:
            while self._queue.items:
                now = time.monotonic()
                unstopped = unstopped if is_stopped() else now
                if now - self._progressed > LAST_WAIT_SECONDS or now - unstopped > STOP_WAIT_SECONDS:
                    break
                self._queue.changed.wait(POLL_SECONDS)
            self.undelivered += len(self._queue.take())
            self._queue.close()
        if self.undelivered:
            logger.warning("Events not delivered to the webhook %s: %d.", self._name, self.undelivered)

    def _run(self) -> None:
        queue = self._queue
        first, longest = RETRY_SECONDS
        retrying = tenacity.Retrying(
            stop=tenacity.stop_after_attempt(ATTEMPTS),
            wait=tenacity.wait_exponential(multiplier=first, max=longest) + tenacity.wait_random(0, first),
            sleep=self._sleep,
            retry=tenacity.retry_if_result(bool),
            retry_error_callback=lambda _: True,
        )
        while True:
            with queue.changed:
                queue.changed.wait_for(lambda: queue.items or queue.is_closed)
                if queue.is_closed:
                    return
                body = queue.items[0]
            retrying(self._attempt, body)
            with queue.changed:
                if queue.take(1) and self._last_cause:
                    self.undelivered += 1
                    logger.warning("The webhook %s lost an event: %s", self._name, self._last_cause)
                self._overflowing &= bool(queue.items)
                self._progressed = time.monotonic()

    def _sleep(self, seconds: float) -> None:
        with self._queue.changed:
            self._queue.changed.wait_for(lambda: self._queue.is_closed, seconds)

    def _attempt(self, body: str) -> bool:
        """Whether to try again."""
        if self._queue.is_closed:
            return False
        cause, is_transient = self._send(body)
        is_new, self._last_cause = cause != self._last_cause, cause
        if is_new and cause is None:
            logger.info("The webhook %s works again.", self._name)
        elif is_new and is_transient:
            logger.warning("The webhook %s failed: %s Trying again.", self._name, cause)
        return is_transient

    def _send(self, body: str) -> tuple[str | None, bool]:
        """Why the post failed, or None; and whether another attempt may succeed."""
        try:
            request = Request(self._url, body.encode(), self._headers)
            with self._opener.open(request, timeout=TIMEOUT_SECONDS) as reply:
                cause = None if 200 <= reply.status < 300 else f"It answered {reply.status}."
                return cause, reply.status in _TRY_AGAIN
        except HTTPException:  # its text can repeat the request, and so the URL's secrets
            return "It gave no valid HTTP reply.", True
        except ValueError:  # its text has the proxy's login
            return "The proxy in http_proxy or https_proxy is not a valid URL.", False
        except OSError as error:
            reason = getattr(error, "reason", None) or error  # a URLError wraps the socket's error
            if isinstance(reason, TimeoutError):
                return f"It did not answer within {TIMEOUT_SECONDS:g} s.", True
            return as_sentence(cause_of(reason)), True


def _parse(url: str) -> tuple[str, str, dict[str, str]]:
    """A name that is safe to log, the URL without its login, and the headers.

    Many services keep their secret in the path, so the name is the host alone and errors quote nothing.
    """
    try:
        parts = urlsplit(str(AnyHttpUrl(url)))
        host = parts.netloc.rpartition("@")[2].encode("idna").decode()
        if parts.port == 0 or _MISREAD_LOGIN.match(url):
            raise ValueError
    except (TypeError, ValueError):
        raise OptionError(
            "The webhook is not a valid http:// or https:// URL.",
            f"Give {mention('webhook')} one like http://host:8080/path, "
            "and percent-encode any /, ?, # or @ in a secret.",
        ) from None
    headers = {"Content-Type": "application/json", "User-Agent": "rvit-deploy"}
    if parts.username is not None:
        login = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
        headers["Authorization"] = f"Basic {b64encode(login).decode()}"
    return f"{parts.scheme}://{host}", parts._replace(netloc=host, fragment="").geturl(), headers
