"""`llama`: Llama, SmolLM, Mistral, and the language model inside Idefics3 and SmolVLM."""

from functools import partial
from typing import Any

import gguf
import torch

from ailia_loaders.convert.checkpoint import Checkpoint, Conversion, rename, require_setting
from ailia_loaders.convert.decoder import decoder_metadata, rope_settings
from ailia_loaders.convert.writer import TensorSource

__all__ = ["describe"]


def describe(checkpoint: Checkpoint) -> Conversion:
    config = checkpoint.config.get_text_config()
    require_setting(config, "model_type", "llama", "mistral")
    require_setting(config, "hidden_act", "silu")

    tensors = rename(checkpoint.decoder_tensors(), gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, tensor in tensors.items():
        if name.split(".")[-2] in ("attn_q", "attn_k"):
            tensors[name] = tensor.map(partial(_pair_neighbours, head_size=config.head_dim))

    settings = rope_settings(config.rope_parameters, "llama3")
    settings["attention.sliding_window"] = getattr(config, "sliding_window", None)  # Mistral's
    if config.rope_parameters["rope_type"] == "llama3":
        tensors["rope_freqs.weight"] = TensorSource.of(_llama3_divisors(config))
    return decoder_metadata(checkpoint, "llama", settings), tensors


def _pair_neighbours(rows: torch.Tensor, head_size: int) -> torch.Tensor:
    """transformers rotates element i of a head with i + half; GGUF's llama, 2i with 2i + 1."""
    return rows.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).reshape(rows.shape)


def _llama3_divisors(config: Any) -> torch.Tensor:
    """By how much Llama 3 slows each rotary frequency."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](config)
    exponents = torch.arange(0, config.head_dim, 2) / config.head_dim
    return 1 / config.rope_parameters["rope_theta"] ** exponents / scaled
