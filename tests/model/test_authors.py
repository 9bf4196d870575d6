"""The download of the authors' checkpoints, from a loopback mirror."""

import io
import zipfile

import pytest
import torch

from rvit_deploy.bundle import Bundle
from rvit_deploy.errors import DownloadError, ExportError
from rvit_deploy.model import load
from rvit_deploy.model.authors import cache_folder
from rvit_deploy.model.load import load_backbone
from tests.model import originals

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    file = tmp_path_factory.mktemp("authors") / "epoch_5.pt"
    return originals.save_as_authors(file, originals.open_clip_model(), originals.residual_tokenizer())


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch, server):
    """B/32 stands for the tiny model, whose checkpoint comes from `server`."""
    monkeypatch.setitem(load.PAPER_SIZES, "B/32", originals.open_clip_folder(tmp_path / "tiny"))
    monkeypatch.setenv("RVIT_CHECKPOINT_MIRROR", server.url + "/files/")
    monkeypatch.setenv("RVIT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def assert_fails(cause, kind=DownloadError):
    with pytest.raises(kind, match=cause) as caught:
        load_backbone("B/32")
    assert len(caught.value.cause) < 250
    assert caught.value.option == "checkpoint"


def test_the_checkpoint_is_fetched_once(server, cache, checkpoint, capfd):
    server.answer = lambda path: (200, {}, checkpoint.read_bytes())
    first, second = load_backbone("B/32"), load_backbone("b/32")
    assert server.requests == ["/files/residualvit-b32.pt"]
    assert [file.read_bytes() for file in cache.iterdir()] == [checkpoint.read_bytes()]
    assert first.blueprint.vision.residual_widths == (originals.WIDTH,)
    assert first.fingerprint == second.fingerprint == load_backbone("B/32", checkpoint=checkpoint).fingerprint
    assert capfd.readouterr() == ("", "")


def test_the_ways_out_do_not_fetch_it(tmp_path, server, checkpoint):
    originals.open_clip_folder(tmp_path / "tiny", originals.open_clip_model())
    assert load_backbone("B/32", checkpoint=checkpoint).blueprint.vision.residual_widths
    assert not load_backbone("B/32", p_encoder="cached").blueprint.vision.residual_widths
    assert not server.requests


def other_zip():
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        archive.writestr("README", "moved")
    return stream.getvalue()


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (lambda data: (404, {}, b"gone"), "HTTP 404"),
        (lambda data: (200, {"Content-Type": "text/html"}, b"<html>Sign in</html>"), "not a checkpoint"),
        (lambda data: (200, {}, b""), "not a checkpoint"),
        (lambda data: (200, {}, other_zip()), "not a checkpoint"),
        (lambda data: (200, {}, data[:-1000]), "not a checkpoint"),
        (lambda data: (200, {"Content-Length": len(data)}, data[:-1000]), "incomplete"),
    ],
    ids=["404", "page", "empty", "other zip", "cut file", "cut transfer"],
)
def test_a_failed_download_leaves_nothing(server, cache, checkpoint, answer, cause):
    server.answer = lambda path: answer(checkpoint.read_bytes())
    assert_fails(cause)
    assert not list(cache.iterdir())


def test_a_refused_connection_and_a_silent_server(monkeypatch, cache, dead_port):
    monkeypatch.setenv("RVIT_CHECKPOINT_MIRROR", dead_port.url)
    assert_fails("refused")
    dead_port.listen()
    monkeypatch.setattr("rvit_deploy.model.authors._TIMEOUT_SECONDS", 0.1)
    assert_fails("did not answer in time")
    assert not list(cache.iterdir())


def test_a_cache_that_cannot_be_written(server, cache):
    cache.write_text("a file")
    assert_fails("RVIT_CACHE")
    assert not server.requests


def test_a_damaged_file_in_the_cache(cache, checkpoint):
    cache.mkdir()
    (cache / "residualvit-b32.pt").write_bytes(checkpoint.read_bytes()[:5000])
    assert_fails("residualvit-b32.pt is damaged.* Delete it", ExportError)


def test_a_download_with_no_tokenizer_never_passes_for_residual(tmp_path, server):
    torch.save(originals.open_clip_model().state_dict(), tmp_path / "plain.pt")
    server.answer = lambda path: (200, {}, (tmp_path / "plain.pt").read_bytes())
    with pytest.raises(ExportError, match="no trained residual tokenizer"):
        load_backbone("B/32")


QUICK = ["--precision", "fp32", "--no-build", "--allow-collapse", "--threads", 1]


def test_the_command_takes_the_authors_checkpoint_or_else_the_hubs_weights(cli, server, checkpoint, tmp_path):
    originals.open_clip_folder(tmp_path / "tiny", originals.open_clip_model())
    server.answer = lambda path: (200, {"Content-Type": "text/html"}, b"<html>Quota exceeded</html>")
    without = cli("export", "--backbone", "B/32", *QUICK, "-o", tmp_path / "hub")
    assert without.code == 0
    for said in ("P-encoder `cached`", "not a checkpoint", "--backbone B/32 --p-encoder residual"):
        assert said in without.out

    server.answer = lambda path: (200, {}, checkpoint.read_bytes())
    fetched = cli("export", "--backbone", "B/32", *QUICK, "-o", tmp_path / "authors")
    assert (fetched.code, "cached" in fetched.out.splitlines()[-1]) == (0, False)
    hub, authors = (Bundle(tmp_path / name).manifest for name in ("hub", "authors"))
    assert (hub.p_encoder, authors.p_encoder) == ("cached", "residual")
    assert hub.fingerprint == authors.fingerprint


@pytest.mark.parametrize("named", [["--p-encoder", "residual"], ["--checkpoint", "missing.pt"]])
def test_what_is_asked_for_by_name_fails_with_no_bundle(cli, tmp_path, named):
    originals.open_clip_folder(tmp_path / "tiny", originals.open_clip_model())
    result = cli("export", "--backbone", "B/32", *named, "-o", tmp_path / "out/bundle")
    assert (result.code, result.out) == (1, "")
    assert "checkpoint" in result.err or "missing.pt" in result.err
    assert not list(tmp_path.glob("out/*"))


def test_the_default_cache_follows_xdg(tmp_path, monkeypatch):
    monkeypatch.delenv("RVIT_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_folder() == tmp_path / "rvit-deploy"
