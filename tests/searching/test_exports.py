import csv
import io
import json
import subprocess
import unicodedata
from fractions import Fraction
from pathlib import Path

import numpy as np
import opentimelineio as otio
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from rvit_deploy import Moment, VideoError
from rvit_deploy.library import Footage
from rvit_deploy.searching import as_csv, as_otio, as_vtt, cut_clip
from rvit_deploy.searching.exports import _slug
from rvit_deploy.searching.timecodes import Timebase
from rvit_deploy.video import write_clip, write_thumbnail

# Each frame's brightness is its number, and the sound is silent but for a tone from 4.0 to 4.5 s.
PICTURES = "color=s=64x48:r={rate}:d=7,geq=lum='16+mod(N*8,216)':cb=128:cr=128"
SOUND = "aevalsrc='between(t,4,4.5)*sin(2*PI*440*t)/2':d=7:s=44100"


def levels(ffmpeg, path):
    grey = ffmpeg(
        "-i", path, "-fps_mode", "passthrough", "-s", "2x2", "-pix_fmt", "gray", "-f", "rawvideo", "-"
    )
    return np.frombuffer(grey, np.uint8)[::4].astype(int)


def probe(path):
    command = ["ffprobe", "-v", "error", "-show_streams", "-of", "json", path]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["streams"]


@pytest.mark.parametrize(
    ("name", "rate", "sound", "start", "end", "frames"),
    [
        ("a.mp4", "25", "aac", 3.2, 5, (80, 125)),
        ("a.mkv", "30", "flac", 11 / 3, 14 / 3, (110, 140)),
        ("a.mov", "30000/1001", "pcm_s16le", 3.5, 5, (104, 150)),
        ("a.ts", "25", "mp2", 3.2, 5, (80, 125)),
    ],
)
def test_a_clip_has_exactly_its_frames_and_their_sound(
    ffmpeg, tmp_path, name, rate, sound, start, end, frames
):
    video, clip = tmp_path / name, tmp_path / "clip.mp4"
    sources = ["-f", "lavfi", "-i", PICTURES.format(rate=rate), "-f", "lavfi", "-i", SOUND]
    ffmpeg(*sources, "-c:v", "libx264", "-pix_fmt", "yuv420p", "-g", 60, "-c:a", sound, video)
    with clip.open("wb") as file:
        write_clip(video, start, end, file)
    np.testing.assert_allclose(levels(ffmpeg, clip), levels(ffmpeg, video)[slice(*frames)], atol=3)
    assert [float(each["duration"]) for each in probe(clip)] == [pytest.approx(end - start, abs=0.002)] * 2
    write_thumbnail(video, start, picture := io.BytesIO(), longest_side=16)
    assert np.mean(Image.open(picture)) == pytest.approx(levels(ffmpeg, clip)[0], abs=3)
    loud = (
        np.flatnonzero(abs(np.frombuffer(ffmpeg("-i", clip, "-f", "f32le", "-"), np.float32)) > 0.2) / 48_000
    )
    assert (loud[0] + start, loud[-1] + start) == pytest.approx((4, 4.5), abs=0.004)


def test_clips_and_thumbnails_are_upright_and_in_the_right_colours(ffmpeg, tmp_path):
    ffmpeg("-f", "lavfi", "-i", "smptebars=s=160x90:r=5:d=2", "-pix_fmt", "yuv420p", tmp_path / "flat.mp4")
    data = bytearray((tmp_path / "flat.mp4").read_bytes())
    matrix = data.index(b"tkhd") + 44
    data[matrix : matrix + 20] = np.array([0, 1 << 16, 0, -1 << 16, 0], ">i4").tobytes()
    (video := tmp_path / "turned.mp4").write_bytes(data)

    def first_frame(path):
        return np.asarray(Image.open(io.BytesIO(ffmpeg("-i", path, "-frames", 1, "-f", "apng", "-"))), int)

    with (tmp_path / "clip.mp4").open("wb") as clip, (tmp_path / "a.jpg").open("wb") as picture:
        write_clip(video, 0, 9, clip)
        write_thumbnail(video, 1, picture, longest_side=999)
        with pytest.raises(VideoError, match="no frame at 2 s"):
            write_thumbnail(video, 2, picture, longest_side=999)
    for path in (clip.name, picture.name):
        assert first_frame(path).shape == (160, 90, 3)
        assert np.median(abs(first_frame(path) - first_frame(video)).max(-1)) < 5


