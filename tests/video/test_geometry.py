"""Pictures and motion maps under every rotation, mirror, pixel aspect, fit and region."""

from fractions import Fraction
from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from rvit_deploy.errors import VideoError
from rvit_deploy.schedules import Planner
from rvit_deploy.video import fit_picture
from rvit_deploy.video.options import FITS
from tests.video.clips import SIZE, mean_error, numbered, read, texture, write

# The a, b, c and d of a display matrix, and what a player does with it.
TURNS = {
    "upright": ((1, 0, 0, 1), lambda a: a),
    "clockwise": ((0, 1, -1, 0), lambda a: np.rot90(a, -1)),
    "upside_down": ((-1, 0, 0, -1), lambda a: np.rot90(a, 2)),
    "anticlockwise": ((0, -1, 1, 0), np.rot90),
    "mirrored": ((-1, 0, 0, 1), np.fliplr),
    "flipped": ((1, 0, 0, -1), np.flipud),
    "transposed": ((0, 1, 1, 0), lambda a: a.swapaxes(0, 1)),
    "transversed": ((0, -1, -1, 0), lambda a: np.rot90(a, 2).swapaxes(0, 1)),
}
GRID = 8


def shown(stored, turn="upright", aspect=1):
    height, width = stored.shape[:2]
    wide = Image.fromarray(stored).resize((round(width * aspect), height), Image.Resampling.BICUBIC)
    return np.ascontiguousarray(TURNS[turn][1](np.asarray(wide)))


