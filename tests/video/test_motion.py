import itertools

import numpy as np
import pytest

from rvit_deploy import Encoder
from rvit_deploy.errors import OptionError, VideoError
from rvit_deploy.video import Sampler, Shape, VideoOptions, plan_layout
from rvit_deploy.video.decode.sampling import Prepared
from rvit_deploy.video.picture.motion import patch_motions
from tests.video.clips import read, texture, write
from tests.video.test_geometry import GRID, assert_keeps_the_square, moving_square

VECTOR = [("w", "u1"), ("h", "u1"), ("dst_x", "i2"), ("dst_y", "i2")]
VECTOR += [("motion_x", "i4"), ("motion_y", "i4"), ("motion_scale", "u2")]


def patch_motion(vectors, layout, grid):
    return patch_motions([vectors], layout, grid)[0]


def test_blocks_become_pixels_moved_and_a_block_with_no_vector_moved_most():
    blocks = [
        (16, 16, 8, 8, 8, -4, 4),
        (16, 16, 8, 8, 0, 0, 4),  # the same block, predicted from the other side
        (16, 8, 24, 4, 16, 0, 4),
        (16, 8, 24, 12, 0, 0, 4),
        (16, 16, 8, 24, 0, 0, 4),
        (16, 16, 8, 40, 400, 0, 4),  # in the coded margin
    ]
    layout = plan_layout(Shape(32, 32), size=32, fit="crop")
    assert patch_motion(np.array(blocks, VECTOR), layout, 2).tolist() == [[3, 2], [0, 4]]


