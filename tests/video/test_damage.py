import json
import logging
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from logging.handlers import BufferingHandler
from pathlib import Path

import av
import pytest

from rvit_deploy.errors import VideoError
from tests.video.clips import RATE, numbered, read, write

ROOT = Path(__file__).parents[2]


def spoil_packet(source, target, number, fill=b"\xff"):
    """Overwrite the second half of one packet."""
    with av.open(str(source)) as container:
        packet = [bytes(packet) for packet in container.demux()][number]
    half = len(packet) // 2
    target.write_bytes(source.read_bytes().replace(packet, packet[:half] + fill * (len(packet) - half), 1))
    return target


def test_200_cuts_and_overwrites_end_in_features_or_a_clear_error(kinds, residual_bundle):
    command = [sys.executable, "-m", "tests.video.damaged", residual_bundle, kinds, "200"]
    run = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert run.returncode == 0, run.stdout[-300:] + run.stderr[-2000:]
    cases = [json.loads(line) for line in run.stdout.splitlines()]
    refused = [case for case in cases if "error" in case]
    encoded = [case for case in cases if "error" not in case]
    assert len(cases) == 200
    assert [case for case in refused if f"{case['name']}: " not in case["error"] or case["frames"] > 1] == []
    assert [case for case in encoded if case["complaints"] and not case["warnings"]] == []
    assert [case for case in encoded if case["seconds"] < (case["frames"] - 3) / RATE] == []
    assert sum(bool(case["complaints"]) for case in encoded) > 50


@pytest.mark.parametrize("name", ["h264.mp4", "h264.mkv", "h264.flv", "mpeg4.avi"])
@pytest.mark.parametrize(("threads", "grid"), [(1, None), (3, None), (1, 4)])
def test_decoding_goes_on_past_a_bad_packet_unless_strict(kinds, tmp_path, name, threads, grid):
    path = spoil_packet(kinds / name, tmp_path / name, 0 if name == "mpeg4.avi" else 12, b"\0")
    video = read(path, fps=RATE, threads=threads, grid=grid)
    assert video.numbers[30:] == list(range(30, 50))
    assert video.warnings[0].startswith("The video is damaged: ")
    for end in (None, 1):
        with pytest.raises(VideoError, match=f"{name}: It is damaged"):
            read(path, strict=True, threads=threads, grid=grid, end=end)


@pytest.mark.parametrize("name", ["h264.mp4", "h264.mkv", "h264.flv", "vp8.webm", "mjpeg.avi"])
def test_a_file_cut_short_records_the_missing_time(tmp_path, name):
    path = write(tmp_path / name, numbered(100), muxer={"movflags": "faststart"} if "mp4" in name else None)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 6 // 10])
    video = read(path)
    assert "before its stated duration" in video.warnings[0]
    assert video.details["missing_seconds"] == pytest.approx(4 - video.end_seconds, abs=0.25)


def test_damage_outside_start_and_end_is_not_reported(tmp_path):
    path = spoil_packet(write(tmp_path / "a.mp4", numbered(150)), tmp_path / "b.mp4", 48, b"\0")
    assert read(path).warnings
    assert read(path, end=1).warnings == read(path, start=4).warnings == []


def test_a_file_with_no_picture_names_the_cause(kinds, tmp_path):
    data = (kinds / "h264.mp4").read_bytes()
    first, last = data.index(b"mdat") + 4, data.rindex(b"moov") - 4
    (tmp_path / "a.mp4").write_bytes(data[:first] + b"\xff" * (last - first) + data[last:])
    with pytest.raises(VideoError, match=r"a.mp4: No picture could be decoded \(Invalid data"):
        read(tmp_path / "a.mp4")


@pytest.mark.parametrize(("name", "threads"), [("anim.gif", 1), ("h264.mp4", 3)])
def test_a_logged_error_counts_for_its_own_file_alone(kinds, tmp_path, name, threads):
    bad = spoil_packet(kinds / name, tmp_path / name, 36, b"\0")
    with ThreadPoolExecutor(4) as pool:
        videos = list(pool.map(lambda path: read(path, threads=threads), [bad, kinds / name] * 8))
    assert [video.details["logged_errors"] > 0 for video in videos] == [True, False] * 8


def test_an_end_that_cannot_be_decoded_is_missing_time(kinds, tmp_path):
    data = (kinds / "vp8.webm").read_bytes()
    with av.open(str(kinds / "vp8.webm")) as container:
        for packet in [bytes(packet) for packet in container.demux()][30:50]:
            data = data.replace(packet, b"\xff" * len(packet))
    (tmp_path / "a.webm").write_bytes(data)
    video = read(tmp_path / "a.webm")
    assert (video.details["bad_packets"], video.details["missing_seconds"]) == (20, 0.8)


def test_the_log_of_ffmpeg_stays_quiet_until_the_host_asks_for_it(kinds, monkeypatch):
    heard = BufferingHandler(10)
    monkeypatch.setattr(logging.root, "handlers", [heard])
    read(kinds / "h264.mp4")
    av.logging.log(av.logging.ERROR, "test", "unwanted")
    av.logging.set_level(av.logging.ERROR)
    try:
        av.logging.log(av.logging.ERROR, "test", "wanted")
    finally:
        av.logging.set_level(None)
    assert [record.getMessage() for record in heard.buffer] == ["wanted"]
