"""`gemma4v` and `gemma4a`: Gemma 4's image and audio encoders, with their clamps, in one file."""

import gguf
import torch

from ailia_loaders.convert.checkpoint import Checkpoint, Conversion, rename, require_setting

__all__ = ["describe"]

# The gguf package knows these tensors under other paths.
_PATHS = {
    "model.vision_tower.encoder.": "vision_model.model.",
    "model.audio_tower.": "conformer.",
    ".linear.": ".",
}
# Settings that the file has no key for: its readers assume these values.
_FIXED_VISION = {
    "hidden_activation": "gelu_pytorch_tanh",
    "pooling_kernel_size": 3,
    "attention_bias": False,
}
_FIXED_AUDIO = {
    "hidden_act": "silu",
    "residual_weight": 0.5,
    "attention_context_left": 13,
    "attention_context_right": 0,
    "attention_logit_cap": 50.0,
}


def describe(checkpoint: Checkpoint) -> Conversion:
    config = checkpoint.config
    towers = [tower for tower in (config.vision_config, config.audio_config) if tower is not None]
    tensors = {}
    modules = ("vision_tower", "embed_vision", "audio_tower", "embed_audio")
    for name, tensor in checkpoint.encoder_tensors(*modules).items():
        for old, new in _PATHS.items():
            name = name.replace(old, new)
        tensors[name] = tensor
    layers = max(tower.num_hidden_layers for tower in towers)
    conversion: Conversion = {}, rename(tensors, gguf.MODEL_ARCH.MMPROJ, layers)
    if config.vision_config is not None:
        _add_vision(conversion, checkpoint)
    if config.audio_config is not None:
        _add_audio(conversion, checkpoint)
    return conversion


def _add_vision(conversion: Conversion, checkpoint: Checkpoint) -> None:
    metadata, tensors = conversion
    vision = checkpoint.config.vision_config
    for name, value in _FIXED_VISION.items():
        require_setting(vision, name, value)
    require_setting(vision, "num_key_value_heads", vision.num_attention_heads)

    # A linear layer over (row, column, channel) becomes a convolution kernel.
    side = vision.patch_size
    tensors["v.patch_embd.weight"] = tensors["v.patch_embd.weight"].map(
        lambda weight: weight.view(-1, side, side, 3).permute(0, 3, 1, 2)
    )
    for name in ("v.std_bias", "v.std_scale"):
        if vision.standardize:  # these two carry no suffix
            tensors[name] = tensors.pop(f"{name}.weight")
    metadata |= {
        "clip.has_vision_encoder": True,
        "clip.use_gelu": True,
        "clip.vision.projector_type": "gemma4v",
        "clip.vision.projection_dim": checkpoint.config.text_config.hidden_size,
        "clip.vision.image_size": 224,  # unused, but llama.cpp requires the key
        "clip.vision.patch_size": side,
        "clip.vision.embedding_length": vision.hidden_size,
        "clip.vision.feed_forward_length": vision.intermediate_size,
        "clip.vision.block_count": vision.num_hidden_layers,
        "clip.vision.attention.head_count": vision.num_attention_heads,
        "clip.vision.attention.layer_norm_epsilon": float(vision.rms_norm_eps),
        "clip.vision.image_mean": [0.0] * 3,
        "clip.vision.image_std": [1.0] * 3,
    }


def _add_audio(conversion: Conversion, checkpoint: Checkpoint) -> None:
    metadata, tensors = conversion
    audio = checkpoint.config.audio_config
    for name, value in _FIXED_AUDIO.items():
        require_setting(audio, name, value)

    for layer in range(audio.num_hidden_layers):
        scale, kernel = f"a.blk.{layer}.per_dim_scale.weight", f"a.blk.{layer}.conv_dw.weight"
        tensors[scale] = tensors[scale].map(torch.nn.functional.softplus)
        tensors[kernel] = tensors[kernel].map(lambda weight: weight.squeeze(1))
    metadata |= {
        "clip.has_audio_encoder": True,
        "clip.audio.projector_type": "gemma4a",
        "clip.audio.projection_dim": checkpoint.config.text_config.hidden_size,
        "clip.audio.num_mel_bins": 128,
        "clip.audio.embedding_length": audio.hidden_size,
        "clip.audio.feed_forward_length": 4 * audio.hidden_size,
        "clip.audio.block_count": audio.num_hidden_layers,
        "clip.audio.attention.head_count": audio.num_attention_heads,
        "clip.audio.attention.layer_norm_epsilon": float(audio.rms_norm_eps),
    }
