"""The pictures and the sound of clips and thumbnails, against ffmpeg's."""

import io

import av
import numpy as np
import pytest
from PIL import Image

from rvit_deploy.video import write_clip, write_thumbnail
from tests.video.clips import mean_error, numbered, read, texture, write
from tests.video.test_clocks import tone_of


def clip_and_thumbnail(video, seconds):
    write_clip(video, seconds, seconds + 0.2, clip := io.BytesIO())
    write_thumbnail(video, seconds, picture := io.BytesIO(), longest_side=999)
    with av.open(io.BytesIO(clip.getvalue())) as container:
        frames = [each.to_ndarray(format="rgb24") for each in container.decode(video=0)]
    return [*frames, np.asarray(Image.open(picture))]


def test_interlaced_video_is_not_combed(tmp_path):
    fields = [np.roll(texture(96, 64, blur=8), 4 * step, axis=1) for step in range(40)]
    woven = [
        np.where(np.arange(64)[:, None, None] % 2, *pair)
        for pair in zip(fields[1::2], fields[::2], strict=True)
    ]
    video = write(tmp_path / "a.ts", woven, options={"x264-params": "tff=1", "crf": "12"})

    def combing(picture):
        return mean_error(picture[1:], picture[:-1]) / mean_error(picture[2:], picture[:-2])

    assert combing(woven[10]) > 1.5
    assert max(map(combing, clip_and_thumbnail(video, 0.4))) < 1


@pytest.mark.parametrize("matrix", [(0, 1, -1, 0), (0, 1, 1, 0), (-1, 0, 0, 1), (0, -1, 1, 0)])
@pytest.mark.parametrize("transfer", [1, 16])
def test_they_show_what_the_model_saw(tmp_path, matrix, transfer):
    frames = [texture(96, 64, blur=32)] * 5
    video = write(tmp_path / "a.mp4", frames, matrix=matrix, color_trc=transfer, color_primaries=9)
    for picture in clip_and_thumbnail(video, 0):
        assert picture.shape == ((96, 64, 3) if matrix[1] else (64, 96, 3))
        assert mean_error(Image.fromarray(picture).resize((64, 64)), read(video).pixels[0]) < 6


@pytest.mark.parametrize("others", [1, 0])
def test_a_sound_track_with_no_decoder_is_passed_over(ffmpeg, tmp_path, caplog, others):
    sources = ["-i", write(tmp_path / "a.mp4", numbered(25)), "-f", "lavfi", "-i", "sine=500:d=1"]
    tracks = ["-map", 0, *["-map", 1] * (1 + others), "-c:v", "copy", "-c:a", "aac", "-c:a:0", "ac3"]
    ffmpeg(*sources, *tracks, "-ac:a:0", 4, video := tmp_path / "a.mov")
    video.write_bytes(video.read_bytes().replace(b"ac-3", b"apac").replace(b"dac3", b"dapa"))
    write_clip(video, 0, 1, clip := io.BytesIO())
    assert ("no decoder for its sound" in caplog.text) == (not others)
    if others:
        assert tone_of(io.BytesIO(clip.getvalue())) == pytest.approx(500, abs=2)
