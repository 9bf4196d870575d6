"""HLS segments that are made apart, played one after another by ffmpeg."""

import io
from itertools import pairwise

import av
import numpy as np
import pytest

from rvit_deploy.video import suits_browsers, write_segment
from tests.video.clips import number_of, numbered, write


def joined(video, edges):
    with (path := video.with_name("joined.ts")).open("wb") as file:
        for start, end in pairwise(edges):
            write_segment(video, start, end, segment := io.BytesIO(), longest_side=64)
            file.write(segment.getvalue())
    return path


def pictures(path):
    with av.open(path) as container:
        frames = list(container.decode(video=0))
    return [each.time for each in frames], [
        number_of(each.reformat(64, 64, "rgb24").to_ndarray()) for each in frames
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "sound", "rate"), [("a.ts", "ac3", 48_000), ("a.mkv", "aac", 44_100), ("a.mp4", "aac", 16_000)]
)
def test_segments_play_on_with_no_gap_repeat_or_click(ffmpeg, tmp_path, name, sound, rate):
    silent, video = write(tmp_path / "silent.mp4", numbered(200)), tmp_path / name
    ffmpeg("-i", silent, "-f", "lavfi", "-i", f"sine=997:d=6:r={rate}", "-c:v", "copy", "-c:a", sound, video)
    path = joined(video, [0, 1.5, 3.01, 4, 5.3, 7, 8])
    times, numbers = pictures(path)
    assert numbers == list(range(200))
    assert times == pytest.approx(np.arange(200) / 25, abs=1e-3)
    with av.open(path) as container:
        blocks = [each.pts for each in container.demux(audio=0) if each.size]
    assert blocks == list(range(0, 8 * 90_000, 1920))
    samples = np.frombuffer(ffmpeg("-i", path, "-f", "f32le", "-"), np.float32)
    tone, phase = samples[24_000:276_000], np.arange(252_000) * 2 * np.pi * 997 / 48_000
    waves = np.stack([np.sin(phase), np.cos(phase)], axis=1)
    fitted = waves @ np.linalg.lstsq(waves, tone)[0]
    assert abs(tone - fitted).max() < 0.1 * fitted.max()
    assert abs(samples[-48_000:]).max() < 1e-3


def test_a_held_picture_fills_its_segments(tmp_path):
    video = write(tmp_path / "a.mkv", numbered(4), times=[0, 0.04, 5, 5.04])
    times, numbers = pictures(joined(video, [0, 2, 4, 6]))
    assert max(np.diff(times)) <= 0.5
    assert {number for time, number in zip(times, numbers, strict=True) if 0.04 <= time < 5} == {1}


@pytest.mark.parametrize(("sound", "suits"), [("aac", True), ("ac3", False), ("alac", False)])
def test_sound_that_a_browser_would_leave_out_needs_converting(kinds, ffmpeg, tmp_path, sound, suits):
    both = ["-i", kinds / "h264.mp4", "-f", "lavfi", "-i", "sine=d=1"]
    ffmpeg(*both, "-c:v", "copy", "-c:a", sound, tmp_path / "a.mp4")
    assert suits_browsers(tmp_path / "a.mp4", None) is suits
