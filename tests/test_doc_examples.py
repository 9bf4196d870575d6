"""Runs the manual's programs and commands, and holds the Python reference to the code."""

import asyncio
import inspect
import os
import pickle
import re
import runpy
import shlex
import shutil
import signal
import subprocess
import sys
import threading
from dataclasses import fields, is_dataclass
from pathlib import Path

import numpy as np
import pytest

import rvit_deploy
from rvit_deploy import BackendError, Encoder, Features, VideoError, ground
from rvit_deploy.cli._program import program
from rvit_deploy.options import LiveRunOptions, declared
from rvit_deploy.utils import SAMPLE_VIDEO

ROOT = Path(__file__).parents[1]
REFERENCE = (ROOT / "docs/python.md").read_text()


def programs(text):
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


EXAMPLES = {
    section.partition("\n")[0]: programs(section)
    for section in (ROOT / "docs/hosting.md").read_text().split("\n## ")
    if programs(section)
}


@pytest.fixture(scope="module")
def originals(ffmpeg, tmp_path_factory):
    folder = tmp_path_factory.mktemp("videos")
    for name, start in (("a.mkv", 6), ("b.mkv", 22)):
        lossless = ("-c:v", "ffv1", "-pix_fmt", "bgr0")
        ffmpeg(
            "-ss", start, "-t", 4, "-i", SAMPLE_VIDEO, "-vf", "fps=6,scale=96:64", *lossless, folder / name
        )
    return sorted(folder.iterdir())


@pytest.fixture
def videos(originals, tmp_path, residual_bundle, monkeypatch):
    monkeypatch.setenv("RVIT_BUNDLE", str(residual_bundle))
    monkeypatch.chdir(tmp_path)
    return [shutil.copy(path, tmp_path) for path in originals]


def saved(program):
    Path("example.py").write_text(program)
    return "example.py"


def assert_encoded(videos):
    with Encoder(threads=1) as encoder:
        for video in videos:
            ours, expected = Features.load(f"{video}.npz"), encoder.encode(video)
            np.testing.assert_allclose(ours.times_seconds, expected.times_seconds, atol=1e-3)
            np.testing.assert_allclose(ours.features, expected.features, atol=1e-4)


def test_no_example_is_left_out():
    counts = {"Threads": 1, "asyncio": 1, "Worker processes": 1, "Your own decoder": 2, "Shutdown": 1}
    assert {name: len(found) for name, found in EXAMPLES.items()} == counts | {"A store of your own": 1}


def test_a_store_of_your_own_gives_the_moments_of_its_videos(videos, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["example.py", *videos])
    made = runpy.run_path(saved(EXAMPLES["A store of your own"][0]))
    with Encoder(threads=1) as encoder:
        scored = [(ground(encoder.encode(video), made["query"])[0], at) for at, video in enumerate(videos)]
    best, number = max(scored, key=lambda each: each[0].confidence)
    assert capsys.readouterr().out.startswith(f"video {number} {best.start_seconds} {best.end_seconds} ")


@pytest.mark.parametrize(
    ("section", "index"),
    [("Threads", 0), ("asyncio", 0), ("Worker processes", 0), *(("Your own decoder", i) for i in (0, 1))],
)
def test_an_example_gives_the_features_of_encode(videos, section, index):
    unreadable = ["missing.mp4"] if section == "Threads" else []
    command = [sys.executable, saved(EXAMPLES[section][index]), *unreadable, *videos]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert result.returncode == 0, result.stderr
    assert all(name in result.stderr for name in unreadable)
    assert_encoded(videos)


def test_cancelling_the_task_stops_the_work(videos):
    encode = runpy.run_path(saved(EXAMPLES["asyncio"][0]))["encode"]
    began, cancelled, calls = threading.Event(), threading.Event(), []

    class Held(Encoder):
        def encode(self, source, *, progress):
            def after_cancelling(*seconds):
                calls.append(seconds)
                began.set()
                cancelled.wait(60)
                progress(*seconds)

            return super().encode(source, progress=after_cancelling)

    async def cancel(encoder):
        task = asyncio.create_task(encode(encoder, videos[0]))
        await asyncio.to_thread(began.wait, 60)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        cancelled.set()

    with Held(threads=1) as encoder:
        asyncio.run(cancel(encoder))  # waits for its threads
        assert len(calls) == 1
        assert len(Encoder.encode(encoder, videos[0])) == 12


