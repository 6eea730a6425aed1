"""`gemma4uv` and `gemma4ua`: the 12B's embedders of raw patches and raw samples, in one file."""

from typing import Any

import torch

from ailia_loaders.convert.checkpoint import Checkpoint, Conversion, require_setting

__all__ = ["describe"]

_NAMES = {
    "model.embed_vision.patch_ln1": "v.patch_norm.1",
    "model.embed_vision.patch_dense": "v.patch_embd",
    "model.embed_vision.patch_ln2": "v.patch_norm.2",
    "model.embed_vision.pos_embedding": "v.position_embd.weight",
    "model.embed_vision.pos_norm": "v.patch_norm.3",
    "model.embed_vision.multimodal_embedder.embedding_projection": "mm.input_projection",
    "model.embed_audio.embedding_projection": "mm.a.input_projection",
}


def describe(checkpoint: Checkpoint) -> Conversion:
    config = checkpoint.config
    metadata: dict[str, Any] = {}
    tensors = {
        name.replace(old, new): tensor
        for name, tensor in checkpoint.encoder_tensors("embed_vision", "embed_audio").items()
        for old, new in _NAMES.items()
        if name.startswith(old)
    }
    if (vision := config.vision_config) is not None:
        for name in ("v.patch_norm.1.weight", "v.patch_norm.1.bias", "v.patch_embd.weight"):
            tensors[name] = tensors[name].map(_channels_first)
        table = "v.position_embd.weight"
        tensors[table] = tensors[table].map(lambda weight: weight.transpose(0, 1))
        metadata |= _tower(config, "vision", "gemma4uv", vision.mm_embed_dim) | {
            "clip.vision.image_size": 224,  # unused, but llama.cpp requires the key
            "clip.vision.patch_size": vision.patch_size,
            "clip.vision.projector.scale_factor": vision.pooling_kernel_size,
            "clip.vision.image_mean": [0.0] * 3,
            "clip.vision.image_std": [1.0] * 3,
        }
    if (audio := config.audio_config) is not None:
        require_setting(audio, "audio_embed_dim", 640)
        metadata |= _tower(config, "audio", "gemma4ua", audio.audio_embed_dim)
        metadata["clip.audio.num_mel_bins"] = 128  # also unused and required
    return metadata, tensors


def _channels_first(weight: torch.Tensor) -> torch.Tensor:
    """A patch's values by (row, column, channel) become (channel, row, column)."""
    return weight.unflatten(-1, (-1, 3)).mT.flatten(-2)


def _tower(config: Any, tower: str, type: str, width: int) -> dict[str, Any]:
    settings = {
        "projector_type": type,
        "projection_dim": config.text_config.hidden_size,
        "embedding_length": width,
        "feed_forward_length": 0,
        "block_count": 0,
        "attention.head_count": 0,
        "attention.layer_norm_epsilon": float(getattr(config, f"{tower}_config").rms_norm_eps),
    }
    metadata = {f"clip.{tower}.{key}": value for key, value in settings.items()}
    return {f"clip.has_{tower}_encoder": True} | metadata
