"""What the `transformers` families share: tower settings, image processors and weight files."""

from typing import Any

from rvit_deploy.bundle import Activation
from rvit_deploy.errors import ExportError
from rvit_deploy.model.backbone import Weights, per_channel
from rvit_deploy.model.repository import Repository, Settings
from rvit_deploy.model.tensors import in_blocks, read_tensors, unsupported
from rvit_deploy.utils import logger

_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
}
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")

# A config.json may leave out whatever is at transformers' default.
BASE_SIZE = {
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
}

# The names that CLIP and SigLIP share.
_BLOCKS = in_blocks(
    r"encoder\.layers",
    {
        "layer_norm1": "norm1",
        "self_attn.q_proj": "query",
        "self_attn.k_proj": "key",
        "self_attn.v_proj": "value",
        "self_attn.out_proj": "out",
        "layer_norm2": "norm2",
        "mlp.fc1": "up",
        "mlp.fc2": "down",
    },
)
VISION_NAMES = _BLOCKS | {
    "embeddings.patch_embedding": "patch_embedding",
    "embeddings.position_embedding.weight": "positions",
}
TEXT_NAMES = _BLOCKS | {
    "embeddings.token_embedding": "token_embedding",
    "embeddings.position_embedding.weight": "positions",
    "final_layer_norm": "post_norm",
}


def transformer_fields(name: str, tower: Settings, feature_size: int) -> Settings:
    """The fields of a TransformerConfig."""
    if tower.get("use_swiglu_ffn"):
        raise unsupported(name, "has a SwiGLU MLP (use_swiglu_ffn)")
    if (activation := tower["hidden_act"]) not in _ACTIVATIONS:
        raise unsupported(name, f"has the activation {activation!r}", f"It takes {', '.join(_ACTIVATIONS)}.")
    return {
        "width": tower["hidden_size"],
        "layers": tower["num_hidden_layers"],
        "heads": tower["num_attention_heads"],
        "mlp_width": tower["intermediate_size"],
        "activation": _ACTIVATIONS[activation],
        "norm_eps": tower["layer_norm_eps"],
        "feature_size": feature_size,
    }


def vision_fields(name: str, tower: Settings, feature_size: int) -> Settings:
    """The fields of `transformer_fields`, with `image_size` and `patch_size`."""
    size, patch = (
        side[0] if isinstance(side, list) and len(set(side)) == 1 else side
        for side in (tower["image_size"], tower["patch_size"])
    )
    channels = tower.get("num_channels", 3)
    is_square = isinstance(size, int) and isinstance(patch, int)
    # A few pixels may be left over, as in SigLIP's 384 with patches of 14, if the grid still tells the patch.
    if not is_square or size % patch >= size // patch or channels != 3:
        shape = f"has image_size={size}, patch_size={patch} and num_channels={channels}"
        raise unsupported(name, shape, "It takes square RGB pictures made of whole patches.")
    return transformer_fields(name, tower, feature_size) | {"image_size": size, "patch_size": patch}


def read_image_processor(repository: Repository) -> Settings:
    settings = repository.read_json("preprocessor_config.json", "processor_config.json")
    # transformers 5 nests them in the second file.
    return settings.get("image_processor") or repository.read_json("preprocessor_config.json")


def normalisation(name: str, processor: Settings, mean: Any, std: Any) -> Settings:
    """A Blueprint's `mean` and `std`, from the image processor, or else the family's usual ones."""
    if not processor:
        logger.warning("%s has no preprocessor_config.json: using its family's usual preprocessing.", name)
    mean, std = processor.get("image_mean", mean), processor.get("image_std", std)
    scale = 255 * processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 255
    if not processor.get("do_normalize", True):
        mean, std = 0, 1
    return {"mean": per_channel(mean, scale), "std": per_channel(std, scale)}


def read_state(repository: Repository) -> Weights:
    path = repository.get(*(name + ending for name in _WEIGHT_FILES for ending in ("", ".index.json")))
    if path.suffix != ".json":
        return read_tensors(path)
    shards = repository.read_json(path.name).get("weight_map")
    if not isinstance(shards, dict):
        raise ExportError(f"Cannot read {path.name} of {repository.name}: it has no weight_map.")
    files = [repository.get(shard) for shard in sorted(set(map(str, shards.values())))]
    return {key: tensor for file in files for key, tensor in read_tensors(file).items()}
