"""Models by hub id, from a loopback server that answers as the hub does."""

import hashlib

import pytest
from huggingface_hub import constants

from rvit_deploy.errors import DownloadError
from rvit_deploy.model.load import load_backbone
from tests.model import originals

COMMIT = "a" * 40


@pytest.fixture(autouse=True)
def point_at(tmp_path, monkeypatch, server):
    """Does what HF_ENDPOINT and HF_HUB_CACHE would, which the hub's library reads only on import."""

    def point(url):
        monkeypatch.setattr(constants, "ENDPOINT", url)
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    point(server.url)
    return point


def serving(folder, *, as_mirror=False):
    def answer(path):
        file, headers = folder / path.rpartition("/")[2], {"X-Repo-Commit": COMMIT}
        if not file.is_file():
            return 404, {} if as_mirror else headers | {"X-Error-Code": "EntryNotFound"}, b""
        body = file.read_bytes()
        return 200, headers | {"ETag": hashlib.sha1(body).hexdigest()}, body

    return answer


def write_transformers(folder):
    return originals.transformers_folder(folder, originals.transformers_model("Dinov2Model"))


def write_open_clip(folder):
    return originals.open_clip_folder(folder, originals.open_clip_model())


@pytest.mark.parametrize("as_mirror", [False, True])
@pytest.mark.parametrize("write", [write_transformers, write_open_clip])
def test_a_model_that_was_fetched_needs_no_network(tmp_path, server, write, as_mirror):
    expected = load_backbone(write(tmp_path / "model")).fingerprint
    server.answer = serving(tmp_path / "model", as_mirror=as_mirror)
    assert load_backbone("someone/model").fingerprint == expected
    assert f"/resolve/{COMMIT}/" in server.requests[-1]  # the weights belong to the configuration
    server.requests.clear()
    assert load_backbone("hf-hub:someone/model").fingerprint == expected
    assert not server.requests


def test_files_that_the_hub_said_are_absent_are_not_asked_for_again(tmp_path, server):
    originals.transformers_model("CLIPModel").save_pretrained(tmp_path / "model")
    server.answer = serving(tmp_path / "model")
    expected = load_backbone("someone/model").fingerprint
    server.requests.clear()
    assert load_backbone("someone/model").fingerprint == expected
    assert not server.requests


def test_cached_b32_is_openais_clip_on_the_hub(tmp_path, server, monkeypatch):
    monkeypatch.setattr("open_clip.get_model_config", lambda name: originals.CONFIG | {"quick_gelu": False})
    expected = load_backbone(write_open_clip(tmp_path / "model")).fingerprint
    server.answer = serving(tmp_path / "model")
    assert load_backbone("B/32", p_encoder="cached").fingerprint == expected
    assert all("vit_base_patch32_clip_224.openai" in path for path in server.requests)


def test_a_file_that_cannot_be_fetched_is_not_taken_for_absent(tmp_path, server):
    write_transformers(tmp_path / "model")
    answer = serving(tmp_path / "model")
    server.answer = lambda path: (503, {}, b"") if "processor" in path else answer(path)
    with pytest.raises(DownloadError, match=r"preprocessor_config\.json.*HTTP 503"):
        load_backbone("someone/model")


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ((404, {}, b""), "does not serve"),
        ((401, {"X-Error-Code": "RepoNotFound"}, b""), "no such model"),
        ((404, {"X-Error-Code": "RepoNotFound"}, b""), "no such model"),
        ((403, {"X-Error-Code": "GatedRepo"}, b""), "HF_TOKEN"),
        ((403, {}, b""), "HTTP 403"),
        ((429, {}, b""), "HTTP 429"),
        ((503, {}, b""), "HTTP 503"),
        ((200, {"Content-Type": "text/html"}, b"<html>Sign in</html>"), "Cannot fetch"),
    ],
)
@pytest.mark.parametrize("name", ["B/32", "someone/model"])
def test_a_failure_is_reported_without_retries(server, name, answer, cause):
    """The demo waits for this error before it turns to another model."""
    server.answer = lambda path: answer
    with pytest.raises(DownloadError, match=cause) as caught:
        load_backbone(name, p_encoder="cached")
    assert 1 <= len(server.requests) <= 2
    assert "\n" not in str(caught.value)


def test_a_refused_connection_and_a_silent_server(monkeypatch, point_at, dead_port):
    point_at(dead_port.url)
    with pytest.raises(DownloadError, match="refused"):
        load_backbone("B/32", p_encoder="cached")
    dead_port.listen()
    monkeypatch.setattr("rvit_deploy.model.repository._PROBE_SECONDS", 0.1)
    with pytest.raises(DownloadError, match="did not answer in time"):
        load_backbone("B/32", p_encoder="cached")
