"""`gemma2` and `gemma3`: the language model, from a text-only or a multimodal checkpoint."""

from typing import Any

import gguf

from ailia_loaders.convert.checkpoint import Checkpoint, Conversion, rename, require_setting
from ailia_loaders.convert.decoder import decoder_metadata, rope_settings
from ailia_loaders.errors import UnsupportedError

__all__ = ["describe_gemma2", "describe_gemma3"]


def describe_gemma2(checkpoint: Checkpoint) -> Conversion:
    config = checkpoint.config
    require_setting(config, "tie_word_embeddings", True)
    if not config.attn_logit_softcapping or not config.final_logit_softcapping:
        raise UnsupportedError("cannot convert gemma2 without both of its soft caps")
    settings = rope_settings(config.rope_parameters)
    settings["attn_logit_softcapping"] = float(config.attn_logit_softcapping)
    metadata, tensors = _describe(checkpoint, "gemma2", settings, period=2, depth_of_27b=46)
    tensors.pop("output.weight", None)  # a copy of the embeddings, which llama.cpp would refuse
    return metadata, tensors


def describe_gemma3(checkpoint: Checkpoint) -> Conversion:
    config = checkpoint.config.get_text_config()
    require_setting(config, "attn_logit_softcapping", None)
    sliding = config.rope_parameters["sliding_attention"]
    if sliding["rope_type"] != "default":
        raise UnsupportedError("cannot convert gemma3 with rotary scaling in its sliding layers")
    settings = rope_settings(config.rope_parameters["full_attention"])
    settings["rope.freq_base_swa"] = float(sliding["rope_theta"])
    return _describe(checkpoint, "gemma3", settings, period=6, depth_of_27b=62)


def _describe(
    checkpoint: Checkpoint, name: str, settings: dict[str, Any], period: int, depth_of_27b: int
) -> Conversion:
    config = checkpoint.config.get_text_config()
    depth, cap = config.num_hidden_layers, config.final_logit_softcapping
    require_setting(config, "attention_bias", False)
    require_setting(config, "hidden_activation", "gelu_pytorch_tanh")
    require_setting(config, "use_bidirectional_attention", None, False)
    # GGUF has no key for the attention scale; its readers tell the 27B's by the depth.
    by_width = config.hidden_size // config.num_attention_heads
    require_setting(
        config, "query_pre_attn_scalar", by_width if depth == depth_of_27b else config.head_dim
    )

    sliding = [kind == "sliding_attention" for kind in config.layer_types]
    usual = sliding == [(layer + 1) % period > 0 for layer in range(depth)]
    settings = settings | {
        "attention.sliding_window": config.sliding_window,
        "attention.sliding_window_pattern": None if usual else sliding,
        "final_logit_softcapping": float(cap) if cap else None,
    }
    tensors = rename(checkpoint.decoder_tensors(), gguf.MODEL_ARCH[name.upper()], depth)
    for key, tensor in tensors.items():
        if key.endswith("norm.weight"):  # these norms multiply by 1 + weight
            tensors[key] = tensor.map(lambda weight: weight + 1)
    return decoder_metadata(checkpoint, name, settings), tensors
