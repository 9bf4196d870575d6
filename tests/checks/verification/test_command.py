import json
import os
import shutil
import threading
from contextlib import contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

import rvit_deploy
from rvit_deploy import Encoder, Features
from rvit_deploy.checks.report import summarise
from rvit_deploy.utils import SAMPLE_VIDEO
from tests import tiny
from tests.checks.verification.damage import with_damaged_p_encoder

CPU = ("--backend", "cpu", "--threads", 1)


@pytest.fixture(scope="module")
def videos(ffmpeg, tmp_path_factory):
    """Eight seconds with a cut, and five of a moving test card."""
    folder = tmp_path_factory.mktemp("videos")
    ffmpeg("-ss", 4, "-t", 8, "-i", SAMPLE_VIDEO, "-vf", "scale=96:64", "-r", 6, folder / "a.mp4")
    ffmpeg("-f", "lavfi", "-i", "testsrc2=s=96x64:r=6:d=5", folder / "b.mp4")
    return folder


@pytest.fixture(scope="module")
def still(ffmpeg, tmp_path_factory):
    path = tmp_path_factory.mktemp("still") / "still.mkv"
    ffmpeg("-f", "lavfi", "-i", "color=orange:s=64x64:r=3:d=4", "-c:v", "ffv1", path)
    return path


def verify(cli, bundle, *arguments, code=0):
    result = cli("verify", *arguments, "--bundle", bundle, *CPU, "--json")
    assert result.code == code, result.err
    return json.loads(result.out)


def encode(cli, bundle, videos, folder, *flags):
    assert cli("encode", videos, "-o", folder, "--bundle", bundle, *CPU, *flags).code == 0
    return [Features.load(path) for path in sorted(folder.iterdir())]


def interpolated(ours, full):
    frames = np.arange(len(full))
    passes = int(np.ceil(round(ours.metadata["cost"] * len(full), 6)))
    known = np.rint(np.linspace(0, frames[-1], max(2, passes))).astype(int)
    return np.stack([np.interp(frames, known, column) for column in full.features[known].T], 1)


def assert_figures(figures, rows, fulls):
    cosines = np.concatenate([tiny.cosines(a, b.features) for a, b in zip(rows, fulls, strict=True)])
    places = [(full.source, time) for full in fulls for time in full.times_seconds]
    assert cosines.min() < 1 - 1e-5
    assert figures["mean_cosine"] == pytest.approx(cosines.mean(), abs=1e-6)
    assert figures["p5_cosine"] == pytest.approx(np.quantile(cosines, 0.05), abs=1e-6)
    assert figures["worst_cosine"] == pytest.approx(cosines.min(), abs=1e-6)
    named = places.index((figures["worst_video"], figures["worst_time_seconds"]))
    assert cosines[named] == pytest.approx(cosines.min(), abs=1e-6)


@pytest.mark.parametrize("flags", [("--interleave", 3), ("--schedule", "adaptive", "--budget", 0.2)])
def test_the_figures_are_those_of_two_encode_runs(cli, bundle, videos, tmp_path, flags):
    shared = ("--fps", 4, "--start", 0.5, "--fit", "stretch")
    ours = encode(cli, bundle, videos, tmp_path / "ours", *flags, *shared)
    fulls = encode(cli, bundle, videos, tmp_path / "full", "--interleave", 0, *shared)
    report = verify(cli, bundle, videos, *flags, *shared)
    rivals = list(map(interpolated, ours, fulls))
    summaries = [*report["videos"], report["pooled"]]
    for summary, part in zip(summaries, (slice(0, 1), slice(1, 2), slice(0, 2)), strict=True):
        chosen, rival, lengths = summary["chosen"], summary["interpolation"], list(map(len, ours[part]))
        assert_figures(chosen, [each.features for each in ours[part]], fulls[part])
        assert_figures(rival, rivals[part], fulls[part])
        assert summary["frames"] == sum(lengths)
        costs = [each.metadata["cost"] for each in ours[part]]
        assert chosen["cost"] == pytest.approx(np.average(costs, weights=lengths))
        assert rival["cost"] >= chosen["cost"] - 1e-9
        assert chosen["speedup"] == pytest.approx(summary["full_seconds"] / chosen["seconds"])


def test_moments_are_those_of_search(cli, residual_bundle, videos):
    def top(*flags):
        found = cli("search", videos, "--query", "a cat", "--json", "--bundle", residual_bundle, *CPU, *flags)
        return json.loads(found.out)

    def iou(a, b):
        (s1, e1), (s2, e2) = sorted((m["start_seconds"], m["end_seconds"]) for m in (a, b))
        return (a["video"] == b["video"]) * max(0, min(e1, e2) - s2) / (max(e1, e2) - s1)

    ours, full = top(), top("--interleave", 0)
    assert verify(cli, residual_bundle, videos, "--query", "a cat")["pooled"]["chosen"]["queries"] == [
        {
            "query": "a cat",
            "best_iou": pytest.approx(iou(ours[0], full[0])),
            "top_found": sum(any(iou(a, b) >= 0.5 for a in ours) for b in full),
            "top_total": len(full),
        }
    ]


