import json
import select
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import numpy as np
import pytest

from rvit_deploy import Encoder
from tests.service.running import EMBED, KEY, MULTIPART, SEARCH, TEXTS, form, read_reply, start, wait_until

pytestmark = pytest.mark.slow

ENDLESS = {"fps": 60, "keep": "change"}  # with `endless_video`, 4.8 million frames


@pytest.fixture(scope="module")
def narrow(cached_bundle, tmp_path_factory):
    """Two places, and a key that is empty."""
    flags = ["--max-active", 1, "--max-queued", 1, "--max-frames", 5_000_000, "--stall-seconds", 600]
    with start(cached_bundle, tmp_path_factory.mktemp("narrow"), *flags, key="") as running:
        yield running


@pytest.fixture(scope="module")
def impatient(cached_bundle, tmp_path_factory):
    flags = ["--stall-seconds", 1, "--max-work-seconds", 1, "--max-frames", 5_000_000]
    with start(cached_bundle, tmp_path_factory.mktemp("impatient"), *flags) as running:
        yield running


@pytest.mark.parametrize("route", [EMBED, SEARCH, TEXTS, "/metrics", "/elsewhere"])
@pytest.mark.parametrize("given", ["", "Bearer", f"Bearer {KEY}s", f"Basic {KEY}", "Bearer clé"])
def test_a_wrong_key_is_refused_before_the_body(server, route, given):
    with server.begin(1000, route=route, headers={"Authorization": given}) as connection:
        reply = read_reply(connection)
    assert (reply.status, reply.headers["WWW-Authenticate"]) == (401, "Bearer")


def test_probes_and_the_schema_need_no_key(server):
    routes = ["/health/live", "/health/ready", "/openapi.json", "/docs", "/metrics"]
    found = [server.request("GET", route, {"Authorization": None}).status_code for route in routes]
    assert found == [200, 200, 200, 200, 401]
    assert server.request("GET", "/metrics", {"Authorization": f"bearer {KEY}"}).ok


@pytest.mark.parametrize("route", ["/health/live", "/health/ready"])
def test_probes_answer_head(server, route):
    reply = server.request("HEAD", route, {"Authorization": None})
    assert (reply.status_code, reply.content) == (200, b"")


def test_an_empty_key_is_no_key(narrow):
    assert narrow.request("GET", "/metrics").ok
    assert "RVIT_API_KEY is empty" in narrow.log


@pytest.mark.parametrize(("route", "megabytes"), [(EMBED, 3), (TEXTS, 1)])
def test_too_large_a_body_is_refused_before_it_is_sent_or_ends(server, route, megabytes):
    with server.begin(megabytes * 1_000_000 + 1, route=route) as connection:
        reply = read_reply(connection)
    assert reply.status == 413
    assert f"{megabytes} MB" in json.loads(reply.body)["error"]["message"]

    body = form(bytes(megabytes * 1_000_000))
    with server.begin(None, b"%x\r\n%s\r\n" % (len(body), body), route=route) as connection:
        assert read_reply(connection).status == 413
        assert not server.spooled()
        server.wait_for(admitted=0)


def test_a_client_that_reads_only_after_sending_still_gets_its_refusal(server):
    request = urllib.request.Request(server.url + EMBED, bytes(30_000_000), server.auth)
    with pytest.raises(urllib.error.HTTPError) as raised:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
    with raised.value as reply:
        assert reply.status == 413


def test_a_chunked_upload_within_the_limit_works(server, short_video):
    assert server.request("POST", EMBED, {"Content-Type": MULTIPART}, data=iter([form(short_video)])).ok


def test_a_full_queue_is_refused_before_the_body(narrow, short_video):
    with narrow.begin(1000), narrow.begin(1000, route=SEARCH):
        narrow.wait_for(admitted=2)
        with narrow.begin(1000) as third:
            reply = read_reply(third)
        assert (reply.status, reply.headers["Retry-After"]) == (429, "2")
        assert narrow.request("GET", "/health/ready").ok
        # Texts have places of their own.
        assert "no text tower" in narrow.request("POST", TEXTS, json={"input": "a cat"}).text
    narrow.wait_for(admitted=0)
    assert narrow.upload(video=short_video).ok


def test_overload_gives_200_or_429_and_memory_stays_flat(narrow, cached_bundle, short_video, tmp_path):
    (tmp_path / "short.mp4").write_bytes(short_video)
    with Encoder(cached_bundle, backend="cpu", threads=1) as encoder:
        expected = encoder.encode(tmp_path / "short.mp4", end=1).features
    body = form(short_video + bytes(2_000_000), end=1)
    statuses = []

    def client(_):
        while statuses.count(200) < goal:
            reply = narrow.request("POST", EMBED, {"Content-Type": MULTIPART}, data=body)
            statuses.append(reply.status_code)
            assert reply.status_code in (200, 429)
            if reply.ok:
                np.testing.assert_allclose(reply.json()["features"], expected, atol=1e-3)
            else:
                time.sleep(0.2)

    memory = []
    for goal in (8, 32):  # noqa: B007 (the clients read it)
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(client, range(6)))
        memory.append(narrow.memory_mb())
    assert set(statuses) == {200, 429}
    # Keeping only the accepted uploads of the second round would take 48 MB.
    assert memory[1] - memory[0] < 25, memory
    wait_until(lambda: not narrow.spooled())


def test_a_client_that_leaves_cancels_its_work(narrow, endless_video, short_video):
    before = narrow.metric("rvit_requests_total", status="499"), narrow.metric("rvit_frames_total")
    body = form(endless_video, **ENDLESS)
    with narrow.begin(len(body), body):
        narrow.wait_for(admitted=1, active=1)
        with narrow.begin(len(body), body):
            narrow.wait_for(admitted=2, active=1)
        narrow.wait_for(admitted=1, active=1)
    narrow.wait_for(admitted=0)
    assert narrow.metric("rvit_requests_total", status="499") == before[0] + 2
    assert len(narrow.upload(video=short_video).json()["kinds"]) == 9
    assert narrow.metric("rvit_frames_total") == before[1] + 9


def test_stalled_trickling_and_endless_requests_lose_their_places(impatient, endless_video):
    body = form(endless_video, **ENDLESS)
    with ExitStack() as stack:
        silent, trickling, endless = (
            stack.enter_context(impatient.begin(len(body), sent)) for sent in (b"", body[:500], body)
        )
        with suppress(ConnectionError):
            wait_until(lambda: select.select([trickling], [], [], 0)[0] or not trickling.send(b"0"))
        assert read_reply(silent).status == 408
        assert json.loads(read_reply(endless).body)["error"]["code"] == "too_much_work"
        impatient.wait_for(admitted=0)
    assert impatient.metric("rvit_requests_total", status="408") == 2
