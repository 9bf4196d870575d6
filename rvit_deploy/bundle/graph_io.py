"""The named inputs and outputs of each graph. Every shape leaves out the leading batch dimension."""

from dataclasses import dataclass

import numpy as np

from rvit_deploy.bundle.architecture import Role, TextConfig
from rvit_deploy.bundle.manifest import Manifest
from rvit_deploy.utils import Indices


@dataclass(frozen=True)
class Port:
    name: str
    shape: tuple[int, ...]
    dtype: str


def roles(manifest: Manifest) -> list[Role]:
    found: list[Role] = ["i", "i_cached", "p"] if manifest.p_encoder == "cached" else ["i", "p"]
    return [*found, "text"] if manifest.text else found


def state_ports(manifest: Manifest, precision: str = "fp32") -> list[Port]:
    """What an I step leaves in a slot for the P steps after it."""
    vision = manifest.vision
    if manifest.p_encoder == "residual":
        return [Port("i_features", (vision.feature_size,), "float32")]
    return _cache_ports(manifest, precision, "", vision.prefix_tokens + vision.patches)


def text_port(text: TextConfig) -> Port:
    if text.host_embedding:
        return Port("token_vectors", (text.context_length, text.width), "float32")
    return Port("token_ids", (text.context_length,), "int64")


def input_ports(manifest: Manifest, role: Role, precision: str = "fp32") -> list[Port]:
    vision, kept = manifest.vision, manifest.kept_patches
    if role == "text":
        assert manifest.text
        return [text_port(manifest.text)]
    if role == "p":
        frame = [Port("patches", (kept, vision.patch_values), "uint8"), Port("positions", (kept,), "int64")]
        return frame + state_ports(manifest, precision)
    return [Port("pixels", (vision.image_size, vision.image_size, 3), "uint8")]


def output_ports(manifest: Manifest, role: Role, precision: str = "fp32") -> list[Port]:
    features = [Port("features", (manifest.vision.feature_size,), "float32")]
    if role == "i_cached":
        return features + state_ports(manifest, precision)
    if role == "p" and manifest.p_encoder == "cached":
        tokens = manifest.vision.prefix_tokens + manifest.kept_patches
        return features + _cache_ports(manifest, precision, "new_", tokens)
    return features


def token_rows(positions: Indices, prefix_tokens: int) -> Indices:
    """Where in the cache the new rows of a `cached` P step belong, given its `[B, K]` positions."""
    prefix = np.broadcast_to(np.arange(prefix_tokens), (len(positions), prefix_tokens))
    return np.concatenate([prefix, positions + prefix_tokens], 1)


def _cache_ports(manifest: Manifest, precision: str, prefix: str, tokens: int) -> list[Port]:
    vision = manifest.vision
    if graph := manifest.graphs.get(precision, {}).get("p"):
        precision = graph.precision  # it may have had to stay in FP32
    shape, dtype = (vision.heads, tokens, vision.head_width), "float16" if precision == "fp16" else "float32"
    return [
        Port(f"{prefix}{kind}_{layer}", shape, dtype)
        for layer in range(vision.attention_layers)
        for kind in ("keys", "values")
    ]
