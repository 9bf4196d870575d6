"""The parts whose cases a real server cannot be made to show on cue."""

import asyncio
import json
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rvit_deploy import BackendError, Encoder, Features
from rvit_deploy.bundle import Bundle
from rvit_deploy.export.checks import MIN_COSINE
from rvit_deploy.service import self_check
from rvit_deploy.service.gate import Gate
from rvit_deploy.service.queues import Metrics, Queue
from rvit_deploy.service.refusals import Refusal
from rvit_deploy.service.replies import JSON, NPZ, as_json, choose_type
from rvit_deploy.service.schemas import TextRequest
from rvit_deploy.service.tasks import Tasks, Upload, without_folders
from tests import tiny
from tests.evaluation.conftest import colour_bundle  # noqa: F401 (a fixture)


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
    assert choose_type(accept) == chosen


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


def through_gate(app, send, check_ready=lambda: None):
    metrics = Metrics()
    queue = Queue("video", metrics, active=1, queued=0, max_body_bytes=10, max_seconds=1)
    gate = Gate(app, None, (), {"/": queue}, check_ready, 0.01, metrics)
    asyncio.run(
        gate(
            {"type": "http", "method": "POST", "path": "/", "headers": [(b"host", b"localhost")]}, None, send
        )
    )
    assert metrics.registry.get_sample_value("rvit_requests_admitted", {"queue": "video"}) == 0
    return metrics.registry


def test_a_client_that_stops_reading_loses_its_place():
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": []})

    registry = through_gate(app, lambda message: asyncio.Event().wait())
    assert registry.get_sample_value("rvit_requests_total", {"route": "/", "status": "499"}) == 1


def test_a_bug_is_a_500_that_tells_the_client_nothing(caplog):
    sent = []

    async def app(*_):
        raise KeyError("/srv/secret")

    async def send(message):
        sent.append(message)

    through_gate(app, send)
    assert sent[0]["status"] == 500
    assert b"secret" not in sent[1]["body"]
    assert "secret" in caplog.text


def test_int8_is_held_to_the_bound_that_export_holds_it_to(export_once, monkeypatch):
    path = export_once(
        "int8-cached", lambda to: tiny.export(tiny.backbone("cached", text=False), to, precisions=["int8"])
    )
    assert MIN_COSINE["int8"] == self_check.MIN_INT8_COSINE
    reference = self_check.read_reference(Bundle(path))
    with Encoder(path, backend="cpu", precision="int8", threads=1) as encoder:
        for share in (0.99, 0.96):
            spoilt = reference | {"i_features": share * reference["i_features"]}
            monkeypatch.setattr(self_check, "read_reference", lambda _, spoilt=spoilt: spoilt)
            with (
                nullcontext() if share == 0.99 else pytest.raises(BackendError, match="in int8, the i graph")
            ):
                self_check.self_check(encoder, Bundle(path))


def test_an_unknown_label_is_given_no_flag_as_its_remedy(colour_bundle):  # noqa: F811
    with Encoder(colour_bundle, backend="cpu", threads=1) as encoder, pytest.raises(Refusal) as raised:
        Tasks(encoder, max_frames=1, on_failure=None).embed_texts(TextRequest(input="rde"))
    assert (raised.value.status_code, "Try: red" in raised.value.detail) == (422, True)
    assert "--" not in raised.value.detail


@pytest.mark.parametrize("lasting", [False, True])
def test_a_backend_fault_is_a_500_and_stops_the_server_if_it_lasts(
    encoder, residual_bundle, monkeypatch, lasting
):
    def fail(texts):
        if not lasting:
            monkeypatch.undo()
        raise BackendError("/srv/secret has faulted")

    failures = []
    tasks = Tasks(encoder, max_frames=10, on_failure=failures.append)
    assert not tasks.ready
    monkeypatch.setattr(encoder.pipeline.queries, "vectors", fail)
    with pytest.raises(Refusal) as raised:
        tasks.embed_texts(TextRequest(input="a cat"))
    assert (raised.value.status_code, "secret" in raised.value.detail) == (500, False)
    assert (tasks.ready, len(failures)) == (not lasting, lasting)
