"""`lfm2`: LFM2 and LFM2.5, whose convolution layers are those without key heads."""

import gguf

from ailia_loaders.convert.checkpoint import Checkpoint, Conversion, rename, require_setting
from ailia_loaders.convert.decoder import decoder_metadata, rope_settings
from ailia_loaders.errors import UnsupportedError

__all__ = ["describe"]


def describe(checkpoint: Checkpoint) -> Conversion:
    config = checkpoint.config
    require_setting(config, "conv_bias", False)  # llama.cpp would not load the file
    key_heads = {"conv": 0, "full_attention": config.num_key_value_heads}
    if unknown := set(config.layer_types) - set(key_heads):
        raise UnsupportedError(f"cannot convert lfm2 with layers of the type {min(unknown)!r}")

    tensors = rename(checkpoint.decoder_tensors(), gguf.MODEL_ARCH.LFM2, config.num_hidden_layers)
    for name, tensor in tensors.items():
        if name.endswith(".shortconv.conv.weight"):
            tensors[name] = tensor.map(lambda taps: taps.squeeze(1))

    settings = rope_settings(config.rope_parameters) | {
        # `intermediate_size` is the width before the model scales and rounds it.
        "feed_forward_length": tensors["blk.0.ffn_up.weight"].shape[0],
        "attention.head_count_kv": [key_heads[kind] for kind in config.layer_types],
        "shortconv.l_cache": config.conv_L_cache,
    }
    metadata = decoder_metadata(checkpoint, "lfm2", settings, eps=config.norm_eps)
    if metadata["tokenizer.ggml.pre"] == "llama-bpe":  # the same split, under llama.cpp's name
        metadata["tokenizer.ggml.pre"] = "lfm2"
    return metadata, tensors
