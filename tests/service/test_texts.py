import numpy as np
import openai
import pytest

from rvit_deploy import Calibrator, ground
from tests.service.running import KEY, MAX_WAIT_SECONDS, TEXTS
from tests.support import random_features

SENTENCES = ["a person reads a book", "Ein Hund läuft! 🐕", "!"]


@pytest.fixture(scope="module")
def client(server):
    direct = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(
        base_url=f"{server.url}/v1", api_key=KEY, max_retries=0, timeout=MAX_WAIT_SECONDS, http_client=direct
    ) as opened:
        yield opened


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}, {"dimensions": 24, "user": "me"}])
def test_the_openai_client_gets_the_vectors_of_encode_text(client, encoder, options):
    reply = client.embeddings.create(model="any", input=SENTENCES, **options)
    assert [row.index for row in reply.data] == [0, 1, 2]
    expected = np.array(encoder.encode_text(SENTENCES))
    np.testing.assert_allclose([row.embedding for row in reply.data], expected, atol=1e-5)
    assert (reply.model, reply.fingerprint) == ("tiny", encoder.fingerprint)
    assert "random weights" in reply.warnings[0]


def test_a_vector_from_the_service_gets_the_confidence_of_encode_text(client, encoder, residual_bundle):
    def embed(texts):
        return [row.embedding for row in client.embeddings.create(model="any", input=texts).data]

    features = random_features(30, fingerprint=encoder.fingerprint)
    for text in ("a person reads a book", "dog"):
        query = Calibrator(residual_bundle, embed=embed).query(embed([text])[0], text)
        ours, theirs = (ground(features, each)[0] for each in (query, encoder.encode_text(text)[0]))
        assert ours.confidence == pytest.approx(theirs.confidence, abs=1e-3)


def test_one_string_and_its_tokens(client):
    reply = client.embeddings.create(model="any", input="a person reads a book")
    assert len(reply.data) == 1
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == 5 + 2


def test_only_its_own_request_hears_of_a_cut_text(client):
    cut = client.embeddings.create(model="any", input="dog " * 100)
    assert (len(cut.warnings), cut.usage.total_tokens) == (2, 77)
    assert "was cut" in cut.warnings[1]
    assert len(client.embeddings.create(model="any", input="dog").warnings) == 1


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"input": ""}, "1 to 2000 characters"),
        ({"input": []}, "1 to 256 strings"),
        ({"input": ["a"] * 257}, "1 to 256 strings"),
        ({"input": ["a" * 2001]}, "1 to 2000 characters"),
        ({"input": [[320, 1929]]}, "no token ids"),
        ({"input": ["a", "\t"]}, "empty"),
        ({"input": "a", "dimensions": 8}, "must be 24"),
    ],
)
def test_the_openai_client_reads_our_errors(client, options, named):
    with pytest.raises(openai.UnprocessableEntityError, match=named) as raised:
        client.embeddings.create(model="any", **options)
    assert (raised.value.type, raised.value.code) == ("invalid_request_error", "invalid_request")


def test_the_openai_client_hears_of_a_wrong_key(client):
    with pytest.raises(openai.AuthenticationError) as raised:
        client.with_options(api_key="another").embeddings.create(model="any", input="a")
    assert raised.value.code == "invalid_api_key"


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"\xff", b"[" * 100_000, rb'{"input": "\ud800"}', rb'{"input": "a", "\ud800": NaN}'],
    ids=len,
)
def test_broken_json_is_the_clients_fault(server, body):
    reply = server.request("POST", TEXTS, {"Content-Type": "application/json"}, data=body)
    assert reply.status_code in (400, 422)
    assert reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("kind", "named"),
    [("application/x-www-form-urlencoded", "must be application/json"), ("application/json", "character 9")],
)
def test_a_body_that_is_not_json_is_explained(server, kind, named):
    reply = server.request("POST", TEXTS, {"Content-Type": kind}, data=b'{"input":}')
    assert (reply.status_code, named in reply.json()["error"]["message"]) == (422, True)