def test_a_damaged_p_encoder_fails_the_gate(cli, cached_bundle, still, tmp_path):
    # On an unchanging video a sound `cached` P-encoder is exact, whatever its weights.
    assert verify(cli, cached_bundle, still, "--min-cosine", 0.9999)["passed"]
    damaged = with_damaged_p_encoder(cached_bundle, tmp_path / "damaged")
    report = verify(cli, damaged, still, "--min-cosine", 0.9999, code=1)
    assert (report["passed"], report["below_min_cosine"]) == (False, [str(still)])
    assert report["pooled"]["interpolation_wins"]
    assert round(report["pooled"]["chosen"]["worst_time_seconds"] * 3) % 3
    result = cli("verify", still, "--bundle", damaged, *CPU)
    assert result.code == 0
    assert "Interpolation wins" in result.out


def test_one_bad_video_cannot_hide_in_the_pool(cli, residual_bundle, videos):
    report = verify(cli, residual_bundle, videos)
    worse = min(report["videos"], key=lambda video: video["chosen"]["mean_cosine"])
    gate = (worse["chosen"]["mean_cosine"] + report["pooled"]["chosen"]["mean_cosine"]) / 2
    gated = verify(cli, residual_bundle, videos, "--min-cosine", gate, code=1)
    assert gated["below_min_cosine"] == [worse["video"]]


@pytest.fixture(scope="module")
def narrow_bundle(export_once):
    def write(path):
        tiny.export(tiny.backbone("residual", text=False), path, precisions=("fp32", "fp16", "int8"))

    return export_once("verify-narrow", write)


def test_a_lower_precision_is_judged_against_fp32(cli, narrow_bundle, still):
    bundle = narrow_bundle
    report = rvit_deploy.verify(
        still, bundle=bundle, backend="cpu", precision="fp16", threads=1, interleave=0
    )
    (trial,) = report.trials
    assert (trial.metadata["settings"]["precision"], report.reference_precision) == ("fp16", "fp32")
    assert not np.array_equal(trial.chosen.cosines, trial.full.cosines)
    result = cli("verify", still, "--bundle", bundle, *CPU, "--precision", "fp16")
    assert "both run in fp16" in result.out
    assert result.err.count("random weights") == 1


def test_the_rival_runs_in_the_chosen_precision(cli, narrow_bundle, videos, tmp_path, monkeypatch):
    video, int8 = videos / "a.mp4", ("--precision", "int8")
    (ours,), (dense,), (full,) = (
        encode(cli, narrow_bundle, video, tmp_path / str(index), *flags)
        for index, flags in enumerate([int8, (*int8, "--interleave", 0), ("--interleave", 0)])
    )
    readings, plain_encode = [], Encoder.encode

    def watched(*arguments, **options):
        readings.append(plain_encode(*arguments, **options))
        return readings[-1]

    monkeypatch.setattr(Encoder, "encode", watched)
    rival = verify(cli, narrow_bundle, video, *int8)["pooled"]["interpolation"]
    assert_figures(rival, [interpolated(ours, dense)], [full])
    timed = readings[-1]
    assert (timed.metadata["settings"]["precision"], len(timed)) == ("int8", round(rival["cost"] * len(full)))
    # With a pass on every frame there is nothing to interpolate, so nothing to lose to.
    result = cli("verify", video, "--bundle", narrow_bundle, *CPU, *int8, "--interleave", 0)
    assert "are level, at equal cost" in result.out


def test_the_verdict_says_when_the_costs_are_not_equal_and_what_is_left_out(cli, cached_bundle, videos):
    result = cli(
        "verify", videos / "a.mp4", videos / "absent.mp4", "--end", 1, "--bundle", cached_bundle, *CPU
    )
    assert "higher cost (0.667 against 0.491)" in result.out
    assert "are in no figure: 1." in result.out


def test_the_verdict_says_when_equal_cost_was_not_equal_time(cached_bundle, still):
    report = rvit_deploy.verify(still, bundle=cached_bundle, backend="cpu")
    (trial,) = report.trials

    def text(seconds):
        timed = replace(
            trial, chosen=replace(trial.chosen, seconds=seconds), rival=replace(trial.rival, seconds=2)
        )
        return replace(report, trials=[timed]).as_text()

    assert "took 1.5 times as long as interpolation" in text(3)
    assert "as long as" not in text(2.2)


