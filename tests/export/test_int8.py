from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

from rvit_deploy import Encoder, OptionError, VideoError
from rvit_deploy.bundle import Bundle
from rvit_deploy.export import quantisation
from rvit_deploy.export.calibration import calibration_pictures
from rvit_deploy.export.quantisation import quantise
from rvit_deploy.model.backbone import describe
from rvit_deploy.utils import SAMPLE_VIDEO
from tests import tiny

SIDE = tiny.VISION.image_size
MANIFEST = describe(tiny.backbone("cached", text=False))


@pytest.fixture(scope="module", params=["residual", "cached"])
def int8_bundle(request, export_once):
    def write(path):
        tiny.export(tiny.backbone(request.param, text=False), path, precisions=["int8"])

    return export_once(f"int8-{request.param}", write)


def encode(bundle, frames, **options):
    with Encoder(bundle, backend="cpu", threads=1, **options) as encoder:
        return encoder.encode_frames(frames, keep="change")


def test_int8_is_near_fp32_and_is_not_fp32(int8_bundle):
    frames = [
        *tiny.changing_frames(9),
        *(np.full((SIDE, SIDE, 3), level, np.uint8) for level in (0, 255, 0, 255)),
    ]
    rounded, exact = (encode(int8_bundle, frames, precision=precision) for precision in ("int8", "fp32"))
    assert 0.995 < tiny.cosines(rounded.features, exact.features).min() < 0.999999
    assert rounded.metadata["settings"]["precision"] == "int8"
    sizes = {name: entry.size_bytes for name, entry in Bundle(int8_bundle).manifest.files.items()}
    assert sizes["image.int8.safetensors"] < 0.8 * sizes["image.fp32.safetensors"]


def test_a_frame_does_not_depend_on_its_batch(int8_bundle):
    frames = tiny.changing_frames(12)
    alone, together = (encode(int8_bundle, frames, precision="int8", batch_size=size) for size in (1, 12))
    np.testing.assert_allclose(alone.features, together.features, atol=1e-6)


def test_evening_out_the_channels_changes_nothing_in_float():
    vit, pictures = tiny.backbone("residual", text=False).vision, calibration_pictures(None, MANIFEST)
    vit.blocks[0].norm2.weight[:3] = torch.tensor([0, 60, -20])
    pixels = torch.tensor(np.stack(tiny.changing_frames(3)))
    before = vit(pixels)
    torch.testing.assert_close(quantise(vit, pictures, 10).vit(pixels), before, atol=1e-5, rtol=0)
    assert torch.equal(vit(pixels), before)


def test_a_layer_that_rounding_would_spoil_stays_in_float():
    vit, pictures = tiny.backbone("cached", text=False).vision, calibration_pictures(None, MANIFEST)
    sound = quantise(vit, pictures, 10)
    assert sound.sensitive == ()
    assert {"blocks.0.up", "blocks.0.down"} <= set(sound.layers)
    vit.blocks[1].up.bias[0] = 3000  # one huge activation, which nothing reads
    vit.blocks[1].down.weight[:, 0] = 0
    assert quantise(vit, pictures, 10).sensitive == ("blocks.1.down",)


def test_no_sum_of_two_products_overflows_16_bits():
    """x86 without VNNI adds the products of neighbouring inputs, of up to 255 each, in an int16."""
    vit, pictures = tiny.backbone("cached", text=False).vision, calibration_pictures(None, MANIFEST)
    for layer in quantise(vit, pictures, 10).layers.values():
        weights = layer.weight.numpy().astype(int)
        for part in (weights.clip(min=0), weights.clip(max=0)):
            assert 255 * abs(part[::2] + part[1::2]).max() <= 32767
        assert abs(weights).max() > 100


def test_the_first_mlp_stays_in_float_if_black_frames_need_it():
    vit, pictures = tiny.backbone("cached", text=False).vision, calibration_pictures(None, MANIFEST)
    with mock.patch.object(quantisation, "_MOST_ERROR_IN_THE_DARK", 1e-9):
        careful = quantise(vit, pictures, 10)
    assert careful.sensitive == ("blocks.0.up", "blocks.0.down")
    assert not set(careful.sensitive) & set(careful.layers)


def test_calibration_takes_a_folder_of_videos_and_pictures(tmp_path):
    (tmp_path / "clip.mp4").symlink_to(SAMPLE_VIDEO)
    Image.new("RGB", (90, 90), (0, 200, 0)).save(tmp_path / "green.PNG")
    pictures = calibration_pictures(tmp_path, MANIFEST)
    assert pictures.shape == (19, SIDE, SIDE, 3)
    assert len(np.unique(pictures, axis=0)) == 19
    assert abs(pictures[-3].mean((0, 1)) - (0, 200, 0)).max() < 2


@pytest.mark.parametrize(("precision", "error"), [("fp16", OptionError), ("int8", VideoError)])
def test_bad_calibration_fails_before_any_work(tmp_path, precision, error):
    with pytest.raises(error):
        tiny.export(
            tiny.backbone("cached", text=False),
            tmp_path / "out",
            precisions=[precision],
            calibration=tmp_path / "absent",
        )
    assert not list(tmp_path.iterdir())
