import pytest
from PIL import Image

from rvit_deploy import Features
from rvit_deploy.clip import CLIP, SCENES
from rvit_deploy.errors import DownloadError
from rvit_deploy.model import load
from rvit_deploy.model.repository import Repository

CLASSIFIER = "google/vit-base-patch16-224"


def test_without_clip_the_demo_says_so_and_finds_every_scene_by_label(cli, tmp_path, monkeypatch):
    try:
        Repository(CLASSIFIER, on_hub=True).get("model.safetensors")
    except DownloadError as error:
        pytest.skip(str(error))
    load_backbone = load.load_backbone

    def all_but_clip(name, **options):
        if name == "B/32":
            raise DownloadError("Cannot fetch CLIP.")
        return load_backbone(name, **options)

    monkeypatch.setattr(load, "load_backbone", all_but_clip)
    result = cli("demo", "-o", tmp_path)
    assert result.code == 0
    assert f"uses {CLASSIFIER} instead of CLIP" in result.err
    for scene in SCENES:
        (row,) = (line.split() for line in result.out.splitlines() if line.startswith(scene.label))
        start, end = float(row[1]), float(row[3])
        overlap = min(end, scene.end_seconds) - max(start, scene.start_seconds)
        assert overlap / (max(end, scene.end_seconds) - min(start, scene.start_seconds)) >= 0.5
    assert len(Features.load(tmp_path / "scenes.mp4.npz")) == 96
    with Image.open(tmp_path / "moments.png") as picture:
        assert picture.width > 500


def test_the_embedded_clip_is_small_h264():
    import av

    with av.open(CLIP) as container:
        assert container.streams.video[0].codec_context.name == "h264"
        assert container.duration / 1e6 == SCENES[-1].end_seconds
    assert CLIP.stat().st_size < 1_000_000
