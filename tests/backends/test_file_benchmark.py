"""A rehearsal of benchmarks/gpu_files.py."""

from benchmarks import gpu_files
from tests.backends.cuda.simulator import SimulatedDevice
from tests.backends.cuda.stand_ins import machine_with


def test_every_contender_encodes_the_same_rows(cached_bundle, ffmpeg, tmp_path, capsys, monkeypatch):
    video, device = tmp_path / "clip.mp4", SimulatedDevice()
    ffmpeg("-f", "lavfi", "-i", "testsrc=size=96x64:rate=30:duration=2", "-pix_fmt", "yuv420p", video)
    monkeypatch.setattr(gpu_files, "find_gpu", lambda index: device.gpu)
    monkeypatch.setattr("rvit_deploy.backends.choice.DEFAULT_BATCH_SIZE", 2)
    with machine_with(device, "torch"):
        gpu_files.main(f"{video} --bundle {cached_bundle} --backend torch --threads 1 --rounds 1".split())
    device.check_clean()
    printed = capsys.readouterr().out
    assert "torch, fp16" in printed
    for name in (gpu_files.RIVAL, *gpu_files.OURS):
        # The simulated GPU has no NVDEC, and nothing else may be left out.
        assert (f"Left out: {name}. " if "NVDEC" in name else f"| {name} | 12 |") in printed
    assert printed.count("Left out") == printed.count("NVDEC needs an NVIDIA GPU") == 1
