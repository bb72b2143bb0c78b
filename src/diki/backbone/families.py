"""The settings and weight names of SigLIP, CLIP, DINOv2 and ViT, mapped onto our towers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from diki.backbone.checkpoint import Checkpoint
from diki.backbone.linear import ACTIVATIONS
from diki.backbone.tower import ImageTower, Shape, TextTower, Tower
from diki.data.images import Preprocessing
from diki.errors import DikiError

T = TypeVar("T", bound=Tower)
Saved = Mapping[str, Tensor]
Weights = dict[str, Tensor]

# A config.json leaves out whatever equals the default of its class in `transformers`.
_BASE = {
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "image_size": 224,
    "patch_size": 16,
}
_SIGLIP = _BASE | {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}
_CLIP = _BASE | {"hidden_act": "quick_gelu", "layer_norm_eps": 1e-5, "patch_size": 32}
_CLIP_TEXT = {"hidden_size": 512, "num_attention_heads": 8, "intermediate_size": 2048}
_DINOV2 = {"patch_size": 14, "mlp_ratio": 4}
_DEFAULTS = {
    ("siglip", "vision"): _SIGLIP,
    ("siglip", "text"): _SIGLIP,
    ("clip", "vision"): _CLIP,
    ("clip", "text"): _CLIP | _CLIP_TEXT,
    ("dinov2", "vision"): _BASE | {"hidden_act": "gelu", "layer_norm_eps": 1e-6} | _DINOV2,
    ("vit", "vision"): _BASE | {"hidden_act": "gelu", "layer_norm_eps": 1e-12},
}
_CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
_CLIP_STD = (0.26862954, 0.26130258, 0.27577711)

_BLOCK_NAMES = {
    "norm1": ["layer_norm1"],
    "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "out": ["self_attn.out_proj"],
    "norm2": ["layer_norm2"],
    "up": ["mlp.fc1"],
    "down": ["mlp.fc2"],
}
_VIT_BLOCK_NAMES = {
    "norm1": ["layernorm_before"],
    "qkv": [f"attention.attention.{part}" for part in ("query", "key", "value")],
    "out": ["attention.output.dense"],
    "norm2": ["layernorm_after"],
    "up": ["intermediate.dense"],
    "down": ["output.dense"],
}
_DINOV2_BLOCK_NAMES = _VIT_BLOCK_NAMES | {
    "norm1": ["norm1"],
    "norm2": ["norm2"],
    "up": ["mlp.fc1"],
    "down": ["mlp.fc2"],
}


def has_text(checkpoint: Checkpoint) -> bool:
    return (checkpoint.config["model_type"], "text") in _DEFAULTS


def read_preprocessing(checkpoint: Checkpoint) -> Preprocessing:
    family = checkpoint.config["model_type"]
    combined = "processor_config.json"
    if (checkpoint.folder / combined).exists() and "image_processor" in checkpoint.read_json(
        combined
    ):
        saved = checkpoint.read_json(combined)["image_processor"]
    else:
        saved = checkpoint.read_json("preprocessor_config.json")
    size = _settings(checkpoint, "vision")["image_size"]
    shorter_side = None
    if family == "dinov2":  # its config gives the size of the last stage of its training
        crop = saved.get("crop_size", 224)
        size = crop["height"] if isinstance(crop, dict) else crop
    if family in ("clip", "dinov2"):
        scaled = saved.get("size", size)
        shorter_side = scaled.get("shortest_edge") if isinstance(scaled, dict) else scaled
    mean, std = (_CLIP_MEAN, _CLIP_STD) if family == "clip" else ((0.5,) * 3, (0.5,) * 3)
    return Preprocessing(
        size=size,
        shorter_side=shorter_side and max(shorter_side, size),
        resample=saved.get("resample", 2 if family == "vit" else 3),  # Pillow's bilinear, bicubic
        mean=tuple(saved.get("image_mean", mean)),
        std=tuple(saved.get("image_std", std)),
    )


def read_whole_picture(checkpoint: Checkpoint) -> Preprocessing:
    """Read the model's preprocessing, without its crop or any rim that the patches leave out."""
    own, patch = read_preprocessing(checkpoint), _settings(checkpoint, "vision")["patch_size"]
    return replace(own, size=own.size // patch * patch, shorter_side=None)


def load_image_tower(checkpoint: Checkpoint, dtype: torch.dtype) -> ImageTower:
    family = checkpoint.config["model_type"]
    saved = checkpoint.weights(dtype)
    read = {
        "siglip": _siglip_image,
        "clip": _clip_image,
        "dinov2": _dinov2_image,
        "vit": _vit_image,
    }[family]
    shape = read_shape(checkpoint, "vision")
    try:
        weights = read(saved, shape.depth)
    except KeyError as error:
        raise _incomplete(checkpoint, error) from error
    weights["patches.weight"] = weights["patches.weight"].flatten(1)
    with torch.device("meta"):
        tower = ImageTower(
            shape,
            read_preprocessing(checkpoint),
            _settings(checkpoint, "vision")["patch_size"],
            class_token="class_token" in weights,
            projection=len(weights["project.weight"]) if family == "clip" else None,
            registers=len(weights.get("registers", ())),
        )
    if family == "dinov2":
        weights["positions"] = tower.resampled(weights["positions"], (tower.grid, tower.grid))
    return _filled(tower, weights, checkpoint)


def load_text_tower(checkpoint: Checkpoint, dtype: torch.dtype) -> TextTower:
    is_clip = checkpoint.config["model_type"] == "clip"
    saved = checkpoint.weights(dtype)
    shape = read_shape(checkpoint, "text")
    try:
        weights = {
            "words": saved["text_model.embeddings.token_embedding.weight"],
            "positions": saved["text_model.embeddings.position_embedding.weight"],
            **_blocks(saved, "text_model.encoder.layers", _BLOCK_NAMES, shape.depth),
            **_layer(saved, "norm", "text_model.final_layer_norm"),
            **_layer(saved, "project", "text_projection" if is_clip else "text_model.head"),
        }
    except KeyError as error:
        raise _incomplete(checkpoint, error) from error
    sizes = (len(weights[name]) for name in ("words", "positions", "project.weight"))
    vocabulary, length, projection = sizes
    with torch.device("meta"):
        tower = TextTower(shape, vocabulary, length, projection, causal=is_clip)
    return _filled(tower, weights, checkpoint)


def _clip_image(saved: Saved, depth: int) -> Weights:
    return {
        **_vision_model(saved, depth),
        "class_token": saved["vision_model.embeddings.class_embedding"],
        **_layer(saved, "first_norm", "vision_model.pre_layrnorm"),  # spelled so in the files
        **_layer(saved, "project", "visual_projection"),
    }


def _siglip_image(saved: Saved, depth: int) -> Weights:
    pool = {"probe": saved["vision_model.head.probe"]}
    for kind in ("weight", "bias"):
        qkv = saved[f"vision_model.head.attention.in_proj_{kind}"]
        pool[f"q.{kind}"], pool[f"kv.{kind}"] = qkv.tensor_split([len(qkv) // 3])
    names = {"out": "attention.out_proj", "norm": "layernorm", "up": "mlp.fc1", "down": "mlp.fc2"}
    for ours, theirs in names.items():
        pool |= _layer(saved, ours, f"vision_model.head.{theirs}")
    return _vision_model(saved, depth) | {f"attention_pool.{k}": v for k, v in pool.items()}


def _vision_model(saved: Saved, depth: int) -> Weights:
    return {
        "positions": saved["vision_model.embeddings.position_embedding.weight"],
        **_layer(saved, "patches", "vision_model.embeddings.patch_embedding"),
        **_blocks(saved, "vision_model.encoder.layers", _BLOCK_NAMES, depth),
        **_layer(saved, "norm", "vision_model.post_layernorm"),
    }


def _vit_image(
    saved: Saved, depth: int, names: Mapping[str, list[str]] = _VIT_BLOCK_NAMES
) -> Weights:
    stem = _stem(saved)
    return {
        "class_token": saved[f"{stem}embeddings.cls_token"][0, 0],
        "positions": saved[f"{stem}embeddings.position_embeddings"][0],
        **_layer(saved, "patches", f"{stem}embeddings.patch_embeddings.projection"),
        **_blocks(saved, f"{stem}encoder.layer", names, depth),
        **_layer(saved, "norm", f"{stem}layernorm"),
    }


def _dinov2_image(saved: Saved, depth: int) -> Weights:
    """Read DINOv2 as a ViT, folding each block's per-channel layer scales into its weights."""
    weights, stem = _vit_image(saved, depth, _DINOV2_BLOCK_NAMES), _stem(saved)
    for index in range(depth):
        for ours, theirs in (("out", "layer_scale1"), ("down", "layer_scale2")):
            scale = saved[f"{stem}encoder.layer.{index}.{theirs}.lambda1"]
            weights[f"blocks.{index}.{ours}.weight"] *= scale[:, None]
            weights[f"blocks.{index}.{ours}.bias"] *= scale
    if (registers := f"{stem}embeddings.register_tokens") in saved:
        weights["registers"] = saved[registers][0]
    return weights


def _stem(saved: Saved) -> str:
    """Find the prefix that weight names have if the model was saved with a classifier."""
    stems = "vit.", "dinov2.", "dinov2_with_registers."
    return next((stem for stem in stems if f"{stem}layernorm.weight" in saved), "")


def _blocks(saved: Saved, stem: str, names: Mapping[str, list[str]], depth: int) -> Weights:
    weights: Weights = {}
    for index in range(depth):
        for ours, theirs in names.items():
            parts = (f"{stem}.{index}.{name}" for name in theirs)
            weights |= _layer(saved, f"blocks.{index}.{ours}", *parts)
    return weights


def _layer(saved: Saved, ours: str, *theirs: str) -> Weights:
    """Read a layer's weight and bias under our name. Several layers are stacked into one."""
    weights = {}
    for kind in ("weight", "bias") if f"{theirs[0]}.bias" in saved else ("weight",):
        parts = [saved[f"{name}.{kind}"] for name in theirs]
        weights[f"{ours}.{kind}"] = torch.cat(parts) if len(parts) > 1 else parts[0]
    return weights


def _settings(checkpoint: Checkpoint, tower: str) -> dict[str, Any]:
    config = checkpoint.config
    if (config["model_type"], tower) not in _DEFAULTS:
        raise DikiError(
            f"{checkpoint.name} has no {tower} tower. Choose a SigLIP or CLIP backbone."
        )
    own = config
    if has_text(checkpoint):
        own = config.get(f"{tower}_config") or {}
    return _DEFAULTS[config["model_type"], tower] | own | (config.get(f"{tower}_config_dict") or {})


def read_shape(checkpoint: Checkpoint, tower: str) -> Shape:
    settings = _settings(checkpoint, tower)
    activation = "swiglu" if settings.get("use_swiglu_ffn") else settings["hidden_act"]
    if activation not in ACTIVATIONS:
        raise DikiError(
            f"{checkpoint.name} uses the activation {activation!r}, which diki does not support. "
            "Choose another backbone."
        )
    hidden = int(settings["hidden_size"] * settings.get("mlp_ratio", 0))  # DINOv2 gives a ratio
    return Shape(
        width=settings["hidden_size"],
        depth=settings["num_hidden_layers"],
        heads=settings["num_attention_heads"],
        hidden=hidden or settings["intermediate_size"],
        activation=activation,
        epsilon=settings["layer_norm_eps"],
    )


def _filled(tower: T, weights: Weights, checkpoint: Checkpoint) -> T:
    # A pickle keeps a transposed tensor's strides, which NCCL and fused optimisers refuse.
    weights = {name: tensor.contiguous() for name, tensor in weights.items()}
    try:
        tower.load_state_dict(weights, assign=True)
    except RuntimeError as error:
        raise _incomplete(checkpoint, error) from error
    return tower


def _incomplete(checkpoint: Checkpoint, error: Exception) -> DikiError:
    return DikiError(
        f"The weights of {checkpoint.name} do not fit its config.json ({str(error)[:200]}). "
        "Save the whole model, with both towers, again."
    )