def test_search_cuts_each_moment_under_a_harmless_name(cli, ffmpeg, residual_bundle, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = ["--bundle", residual_bundle, "--backend", "cpu"]
    video, cut = Path("=$(a) <b>.mp4"), ["--clips", "c", "--min-confidence", 0]
    ffmpeg("-f", "lavfi", "-i", "testsrc2=s=64x48:r=6:d=3", video)
    cli("index", video, "-o", "library", *flags)
    for source in (video, "library"):
        result = cli("search", source, "--query", "../@x\n" * 30, *cut, "--format", "csv", *flags)
        rows = list(csv.DictReader(io.StringIO(result.out)))
        assert (result.code, sorted(map(str, Path("c").iterdir()))) == (0, [row["clip"] for row in rows])
        assert rows[0]["clip"].startswith("c/01_x-x-x")
        assert len(levels(ffmpeg, rows[0]["clip"])) == round(
            6 * (float(rows[0]["end_seconds"]) - float(rows[0]["start_seconds"]))
        )
    video.unlink()
    result = cli("search", "library", "--query", "a", *cut, "--json", *flags)
    assert (result.code, json.loads(result.out)[0]["clip"], "no clip" in result.err) == (1, None, True)


@given(st.text() | st.sampled_from(["=1+1", " @a", "-2", "+b", '\t=c",d', "\r"]))
def test_text_stays_one_cell_and_no_formula(text):
    table = as_csv([{"query": text, "score": -0.5}], ["query", "score"])
    (row,) = csv.DictReader(io.StringIO(table, newline=""))
    assert row["query"] in (text, f"'{text}")
    assert not row["query"].lstrip().startswith(("=", "+", "-", "@"))
    assert row["score"] == "-0.5"


@given(st.text())
def test_a_clips_name_has_only_letters_and_digits(text):
    assert all(each == "-" or unicodedata.category(each)[0] in "LNM" for each in _slug(text))
    assert len(_slug(text).encode()) <= 60


def test_ffmpeg_reads_the_cues_as_they_were_meant(ffmpeg, tmp_path):
    query = "a --> <b>R&D</b>\n\n00:00.000 --> 00:01.000"
    hits = [(query, Moment("a.mp4", 3599.9996, 3725.5, 0.2)), ("cat", Moment("a.mp4", 1 / 3, 2, 0.1))]
    (tmp_path / "a.vtt").write_text(as_vtt(hits))
    assert ffmpeg("-i", tmp_path / "a.vtt", "-c:s", "text", "-f", "srt", "-").decode().split("\n\n")[:2] == [
        "1\n00:00:00,333 --> 00:00:02,000\ncat",
        f"2\n01:00:00,000 --> 01:02:05,500\n{' '.join(query.split())}",
    ]


@pytest.mark.parametrize(("first", "after"), [(46, 97), (50, 100), (43, 93)])
def test_a_clip_begins_and_ends_at_the_very_frames_of_its_cuts(ffmpeg, tmp_path, first, after):
    """At 3 rows a second, each of these shots has the rows from 2 s to 4 s. Its brightness drifts."""
    video, shot = tmp_path / "a.mp4", f"between(N,{first},{after - 1})"
    ffmpeg("-f", "lavfi", "-i", f"color=s=64x48:r=25:d=6,geq=lum='30+N/2+100*{shot}':cb=128:cr=128", video)

    def cut(start, end):
        clip = cut_clip(1, "a", Moment(str(video), start, end, 0), Footage(video, None, 0, 3), tmp_path, 1)
        return levels(ffmpeg, clip)

    np.testing.assert_allclose(cut(2, 4), levels(ffmpeg, video)[first:after], atol=3)
    assert len(cut(5, 6)) == 25


@pytest.mark.parametrize("text", ["Café Zürich ビデオ", "हिन्दी गाना", "ภาษาไทย", "cà phê sữa"])
def test_a_clips_name_keeps_accents_and_vowel_signs(text):
    assert _slug(unicodedata.normalize("NFD", text)) == text.replace(" ", "-")


def test_a_weak_hit_gets_no_clip_unless_it_is_asked_for(cli, ffmpeg, residual_bundle, tmp_path):
    ffmpeg("-f", "lavfi", "-i", "testsrc2=s=64x48:r=6:d=2", tmp_path / "a.mp4")
    queries = [
        word for text in ("a cat", "the dog runs", "sea", "two red cars") for word in ("--query", text)
    ]
    search = ["search", tmp_path / "a.mp4", *queries, "--bundle", residual_bundle, "--json", "--top", 1]
    result = cli(*search, "--clips", tmp_path / "c")
    hits = json.loads(result.out)
    assert any(hit["confidence"] < 0.5 for hit in hits)
    assert [hit["clip"] is None for hit in hits] == [hit["confidence"] < 0.5 for hit in hits]
    assert (result.code, "--min-confidence 0" in result.err) == (0, True)


@pytest.mark.parametrize(
    ("name", "rate", "timecode"),
    [
        ("a b#%.mov", "30000/1001", "00:59:58;10"),
        ("a.mp4", "25", "10:00:00:00"),
        ("a.mkv", "24000/1001", None),
        ("a.mxf", "25", "01:02:03:04"),
    ],
)
def test_a_timeline_has_each_hits_frames_at_the_sources_timecode(ffmpeg, tmp_path, name, rate, timecode):
    video, spans = tmp_path / name, [(0.52, 2.02), (11 / 3, 6)]
    ffmpeg("-f", "lavfi", "-i", PICTURES.format(rate=rate), *["-timecode", timecode] * bool(timecode), video)
    hits = [('<a "b">', Moment(str(video), *span, 0.2), Footage(video, None, 0, 3)) for span in spans]
    timeline = otio.adapters.read_from_string(as_otio([*hits, ("b", Moment("\udcff", 0, 1, 0), None)]))
    *clips, offline = timeline.find_clips()
    origin = otio.opentime.from_timecode(timecode or "00:00:00:00", float(Fraction(rate)))
    for clip, span in zip(clips, spans, strict=True):
        with (tmp_path / "clip.mp4").open("wb") as file:
            write_clip(video, *span, file)
        ends = clip.source_range.start_time, clip.source_range.end_time_inclusive()
        first, last = (round((each - origin).value) for each in ends)
        np.testing.assert_allclose(levels(ffmpeg, video)[first : last + 1], levels(ffmpeg, file.name), atol=3)
        assert (clip.available_range().start_time, ends[0].rate) == (origin, pytest.approx(origin.rate))
        assert (clip.media_reference.target_url, clip.markers[0].name) == (video.as_uri(), '<a "b">')
    assert offline.media_reference.is_missing_reference


@given(
    st.integers(0, 2_000_000),
    st.sampled_from([(25, 1, 0), (24000, 1001, 0), (30000, 1001, 1), (60000, 1001, 1)]),
)
def test_timecodes_are_opentimelineios(frame, kind):
    rate, drops = Fraction(*kind[:2]), bool(kind[2])
    time = otio.opentime.RationalTime(frame, float(rate))
    assert Timebase(rate, 0, drops).timecode(frame) == otio.opentime.to_timecode(time, float(rate), drops)


def test_the_table_and_the_timeline_of_a_search_agree(cli, ffmpeg, residual_bundle, tmp_path):
    ffmpeg("-f", "lavfi", "-i", "testsrc2=s=64x48:r=25:d=2", "-timecode", "10:00:00:00", tmp_path / "a.mov")
    search = ["search", tmp_path / "a.mov", "--query", "a cat", "--bundle", residual_bundle, "--format"]
    rows = list(csv.DictReader(io.StringIO(cli(*search, "csv").out)))
    spans = [
        clip.source_range for clip in otio.adapters.read_from_string(cli(*search, "otio").out).find_clips()
    ]
    assert [(row["start_timecode"], row["end_timecode"]) for row in rows] == [
        (span.start_time.to_timecode(), span.end_time_exclusive().to_timecode()) for span in spans
    ]
    assert rows[0]["start_timecode"].startswith("10:00:0")
