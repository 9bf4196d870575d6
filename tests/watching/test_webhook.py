import base64

import pytest

from rvit_deploy import OptionError
from rvit_deploy.watching import webhook
from rvit_deploy.watching.webhook import Webhook
from tests.backend_double import eventually, our_threads
from tests.live.servers import PASSWORD, TOKEN, free_port, never_answer
from tests.watching.support import receiver

pytestmark = pytest.mark.usefixtures("quick_retries")


def posted(url, count, *, stopped=False):
    hook = Webhook(url)
    for number in range(count):
        hook.post(str(number))
    hook.start()
    hook.close(lambda: stopped)
    return hook.undelivered


def test_what_fitted_the_queue_arrives_in_order_after_a_hang_and_errors(monkeypatch, caplog):
    monkeypatch.setattr(webhook, "QUEUE_EVENTS", 5)
    monkeypatch.setattr(webhook, "TIMEOUT_SECONDS", 1)
    with receiver(never_answer, 500, 200, 429, lambda _, writer: writer.write(b"junk\r\n")) as server:
        assert posted(server.url, 8) == 3
    assert list(dict.fromkeys(server.accepted)) == [0, 1, 2, 3, 4]
    for words in ("did not answer within 1 s", "answered 500", "no valid HTTP", "are dropped", ": 3."):
        assert words in caplog.text


def test_retries_are_bounded_and_a_refusal_or_a_redirect_gets_none(monkeypatch):
    monkeypatch.setattr(webhook, "ATTEMPTS", 3)
    with receiver(500, 500, 500, 404, 302) as server:
        assert posted(server.url, 4) == 3
    assert server.accepted == [3]
    assert [head.split()[:2] for head in server.heads] == [["POST", "/hook"]] * 6


def test_a_redirect_to_no_valid_url_costs_only_its_event(monkeypatch, caplog):
    monkeypatch.setattr(webhook, "LAST_WAIT_SECONDS", 10)
    reply = b"HTTP/1.1 307 X\r\nLocation: http://[\r\nContent-Length: 0\r\n\r\n"
    with receiver(lambda _, writer: writer.write(reply)) as server:
        assert posted(server.url, 2) == 1
    assert server.accepted == [1]
    assert "answered 307" in caplog.text


def test_a_mistyped_proxy_is_named_without_its_login(monkeypatch, caplog):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with receiver() as server:
        monkeypatch.setenv("http_proxy", f"http:/me:{PASSWORD}@{server.address}")
        assert posted(server.url, 2) == 2
    assert caplog.text.count("is not a valid URL") == 2
    assert PASSWORD not in caplog.text


@pytest.mark.parametrize(("limit", "stopped"), [("LAST_WAIT_SECONDS", False), ("STOP_WAIT_SECONDS", True)])
def test_a_dead_receiver_does_not_hold_up_the_end(monkeypatch, caplog, limit, stopped):
    monkeypatch.setattr(webhook, limit, 0.1)
    monkeypatch.setattr(webhook, "ATTEMPTS", 10**9)
    before = our_threads()
    assert posted(f"http://me:{PASSWORD}@127.0.0.1:{free_port()}/{TOKEN}", 4, stopped=stopped) == 4
    eventually(lambda: "Connection refused" in caplog.text or our_threads() <= before)
    eventually(lambda: our_threads() <= before)
    assert PASSWORD not in caplog.text
    assert TOKEN not in caplog.text


def test_a_login_becomes_a_header_and_a_typed_path_is_encoded():
    with receiver() as server:
        assert posted(f" http://me:p%40ss@w@{server.address}/tür 1/%41?key=a&b=1#top\n", 1) == 0
    (head,) = server.heads
    assert head.startswith("POST /t%C3%BCr%201/%41?key=a&b=1 HTTP/1.1\r\n")
    assert f"Authorization: Basic {base64.b64encode(b'me:p@ss@w').decode()}\r\n" in head
    assert "Content-Type: application/json\r\n" in head


@pytest.mark.parametrize(
    "url",
    [
        "",
        "127.0.0.1:80/x",
        "ftp://127.0.0.1/",
        "http://",
        "http://me:12/3@127.0.0.1/",
        f"http://me:{PASSWORD}/1@127.0.0.1/",
        f"http://me:{PASSWORD}\udce9@127.0.0.1/",
        5,
    ],
)
def test_a_bad_url_is_refused_without_being_quoted(url):
    with pytest.raises(OptionError, match="not a valid http") as refusal:
        Webhook(url)
    assert PASSWORD not in str(refusal.value)
