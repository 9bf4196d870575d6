"""The parts whose cases a real server cannot be made to show on cue."""

import asyncio
import json
import shutil
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
from fastapi import Request
from fastapi.testclient import TestClient
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import REGISTRY

from rvit_deploy import BackendError, Encoder, Features
from rvit_deploy.bundle import Bundle
from rvit_deploy.export.checks import MIN_COSINE
from rvit_deploy.library import LibraryReader
from rvit_deploy.options import with_defaults
from rvit_deploy.service import state
from rvit_deploy.service.app import create_app
from rvit_deploy.service.gate import Gate
from rvit_deploy.service.jobs import Upload
from rvit_deploy.service.limits import Limits
from rvit_deploy.service.queues import Queue
from rvit_deploy.service.replies import JSON, NPZ, accepted_type, as_json
from rvit_deploy.service.state import Service, without_folders
from tests import tiny
from tests.evaluation.conftest import colour_bundle  # noqa: F401 (a fixture)
from tests.service.running import ORIGIN, TEXTS


@given(rows=st.integers(1, 80), size=st.sampled_from([1, 24, 768]), seed=st.integers(0, 9))
def test_json_gives_back_the_same_float32(rows, size, seed):
    vectors = np.random.default_rng(seed).standard_normal((rows, size)) ** 7
    features = Features(
        features=vectors / np.linalg.norm(vectors, axis=1, keepdims=True),
        times_seconds=np.arange(rows) / 3,
        kinds=["I"] * rows,
        metadata={"fingerprint": "é", "settings": {"fps": 3}},
    )
    read = Features(**json.loads(b"".join(as_json(features))))
    np.testing.assert_equal(vars(read), vars(features))


@pytest.mark.parametrize(
    ("accept", "chosen"),
    [
        ("", JSON),
        ("text/html, */*;q=0.8", JSON),
        ("*/*, Application/X-NPZ", NPZ),
        ("application/json;q=0.5, application/x-npz", NPZ),
        ("application/json, application/x-npz;q=.9", JSON),
        ("application/json;q=0, application/*", NPZ),
        ("application/octet-stream", "application/octet-stream"),
    ],
)
def test_accept(accept, chosen):
    request = Request({"type": "http", "headers": [(b"accept", accept.encode())]})
    assert asyncio.run(accepted_type(request)) == chosen


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        ("B/32, the authors' checkpoint", "B/32, the authors' checkpoint"),
        ("facebook/dinov2-small", "facebook/dinov2-small"),
        ("ViT-B-32:openai", "ViT-B-32:openai"),
        ("/srv/my models/clip/, random weights", "clip, random weights"),
        ("../clip", "clip"),
        ("C:\\models\\clip", "clip"),
    ],
)
def test_the_models_name_loses_its_folders(source, shown):
    assert without_folders(source) == shown


@given(st.text() | st.just("x" * 4000))
def test_an_uploads_name_is_safe_to_log(given_name):
    name = Upload(SimpleNamespace(file=None, filename=given_name), None).name
    assert 0 < len(name) <= 255
    assert name.isprintable()
    assert "/" not in name


def ready_service(encoder, **keywords):
    return Service(encoder, with_defaults(Limits, {}), ready=True, **keywords)


def client_of(service):
    return TestClient(create_app(service), base_url="http://localhost:8000")


@pytest.mark.parametrize(
    ("origin", "site", "status"),
    [
        (None, None, 200),  # no browser
        ("http://localhost:8000", None, 200),
        ("https://proxy.example", "same-origin", 200),
        (ORIGIN, "cross-site", 200),
        ("https://other.example", "cross-site", 403),
        ("https://other.example", None, 403),
        ("http://localhost:3000", "same-site", 403),
        ("null", None, 403),
    ],
)
def test_with_no_key_other_sites_may_not_post(encoder, origin, site, status):
    headers = {name: value for name, value in {"Origin": origin, "Sec-Fetch-Site": site}.items() if value}
    client = client_of(ready_service(encoder, origins=[ORIGIN]))
    assert client.post(TEXTS, json={"input": "a cat"}, headers=headers).status_code == status


def test_with_no_key_other_sites_may_link_but_not_embed(encoder):
    def status(destination, origins=()):
        headers = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": destination}
        return client_of(ready_service(encoder, origins=origins)).get("/metrics", headers=headers).status_code

    assert [status("document"), status("image"), status("iframe")] == [200, 403, 403]
    assert status("image", [ORIGIN]) == 200


