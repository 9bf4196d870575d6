import av
import pytest
from PIL import Image

from benchmarks.parity import SIGLIP_SENTENCES, clip_frames, siglip_features
from rvit_deploy import Encoder, Features, ground
from rvit_deploy.cli.commands.demo import ABSENT, BACKBONE
from rvit_deploy.errors import DownloadError
from rvit_deploy.model import load
from rvit_deploy.model.repository import Repository
from rvit_deploy.utils import SAMPLE_VIDEO, SCENES
from tests.tiny import cosines

pytestmark = pytest.mark.slow


def test_the_demo_finds_every_scene_by_its_sentence_with_transformers_features(cli, tmp_path):
    """One test, so that the real model is exported once."""
    try:
        Repository(BACKBONE, on_hub=True).get("model.safetensors")
    except DownloadError as error:
        pytest.skip(str(error))
    result = cli("demo", "-o", tmp_path)
    assert result.code == 0
    for scene in SCENES:
        (line,) = (line for line in result.out.splitlines() if line.startswith(scene.sentence))
        start, end = map(float, line.removeprefix(scene.sentence).split()[:3:2])
        overlap = min(end, scene.end_seconds) - max(start, scene.start_seconds)
        assert overlap / (max(end, scene.end_seconds) - min(start, scene.start_seconds)) >= 0.9
    (line,) = (line for line in result.out.splitlines() if line.startswith(ABSENT))
    assert float(line.split()[-1]) < 0.5
    features = Features.load(tmp_path / "scenes.mp4.npz")
    assert len(features) == 96
    with Image.open(tmp_path / "moments.png") as picture:
        assert picture.width > 500

    with av.open(SAMPLE_VIDEO) as container:
        first = next(container.decode(video=0)).to_ndarray(format="rgb24")
    square = clip_frames()[1]
    images, texts = siglip_features(BACKBONE, [first, square], SIGLIP_SENTENCES)
    assert cosines(features.features[0], images[0]) > 0.99
    with Encoder(tmp_path / "bundle", backend="cpu", precision="fp32") as encoder:
        assert cosines(encoder.encode_image([square])[0], images[1]) > 0.9999
        assert cosines(encoder.encode_text(SIGLIP_SENTENCES), texts).min() > 0.9999
        for query in encoder.encode_text(["cat", "gato", "Katze", "кошка", "猫"]):
            assert ground(features, query, min_confidence=0.5)[0].end_seconds <= 8, query.text
        for query in encoder.encode_text(["horse", "caballo", "Pferd", "лошадь", "马"]):
            assert ground(features, query, min_confidence=0.5) == [], query.text


def test_the_demo_has_no_other_model_to_fall_back_on(cli, tmp_path, monkeypatch):
    def refuse(name, **options):
        raise DownloadError(f"Cannot fetch {name}.")

    monkeypatch.setattr(load, "load_backbone", refuse)
    result = cli("demo", "-o", tmp_path)
    assert (result.code, result.out) == (1, "")
    assert f"Cannot fetch {BACKBONE}" in result.err


def test_the_embedded_clip_is_small_h264():
    with av.open(SAMPLE_VIDEO) as container:
        assert container.streams.video[0].codec_context.name == "h264"
        assert container.duration / 1e6 == SCENES[-1].end_seconds
    assert SAMPLE_VIDEO.stat().st_size < 1_000_000
