import ipaddress
import logging
import os
import pickle
import subprocess
import sys
import threading
from contextlib import nullcontext, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rvit_deploy import BackendError, OptionError, OutputError
from rvit_deploy.batch import Job, Outcome
from rvit_deploy.batch.on_ray import Pool, _RayWorker, plan_pool
from tests.support import MAX_WAIT_SECONDS, assert_same_results, make_library, stamps, wait_for
from tests.video import clips

pytestmark = pytest.mark.slow


@pytest.fixture
def server(tmp_path):
    """Serves one video. Once `hold` is set, the next request gets no answer, and `caller` is its port."""
    video = clips.write(tmp_path / "far.ts", clips.numbered(30), "h264.ts").read_bytes()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if server.hold:
                server.hold, server.caller = False, self.client_address[1]
                with suppress(OSError):
                    self.rfile.read()
                return
            self.send_response(200)
            self.send_header("Content-Length", str(len(video)))
            self.end_headers()
            self.wfile.write(video)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.hold, server.caller = False, None
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


class Watch:
    """What the descendants of one process have been, and which addresses they have used."""

    def __init__(self, pid):
        self.root, self.titles, self.hosts, self.by_port = psutil.Process(pid), {}, set(), {}

    def look(self):
        with suppress(psutil.Error):
            for process in [self.root, *self.root.children(recursive=True)]:
                with suppress(psutil.Error):
                    self.titles[process] = self.titles.get(process, "") + " ".join(process.cmdline())
                    for socket in process.net_connections():
                        self.hosts |= {end.ip for end in (socket.laddr, socket.raddr) if end}
                        self.by_port[socket.laddr.port] = process


def test_two_workers_of_which_one_is_killed_give_the_results_without_ray(encode, flags, server, tmp_path):
    pytest.importorskip("ray")
    paths = make_library(tmp_path / "videos", 24, bad=[5])
    sources = ["videos/day0", "videos/day1", f"http://127.0.0.1:{server.server_port}/far.ts", "videos/day2"]
    encode(*sources[1:], "-o", "expected", source=sources[0])
    encode(source=paths[0].relative_to(tmp_path))
    before, server.hold = stamps(Path("out")), True

    command = [sys.executable, "-m", "rvit_deploy", "encode", *sources, "-o", "out", *flags]
    with (
        Path("results").open("w") as results,
        Path("log").open("w") as log,
        subprocess.Popen(
            [*command, "--ray", "--ray-workers", "2"],
            stdout=results,
            stderr=log,
            env=os.environ | {"HOME": str(tmp_path)},
        ) as run,
    ):
        watch = Watch(run.pid)
        try:
            wait_for(lambda: server.caller, run)
            watch.look()
            watch.by_port[server.caller].kill()
            for _ in range(MAX_WAIT_SECONDS * 2):
                watch.look()
                with suppress(subprocess.TimeoutExpired):
                    run.wait(0.5)
                    break
        finally:
            run.kill()
    said = Path("log").read_text()
    assert run.returncode == 1, said
    *written, counts, _ = Path("results").read_text().splitlines()
    assert counts.endswith(" 1 failed")
    assert all(Path(line).is_file() for line in written)
    assert said.count("random weights") == said.count("Error: videos/day2/005.mp4: ") == 1, said
    assert_same_results(Path("out"), Path("expected"))
    assert stamps(Path("out")).items() > before.items()
    assert "1 encoded, 23 skipped, 1 failed" in encode(*sources[1:], source=sources[0]).out  # the URL

    assert sum("_RayWorker" in title for title in watch.titles.values()) >= 2
    assert not any("dashboard.py" in title for title in watch.titles.values())
    addresses = [ipaddress.ip_address(host.removeprefix("::ffff:")) for host in watch.hosts]
    assert all(address.is_loopback for address in addresses), addresses


def test_two_workers_share_a_gpu_that_ray_sees(encode, cached_bundle, tmp_path):
    """The GPU is only declared, and no machine has one of that number, so `auto` runs on the CPU."""
    pytest.importorskip("ray")
    make_library(tmp_path / "videos", 4)
    encode("-o", "expected")
    declared = {"RAY_OVERRIDE_RESOURCES": '{"GPU": 1}', "CUDA_VISIBLE_DEVICES": "999", "HOME": str(tmp_path)}
    command = [
        sys.executable,
        "-m",
        "rvit_deploy",
        "encode",
        "videos",
        "-o",
        "out",
        "--bundle",
        cached_bundle,
    ]
    run = subprocess.run(
        [*command, "--threads", "1", "--ray", "--ray-workers", "2"],
        env=os.environ | declared,
        capture_output=True,
        text=True,
        timeout=MAX_WAIT_SECONDS,
    )
    assert run.returncode == 0, run.stderr
    assert "2 workers of 1 threads and 0.5 GPUs each" in run.stderr
    assert_same_results(Path("out"), Path("expected"))


