"""Clocks that restart or jump, holes in an AVI, and seeking in formats with no exact index."""

import io
import struct
from itertools import accumulate

import av
import numpy as np
import pytest
from PIL import Image

from rvit_deploy.video import Decoder, write_clip, write_thumbnail
from tests.video.clips import KINDS, RATE, number_of, numbered, read, write

FRAMES, TONES = 75, (300, 600, 900)


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    """Three recordings of 3 s, each with its own numbers and tone, on a clock that begins where asked."""
    folder, frames = tmp_path_factory.mktemp("parts"), numbered(3 * FRAMES)

    def part(number, suffix, clock):
        codec, _, options = KINDS["mpeg2.ts" if suffix == "mpg" else "h264.ts"]
        if not (path := folder / f"{number}-{clock}.{suffix}").exists():
            with av.open(str(path), "w") as container:
                video = container.add_stream(codec, RATE, options, width=96, height=64)
                sound = container.add_stream("mp2", 48_000, layout="mono")
                for at in range(FRAMES):
                    picture = av.VideoFrame.from_ndarray(frames[number * FRAMES + at], "rgb24")
                    wave = 9000 * np.sin(np.arange(1920) * 2 * np.pi * TONES[number] / 48_000)
                    samples = av.AudioFrame.from_ndarray(wave[None].astype(np.int16), "s16", "mono")
                    picture.pts, samples.sample_rate = round(clock * RATE) + at, 48_000
                    samples.pts = 1920 * picture.pts
                    container.mux([*video.encode(picture), *sound.encode(samples)])
                container.mux([*video.encode(), *sound.encode()])
        return path.read_bytes()

    return part


def tone_of(file):
    with av.open(file) as container:
        samples = np.concatenate([each.to_ndarray()[0] for each in container.decode(audio=0)])
    return np.argmax(abs(np.fft.rfft(samples, 48_000)))


@pytest.mark.parametrize("suffix", ["ts", pytest.param("mpg", marks=pytest.mark.slow)])
@pytest.mark.parametrize("clocks", [(1, 1, 1), (1, 7200, 7500), (200, 119, 1), (1, 3.6, 6)])
def test_joined_recordings_play_in_turn_with_their_own_sound(parts, tmp_path, suffix, clocks):
    (video := tmp_path / f"a.{suffix}").write_bytes(
        b"".join(parts(n, suffix, at) for n, at in enumerate(clocks))
    )
    whole = read(video, fps=RATE)
    assert whole.numbers == list(range(3 * FRAMES))
    assert (whole.details["bad_timestamps"], whole.details["missing_seconds"]) == (2, 0)
    for start in (7.2, 4.2, 6.04):
        first = round(start * RATE)
        assert read(video, fps=RATE, start=start, end=start + 0.2).numbers == list(range(first, first + 5))
        write_thumbnail(video, start, picture := io.BytesIO(), longest_side=96)
        assert number_of(np.asarray(Image.open(picture).resize((64, 64)))) == first
        write_clip(video, start, start + 1, clip := io.BytesIO(), preview_side=32)
        assert tone_of(io.BytesIO(clip.getvalue())) == pytest.approx(TONES[int(start // 3)], abs=25)


def test_a_short_outage_keeps_its_time(parts, tmp_path):
    (video := tmp_path / "a.ts").write_bytes(parts(0, "ts", 1) + parts(1, "ts", 21))
    assert read(video, fps=1).numbers == [0, 25, 50, *[74] * 17, 75, 100, 125]
    assert read(video, fps=1, start=19).numbers == [74, 75, 100, 125]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *[(each, None) for each in ("h264.ts", "h264.flv", "h264.avi", "raw.h264", "mpeg1.mpg", "mpeg2.ts")],
        *[(each, None) for each in ("mpeg4.avi", "wmv2.wmv", "mjpeg.avi")],
        *[("a.hevc", "hevc.mp4"), ("a.ts", "hevc.mp4"), ("a.mxf", "mpeg2.ts"), ("a.nut", "h264.ts")],
        *[("a.ivf", "vp8.webm"), ("a.ogg", "vp8.webm"), ("a.vob", "mpeg2.ts")],
    ],
)
def test_a_late_start_gives_the_same_rows_and_decodes_little(tmp_path, monkeypatch, name, kind):
    video = write(tmp_path / name, numbered(250), kind)
    whole, decoded = read(video, fps=RATE, size=16).pixels, []

    def describe(decoder, frame, real=Decoder._describe):
        decoded.append(frame.pts)
        return real(decoder, frame)

    monkeypatch.setattr(Decoder, "_describe", describe)
    for first in (240, *np.random.default_rng(0).integers(1, 245, 3)):
        decoded.clear()
        late = read(video, fps=RATE, size=16, start=first / RATE, end=(first + 4.5) / RATE, strict=True)
        assert np.array_equal(late.pixels, whole[first : first + 5])
        assert len(decoded) < 110


@pytest.mark.parametrize("hole", ["zeros", "cut", "two cuts", "no index"])
def test_rows_after_a_hole_in_an_avi_keep_their_times(tmp_path, hole):
    data = bytearray((video := write(tmp_path / "a.avi", numbered(150), "mjpeg.avi")).read_bytes())
    index = data.rindex(b"idx1")
    sizes = [size for *_, size in struct.iter_unpack("<4s3I", data[index + 8 :])]
    starts = list(accumulate((8 + size + size % 2 for size in sizes), initial=data.index(b"movi") + 4))
    if hole == "zeros":
        data[starts[40] : starts[60]] = bytes(starts[60] - starts[40])
    elif hole == "no index":
        del data[index:], data[starts[50] - 90 : starts[50] + 98]
    else:
        for frame in (70, 50) if hole == "two cuts" else (50,):
            del data[starts[frame] - 90 : starts[frame] + 98]
    video.write_bytes(data)
    rows = read(video, fps=RATE)
    assert "damaged" in rows.warnings[0]
    assert rows.details["missing_seconds"] >= (0.8 if hole == "zeros" else 0.04)
    if hole != "no index":
        assert rows.numbers[61:69] + rows.numbers[72:] == [*range(61, 69), *range(72, 150)]
        assert read(video, fps=RATE, start=5).numbers == list(range(125, 150))


def test_a_small_overlap_is_caught_up_with_so_that_a_seek_agrees(parts, tmp_path):
    (video := tmp_path / "a.ts").write_bytes(parts(0, "ts", 1) + parts(1, "ts", 3.84))
    assert read(video, fps=RATE, start=5).numbers == read(video, fps=RATE).numbers[125:] == [*range(129, 150)]
