"""`watch` on files, with a picture as the query, since the tiny model's sentences mean nothing."""

import gc
import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from rvit_deploy import (
    Encoder,
    Features,
    FeaturesError,
    OptionError,
    OutputError,
    VideoError,
    search,
    watch,
)
from tests.backend_double import PATIENCE, eventually, our_threads
from tests.video import clips
from tests.watching.support import EMPTY, VAN, film, receiver, scenes

EXPECTED = [
    ("start", 3, None, None),
    ("end", 3, 5, "gone"),
    ("start", 10, None, None),
    ("end", 10, 12, "stopped"),
]


def outline(events):
    return [(each.event, each.start_seconds, each.end_seconds, each.reason) for each in events]


def test_the_command_prints_posts_and_writes_what_search_reads(cli, gate, van, model, flags, tmp_path):
    folders = ("--snapshots", tmp_path / "shots", "-o", tmp_path / "features", "--segment-seconds", 6)
    with receiver() as server:
        result = cli("watch", gate, "--image", van, "--webhook", server.url, *folders, *flags)
    assert result.code == 0, result.err
    lines = [json.loads(line) for line in result.out.splitlines()]
    assert server.accepted == lines
    assert [(e["event"], e["start_seconds"], e["end_seconds"], e["reason"]) for e in lines] == EXPECTED
    assert {(e["query"], e["video"], e["start_utc"]) for e in lines} == {(str(van), str(gate), None)}
    assert lines[0]["id"] == lines[1]["id"] != lines[2]["id"] == lines[3]["id"]
    assert {Path(e["snapshot"]) for e in lines} == set((tmp_path / "shots").iterdir())
    for line in lines:
        assert clips.mean_error(Image.open(line["snapshot"]), scenes()[VAN]) < 8

    segments = [Features.load(path) for path in (tmp_path / "features").iterdir()]
    with Encoder(model["bundle"], backend="cpu") as encoder:
        whole = encoder.encode(gate, interleave=0, fit="stretch")
        moments = search(tmp_path / "features", encoder.encode_image([van], fit="stretch")[0], top=2)
    assert len(segments) == 2
    np.testing.assert_allclose(Features.concatenate(segments).features, whole.features, atol=1e-4)
    early, late = sorted(moments, key=lambda each: each.start_seconds)
    assert early.start_seconds < 4 < early.end_seconds <= late.start_seconds < 11 < late.end_seconds


def test_every_source_meets_every_query_and_one_failure_stops_no_other(gate, van, model, tmp_path, caplog):
    (tmp_path / "videos").mkdir()
    copies = [shutil.copy(gate, tmp_path / "videos" / name) for name in ("a.mp4", "b" * 240 + ".mp4")]
    sources, events = [tmp_path / "absent.mp4", tmp_path / "videos", copies[0]], []
    with pytest.raises(VideoError, match=r"1 of 3 sources failed.*absent\.mp4"):
        events.extend(watch(sources, image=[van, scenes()[VAN]], snapshots=tmp_path, **model))
    for video in copies:
        for query in (str(van), "<picture>"):
            assert outline(e for e in events if (e.video, e.query) == (str(video), query)) == EXPECTED
    assert "absent.mp4" in caplog.text


def test_two_spellings_of_a_file_give_its_events_once(gate, van, model):
    assert outline(watch([gate, f"{gate.parent}/./{gate.name}"], image=van, **model)) == EXPECTED


def test_an_empty_source_is_a_clear_error(van, model):
    with pytest.raises(VideoError, match="path is empty"):
        next(watch("", image=van, **model))


def test_a_sources_name_makes_plain_visible_files(gate, van, model, tmp_path):
    video = shutil.copy(gate, tmp_path / ".gate\n12:00?.mp4")
    list(watch(video, image=van, snapshots=tmp_path / "out", output=tmp_path / "out", **model))
    assert [path.name.partition(".")[0] for path in (tmp_path / "out").iterdir()] == ["_gate_12_00_"] * 3


def test_the_default_schedule_of_a_cached_bundle_gives_the_events(gate, van, siglip_bundle, tmp_path):
    events = list(watch(gate, image=van, bundle=siglip_bundle, backend="cpu", snapshots=tmp_path))
    assert [each.start_seconds for each in events] == pytest.approx([3, 3, 10, 10], abs=0.7)
    assert clips.mean_error(Image.open(events[1].snapshot), scenes()[VAN]) < 8


def test_times_are_a_players(ffmpeg, gate, van, model, tmp_path):
    late = tmp_path / "late.mkv"
    sound = ("-f", "lavfi", "-i", "anullsrc=r=8000:d=14")
    ffmpeg(*sound, "-itsoffset", 2, "-i", gate, "-c:v", "copy", "-c:a", "pcm_s16le", late)
    events = list(watch(late, image=van, **model))
    assert [each.start_seconds for each in events] == pytest.approx([5, 5, 12, 12], abs=0.01)
    assert events[1].end_seconds == pytest.approx(7, abs=0.01)