@given(st.lists(st.tuples(st.integers(1, 64), st.integers(1, 8)), min_size=1, max_size=4), st.data())
def test_workers_that_the_cores_have_room_for_all_fit_on_the_gpus(sizes, data):
    workers = data.draw(st.integers(1, sum(cpus for cpus, _ in sizes)))
    nodes = [{"CPU": cpus, "GPU": cards} for cpus, cards in sizes]
    pool = plan_pool(nodes, backend="auto", workers=workers, threads=None, grows=False)
    on_each_gpu = 10_000 // round(pool.gpus * 10_000)
    assert (
        sum(min(cpus // pool.threads, cards * on_each_gpu) for cpus, cards in sizes)
        >= pool.workers
        == workers
    )


def test_a_file_that_kills_its_workers_takes_no_other_with_it(encode, tmp_path, monkeypatch):
    def without_the_task_that_dies(jobs, pool, setup, size):
        for first in range(0, len(jobs), size):
            if not any("004" in job.name for job in jobs[first : first + size]):
                for job in jobs[first : first + size]:
                    yield Outcome(name=job.name, output=job.output.absolute(), state="encoded")

    make_library(tmp_path / "videos", 24)
    monkeypatch.setattr("rvit_deploy.batch.on_ray.require_extra", lambda *_: None)
    monkeypatch.setattr("rvit_deploy.cli.commands.encode._results_apart", lambda: nullcontext(sys.stdout))
    monkeypatch.setattr("rvit_deploy.batch.on_ray.ray_session", lambda *_: nullcontext([{"CPU": 1}]))
    monkeypatch.setattr("rvit_deploy.batch.on_ray._replies", without_the_task_that_dies)
    result = encode("--ray")
    assert "23 encoded, 0 skipped, 1 failed" in result.out
    assert "Error: videos/day1/004.mp4: " in result.err


@pytest.mark.parametrize(
    ("nodes", "asked", "pool"),
    [
        ([{"CPU": 2}], {}, Pool(2, 1, 0)),
        ([{"CPU": 0}, {"CPU": 16}, {"CPU": 32}], {}, Pool(12, 4, 0)),
        ([{"CPU": 16}], {"workers": 8}, Pool(8, 2, 0)),
        ([{"CPU": 16}], {"threads": 8}, Pool(2, 8, 0)),
        ([{"CPU": 2}, {"CPU": 32, "GPU": 4}], {}, Pool(4, 8, 1)),
        ([{"CPU": 32, "GPU": 4}], {"backend": "cpu"}, Pool(8, 4, 0)),
        ([{"CPU": 0}], {"backend": "tensorrt", "workers": 5, "threads": 6, "grows": True}, Pool(5, 6, 1)),
        ([{"CPU": 8}], {"backend": "cuda", "workers": 2}, BackendError),
        ([{"CPU": 8, "GPU": 1}], {"workers": 2}, Pool(2, 4, 0.5)),
        ([{"CPU": 24, "GPU": 2}], {"workers": 12}, Pool(12, 2, 0.1666)),
        ([{"CPU": 8, "GPU": 1}], {"workers": 4, "threads": 8, "grows": True}, Pool(4, 8, 1)),
        ([{"CPU": 8, "GPU": 1}], {"workers": 9}, OptionError),
        ([{"CPU": 4}, {"CPU": 4}], {"threads": 8}, OptionError),
    ],
)
def test_the_pool_fits_the_cluster(nodes, asked, pool):
    arguments = {"backend": "auto", "workers": None, "threads": None, "grows": False} | asked
    if isinstance(pool, Pool):
        assert plan_pool(nodes, **arguments) == pool
    else:
        with pytest.raises(pool):
            plan_pool(nodes, **arguments)


def test_a_node_that_does_not_share_the_output_folder_writes_nothing(tmp_path, monkeypatch):
    logger = logging.getLogger("rvit_deploy")
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "setLevel", lambda level: None)
    replies = _RayWorker(tmp_path / "marker", {}, False)(pa.table({"jobs": [pickle.dumps([])]}))
    (error,) = map(pickle.loads, replies["reply"].to_pylist())
    assert isinstance(error, OutputError)
    assert "every node shares" in str(error)


def test_a_worker_keeps_the_only_features_of_a_video_that_has_gone(
    encode, cached_bundle, tmp_path, monkeypatch
):
    logger = logging.getLogger("rvit_deploy")
    monday, tuesday = make_library(tmp_path / "videos", 2)
    encode(source=monday)
    monday.unlink()
    before, output = stamps(Path("out")), tmp_path / "out/000.mp4.npz"
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "setLevel", lambda level: None)
    worker = _RayWorker(output, {"bundle": cached_bundle, "backend": "cpu", "threads": 1}, False)
    replies = worker(pa.table({"jobs": [pickle.dumps([Job("tuesday", str(tuesday), output)])]}))
    assert "the overwrite option" in pickle.loads(replies["reply"][-1].as_py()).reason
    assert stamps(Path("out")) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--ray", "a.mp4"], "--ray took a.mp4 for its address"),
        (["--ray", "videos", "b.mp4"], "put it before that option"),
        (["b.mp4", "--ray", "auto"], "there is also such a file"),
        (["b.mp4", "--ray", "ray://127.0.0.1:1"], "does not run over ray://"),
        (["-", "--ray"], "Ray takes files"),
        (["b.mp4", "--ray", "--segment-seconds", "1"], "Leave out --ray"),
        (["b.mp4", "--ray", "--device", "0"], "Leave out --device"),
        (["b.mp4", "--ray", "--fps", "0"], "fps cannot be 0"),
        (["b.mp4", "--ray-workers", "2"], "Add --ray"),
    ],
)
def test_a_wrong_call_starts_no_ray(cli, flags, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("rvit_deploy.batch.on_ray.ray_session", None)
    Path("auto").mkdir()
    result = cli("encode", *arguments, "-o", "out", *flags)
    assert result.code == 2
    assert message in result.err
