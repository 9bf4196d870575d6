"""Writes the samples of the present format versions: python -m tests.samples.make

A sample that a release has written is never made again, so this leaves existing ones alone.
"""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np

from rvit_deploy import Encoder, Features, Library
from rvit_deploy.bundle import manifest
from rvit_deploy.features import formats as features
from rvit_deploy.library import layout
from rvit_deploy.model.backbone import Blueprint, assemble, seeded_weights
from rvit_deploy.text import vocabulary
from tests import tiny
from tests.video import clips

HERE = Path(__file__).parent
SMALL = {"width": 8, "layers": 1, "mlp_width": 8, "feature_size": 8}
VISION = replace(tiny.VISION, **SMALL, image_size=16, patch_size=4)
LETTERS_ONLY = 514
QUERIES = {"residual": "a cat", "cached": "cat", "siglip": "A cat"}
BLUEPRINTS = {
    "residual": Blueprint(
        vision=replace(VISION, residual_widths=(8,)),
        text=replace(tiny.TEXT, **SMALL, vocabulary_size=LETTERS_ONLY),
    ),
    "cached": Blueprint(vision=VISION, labels=("cat, tabby", "dog")),
    "siglip": tiny.siglip_blueprint("cached", width=8, layers=1, mlp_width=8, image_size=16, patch_size=4),
}


def write_bundle_sample(path, name):
    """A zip of a bundle, some frames, and what each precision made of them."""
    blueprint, frames = BLUEPRINTS[name], tiny.changing_frames(4, size=16)
    model = assemble(blueprint, seeded_weights(blueprint), "sample", random_weights=True)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(vocabulary, "VOCABULARY_SIZE", LETTERS_ONLY),
    ):
        bundle, expected = Path(folder, "bundle"), {"frames": frames, "text": QUERIES[name]}
        tiny.export(model, bundle, precisions=["fp16", "int8"])
        for precision in ("fp32", "fp16", "int8"):
            with Encoder(bundle, backend="cpu", precision=precision) as encoder:
                encoded = encoder.encode_frames(frames, keep="change")
                expected |= {precision: encoded.features, "query": encoder.encode_text(expected["text"])[0]}
        np.savez(Path(folder, "expected.npz"), **expected)
        shutil.make_archive(str(path.with_suffix("")), "zip", folder)


def write_library_sample(path):
    """A zip of a library, beside a video for each schedule. The last is added by id."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as model:
        shutil.unpack_archive(HERE / "bundle-v2-siglip.zip", model)
        for seed, schedule in enumerate(("adaptive", "fixed", "quality")):
            video = Path(folder, f"{schedule}.mp4")
            clips.write(video, tiny.changing_frames(6, seed, size=16), rate=3)
            library, options = (
                Library(Path(folder, "library")),
                {"bundle": Path(model, "bundle"), "backend": "cpu"},
            )
            if schedule == "quality":
                known = {"video_id": "a/b", "tags": {"tenant": "é"}, "recorded_utc": "2021-02-03T04:05:06Z"}
                library.add(video, **known, **options, schedule=schedule)
            else:
                library.index(video, **options, schedule=schedule)
        shutil.make_archive(str(path.with_suffix("")), "zip", folder)


if __name__ == "__main__":
    if not (path := HERE / f"library-v{layout.FORMAT_VERSION}.zip").exists():
        write_library_sample(path)
    for name in BLUEPRINTS:
        if not (path := HERE / f"bundle-v{manifest.FORMAT_VERSION}-{name}.zip").exists():
            write_bundle_sample(path, name)
    if not (path := HERE / f"features-v{features.FORMAT_VERSION}.npz").exists():
        sample = Features(
            features=[[1, 0], [0.6, 0.8], [0, 1]],
            times_seconds=[0, 0.5, 1],
            kinds=list("IPS"),
            metadata={
                "fingerprint": "v1:sample",
                "source": "talk.mp4",
                "duration_seconds": 1.25,
                "settings": {"fps": 2.0},
            },
        )
        sample.save(path)
        sample.save(path.with_suffix(".parquet"))
