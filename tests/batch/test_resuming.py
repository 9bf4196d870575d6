import errno
import io
import json
import os
import shutil
import subprocess
import sys
import threading
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest

from rvit_deploy import Encoder, Features, encode_folder
from rvit_deploy.batch import worker
from rvit_deploy.bundle import describe_file
from rvit_deploy.features import FORMATS
from tests.live import servers
from tests.support import MAX_WAIT_SECONDS, assert_same_results, make_library, stamps, wait_for
from tests.video import clips

OUT = Path("out")
# The real program, whose writes hang just before the rename once it has finished some files.
STALLING = """
import itertools, os, sys, threading
from rvit_deploy.cli import main
writes, limit = itertools.count(), int(sys.argv.pop(1))
def stall(descriptor):
    if next(writes) >= limit:
        open("stalled", "w").close()
        threading.Event().wait()
os.fsync = stall
main()
"""


@pytest.fixture
def videos(tmp_path):
    return make_library(tmp_path / "videos", 3)


def test_a_run_that_is_killed_three_times_ends_as_an_undisturbed_one(encode, flags, tmp_path):
    paths = make_library(tmp_path / "videos", 100, bad=range(3, 100, 15))
    assert "93 encoded, 0 skipped, 7 failed" in encode("-o", "undisturbed").out
    finished, leftovers = {}, set()
    for limit in (10, 30, 25):
        command = [sys.executable, "-c", STALLING, str(limit), "encode", "videos", "-o", "out", *flags]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as run:
            try:
                wait_for(Path("stalled").exists, run)
            finally:
                run.kill()
        Path("stalled").unlink(missing_ok=True)
        assert stamps(OUT).items() > finished.items()
        assert not any(path.exists() for path in leftovers)
        finished, leftovers = stamps(OUT), set(OUT.rglob(".rvit-*.partial"))
        assert leftovers
    result = encode()
    assert result.code == 1
    assert f"{93 - len(finished)} encoded, {len(finished)} skipped, 7 failed" in result.out
    assert result.out.endswith("x real time\n")
    assert all(f"Error: {paths[bad].relative_to(tmp_path)}: " in result.err for bad in range(3, 100, 15))
    assert stamps(OUT).items() > finished.items()
    assert_same_results(OUT, Path("undisturbed"))


@pytest.mark.parametrize("file_format", FORMATS)
def test_only_a_whole_output_of_the_same_video_is_skipped(encode, tmp_path, file_format):
    videos = make_library(tmp_path / "videos", 6)
    encode("--format", file_format)
    before = stamps(OUT)
    assert encode("--format", file_format, source=tmp_path / "videos/../videos").out == (
        "0 encoded, 6 skipped, 0 failed\n"
    )
    cut, flipped, changed, touched = (next(OUT.rglob(f"00{number}.*")) for number in range(4))
    cut.write_bytes(cut.read_bytes()[:-40])
    content = bytearray(flipped.read_bytes())
    rows = np.load(flipped) if file_format == "npy" else Features.load(flipped).features
    content[content.index(rows[2, 5:7].tobytes())] ^= 1
    flipped.write_bytes(content)
    shutil.copy(videos[5], videos[2])
    os.utime(videos[3], ns=(0, 0))
    result = encode("--format", file_format)
    assert set(result.out.splitlines()[:-2]) == set(map(str, (cut, flipped, changed, touched)))
    assert len(stamps(OUT).items() & before.items()) == 2
    assert "could not be verified" in result.err
    assert "has changed" in result.err
    assert "6 encoded, 0 skipped" in encode("--format", file_format, "--overwrite").out


@pytest.mark.parametrize("file_format", ["npz", "npy"])
def test_only_overwrite_replaces_the_features_of_an_unchanged_video(encode, videos, file_format):
    encode("--format", file_format, "--fps", 10)
    before, sizes = stamps(OUT), {path: path.stat().st_size for path in OUT.rglob(f"0*.{file_format}")}
    assert "Kept" not in encode("--format", file_format, "--fps", 10, "--batch-size", 2).err
    for more, named in (([], "fps"), (["--fps", 10, "--end", 1, "--fit", "crop"], "fit, end")):
        result = encode("--format", file_format, *more)
        assert (result.code, stamps(OUT)) == (0, before)
        assert f"3 unchanged videos, made with another {named}. --overwrite" in result.err
    os.utime(videos[0], (0, 0))
    assert "1 encoded" in encode("--format", file_format).out
    assert all(path.stat().st_size > size - 200 for path, size in sizes.items())
    assert "3 encoded" in encode("--format", file_format, "--overwrite").out
    assert all(path.stat().st_size < size - 1000 for path, size in sizes.items())