@pytest.mark.parametrize(("width", "height"), [(96, 64), (85, 57), (89, 50)])
def test_the_map_is_the_mean_of_a_picture_painted_block_by_block(width, height):
    random, blocks = np.random.default_rng(width), []
    for left, top in itertools.product(range(0, 112, 16), range(0, 80, 16)):
        for w, h in random.choice([8, 16], (random.integers(3), 2)):  # none is intra, two is both sides
            for x, y in itertools.product(range(left, left + 16, w), range(top, top + 16, h)):
                blocks.append((w, h, x + w // 2, y + h // 2, *random.integers(-40, 40, 2), 4))
    painted = np.full((80, 112), -1.0)
    for w, h, x, y, dx, dy, scale in blocks:
        block = painted[y - h // 2 : y + h // 2, x - w // 2 : x + w // 2]
        np.maximum(block, (abs(dx) + abs(dy)) / scale, out=block)
    painted = painted[:height, :width]
    painted[painted < 0] = painted.max()
    shape = Shape(width, height)
    for x, y in ((0, 0), (21, 7), (width - 40, height - 40)):
        layout = plan_layout(shape, size=40, fit="stretch", view=shape.view_of((x, y, 40, 40)))
        expected = painted[y : y + 40, x : x + 40].reshape(4, 10, 4, 10).mean(axis=(1, 3))
        np.testing.assert_allclose(patch_motion(np.array(blocks, VECTOR), layout, 4), expected, rtol=1e-5)


def test_a_pan_measures_its_speed(tmp_path):
    frames = [texture(256, 128)[:, 3 * n : 3 * n + 128] for n in range(12)]
    path = write(tmp_path / "a.mp4", frames, options={"bf": "0", "refs": "1"})
    # Three stored pixels a frame, in a square of half the size.
    assert np.median(read(path, grid=GRID).motion[1]) == pytest.approx(1.5, abs=0.1)


def test_something_new_that_does_not_move_counts_as_changed(tmp_path):
    frames = [texture(128, 128).copy() for _ in range(6)]
    for number, frame in enumerate(frames):
        frame[32:48, 80:96] = 255 * (number % 2)
    motion = read(write(tmp_path / "a.mp4", frames, options={"bf": "0", "refs": "1"}), grid=GRID).motion[0]
    assert np.unravel_index(motion.argmax(), motion.shape) == (2, 5)


def test_the_window_is_eleven_frames_and_shrinks_at_the_ends():
    sampler, means = Sampler(VideoOptions(fps=1), size=1, motion_grid=1, tick_seconds=0), []
    for number in range(30):
        sampler.show(Prepared(motion=np.full((1, 1), number**2, np.float32), pixels=np.zeros((1, 1, 3))))
        sampler.sample_until(number + 1)
        means += [sample.motion.item() for sample in sampler.take_ready(ended=number == 29)]
    squares = np.arange(30) ** 2
    assert means == pytest.approx([squares[max(0, n - 5) : n + 6].mean() for n in range(30)])


@pytest.mark.parametrize("name", ["hevc.mp4", "vp8.webm", "vp9.webm", "av1.mkv", "prores.mov", "anim.gif"])
def test_a_codec_without_vectors_keeps_by_change_and_says_so(kinds, residual_bundle, name):
    with Encoder(residual_bundle, backend="cpu", threads=1) as encoder:
        metadata = encoder.encode(kinds / name, keep="motion").metadata
    assert metadata["settings"]["keep"] == "change"
    assert any("no motion vectors" in warning for warning in metadata["warnings"])


def test_nvdec_without_a_gpu_fails_clearly(kinds):
    from av import Codec, FFmpegError
    from av.codec.hwaccel import HWAccel

    try:
        HWAccel("cuda", allow_software_fallback=False).create(Codec("h264", "r"))
    except (FFmpegError, NotImplementedError, ValueError):
        with pytest.raises(VideoError, match=r"h264.mp4: .*NVDEC.* Use decoder 'software'"):
            read(kinds / "h264.mp4", decoder="nvdec")
    else:
        video = read(kinds / "h264.mp4", decoder="nvdec", fps=25, grid=GRID)
        assert (video.numbers, video.has_motion) == (list(range(50)), False)


def test_frames_give_the_same_maps_together_as_apart():
    random, layout = np.random.default_rng(0), plan_layout(Shape(96, 64), size=40, fit="crop")
    frames = [np.zeros(count, VECTOR) for count in (1, 50, 7)]
    for vectors in frames:
        for field in ("dst_x", "dst_y"):
            vectors[field] = 16 * random.integers(6, size=len(vectors)) + 8
        vectors["motion_x"], vectors["motion_scale"] = random.integers(-99, 99, len(vectors)), 4
    assert np.array_equal(
        patch_motions(frames, layout, 4), [patch_motion(each, layout, 4) for each in frames]
    )


def test_nvdec_and_mvextractor_exclude_each_other(kinds):
    with pytest.raises(OptionError, match="nvdec"):
        read(kinds / "h264.mp4", decoder="nvdec", motion_reader="mvextractor")


class TestMvExtractor:
    @pytest.fixture(autouse=True)
    def _installed(self):
        pytest.importorskip("mvextractor", reason="needs the mvextractor extra")

    @pytest.mark.parametrize("name", ["h264.mp4", "h264.mkv", "h264.ts", "mpeg4.avi"])
    def test_it_gives_the_maps_of_the_default_reader(self, tmp_path, name):
        path = write(tmp_path / name, moving_square()[0], options={"bf": "0"}, matrix=(0, 1, -1, 0))
        for start in (0, 0.5):
            ours = read(path, grid=GRID, start=start)
            theirs = read(path, grid=GRID, start=start, motion_reader="mvextractor")
            assert np.max(ours.motion) > 0
            assert np.array_equal(ours.motion, theirs.motion)
            assert theirs.warnings == []

    def test_with_b_frames_it_finds_the_square_and_warns(self, tmp_path):
        path = write(tmp_path / "a.mp4", moving_square()[0])
        assert_keeps_the_square(path, motion_reader="mvextractor")
        assert "vary a little" in read(path, grid=GRID, motion_reader="mvextractor").warnings[0]

    def test_sound_before_the_video_costs_only_the_last_vectors(self, kinds, tmp_path, ffmpeg):
        sound = ["-f", "lavfi", "-i", "sine=d=2", "-i", kinds / "h264.mp4", "-map", 0, "-map", 1]
        ffmpeg(*sound, "-c:v", "copy", tmp_path / "a.mp4")
        video = read(tmp_path / "a.mp4", fps=25, grid=GRID, motion_reader="mvextractor")
        assert video.numbers == list(range(50))
        assert "last few frames" in video.warnings[-1]

    def test_it_refuses_what_it_cannot_read(self, kinds):
        with pytest.raises(VideoError, match=r"not mpeg2video. Use motion_reader 'pyav'"):
            read(kinds / "mpeg2.ts", grid=GRID, motion_reader="mvextractor")
        with (kinds / "h264.mp4").open("rb") as file, pytest.raises(VideoError, match="only local files"):
            read(file, grid=GRID, motion_reader="mvextractor")
