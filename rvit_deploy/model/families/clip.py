"""CLIP, as `transformers` stores it."""

from rvit_deploy.bundle import TextConfig, VisionConfig
from rvit_deploy.model.backbone import CLIP_MEAN, CLIP_STD, Blueprint, RawWeights
from rvit_deploy.model.families import hugging_face as hf
from rvit_deploy.model.repository import Repository, Settings
from rvit_deploy.model.tensors import take_towers, unsupported
from rvit_deploy.text.vocabulary import VOCABULARY_SIZE, is_clip_vocabulary

_TOWER: Settings = hf.BASE_SIZE | {"hidden_act": "quick_gelu", "layer_norm_eps": 1e-5}
_USUAL_VISION = _TOWER | {"image_size": 224, "patch_size": 32}
_USUAL_TEXT = _TOWER | {"hidden_size": 512, "num_attention_heads": 8, "intermediate_size": 2048}
_VISION = hf.VISION_NAMES | {
    "embeddings.class_embedding": "class_token",
    "pre_layrnorm": "pre_norm",  # sic
    "post_layernorm": "post_norm",
    "visual_projection": "projection",
}
_TEXT = hf.TEXT_NAMES | {"text_projection": "projection"}


def read_blueprint(repository: Repository, config: Settings) -> Blueprint:
    name, size = repository.name, config.get("projection_dim", 512)
    vision = _USUAL_VISION | (config.get("vision_config_dict") or config.get("vision_config") or {})
    text = _USUAL_TEXT | (config.get("text_config_dict") or config.get("text_config") or {})
    _check_vocabulary(repository, text)
    return Blueprint(
        vision=VisionConfig(**hf.vision_fields(name, vision, size), pre_norm=True, projection=True),
        text=TextConfig(
            **hf.transformer_fields(name, text, size),
            vocabulary_size=VOCABULARY_SIZE,
            context_length=text.get("max_position_embeddings", 77),
        ),
        **hf.normalisation(name, hf.read_image_processor(repository), CLIP_MEAN, CLIP_STD),
    )


def read_weights(repository: Repository, config: Settings, blueprint: Blueprint) -> RawWeights:
    vision, text = (r"(?:vision_model\.)?", _VISION), (r"(?:text_model\.)?", _TEXT)
    ignored = r"logit_scale|.*position_ids|classifier\..*"
    return take_towers(hf.read_state(repository), repository.name, vision, text, ignored=ignored)


def _check_vocabulary(repository: Repository, text: Settings) -> None:
    vocabulary = repository.read_json("vocab.json", "tokenizer.json")
    if isinstance(vocabulary.get("model"), dict):  # in vocab.json, "model" is a token
        vocabulary = vocabulary["model"].get("vocab")
    # transformers pools at the highest id when eos_token_id is 2, its value in the first CLIP configs.
    if (
        text.get("vocab_size", VOCABULARY_SIZE) != VOCABULARY_SIZE
        or text.get("eos_token_id", 2) not in (2, VOCABULARY_SIZE - 1)
        or (vocabulary and not is_clip_vocabulary(vocabulary))
    ):
        raise unsupported(repository.name, f"has a text vocabulary other than CLIP's {VOCABULARY_SIZE} ids")