def through_gate(encoder, app, send):
    service = ready_service(encoder)
    service.limits["stall_seconds"] = 0.01
    service.queues.append(Queue("test", active=1, queued=0, paths=["/"]))
    scope = {"type": "http", "method": "POST", "path": "/", "headers": [(b"host", b"localhost")]}
    asyncio.run(Gate(app, service, ())(scope, None, send))
    assert REGISTRY.get_sample_value("rvit_requests_admitted", {"queue": "test"}) == 0


def test_a_client_that_stops_reading_loses_its_place(encoder):
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": []})

    through_gate(encoder, app, lambda message: asyncio.Event().wait())
    assert REGISTRY.get_sample_value("rvit_requests_total", {"route": "/", "status": "499"}) == 1


def test_a_bug_is_a_500_that_tells_the_client_nothing(encoder, caplog):
    sent = []

    async def app(*_):
        raise KeyError("/srv/secret")

    async def send(message):
        sent.append(message)

    through_gate(encoder, app, send)
    assert sent[0]["status"] == 500
    assert b"secret" not in sent[1]["body"]
    assert "secret" in caplog.text


def test_int8_is_held_to_the_bound_that_export_holds_it_to(export_once, monkeypatch):
    path = export_once(
        "int8-cached", lambda to: tiny.export(tiny.backbone("cached", text=False), to, precisions=["int8"])
    )
    assert MIN_COSINE["int8"] == state.MIN_INT8_COSINE
    reference = state.read_reference(Bundle(path))
    with Encoder(path, backend="cpu", precision="int8", threads=1) as encoder:
        for share in (0.99, 0.96):
            spoilt = reference | {"i_features": share * reference["i_features"]}
            monkeypatch.setattr(state, "read_reference", lambda _, spoilt=spoilt: spoilt)
            with (
                nullcontext() if share == 0.99 else pytest.raises(BackendError, match="in int8, the i graph")
            ):
                state.self_check(encoder)


def test_an_unknown_label_is_given_no_flag_as_its_remedy(colour_bundle):  # noqa: F811
    with Encoder(colour_bundle, backend="cpu", threads=1) as encoder:
        reply = client_of(ready_service(encoder)).post(TEXTS, json={"input": "rde"})
    assert (reply.status_code, "Try: red" in reply.text) == (422, True)
    assert "--" not in reply.text


def test_no_work_is_taken_before_the_self_check(encoder):
    service = Service(encoder, with_defaults(Limits, {}))
    client = client_of(service)
    assert client.post(TEXTS, json={"input": "a cat"}).status_code == 503
    service.check()
    assert client.post(TEXTS, json={"input": "a cat"}).status_code == 200


@pytest.mark.parametrize("lasting", [False, True])
def test_a_backend_fault_is_a_500_and_stops_the_server_if_it_lasts(encoder, monkeypatch, lasting):
    def fail(texts):
        if not lasting:
            monkeypatch.undo()
        raise BackendError("/srv/secret has faulted")

    stops = []
    service = ready_service(encoder, stop=lambda: stops.append(service.failure))
    monkeypatch.setattr(encoder.pipeline.queries, "vectors", fail)
    reply = client_of(service).post(TEXTS, json={"input": "a cat"})
    assert (reply.status_code, "secret" in reply.text) == (500, False)
    assert (service.ready, len(stops)) == (not lasting, lasting)


def test_a_damaged_video_is_a_warning_that_names_no_path(encoder, library, tmp_path):
    copy = shutil.copytree(library, tmp_path / "library")
    for path in copy.rglob("*.npz"):
        path.write_bytes(b"damaged")
    app = create_app(ready_service(encoder, library=LibraryReader(copy)))
    reply = TestClient(app, base_url="http://localhost").post("/v1/library/search", json={"query": "a cat"})
    assert "are damaged" in reply.json()["warnings"][-1]
    assert str(tmp_path) not in reply.text


def test_the_page_has_its_security_headers(encoder):
    client = client_of(ready_service(encoder))
    for route, kind in (("/docs", "text/html"), ("/page/app.js", "text/javascript")):
        for headers in (client.get(route).headers, client.head(route).headers):
            assert headers["Content-Type"].startswith(kind)
            assert "default-src 'self'" in headers["Content-Security-Policy"]
            assert headers["X-Content-Type-Options"] == "nosniff"