@pytest.mark.parametrize("file_format", ["npz", "npy"])
def test_a_replaced_video_of_the_same_size_and_time_is_encoded(encode, videos, file_format):
    encode("--format", file_format)
    status, content = videos[0].stat(), videos[0].read_bytes()
    videos[0].write_bytes(content.replace(b"VideoHandler", b"Other title!"))
    os.utime(videos[0], ns=(status.st_atime_ns, status.st_mtime_ns))
    videos[1].chmod(0o600)
    assert "1 encoded, 2 skipped" in encode("--format", file_format).out


@pytest.mark.parametrize("more", [[], ["--format", "npy"], ["--segment-seconds", 60]])
def test_names_of_255_bytes_get_outputs_of_their_own(encode, videos, more):
    for video, last in zip(videos[:2], "短中", strict=True):
        video.rename(videos[2].with_name(f"{'長' * 82}{last}ab.mp4"))
    assert (encode(*more).code, len(stamps(OUT))) == (0, 3)
    assert "--segment-seconds" in more or "3 skipped" in encode(*more).out


def test_another_video_under_the_same_name_is_redone(encode, videos):
    encode()
    shutil.copytree("videos", "others")  # with the same sizes and times
    assert "3 encoded" in encode(source="others").out


def test_other_weights_under_the_same_fingerprint_are_named(encode, videos, residual_bundle):
    encode("--bundle", residual_bundle)
    copy = Path(shutil.copytree(residual_bundle, "copy"))
    assert "3 skipped" in encode("--bundle", copy).out
    manifest = json.loads((copy / "manifest.json").read_text())
    weights = copy / manifest["graphs"]["fp32"]["p"]["weights"]
    content = bytearray(weights.read_bytes())
    content[0] ^= 1
    weights.write_bytes(content)
    manifest["files"][weights.name] = asdict(describe_file(weights))
    (copy / "manifest.json").write_text(json.dumps(manifest))
    result = encode("--bundle", copy)
    assert "3 skipped" in result.out
    assert "another model" in result.err


def test_a_codec_without_motion_vectors_is_not_redone(encode):
    clips.write(Path("mjpeg.avi"), clips.numbered(20))
    encode("--keep", "motion", source="mjpeg.avi")
    assert Features.load("out/mjpeg.avi.npz").metadata["settings"]["keep"] == "change"
    assert "1 skipped" in encode("--keep", "motion", source="mjpeg.avi").out


@pytest.mark.parametrize("file_format", FORMATS)
def test_a_full_disk_stops_the_run_and_loses_nothing(encode, tmp_path, monkeypatch, file_format):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    make_library(tmp_path / "videos", 3)
    encode("--format", file_format)
    before = sorted(OUT.rglob("*")), stamps(OUT)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        result = encode("--format", file_format, "--fps", 1, "--overwrite")
    assert (result.code, result.err.count("No space left")) == (1, 1)
    assert (sorted(OUT.rglob("*")), stamps(OUT)) == before
    assert "3 skipped" in encode("--format", file_format).out


def test_an_output_that_cannot_be_written_stops_nothing(encode, videos):
    (OUT / "day0/000.mp4.parquet").mkdir(parents=True)
    videos[1].rename(videos[1].with_name(os.fsdecode(b"\xff.mp4")))
    result = encode("--format", "parquet")
    assert "2 encoded, 0 skipped, 1 failed" in result.out
    assert "not a regular file" in result.err
    assert "0 encoded, 2 skipped, 1 failed" in encode("--format", "parquet").out


def test_a_fault_that_nobody_foresaw_stops_nothing(encode, videos, monkeypatch, cached_bundle):
    def write(features, path):
        if "001" in path.name:
            raise ZeroDivisionError

    monkeypatch.setattr(worker, "write_features", write)
    monkeypatch.delenv("RVIT_DEBUG", raising=False)
    outcomes = encode_folder(videos, OUT, bundle=cached_bundle, backend="cpu", threads=1)
    states = {Path(outcome.name).name: outcome.state for outcome in outcomes}
    assert states == {"000.mp4": "encoded", "001.mp4": "failed", "002.mp4": "encoded"}


