import json
import shutil
import struct

import numpy as np
import pytest

from rvit_deploy import Encoder
from rvit_deploy.evaluation.classification import TEMPLATES, encode_evenly

LABELS = "red\nlime\nblue\nwhite\nblack\nyellow\ncyan\n"
STRIPES = ["red", "lime", "blue", "white"]


@pytest.fixture(scope="module")
def videos(ffmpeg, tmp_path_factory):
    """A second of each colour in a folder of its name, and all four in a row in stripes.mkv."""
    folder = tmp_path_factory.mktemp("videos")
    inputs, outputs = [], []
    for index, colour in enumerate(STRIPES):
        (folder / "sorted" / colour.title()).mkdir(parents=True)
        inputs += ["-f", "lavfi", "-i", f"color={colour}:size=64x64:rate=10:duration=1"]
        outputs += ["-map", index, folder / "sorted" / colour.title() / f"clip{index}.mp4"]
    ffmpeg(*inputs, *outputs, "-filter_complex", "concat=4[all]", "-map", "[all]", folder / "stripes.mkv")
    return folder


@pytest.fixture
def classify(cli, write, colour_bundle):
    def call(*arguments, labels=LABELS, bundle=colour_bundle):
        flags = ("--bundle", bundle, "--backend", "cpu", "--threads", 1, "--frames", 2, "--interleave", 0)
        return cli("classify", *arguments, "--labels", write(labels, "labels.txt"), *flags)

    return call


@pytest.mark.parametrize("stated_seconds", [4, 0, 0.5, 900])
def test_frames_are_spread_evenly_whatever_the_header_says(videos, colour_bundle, write, stated_seconds):
    data = (videos / "stripes.mkv").read_bytes()
    true = struct.pack(">d", 4000)
    assert data.count(true) == 1
    data = data.replace(true, struct.pack(">d", 1000 * stated_seconds)).replace(b"DURATION", b"DURATIOX")
    path = str(write(data, "lying.mkv"))
    with Encoder(colour_bundle, backend="cpu", threads=1) as encoder:
        features = encode_evenly(encoder, path, 4, {"interleave": 0})
        colours = np.stack([query.vector for query in encoder.encode_text(STRIPES)])
    assert features.times_seconds == pytest.approx([0.5, 1.5, 2.5, 3.5])
    assert (features.features @ colours.T).argmax(axis=1).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("frames", [1, 3, 7, 50])
def test_there_are_as_many_frames_as_asked_for_within_start_and_end(videos, colour_bundle, frames):
    with Encoder(colour_bundle, backend="cpu", threads=1) as encoder:
        features = encode_evenly(encoder, str(videos / "stripes.mkv"), frames, {"start": 2, "end": 99})
    assert features.times_seconds == pytest.approx(2 + (np.arange(frames) + 0.5) * 2 / frames)


def test_folder_names_are_true_labels(classify, videos):
    result = classify(videos, videos / "sorted/Red/clip0.mp4", "--json")
    report = json.loads(result.out)
    assert (result.code, report["top1"], report["top5"], report["labelled_videos"]) == (0, 100, 100, 4)
    assert [each["true_label"] for each in report["videos"]] == ["blue", "lime", "red", "white", None]
    assert len(report["videos"][0]["labels"]) == 5
    assert "stripes.mkv has no true label" in result.err


def test_a_table_of_true_labels_overrides_folders(classify, videos, write):
    ranked = json.loads(classify(videos / "sorted/Red", "--json").out)["videos"][0]["labels"]
    unranked = min(set(LABELS.split()) - {each["label"] for each in ranked})
    for label, figures in [(ranked[4]["label"], "top-1 50.00%, top-5 100.00%"), (unranked, "top-5 50.00%")]:
        truth = write(f"Label,youtube_id\n{label},clip0\nLime,clip1\nred,gone\n")
        result = classify(videos / "sorted", "--truth", truth)
        assert result.out.splitlines()[-1].startswith("Accuracy on 2 videos")
        assert figures in result.out
        assert "line 4: gone is not among the videos" in result.err


def test_the_labels_file_may_hold_the_true_labels(classify, videos):
    result = classify(videos / "sorted", "--json", labels="video;label\nclip0.mp4;red\nclip2.mp4;lime\n")
    assert json.loads(result.out)["labelled_videos"] == 2


@pytest.mark.parametrize(
    ("truth", "cause"),
    [
        ("video,label\nclip0,mauve\n", "line 2: 'mauve' is not among"),
        ("video,label\nclip0,red\nclip0.mp4,blue\n", "line 3: clip0.mp4 is 'blue' here"),
        ("red\nblue\n", "line 1: 'red' names no video"),
        ("video,label\nother,red\n", "names none of the 4 videos"),
    ],
)
def test_bad_true_labels_are_errors(classify, videos, write, truth, cause):
    result = classify(videos / "sorted", "--truth", write(truth))
    assert (result.code, result.out) == (1, "")
    assert cause in result.err


def test_an_unreadable_video_is_a_miss_and_stops_nothing(classify, videos, tmp_path):
    folder = shutil.copytree(videos / "sorted/Red", tmp_path / "red")
    (folder / "broken.mp4").write_bytes(b"not a video")
    result = classify(folder, "--json")
    assert (result.code, json.loads(result.out)["top1"]) == (1, 50)
    assert "broken.mp4" in result.err


def test_wrong_calls_are_explained(classify, videos):
    assert classify("-").code == classify(videos, "--fps", 3).code == 2
    assert classify("rtsp://127.0.0.1:1/live").code == 2
    assert "too long" in classify("x" * 300).err
    assert "line 2: 'mauve' is not one of" in classify(videos, labels="red\nmauve\n").err


def test_a_score_is_the_cosine_of_mean_frame_and_mean_prompt(classify, videos, residual_bundle):
    video = videos / "stripes.mkv"
    report = json.loads(
        classify(video, "--json", labels="playing_BassGuitar\n{x}\n", bundle=residual_bundle).out
    )
    assert "top1" not in report
    expected = {}
    with Encoder(residual_bundle, backend="cpu", threads=1) as encoder:
        frames = encoder.encode(video, fps=1, interleave=0).features[[1, 3]].sum(axis=0)
        for label, words in (("playing_BassGuitar", "playing bass guitar"), ("{x}", "{x}")):
            text = sum(
                query.vector for query in encoder.encode_text(t.replace("{}", words) for t in TEMPLATES)
            )
            expected[label] = frames @ text / np.linalg.norm(frames) / np.linalg.norm(text)
    scores = {each["label"]: each["score"] for each in report["videos"][0]["labels"]}
    assert scores == pytest.approx(expected, abs=1e-5)
    assert list(scores) == sorted(scores, key=scores.get, reverse=True)


def test_a_huge_number_of_frames_is_refused(cli, write):
    result = cli("classify", write("", "a.mp4"), "--labels", write("red\nblue\n"), "--frames", 10**400)
    assert result.code == 2
    assert "The limit is 5,000,000" in result.err
