"""Models small enough to export in seconds, with seeded weights."""

from dataclasses import replace

import numpy as np

from rvit_deploy.bundle import MANIFEST, Bundle, Defaults, TextConfig, TokenizerConfig, VisionConfig
from rvit_deploy.text.vocabulary import VOCABULARY_SIZE

_TOWER = {"width": 32, "layers": 2, "heads": 2, "mlp_width": 64, "activation": "quick_gelu", "norm_eps": 1e-5}
VISION = VisionConfig(**_TOWER, feature_size=24, image_size=64, patch_size=8, pre_norm=True, projection=True)
TEXT = TextConfig(**_TOWER, feature_size=24, vocabulary_size=VOCABULARY_SIZE, context_length=77)


def backbone(p_encoder, *, text=True, seed=0):
    """For one seed, every variant has the same image tower, and so the same fingerprint."""
    from rvit_deploy.model.backbone import Blueprint, assemble, seeded_weights

    vision = replace(VISION, residual_widths=(VISION.width,) if p_encoder == "residual" else ())
    blueprint = Blueprint(vision=vision, text=TEXT if text else None)
    return assemble(blueprint, seeded_weights(blueprint, seed), "tiny", random_weights=True)


def siglip_blueprint(p_encoder, **sizes):
    """SigLIP's contract, with a vocabulary of single bytes."""
    from rvit_deploy.model.backbone import Blueprint

    tower = _TOWER | {"activation": "gelu_tanh", "norm_eps": 1e-6} | sizes
    tower["feature_size"] = tower["width"]
    shape = {"image_size": tower.pop("image_size", 64), "patch_size": tower.pop("patch_size", 8)}
    vision = VisionConfig(
        **tower,
        **shape,
        pre_norm=False,
        projection=False,
        pooling="attention",
        prefix_tokens=0,
        residual_widths=(tower["width"],) * (p_encoder == "residual"),
    )
    text = TextConfig(
        **tower,
        vocabulary_size=258,
        context_length=64,
        causal=False,
        pooling="last_row",
        projection_bias=True,
        host_embedding=True,
        tokenizer=TokenizerConfig(
            repair_text=False, start_token=None, end_token="<eos>", padding_token="<pad>"
        ),
    )
    return Blueprint(
        vision=vision, text=text, resize="bilinear", fit="stretch", read_vocabulary=byte_vocabulary
    )


def byte_vocabulary():
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokens = ["<pad>", "<eos>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return tokenizer.to_str()


def siglip(p_encoder):
    from rvit_deploy.model.backbone import assemble, seeded_weights

    blueprint = siglip_blueprint(p_encoder)
    return assemble(blueprint, seeded_weights(blueprint), "tiny SigLIP", random_weights=True)


def export(model, path, *, precisions=("fp32", "fp16"), **options):
    """A bundle that defaults to the fixed schedule and FP32, whose rows a test can work out."""
    from rvit_deploy.export.writer import write_bundle

    report = write_bundle(model, path, precisions=precisions, **options)
    (path / MANIFEST).write_text(replace(report.bundle.manifest, defaults=Defaults()).to_json())
    return replace(report, bundle=Bundle(path))


def changing_frames(count, seed=0, size=VISION.image_size):
    """Noise in which a different rectangle is redrawn for each frame."""
    generator = np.random.default_rng(seed)
    frame = generator.integers(0, 256, (size, size, 3), np.uint8)
    frames = []
    for _ in range(count):
        y, x = generator.integers(0, size // 2, 2)
        frame = frame.copy()
        frame[y : y + size // 2, x : x + size // 2] = generator.integers(0, 256, 3)
        frames.append(frame)
    return frames


def cosines(a, b):
    a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
    return (a * b).sum(-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)
