"""Compares exported FP32 graphs with open_clip and transformers at full size, and token ids with open_clip.

    python benchmarks/parity.py [SENTENCE_FILE...] [--model b32] [--bundles FOLDER]

Exits with 1 if a cosine is under 0.9999 or a token id differs.
"""

import json
import logging
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any

import av
import click
import numpy as np
import open_clip
import torch
from PIL import Image
from torch import Tensor, nn

from rvit_deploy import Encoder
from rvit_deploy.bundle import MANIFEST, Bundle
from rvit_deploy.export.writer import write_bundle
from rvit_deploy.model.backbone import Backbone
from rvit_deploy.model.load import load_backbone, read_blueprint
from rvit_deploy.text.sentences import SentenceTokenizer
from rvit_deploy.text.vocabulary import tokenizer_json
from rvit_deploy.utils import SAMPLE_VIDEO, SCENES, Floats, Pixels

MIN_COSINE = 0.9999
CLIPS = {"b32": "B/32", "b16": "B/16", "l14": "L/14"}
REAL = {"dinov2-small": "facebook/dinov2-small", "vit-base": "google/vit-base-patch16-224"}
SIGLIPS = {"siglip": "google/siglip-base-patch16-224", "siglip2": "google/siglip2-base-patch16-224"}
MODELS = (*CLIPS, "hf-clip", *REAL, *SIGLIPS)
SENTENCES = [SCENES[0].sentence, "Wow!!! A café &amp; a 🚀!", "a person opens the door, then " * 20]
SIGLIP_SENTENCES = [
    *SENTENCES,
    "A MAN Reads A Book.",
    "Ein Mädchen läuft über die Straße",
    "Собака бежит по пляжу",
    "一只猫在沙发上睡觉。",
    "رجل يقرأ كتابا",
    "a black/white cat, aged <2 years",
]


@dataclass(frozen=True)
class Reference:
    """A model as we load it, and the features that its own library gives."""

    backbone: Backbone
    library: str
    image: Tensor
    text: Tensor | None = None


def perturb(model: nn.Module) -> None:
    """A fresh model's biases are 0 and its gains 1, which would hide any that a loader lost."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.squeeze().ndim == 1:
                parameter.add_(0.1 * torch.randn_like(parameter))
    model.eval()


def open_clip_features(size: str, pictures: list[Any], sentences: list[str]) -> tuple[Tensor, Tensor]:
    """open_clip's image and text features with OpenAI's weights, through its own preprocessing."""
    name = f"ViT-{size.replace('/', '-')}-quickgelu"
    model, _, transform = open_clip.create_model_and_transforms(name, pretrained="openai")
    pixels = torch.stack([transform(Image.fromarray(picture)) for picture in pictures])
    with torch.no_grad():
        return model.eval().encode_image(pixels), model.encode_text(open_clip.tokenize(sentences))


def transformers_reference(name: str, frames: list[Pixels], scratch: Path) -> Reference:
    library = import_module("transformers")  # an import statement would have mypy read all of it
    library.logging.disable_progress_bar()
    source = REAL.get(name, str(scratch))
    if name not in REAL:
        model = library.CLIPModel(library.CLIPConfig())
        perturb(model)
        model.save_pretrained(scratch)
        library.CLIPImageProcessor().save_pretrained(scratch)
    processor = library.AutoImageProcessor.from_pretrained(source, do_resize=False, do_center_crop=False)
    pixels = processor(frames, return_tensors="pt").pixel_values
    model, backbone = library.AutoModel.from_pretrained(source), load_backbone(source)
    if name in REAL:
        return Reference(backbone, "transformers", model(pixels).last_hidden_state[:, 0])
    output = model(input_ids=open_clip.tokenize(SENTENCES), pixel_values=pixels)
    return Reference(backbone, "transformers", output.image_embeds, output.text_embeds)


def siglip_features(source: str, pictures: list[Any], sentences: list[str]) -> tuple[Tensor, Tensor]:
    """transformers' image and text features, through its own preprocessing."""
    library = import_module("transformers")
    inputs = library.AutoProcessor.from_pretrained(source)(
        text=[sentence.lower() for sentence in sentences],
        images=pictures,
        padding="max_length",
        max_length=64,
        truncation=True,
        return_tensors="pt",
    )
    with torch.no_grad():
        output = library.AutoModel.from_pretrained(source)(inputs.input_ids, inputs.pixel_values)
    return output.image_embeds, output.text_embeds