@contextmanager
def serving(choose):
    """A local server that answers each request with the file `choose(path)`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            data = choose(self.path).read_bytes()
            self.send_response(200)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/video.mkv"
        finally:
            server.shutdown()


def test_a_url_that_shows_other_pictures_at_each_reading_is_refused(
    cli, cached_bundle, videos, still, ffmpeg, tmp_path, monkeypatch
):
    ffmpeg("-i", videos / "a.mp4", "-c", "copy", moving := tmp_path / "a.mkv")
    now, plain_encode = [moving, still], Encoder.encode

    def encode_and_move_on(*arguments, **options):
        features = plain_encode(*arguments, **options)
        now.reverse()
        return features

    with serving(lambda _: now[0]) as url:
        assert verify(cli, cached_bundle, url, "--end", 2)["passed"]
        monkeypatch.setattr(Encoder, "encode", encode_and_move_on)
        report = verify(cli, cached_bundle, url, "--end", 2, code=1)
    assert "changed between two readings" in report["unreadable"][0]["error"]


def test_passes_on_frames_near_their_rows_are_no_change_in_a_url(
    cli, cached_bundle, videos, still, ffmpeg, tmp_path, monkeypatch
):
    ffmpeg("-i", videos / "b.mp4", "-c", "copy", moving := tmp_path / "b.mkv")
    now, later, plain_encode = [moving], [], Encoder.encode

    def encode_near_by(encoder, source, **options):
        if options.get("schedule") != "quality":
            return plain_encode(encoder, source, **options)
        near = plain_encode(encoder, source, **options | {"start": 1 / 6, "end": 2 + 1 / 6})
        now.extend(later)
        return replace(near, times_seconds=np.arange(6) / 3)

    monkeypatch.setattr(Encoder, "encode", encode_near_by)
    with serving(lambda _: now[-1]) as url:
        assert verify(cli, cached_bundle, url, "--end", 2, "--schedule", "quality")["passed"]
        later.append(still)
        report = verify(cli, cached_bundle, url, "--end", 2, "--schedule", "quality", code=1)
    assert "changed between two readings" in report["unreadable"][0]["error"]


def test_moments_in_two_videos_of_one_name_do_not_agree(residual_bundle, still):
    (trial,) = rvit_deploy.verify(still, query="a", bundle=residual_bundle, backend="cpu").trials

    def scoring(run, score):
        (similarity,) = run.similarities
        scores = np.full(12, score, np.float32)
        return replace(run, similarities=[replace(similarity, cosines=scores, matches=scores)])

    trials = [
        replace(trial, chosen=scoring(trial.chosen, ours), full=scoring(trial.full, full))
        for ours, full in ((0.5, 0.25), (0.25, 0.5))
    ]
    assert summarise(trials, ["a"]).chosen.queries[0].best_iou == 0


def test_an_unreadable_video_is_reported_and_the_rest_are_verified(cli, cached_bundle, still, tmp_path):
    (bad := tmp_path / "bad.mp4").write_text("no video")
    report = verify(cli, cached_bundle, bad, still, still, "--plot", tmp_path / "plot.svg", code=1)
    assert [each["video"] for each in report["unreadable"]] == [str(bad)]
    assert [each["video"] for each in report["videos"]] == [str(still)]
    assert "still.mkv" in (tmp_path / "plot.svg").read_text()
    report = verify(cli, cached_bundle, bad, code=1)
    assert (report["passed"], report["pooled"]) == (False, None)


@pytest.mark.parametrize("end", [0.1, 0.5, 1])
def test_a_few_frames_of_the_full_vit_pass_the_strictest_gate(cli, cached_bundle, videos, end):
    report = verify(cli, cached_bundle, videos, "--end", end, "--interleave", 0, "--min-cosine", 1)
    assert not report["pooled"]["interpolation_wins"]


def test_a_video_that_changes_is_refused(cached_bundle, videos, tmp_path, monkeypatch):
    path, encode = shutil.copy(videos / "a.mp4", tmp_path), Encoder.encode

    def encode_and_replace(*arguments, **options):
        features = encode(*arguments, **options)
        if arguments[1] == path:
            shutil.copy(videos / "b.mp4", path)
        return features

    monkeypatch.setattr(Encoder, "encode", encode_and_replace)
    (fault,) = rvit_deploy.verify(path, bundle=cached_bundle, backend="cpu").unreadable
    assert "changed between two readings" in fault["error"]


def test_wrong_calls(cli, cached_bundle, still, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for arguments, message in (
        (["-"], "only once"),
        ([tmp_path / "pipe"], "only once"),
        ([still, "--min-cosine", "nan"], "--min-cosine cannot be"),
        ([still, "--min-cosine", 98], "--min-cosine cannot be"),
        ([still, "--budget", 0.5, "--interleave", 1], "--budget is for"),
        ([still, "--plot", tmp_path / "plot.txt"], "Cannot draw"),
    ):
        result = cli("verify", *arguments, "--bundle", cached_bundle, *CPU)
        assert (result.code, result.out) == (2, "")
        assert message in result.err