@pytest.mark.usefixtures("videos")
def test_sigterm_keeps_the_rows_so_far():
    video = shutil.copy(SAMPLE_VIDEO, "camera.mp4")
    command = [sys.executable, saved(EXAMPLES["Shutdown"][0]), video]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as host:
        lines = [host.stdout.readline()]
        host.send_signal(signal.SIGTERM)
        lines += host.stdout.readlines()
    assert host.returncode == 0
    features = Features.load(f"{video}.npz")
    assert len(features) < 96
    assert lines[-1] == f"{video}: {features.end_seconds:.1f} s\n"


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_what_crosses_between_processes(videos):
    with Encoder(threads=1) as encoder:
        features, query = encoder.encode(videos[0]), encoder.encode_text("a cat")[0]
        if (child := os.fork()) == 0:
            signal.alarm(60)
            try:
                encoder.encode(videos[0])
            except BackendError:
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
    moments = ground(features, query)
    *again, same_moments, error = pickle.loads(pickle.dumps((features, query, moments, VideoError("why"))))
    assert ground(*again) == moments == same_moments
    assert (type(error), str(error)) == (VideoError, "why")


@pytest.fixture
def as_in_the_manual(videos, residual_bundle, ffmpeg, monkeypatch):
    """The files that the examples name. A tiny bundle stands for the one that they export."""
    monkeypatch.setattr(rvit_deploy, "export_bundle", lambda backbone: residual_bundle)
    for folder in ("videos", "rvit_deploy/assets"):
        Path(folder).mkdir(parents=True)
    for name in ("talk.mp4", "gate.mp4", "videos/a.mp4", "rvit_deploy/assets/scenes.mp4"):
        shutil.copy(videos[0], name)
    Path("sentences.txt").write_text("a 0 2##a cat\n")
    Path("actions.txt").write_text("reading\nwalking\n")
    with Encoder(threads=1) as encoder:
        encoder.encode("talk.mp4").save("talk.mp4.npz")


def blocks(language):
    """Those of every page but two: one has its own tests above, and one needs a GPU."""
    pages = [page for page in sorted(ROOT.glob("docs/*.md")) if page.stem not in ("hosting", "gpus")]
    return [
        pytest.param(block, id=f"{page.stem}-{number}")
        for page in (ROOT / "README.md", *pages)
        for number, block in enumerate(re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL))
    ]


@pytest.mark.usefixtures("as_in_the_manual")
@pytest.mark.parametrize("block", blocks("python"))
def test_a_program_of_the_manual_runs(block):
    made = runpy.run_path(saved(block))
    assert any(
        made.get(name) is not None for name in ("best", "moments", "hits", "events", "part", "features")
    )


@pytest.mark.usefixtures("as_in_the_manual")
@pytest.mark.parametrize("block", blocks("sh"))
def test_the_commands_of_the_manual_run(cli, block):
    """Those that download, train or never end are only parsed."""
    for words in (shlex.split(line, comments=True) for line in block.splitlines()):
        if words[:1] == ["rvit-deploy"]:
            if words[1] in ("export", "distill", "serve", "bench"):
                assert program.get_command(None, words[1]).make_context(words[1], words[2:]).params
            else:
                result = cli(*words[1:])
                assert result.code == 0, (words, result.err)


def test_the_reference_names_everything_that_is_public():
    names = {*rvit_deploy.__all__, *declared(LiveRunOptions)}
    for public in filter(callable, (getattr(rvit_deploy, name) for name in rvit_deploy.__all__)):
        members = {name: each for name, each in vars(public).items() if not name.startswith("_")}
        names |= {*members, *(field.name for field in (fields(public) if is_dataclass(public) else ()))}
        for function in filter(inspect.isfunction, (public, vars(public).get("__init__"), *members.values())):
            names |= {*inspect.signature(function).parameters} - {"self"}
    pages = REFERENCE + "".join((ROOT / f"docs/{name}.md").read_text() for name in ("options", "cameras"))
    documented = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", pages))))
    assert not names - documented