def fitted(picture, fit, region=None, size=SIZE):
    image = Image.fromarray(picture)
    if region:
        x, y, width, height = region
        image = image.crop((x, y, x + width, y + height))
    if fit == "crop":
        sides = [size * side // min(image.size) for side in image.size]
    else:
        sides = [
            size if fit == "stretch" else max(1, round(size * side / max(image.size))) for side in image.size
        ]
    square = Image.new(image.mode, (size, size))
    square.paste(image.resize(sides, Image.Resampling.BICUBIC), [round((size - side) / 2) for side in sides])
    return np.asarray(square)


@pytest.mark.parametrize("turn", TURNS)
def test_the_turns_are_those_of_the_ffmpeg_program(tmp_path, ffmpeg, turn):
    stored = texture(SIZE, SIZE, blur=12)
    path = write(tmp_path / "a.mp4", [stored], matrix=TURNS[turn][0])
    theirs = np.frombuffer(ffmpeg("-i", path, "-pix_fmt", "rgb24", "-f", "rawvideo", "-"), np.uint8)
    assert mean_error(theirs, shown(stored, turn).ravel()) < 8
    assert mean_error(theirs, read(path).pixels.ravel()) < 3


@pytest.mark.parametrize("turn", TURNS)
@pytest.mark.parametrize("aspect", [Fraction(1), Fraction(2), Fraction(2, 3)])
def test_pictures_are_fitted_as_displayed(tmp_path, turn, aspect):
    stored = texture(192, 112, blur=24)
    path = write(tmp_path / "a.mp4", [stored], matrix=TURNS[turn][0], sample_aspect_ratio=aspect)
    displayed = shown(stored, turn, aspect)
    for fit in FITS:
        for region in (None, (30, 10, 60, 96)):
            video = read(path, fit=fit, region=region)
            assert mean_error(video.pixels[0], fitted(displayed, fit, region)) < 6, (fit, region)
    assert (video.details["displayed_height"], video.details["displayed_width"]) == displayed.shape[:2]


@cache
def moving_square():
    """A square that slides right, off every axis of symmetry, and where it is in frame 10 and in 5 to 15."""
    frames, masks = [], np.zeros((21, 192, 256), np.uint8)
    for number, mask in enumerate(masks):
        place = np.s_[48:96, 56 + 2 * number : 104 + 2 * number]
        frames.append(texture(256, 192, blur=8).copy())
        frames[-1][place], mask[place] = texture(48, 48, seed=1), 255
    return frames, masks[10], masks[5:16].max(axis=0)


def patch_cover(mask, turn, aspect, fit, region):
    return fitted(shown(mask, turn, aspect), fit, region).reshape(GRID, 8, GRID, 8).mean(axis=(1, 3)) / 255


def assert_keeps_the_square(path, turn="upright", aspect=1, fit="crop", region=None, **options):
    _, now, swept = moving_square()
    video = read(path, fps=2.5, grid=GRID, fit=fit, region=region, **options)
    square, path_of_square = (patch_cover(mask, turn, aspect, fit, region).ravel() for mask in (now, swept))
    core, touched = np.flatnonzero(square >= 0.8 * square.max()), np.flatnonzero(path_of_square > 0.01)

    def kept(count):
        planner = Planner(grid=GRID, kept=count, p_encoder="residual", keep="motion")
        planner.plan("I", video.pixels[1])  # the same pixels on both sides, so that they break no tie
        return set(planner.plan("P", video.pixels[1], video.motion[1]).inputs["positions"])

    assert set(core) <= kept(len(touched)), fit
    assert kept(len(core)) <= set(touched), fit
    return video.motion


@pytest.mark.parametrize("turn", TURNS)
@pytest.mark.parametrize("aspect", [Fraction(1), Fraction(3, 2), Fraction(2, 3)])
@pytest.mark.parametrize("b_frames", ["0", "3"])
def test_motion_keeps_the_moving_square_on_every_run(tmp_path, turn, aspect, b_frames):
    encoding = {"matrix": TURNS[turn][0], "sample_aspect_ratio": aspect, "options": {"bf": b_frames}}
    path = write(tmp_path / "a.mp4", moving_square()[0], **encoding)
    height, width = shown(moving_square()[1], turn, aspect).shape
    for fit in FITS:
        maps = assert_keeps_the_square(path, turn, aspect, fit)
    assert np.array_equal(maps, assert_keeps_the_square(path, turn, aspect, fit, threads=4))
    assert_keeps_the_square(path, turn, aspect, "pad", region=(10, 20, width - 30, height - 30))


@pytest.mark.parametrize("name", ["mpeg1.mpg", "mpeg2.ts", "mpeg4.avi", "wmv2.wmv"])
def test_motion_keeps_the_moving_square_in_older_codecs(tmp_path, name):
    assert_keeps_the_square(write(tmp_path / name, moving_square()[0]))


def test_the_size_may_change_along_the_stream(tmp_path):
    parts = [write(tmp_path / f"{w}.h264", numbered(10, w, h)) for w, h in ((96, 64), (192, 128), (64, 96))]
    (tmp_path / "a.h264").write_bytes(b"".join(part.read_bytes() for part in parts))
    for fit in FITS:
        whole = read(tmp_path / "a.h264", fps=25, fit=fit, grid=GRID)
        assert np.array_equal(whole.pixels, np.concatenate([read(p, fps=25, fit=fit).pixels for p in parts]))
    # A region keeps its view.
    left = read(tmp_path / "a.h264", fps=25, region=(0, 0, 48, 64)).pixels
    assert np.array_equal(left[10:20], read(parts[1], fps=25, region=(0, 0, 96, 128)).pixels)


def test_a_pixel_aspect_in_the_container_overrides_the_codec(kinds, tmp_path, ffmpeg):
    ffmpeg("-i", kinds / "h264.mp4", "-c", "copy", "-aspect", "3", tmp_path / "a.mkv")
    assert read(tmp_path / "a.mkv").details["displayed_width"] == 3 * 64


def test_a_slant_is_warned_of(tmp_path):
    path = write(tmp_path / "a.mp4", numbered(1), matrix=(0.87, 0.5, -0.5, 0.87))
    assert "slant" in read(path).warnings[0]


def test_a_region_outside_the_picture_is_refused(kinds):
    with pytest.raises(VideoError, match=r"h264.mp4: The region 90,0,10,10 reaches outside the 96x64"):
        read(kinds / "h264.mp4", region=(90, 0, 10, 10))


@given(st.integers(1, 300), st.integers(1, 300), st.sampled_from(FITS))
def test_any_size_of_picture_fits(width, height, fit):
    picture = np.full((height, width, 3), (200, 30, 90), np.uint8)
    assert np.abs(fit_picture(picture, size=SIZE, fit=fit) - fitted(picture, fit).astype(int)).max() <= 1
