import json
import resource
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

from rvit_deploy import Library
from rvit_deploy.bundle import MANIFEST, REFERENCE, describe_file
from rvit_deploy.service.server import resolve
from tests.service.running import MAX_WAIT_SECONDS, TEXTS, form, read_reply, start, wait_until

pytestmark = pytest.mark.slow


def edited_copy(bundle, folder, **fields):
    shutil.copytree(
        bundle, folder, dirs_exist_ok=True, ignore=lambda *_: [REFERENCE] * (folder / REFERENCE).exists()
    )
    manifest = json.loads((folder / MANIFEST).read_text()) | fields
    manifest["files"][REFERENCE] = vars(describe_file(folder / REFERENCE))
    (folder / MANIFEST).write_text(json.dumps(manifest))
    return folder


def test_sigterm_finishes_admitted_work_and_drops_a_paused_download(cached_bundle, tmp_path, short_video):
    def refuses():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", server.port)) != 0

    body = form(short_video + bytes(2_000_000))
    (tmp_path / "large.mp4").write_bytes(short_video + bytes(40_000_000))
    library = Library(tmp_path / "library")
    library.index(tmp_path / "large.mp4", bundle=cached_bundle, backend="cpu", threads=1)
    flags = ["--max-active", 1, "--stall-seconds", 600, "--library", tmp_path / "library"]
    route = f"/v1/library/videos/{library.videos()[0].video_id}/file"
    with start(cached_bundle, tmp_path, *flags) as server, server.request("GET", route, stream=True):
        with server.begin(len(body), body[:-10]) as first, server.begin(len(body), body[:-10]) as second:
            server.wait_for(admitted=2)
            server.process.send_signal(signal.SIGTERM)
            wait_until(refuses)
            for connection in (first, second):
                connection.sendall(body[-10:])
            for connection in (first, second):
                assert len(json.loads(read_reply(connection).body)["features"]) == 9
        assert server.process.wait(MAX_WAIT_SECONDS / 6) == 0
        assert not server.left_behind()


def test_requests_that_outlast_the_drain_get_a_503(cached_bundle, tmp_path, endless_video):
    """One is still uploading, and of the others some are still waiting for their turn."""
    flags = ["--max-work-seconds", 1, "--max-active", 1, "--max-frames", 10**6, "--stall-seconds", 600]
    body = form(endless_video)
    with start(cached_bundle, tmp_path, *flags) as server, ExitStack() as cleanup:
        connections = [cleanup.enter_context(server.begin(len(body), body[:-10])) for _ in range(5)]
        server.wait_for(admitted=5)
        for connection in connections[1:]:
            connection.sendall(body[-10:])
        server.process.send_signal(signal.SIGTERM)
        replies = list(map(read_reply, connections))
        assert server.process.wait(MAX_WAIT_SECONDS) == 0
    codes = [(reply.status, json.loads(reply.body)["error"]["code"]) for reply in replies]
    assert set(codes) <= {(503, "unavailable"), (422, "too_much_work")}
    assert (codes[0][0], replies[0].headers["Retry-After"]) == (503, "2")
    assert (503, "unavailable") in codes[1:]


def test_the_memory_of_8k_frames_is_given_back(cached_bundle, tmp_path, make_video):
    video = make_video("color=s=7680x4320:r=3:d=1", "-preset", "ultrafast")
    with start(cached_bundle, tmp_path) as server, ThreadPoolExecutor(4) as pool:
        before = server.memory_mb()
        assert all(reply.ok for reply in pool.map(lambda _: server.upload(video=video), range(8)))
        assert server.memory_mb() - before < 120


def test_replies_name_no_folder_of_the_server_and_a_full_disk_is_survived(
    cached_bundle, tmp_path, short_video
):
    source = str(tmp_path / "weights" / "mine")
    bundle = edited_copy(
        cached_bundle, tmp_path / "bundle", source=source, random_weights=False, collapsed=True
    )
    with start(bundle, tmp_path) as server:
        metadata = server.upload(video=short_video).json()["metadata"]
        assert (metadata["model"], str(tmp_path) in json.dumps(metadata)) == ("mine", False)
        assert "collapsed" in metadata["warnings"][0]
        error = server.request("POST", TEXTS, json={"input": "a cat"}).json()["error"]
        assert error["message"].startswith("mine has no text tower")

        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (1_500_000, 1_500_000))
        assert server.upload(video=bytes(2_000_000)).status_code == 503
        assert "Cannot spool" in server.log
        assert not server.spooled()
        assert server.upload(video=short_video).ok


def test_a_model_that_fails_its_self_check_is_never_ready(cached_bundle, tmp_path):
    (tmp_path / "bundle").mkdir()
    with np.load(cached_bundle / REFERENCE) as reference:
        np.savez(
            tmp_path / "bundle" / REFERENCE, **dict(reference) | {"i_features": -reference["i_features"]}
        )
    with start(edited_copy(cached_bundle, tmp_path / "bundle"), tmp_path, ready=False) as server:
        assert server.process.wait(MAX_WAIT_SECONDS) == 1
    assert "self-check failed" in server.log
    assert "Ready" not in server.log


@pytest.mark.parametrize("key", [None, "", " \n"])
@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "0", "192.0.2.1"])
def test_an_open_address_without_a_key_is_refused_before_it_binds(cli, monkeypatch, cached_bundle, host, key):
    monkeypatch.setattr(socket.socket, "bind", lambda *_: pytest.fail("it tried to bind"))
    monkeypatch.delenv("RVIT_API_KEY", raising=False)
    if key is not None:
        monkeypatch.setenv("RVIT_API_KEY", key)
    result = cli("serve", "--bundle", cached_bundle, "--backend", "cpu", "--host", host)
    assert result.code == 2
    assert "needs a key" in result.err


@pytest.mark.parametrize(("host", "has_key"), [("localhost", False), ("::1", False), ("0.0.0.0", True)])
def test_addresses_that_are_allowed(host, has_key):
    assert {where[1] for _, where in resolve(host, 8000, has_key=has_key)} == {8000}


def test_a_port_in_use_is_one_line(cli, cached_bundle):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = cli("serve", "--bundle", cached_bundle, "--backend", "cpu", "--port", taken.getsockname()[1])
    assert result.code == 1
    assert "already in use" in result.err.splitlines()[-1]


def test_without_the_extra_help_works_and_serve_names_the_remedy():
    script = """
import sys
sys.modules.update(dict.fromkeys(["fastapi", "starlette", "uvicorn", "itsdangerous", "prometheus_client"]))
from rvit_deploy.cli._program import program, run
program.main(["--help"], standalone_mode=False)
sys.argv[1:] = ["serve"]
run(program)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, "Serve video features" in result.stdout) == (1, True), result.stderr
    assert '[serve]"' in result.stderr
