"""OpenAI's CLIP B/32 with its real weights, from export to a found moment."""

import json

import numpy as np
import pytest

from benchmarks.parity import SENTENCES, clip_frames, open_clip_features
from rvit_deploy import Encoder, Features, ground, watch
from rvit_deploy.bundle import Bundle
from rvit_deploy.errors import DownloadError
from rvit_deploy.export.workflow import export_bundle
from rvit_deploy.utils import SAMPLE_VIDEO, SCENES
from tests.tiny import cosines

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def b32(export_once):
    """The authors' host is out of reach, as in every test."""
    try:
        return export_once("b32", lambda path: export_bundle("B/32", path, build=False, threads=1))
    except DownloadError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="module")
def encoder(b32):
    with Encoder(b32, backend="cpu", threads=1) as encoder:
        yield encoder


@pytest.fixture(scope="module")
def cards(ffmpeg, tmp_path_factory):
    """Three seconds of each scene, and then as many of black, white and blue."""
    path = tmp_path_factory.mktemp("cards") / "cards.mp4"
    scenes = "[0]select='between(mod(t,8),2,4.99)',setpts=N/FRAME_RATE/TB,fps=6,scale=320:240,setsar=1[a]"
    blanks = "".join(f";color={name}:s=320x240:r=6:d=3[{name}]" for name in ("black", "white", "blue"))
    ffmpeg("-i", SAMPLE_VIDEO, "-filter_complex", f"{scenes}{blanks};[a][black][white][blue]concat=4", path)
    return path


def test_its_features_are_open_clips(b32, encoder):
    frames = clip_frames()
    images, texts = open_clip_features("B/32", frames, SENTENCES)
    with Encoder(b32, backend="cpu", precision="fp32", threads=1) as exact:
        assert cosines(exact.encode_image(frames), images).min() > 0.9999
        assert cosines(exact.encode_text(SENTENCES), texts).min() > 0.9999
    assert Bundle(b32).manifest.defaults.cpu_precision == "int8"
    assert cosines(encoder.encode_image(frames), images).min() > 0.99


def test_the_commands_find_each_scene_by_its_sentence(cli, b32, tmp_path):
    flags = ["--bundle", b32, "--threads", 1]
    assert cli("encode", SAMPLE_VIDEO, "-o", tmp_path, *flags).code == 0
    assert Features.load(tmp_path / "scenes.mp4.npz").metadata["settings"]["fit"] == "pad"
    queries = [word for scene in SCENES for word in ("--query", scene.sentence)]
    hits = json.loads(cli("search", tmp_path, *queries, "--top", 1, "--json", *flags).out)
    found = {
        hit["query"]: (hit["start_seconds"], hit["end_seconds"]) for hit in hits if hit["confidence"] > 0.5
    }
    assert found == {scene.sentence: (scene.start_seconds, scene.end_seconds) for scene in SCENES}


def test_a_word_finds_its_scene_alone_and_nothing_absent_is_found(encoder, cards):
    video = encoder.encode(cards)
    for word, start in {"cat": 0, "cats": 0, "a cat": 0, "Coffee": 3, "rocket": 9}.items():
        (found,) = ground(video, encoder.encode_text(word)[0], min_confidence=0.5)
        assert (found.start_seconds, found.end_seconds) == pytest.approx((start, start + 3)), word
    absent = [
        "a giraffe",
        "a concert",
        "a swimming pool",
        "woman",
        "car",
        "asdfghjkl",
        "a dog runs on a beach",
    ]
    for query in encoder.encode_text(absent):
        assert ground(video, query, min_confidence=0.5) == [], query.text


def test_a_thing_at_the_edge_of_a_wide_still_picture_raises_one_alert(b32, ffmpeg, tmp_path):
    inputs = ["-ss", 20, "-i", SAMPLE_VIDEO, "-ss", 3, "-i", SAMPLE_VIDEO]
    still = "trim=end_frame=1,loop=-1:1,setpts=N/6/TB"
    graph = f"[0]{still},scale=640:360[a];[1]{still},scale=140:140[b];"
    graph += "[a][b]overlay=500:200:enable='between(t,6,8)'"
    ffmpeg(*inputs, "-filter_complex", graph, "-t", 12, "-r", 6, tmp_path / "camera.mp4")
    events = watch([tmp_path / "camera.mp4"], ["cat", "horse"], bundle=b32, threads=1)
    assert [(each.query, round(each.start_seconds)) for each in events if each.event == "end"] == [("cat", 6)]


def test_a_bundle_that_lacks_the_phrases_gets_the_same_confidence_from_its_text_tower(b32, encoder, cards):
    video = encoder.encode(cards)
    with Encoder(b32, backend="cpu", threads=1) as older:
        stored = older.pipeline.queries.stored
        del stored["styles"], stored["languages"], stored["blanks"]
        found = [ground(video, each.encode_text("cat")[0])[0].confidence for each in (encoder, older)]
    np.testing.assert_allclose(*found, atol=0.005)


def test_a_short_phrase_that_names_a_place_needs_its_subject(encoder):
    texts = ["a car on the road", "sheep in garden", "a car wash", "a hot dog"]
    assert [bool(each.calibration.subject) for each in encoder.encode_text(texts)] == [
        True,
        True,
        False,
        False,
    ]