def test_an_option_that_is_wrong_for_all_is_reported_a_few_times(encode, tmp_path):
    make_library(tmp_path / "videos", 12)
    result = encode("--region", "0,0,80,60")
    assert (result.code, result.err.count("reaches outside")) == (1, 5)
    assert "7 more files failed in the same way" in result.err
    clips.write(Path("videos/large.mp4"), clips.numbered(10))
    result = encode("--region", "0,0,80,60")
    assert "1 encoded, 0 skipped, 12 failed" in result.out
    assert result.err.count("reaches outside") == 12


def test_a_slow_video_holds_up_no_other(encode, tmp_path, monkeypatch):
    make_library(tmp_path / "videos", 9)
    write, others = worker.write_features, threading.Semaphore(0)

    def first_comes_last(features, path):
        if "000" in path.name:
            assert all(others.acquire(timeout=MAX_WAIT_SECONDS) for _ in range(8))
        write(features, path)
        others.release()

    monkeypatch.setattr(worker, "write_features", first_comes_last)
    assert "9 encoded" in encode().out


@pytest.mark.parametrize("file_format", FORMATS)
def test_the_features_of_another_video_that_is_still_there_are_kept(encode, videos, file_format):
    encode("--format", file_format, source="videos/day0")
    before = stamps(OUT)
    shutil.copy(videos[1], "videos/day1/000.mp4")
    result = encode("--format", file_format, source="videos/day1")
    assert "1 encoded, 0 skipped, 1 failed" in result.out
    assert f"holds the features of {videos[0]}" in result.err
    assert stamps(OUT).items() > before.items()
    assert "2 encoded" in encode("--format", file_format, "--overwrite", source="videos/day1").out


@pytest.mark.parametrize("file_format", FORMATS)
@pytest.mark.parametrize("fate", [os.remove, lambda path: Path(path).write_bytes(b"recorded over")])
def test_the_only_features_of_a_video_that_has_gone_are_kept(encode, videos, file_format, fate):
    for day, video in (("monday", videos[0]), ("tuesday", videos[1]), ("moved", videos[0])):
        Path(day).mkdir()
        shutil.copy(video, f"{day}/001.mp4")
    encode("--format", file_format, source="monday")
    before = stamps(OUT)
    fate("monday/001.mp4")
    result = encode("--format", file_format, source="tuesday")
    assert (result.code, stamps(OUT)) == (1, before)
    assert "monday/001.mp4. Encode into another folder, or use the overwrite option" in result.err
    assert "1 encoded" in encode("--format", file_format, source="moved").out
    assert "1 encoded" in encode("--format", file_format, "--overwrite", source="tuesday").out


def test_what_another_run_wrote_meanwhile_is_kept(encode, videos, monkeypatch):
    encode("-o", "other", source=videos[0])
    shutil.copy(videos[1], "000.mp4")

    def overtaken(self, source, encode=Encoder.encode, **options):
        shutil.copy("other/000.mp4.npz", OUT)
        return encode(self, source, **options)

    monkeypatch.setattr(Encoder, "encode", overtaken)
    assert "0 encoded, 0 skipped, 1 failed" in encode(source="000.mp4").out
    assert Features.load(OUT / "000.mp4.npz").source == str(videos[0])


def test_the_features_of_another_url_are_kept(encode, tmp_path):
    video = clips.write(tmp_path / "a.ts", clips.numbered(10), "h264.ts")

    def from_url(path):
        return encode(source=f"http://{server.address}/{path}")

    with servers.serving(servers.send(video.read_bytes())) as server:
        assert "1 encoded" in from_url("monday/a.ts").out
        assert "1 encoded" in from_url("monday/a.ts").out
        assert "holds the features of http" in from_url("tuesday/a.ts").err
        assert "holds the features of http" in encode(source="a.ts").err


def test_replacing_a_live_recording_is_warned_of(encode, videos):
    arguments = ("--live", "--end", 0.3, "--max-delay-seconds", 100)
    assert "Replaced" not in encode(*arguments, source=videos[0]).err
    assert "Replaced out/000.mp4.npz" in encode(*arguments, source=videos[0]).err


def test_the_features_of_an_earlier_pipe_are_kept(encode, videos, monkeypatch):
    for video in (videos[0], videos[0], videos[1]):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(video.read_bytes())))
        assert encode(source="-").code == 0
    assert [len(Features.load(path)) for path in sorted(OUT.iterdir())] == [6, 7]


def test_leftovers_are_cleared_where_no_output_lies(encode, videos):
    OUT.mkdir()
    marker = OUT / ".rvit-0123456789ab.partial"  # a run on Ray holds one here
    marker.touch()
    encode()
    assert not marker.exists()
