"""What NVDEC asks of PyAV and of the backend's GPU, with software decoding standing in for the hardware."""

import threading
from contextlib import contextmanager
from types import SimpleNamespace

import av
import numpy as np
import pytest
from av.codec import hwaccel

from rvit_deploy import Encoder
from rvit_deploy.backends import NoGpuError, open_backend
from rvit_deploy.bundle import Bundle
from rvit_deploy.errors import VideoError
from rvit_deploy.runtime import pipeline
from rvit_deploy.video import Decoded, Decoder, Sampler, Shape, VideoOptions
from rvit_deploy.video.source import streams
from tests.video.clips import numbered, read, texture, write


@pytest.fixture
def gpu(monkeypatch):
    """Records each HWAccel, and the GPU that is current whenever a file is opened or a frame is decoded."""
    seen, local = SimpleNamespace(hardware=[], current=set()), threading.local()

    @contextmanager
    def use_gpu(device):
        local.device = device
        yield
        local.device = None

    def open_in_software(in_context, real=streams._nvdec):
        seen.hardware.append(real(in_context).real)
        seen.current.add(getattr(local, "device", None))

    def describe(decoder, frame, real=Decoder._describe):
        seen.current.add(getattr(local, "device", None))
        return real(decoder, frame)

    def without_a_device(*arguments, real=hwaccel.HWAccel, **options):
        return SimpleNamespace(real=real(*arguments, **options), create=lambda codec: None)

    monkeypatch.setattr(pipeline, "find_gpu", lambda device: f"GPU {device}")
    monkeypatch.setattr(pipeline, "use_gpu", use_gpu)
    monkeypatch.setattr(streams, "HWAccel", without_a_device)
    monkeypatch.setattr(streams, "_nvdec", open_in_software)
    monkeypatch.setattr(Decoder, "_describe", describe)
    return seen


@pytest.mark.skipif("cuda" not in hwaccel.hwdevices_available(), reason="needs a PyAV with NVDEC")
@pytest.mark.parametrize("live", [False, True])
def test_it_decodes_in_the_context_of_the_encoders_device(kinds, cached_bundle, gpu, monkeypatch, live):
    cpu = open_backend(Bundle(cached_bundle), backend="cpu", precision=None, batch_size=None, threads=1)
    monkeypatch.setattr("rvit_deploy.encoder.open_backend", lambda *_, **__: cpu)
    with Encoder(cached_bundle, device=1, threads=1) as encoder:
        parts = list(encoder.stream(kinds / "h264.mp4", decoder="nvdec", live=live, end=0.5))
        assert gpu.current == {"GPU 1"}
        software = encoder.encode(kinds / "h264.mp4", end=0.5)
    np.testing.assert_allclose(parts[0].features[0], software.features[0], atol=1e-5)
    (hardware,) = gpu.hardware
    assert hardware.options == {"primary_ctx": "0", "current_ctx": "1"}
    assert hardware.is_hw_owned
    assert not hardware.allow_software_fallback


def test_without_a_gpu_each_video_fails_with_the_cause(kinds, cached_bundle, monkeypatch):
    def find_none(device):
        raise NoGpuError("There is no NVIDIA driver.")

    monkeypatch.setattr(pipeline, "find_gpu", find_none)
    with Encoder(cached_bundle, backend="cpu", threads=1) as encoder, pytest.raises(VideoError) as error:
        encoder.encode(kinds / "h264.mp4", decoder="nvdec")
    assert str(error.value).endswith("GPU. There is no NVIDIA driver. Use decoder 'software'.")


@pytest.mark.parametrize(("planar", "packed"), [("yuv420p", "nv12"), ("yuv420p10le", "p010le")])
@pytest.mark.parametrize("levels", ["tv", "pc"])
def test_its_frames_give_the_pixels_of_software_decoding(tmp_path, planar, packed, levels):
    frame = av.VideoFrame.from_ndarray(texture(96, 64), "rgb24").reformat(format=planar)
    pixels = []
    for each in (frame, frame.reformat(format=packed)):
        each.color_range = 2 if levels == "pc" else 1
        sampler = Sampler(VideoOptions(), 32, None, 0)
        sampler.show(Decoded(each, Shape(96, 64), None))
        sampler.sample_until(0.1)
        pixels.append(next(sampler.take_ready()).pixels)
    assert np.array_equal(*pixels)


def test_av1_goes_to_the_decoder_with_a_hardware_path_and_stays_upright(tmp_path, monkeypatch):
    video, asked = write(tmp_path / "a.mp4", numbered(10), "av1.mkv", matrix=(0, 1, -1, 0)), []

    def create(codec, hwaccel):
        asked.append((codec.name, bool(codec.hardware_configs), hwaccel))
        return av.CodecContext.create("libdav1d", "r")

    hardware = hwaccel.HWAccel("cuda", allow_software_fallback=False)
    monkeypatch.setattr(streams, "_nvdec", lambda in_context: hardware)
    monkeypatch.setattr(streams, "CodecContext", SimpleNamespace(create=create))
    assert np.array_equal(read(video, decoder="nvdec", fps=25).pixels, read(video, fps=25).pixels)
    assert asked == [("av1", True, hardware)]