def test_a_snapshot_is_upright_and_shrunk_as_ffmpeg_shows_it(ffmpeg, model, tmp_path):
    video = film(tmp_path / "turned.mp4", (2, EMPTY), (2, VAN), rate=1, size=(1600, 96), matrix=(0, 1, -1, 0))
    ffmpeg("-ss", 2, "-i", video, "-frames:v", 1, "-vf", "scale=77:1280", tmp_path / "van.png")
    start, _ = watch(video, image=tmp_path / "van.png", snapshots=tmp_path, fps=1, **model)
    assert clips.mean_error(Image.open(start.snapshot), Image.open(tmp_path / "van.png")) < 5


def test_a_failed_write_stops_no_event(gate, van, model, tmp_path):
    run, events = watch(gate, image=van, snapshots=tmp_path / "out", output=tmp_path / "out", **model), []
    (tmp_path / "out").rmdir()
    (tmp_path / "out").touch()
    with pytest.raises(OutputError, match="5 of the run's writes failed"):
        events.extend(run)
    assert outline(events) == EXPECTED
    assert {each.snapshot for each in events} == {None}


def test_undelivered_events_are_printed_counted_and_fail_the_command(cli, gate, van, flags):
    with receiver(404) as server:
        result = cli("watch", gate, "--image", van, "--webhook", server.url, *flags)
    assert (result.code, len(result.out.splitlines()), len(server.accepted)) == (1, 4, 3)
    assert f"not delivered to the webhook http://{server.address}: 1." in result.err


def test_leaving_the_loop_ends_the_threads_and_tells_the_webhook(van, model, tmp_path, monkeypatch):
    monkeypatch.setattr("rvit_deploy.watching.run.QUEUE_EVENTS", 1)
    video, before = film(tmp_path / "many.mp4", *[(4, EMPTY), (2, VAN)] * 9, rate=1), our_threads()
    with receiver() as server:
        for _ in watch(video, image=van, webhook=server.url, **model):
            break
    assert 2 <= len(server.accepted) < 18
    assert [each["event"] for each in server.accepted] == ["start", "end"] * (len(server.accepted) // 2)
    eventually(lambda: our_threads() <= before)


def test_a_program_that_exits_with_an_open_event_ends_it_and_writes_its_segment(van, model, tmp_path):
    video = film(tmp_path / "long.mp4", (2, EMPTY), (200, VAN), rate=1)
    with receiver() as server:
        keywords = model | {"image": van, "live": True, "webhook": server.url, "output": tmp_path}
        program = (
            "import json, sys, rvit_deploy; run = rvit_deploy.watch(**json.loads(sys.argv[1])); next(run)"
        )
        arguments = json.dumps({"sources": video, **keywords}, default=str)
        subprocess.run([sys.executable, "-c", program, arguments], check=True, timeout=PATIENCE)
    assert [each["reason"] for each in server.accepted] == [None, "stopped"]
    assert len(list(tmp_path.glob("*.npz"))) == 1


def test_an_hour_of_frames_runs_in_flat_memory(ffmpeg, van, model, tmp_path):
    minute = film(tmp_path / "minute.mp4", (50, EMPTY), (10, VAN), rate=1, size=(48, 32))
    ffmpeg("-stream_loop", 59, "-i", minute, "-c", "copy", tmp_path / "hour.mp4")
    options = model | {"fps": 1, "snapshots": tmp_path, "output": tmp_path, "threads": 1}
    ends, blocks = 0, []
    for event in watch(tmp_path / "hour.mp4", image=scenes(48, 32)[VAN], **options):
        ends += event.event == "end"
        if event.event == "end" and ends in (6, 7, 8, 53, 54, 55):
            gc.collect()
            blocks.append(sys.getallocatedblocks())
    assert ends == 60
    assert min(blocks[3:]) - max(blocks[:3]) < 1500  # one object kept for each row would add 2,800


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"query": []}, "nothing to look for"),
        ({"query": " "}, "query is empty"),
        ({"query": np.ones(24)}, "must be a string"),
        ({"sources": []}, "no source"),
        ({"sources": [f"{number}.mp4" for number in range(65)], "live": True}, "65 sources are too many"),
        ({"sources": "a\0.mp4"}, "null character"),
        ({"min_confidence": 50}, "min_confidence cannot be 50"),
        ({"min_seconds": 20, "max_seconds": 10}, "max_seconds cannot be 10"),
        ({"segment_seconds": 5}, "Add output"),
        ({"max_delay_seconds": -1}, "max_delay_seconds cannot"),
        ({"colour": "red"}, "Unknown option"),
    ],
)
def test_a_wrong_call_fails_before_any_frame(gate, model, keywords, words):
    with pytest.raises(OptionError, match=words):
        watch(**{"sources": gate, "query": "a van"} | model | keywords)


def test_a_query_needs_a_calibration_and_the_same_model(gate, model):
    with Encoder(model["bundle"], backend="cpu") as encoder:
        (query,) = encoder.encode_image([scenes()[VAN]], fit="stretch")
    assert outline(watch(gate, query, **model)) == EXPECTED
    with pytest.raises(OptionError, match="no calibration"):
        watch(gate, replace(query, calibration=None), **model)
    with pytest.raises(FeaturesError, match="another model"):
        next(watch(gate, replace(query, fingerprint="other"), **model))
