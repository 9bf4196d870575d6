"""Posts events to a URL in order, from a thread of its own, so that no receiver can stall encoding."""

import re
import threading
import time
from base64 import b64encode
from collections.abc import Callable
from http.client import HTTPException
from urllib.error import HTTPError, URLError
from urllib.parse import quote, unquote_to_bytes, urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

from tenacity import (
    Retrying,
    retry_if_result,
    sleep_using_event,
    stop_after_attempt,
    stop_when_event_set,
    wait_exponential,
)

from rvit_deploy.errors import OptionError, mention
from rvit_deploy.live import POLL_SECONDS
from rvit_deploy.utils import ClosableQueue, in_background, logger
from rvit_deploy.video import as_sentence, cause_of

TIMEOUT_SECONDS = 5.0
QUEUE_EVENTS = 1000
RETRY_SECONDS = 0.5, 10.0  # the first wait, which doubles up to the longest
ATTEMPTS = 60  # about ten minutes of waits
# At the end of a run: how long the receiver may accept nothing, and how long it has in all after a stop.
LAST_WAIT_SECONDS, STOP_WAIT_SECONDS = 60.0, 5.0
_TRY_AGAIN = {408, 425, 429, *range(500, 600)}


class _NoRedirects(HTTPRedirectHandler):
    """urllib would follow a redirect with a GET, and so drop the event."""

    def http_error_302(self, *_: object, **__: object) -> None:
        return None

    http_error_301 = http_error_303 = http_error_307 = http_error_308 = http_error_302


class Webhook:
    """A bounded queue of JSON bodies. `undelivered` counts those that were refused, dropped or left over."""

    def __init__(self, url: str) -> None:
        self._name, self._url, self._headers = _parse(url)
        self._opener = build_opener(_NoRedirects)
        self.undelivered = 0
        self._queue = ClosableQueue[str](QUEUE_EVENTS)  # the first is the one being posted
        self._closed, self._overflowing = threading.Event(), False
        self._last_cause: str | None = None
        self._progressed = 0.0

    def start(self) -> None:
        in_background(self._run, "rvit-webhook")

    def post(self, body: str) -> None:
        """Queue a body, or count it if the queue is full. It never waits."""
        with self._queue.changed:
            if not self._queue.put(body, wait=False):
                if not self._overflowing:
                    logger.warning(
                        "%d events wait for the webhook %s. New ones are dropped.", QUEUE_EVENTS, self._name
                    )
                self.undelivered, self._overflowing = self.undelivered + 1, True

    def close(self, is_stopped: Callable[[], bool]) -> None:
        """Wait a bounded time for the queue to drain, and count what is left. A second call does nothing."""
        if self._closed.is_set():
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
            self._closed.set()
        if self.undelivered:
            logger.warning("Events not delivered to the webhook %s: %d.", self._name, self.undelivered)

    def _run(self) -> None:
        queue = self._queue
        retrying = Retrying(
            stop=stop_after_attempt(ATTEMPTS) | stop_when_event_set(self._closed),
            wait=wait_exponential(multiplier=RETRY_SECONDS[0], max=RETRY_SECONDS[1]),
            sleep=sleep_using_event(self._closed),
            retry=retry_if_result(bool),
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
                    logger.warning(
                        "The webhook %s failed: %s The event is dropped.", self._name, self._last_cause
                    )
                self._overflowing &= bool(queue.items)
                self._progressed = time.monotonic()

    def _attempt(self, body: str) -> bool:
        """Whether to try again."""
        if self._closed.is_set():
            return False
        cause, may_pass = self._send(body)
        is_news, self._last_cause = cause != self._last_cause, cause
        if is_news and cause is None:
            logger.info("The webhook %s works again.", self._name)
        elif is_news and may_pass:
            logger.warning("The webhook %s failed: %s Trying again.", self._name, cause)
        return may_pass

    def _send(self, body: str) -> tuple[str | None, bool]:
        """Why the post failed, or None; and whether another attempt may succeed."""
        try:
            self._opener.open(
                Request(self._url, body.encode(), self._headers), timeout=TIMEOUT_SECONDS
            ).close()
        except HTTPError as error:
            error.close()
            return f"It answered {error.code}.", error.code in _TRY_AGAIN
        except HTTPException:  # its text can repeat the request, and so the URL's secrets
            return "It gave no valid HTTP reply.", True
        except ValueError:  # its text has the proxy's login
            return "The proxy in http_proxy or https_proxy is not a valid URL.", False
        except OSError as error:
            cause = error.reason if isinstance(error, URLError) else error
            if isinstance(cause, TimeoutError):
                return f"It did not answer within {TIMEOUT_SECONDS:g} s.", True
            return as_sentence(cause if isinstance(cause, str) else cause_of(cause)), True
        return None, False


def _parse(url: str) -> tuple[str, str, dict[str, str]]:
    """A name that is safe to log, the URL without its login, and the headers.

    Many services keep their secret in the path, so the name is the host alone and errors quote nothing.
    """
    try:
        parts = urlsplit(url.strip())
        host = parts.netloc.rpartition("@")[2].encode("idna").decode()
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        # In `me:123/x@host`, a password's unescaped / makes the login read as a host and its port.
        is_valid = is_valid and not (parts.port and "@" in url and not re.search(r"[@.\[]", parts.netloc))
        target = quote(parts._replace(scheme="", netloc="", fragment="").geturl(), safe="%/:=&?~+!$,;'@()*[]")
        login = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
    except (AttributeError, TypeError, ValueError):
        is_valid = False
    if not is_valid or not re.fullmatch(r"[\w.:\[\]-]+", host):
        raise OptionError(
            "The webhook is not a valid http:// or https:// URL.",
            f"Give {mention('webhook')} one like http://host:8080/path, "
            "and percent-encode any /, ?, # or @ in a secret.",
        )
    headers = {"Content-Type": "application/json", "User-Agent": "rvit-deploy"}
    if parts.username is not None:
        headers["Authorization"] = f"Basic {b64encode(login).decode()}"
    name = f"{parts.scheme}://{host}"
    return name, name + target, headers