def compare(name: str, frames: list[Pixels], bundle: Path, threads: int | None) -> bool:
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        with torch.no_grad():
            if name in CLIPS:
                theirs = open_clip_features(CLIPS[name], frames, SENTENCES)
                reference = Reference(load_backbone(CLIPS[name], p_encoder="cached"), "open_clip", *theirs)
            elif name in SIGLIPS:
                theirs = siglip_features(SIGLIPS[name], frames, SIGLIP_SENTENCES)
                reference = Reference(load_backbone(SIGLIPS[name]), "transformers", *theirs)
            else:
                reference = transformers_reference(name, frames, Path(scratch))
        backbone = replace(reference.backbone, random_weights=name not in CLIPS | REAL | SIGLIPS)
        if not (bundle / MANIFEST).exists() or Bundle(bundle).manifest.fingerprint != backbone.fingerprint:
            write_bundle(backbone, bundle, precisions=("fp32",), threads=threads)

    with Encoder(bundle, backend="cpu", precision="fp32", threads=threads) as encoder:
        results = {
            "image": (encoder.encode_frames(frames, interleave=0).features, reference.image),
            # An I-frame that starts a group goes through the graph that also returns the cache.
            "image, with cache": (
                np.stack([encoder.encode_frames([frame], interleave=2).features[0] for frame in frames]),
                reference.image,
            ),
        }
        if reference.text is not None:
            queries = encoder.encode_text(SIGLIP_SENTENCES if name in SIGLIPS else SENTENCES)
            results["text"] = np.stack([query.vector for query in queries]), reference.text
    passed = [report(f"{name} | {reference.library} | {kind}", *pair) for kind, pair in results.items()]
    return all(passed)


def report(title: str, ours: Floats, theirs: Tensor) -> bool:
    a, b = (nn.functional.normalize(torch.as_tensor(rows).double()) for rows in (ours, theirs))
    cosines = a @ b.T
    worst = cosines.diagonal().min().item()
    # Seeded models give similar features for any input. This shows how much a cosine near 1 says.
    other = cosines.fill_diagonal_(-1).max().item()
    click.echo(f"| {title} | {worst:.8f} | {(a - b).abs().max():.1e} | {other:.3f} |")
    return worst >= MIN_COSINE


def read_sentences(file: Path) -> list[str]:
    """The queries of a JSON or JSON Lines file, or else each line, from after Charades-STA's ##."""

    def strings(value: Any) -> Iterator[str]:
        for key, inner in value.items():
            if key in ("query", "sentence", "sentences"):
                yield from [inner] if isinstance(inner, str) else inner
            elif isinstance(inner, dict):
                yield from strings(inner)

    content = file.read_text(encoding="utf-8")
    lines = [line for line in content.split("\n") if line.strip()]
    if file.suffix not in (".json", ".jsonl"):
        return [line.rpartition("##")[2] for line in lines]
    return [
        s for text in (lines if file.suffix == ".jsonl" else [content]) for s in strings(json.loads(text))
    ]


def compare_tokens(files: tuple[Path, ...]) -> bool:
    text = read_blueprint("B/32").text
    assert text
    tokenizer = SentenceTokenizer(tokenizer_json(), text)
    all_equal = True
    for file in files:
        sentences = read_sentences(file)
        equal = sum(np.array_equal(tokenizer.token_ids(s), open_clip.tokenize(s)[0]) for s in sentences)
        click.echo(f"{file.name}: token ids equal open_clip's on {equal} of {len(sentences)} sentences")
        all_equal &= equal == len(sentences) > 0
    return all_equal


def clip_frames() -> list[Pixels]:
    """The middles of three scenes at the models' own size, so that neither side resizes them."""
    times = [(scene.start_seconds + scene.end_seconds) / 2 for scene in SCENES[:3]]
    frames: list[Pixels] = []
    with av.open(SAMPLE_VIDEO) as container:
        for frame in container.decode(video=0):
            if len(frames) < len(times) and frame.time >= times[len(frames)]:
                frames.append(frame.to_ndarray(width=224, height=224, format="rgb24").astype(np.uint8))
    return frames


@click.command(help=__doc__)
@click.argument("sentence_files", nargs=-1, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--model", "models", multiple=True, type=click.Choice(MODELS), help="[default: all]")
@click.option(
    "--bundles",
    type=click.Path(file_okay=False, path_type=Path),
    help="Keep each bundle here as MODEL-cached. One that has the same fingerprint is not exported again.",
)
@click.option("--threads", type=click.IntRange(1))
def main(
    sentence_files: tuple[Path, ...], models: tuple[str, ...], bundles: Path | None, threads: int | None
) -> None:
    logging.disable(logging.WARNING)  # of random weights and long queries, which are meant
    with tempfile.TemporaryDirectory() as scratch:
        passed = compare_tokens(sentence_files)
        click.echo("| Model | Against | Graph | Lowest cosine | Largest difference | To another input |")
        click.echo("|---" * 6 + "|")
        frames = clip_frames()
        for name in models or MODELS:
            passed &= compare(name, frames, (bundles or Path(scratch)) / f"{name}-cached", threads)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
