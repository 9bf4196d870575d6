import io
import signal
import subprocess
import sys

import numpy as np
import pytest

from rvit_deploy import Encoder, Features, OutputError
from tests.backend_double import PATIENCE
from tests.live import servers
from tests.video import clips


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return clips.write(tmp_path_factory.mktemp("encode") / "talk.ts", clips.numbered(240), "h264.ts")


@pytest.fixture
def output(tmp_path):
    return tmp_path / "features"


@pytest.fixture
def flags(cached_bundle, output):
    return ["--bundle", cached_bundle, "--backend", "cpu", "--threads", "1", "-o", output]


def test_a_folder_keeps_its_subfolders_and_a_bad_file_stops_nothing(cli, flags, video, output, cached_bundle):
    folder = output.with_name("videos")
    (folder / "day").mkdir(parents=True)
    (folder / "bad.mp4").write_text("text")
    (folder / "day" / "talk.ts").write_bytes(video.read_bytes())
    result = cli("encode", folder, *flags, "--fps", 2, "--interleave", 1, "--fit", "pad", "--end", 4)
    assert result.code == 1
    assert f"Error: {folder / 'bad.mp4'}: " in result.err
    assert [path for path in output.rglob("*") if path.is_file()] == [output / "day" / "talk.ts.npz"]
    with Encoder(cached_bundle, backend="cpu", threads=1) as encoder:
        expected = encoder.encode(video, fps=2, interleave=1, fit="pad", end=4)
    np.testing.assert_allclose(
        Features.load(output / "day" / "talk.ts.npz").features, expected.features, atol=1e-5
    )


def test_standard_input_and_a_url_are_named_without_secrets(cli, flags, video, output, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(video.read_bytes())))
    with servers.serving(servers.send(video.read_bytes())) as server:
        result = cli("encode", "-", f"http://me:hunter2@{server.address}/a.ts?token=hunter2", *flags)
    assert result.code == 0
    assert sorted(path.name for path in output.iterdir()) == ["a.ts.npz", "stdin.npz"]
    assert [len(Features.load(path)) for path in output.iterdir()] == [29, 29]
    assert "hunter2" not in result.out + result.err + str(Features.load(output / "a.ts.npz").metadata)


def test_segments_join_into_the_whole_and_a_rerun_keeps_them(cli, flags, video, output):
    first = cli("encode", video, *flags, "--segment-seconds", 4).out.split()
    second = cli("encode", video, *flags, "--segment-seconds", 4).out.split()
    assert sorted(map(str, output.iterdir())) == sorted(first + second)
    assert first == sorted(first)
    assert [len(Features.load(path)) for path in first] == [12, 12, 5]
    assert cli("encode", video, *flags).code == 0
    joined, whole = Features.concatenate(map(Features.load, first)), Features.load(output / "talk.ts.npz")
    np.testing.assert_allclose(joined.features, whole.features, atol=1e-5)
    np.testing.assert_array_equal(joined.times_seconds, whole.times_seconds)
    assert joined.end_seconds == pytest.approx(9.6)


def test_live_with_an_end_writes_one_file(cli, flags, video, output):
    assert cli("encode", video, *flags, "--live", "--end", 0.3, "--max-delay-seconds", 100).code == 0
    assert "start_utc" in Features.load(output / "talk.ts.npz").metadata


def test_a_dead_camera_fails_the_run_but_not_the_other_sources(cli, flags, video, output):
    with servers.serving(servers.never_answer) as server:
        url = f"door=rtsp://me:hunter2@{server.address}/1"
        result = cli("encode", url, video, *flags, "--segment-seconds", 60, "--timeout-seconds", 0.2)
    assert result.code == 1
    assert "Error: door: The server sent no video within 0.2 s." in result.err
    assert [len(Features.load(path)) for path in output.iterdir()] == [29]


def test_a_full_disk_ends_every_stream(cli, flags, video, monkeypatch):
    def fail(self, path):
        raise OutputError("No space left on device.")

    monkeypatch.setattr(Features, "save", fail)
    with servers.serving(servers.never_answer) as server:
        url = f"rtsp://{server.address}/door"
        result = cli("encode", url, video, *flags, "--segment-seconds", 1, "--timeout-seconds", 1000)
    assert (result.code, result.err.count("No space left")) == (1, 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["rtsp://me:hunter2@127.0.0.1:1"], "rtsp://127.0.0.1:1 is live, so it has no end"),
        (["v.mp4", "--live"], "Give --end a time"),
        (["v.mp4", "--segment-seconds", "0"], "--segment-seconds cannot be 0"),
        (["v.mp4", "--segment-seconds", "nan"], "--segment-seconds cannot be nan"),
        (["v.mp4", "--max-delay-seconds", "-1"], "--max-delay-seconds cannot be -1"),
        (["v.mp4", "--fps", "0"], "fps"),
        (["a/v.mp4", "b/v.mp4"], "would both be written"),
    ],
)
def test_a_wrong_call_exits_with_2(cli, flags, arguments, message):
    result = cli("encode", *arguments, *flags)
    assert result.code == 2
    assert message in result.err


def test_sigterm_writes_the_segment_that_is_under_way(flags, video, output):
    command = [sys.executable, "-m", "rvit_deploy", "encode", "-", *flags, "--segment-seconds", "8"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as run:
        run.stdin.write(video.read_bytes())
        # The pipe stays open, and the row after this segment has been read: a file's last is kept back.
        run.stdout.readline()
        run.terminate()
        assert run.wait(PATIENCE) == 128 + signal.SIGTERM
    first, rest = map(Features.load, sorted(output.iterdir()))
    assert (len(first), rest.times_seconds[0]) == (24, 8)
