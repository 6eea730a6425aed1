"""`llama`: Llama, SmolLM, Mistral, and the language model inside Idefics3 and SmolVLM."""

from functools import partial
from typing import Any

import gguf
import torch

from ailia_loaders.convert.checkpoint import Checkpoint, Conversion, rename, require_setting
from ailia_loaders.convert.decoder import decoder_metadata, head_size, rope_settings
from ailia_loaders.convert.writer import TensorSource

__all__ = ["describe", "llama_layout"]


def describe(checkpoint: Checkpoint) -> Conversion:
    config = checkpoint.config.get_text_config()
    require_setting(config, "model_type", "llama", "mistral")
    tensors = llama_layout(checkpoint.decoder_tensors(), config)
    settings = rope_settings(config.rope_parameters, "llama3")
    settings["attention.sliding_window"] = getattr(config, "sliding_window", None)  # Mistral's
    if config.rope_parameters["rope_type"] == "llama3":
        tensors["rope_freqs.weight"] = TensorSource.of(_llama3_divisors(config))
    return decoder_metadata(checkpoint, "llama", settings), tensors


def llama_layout(tensors: dict[str, TensorSource], config: Any) -> dict[str, TensorSource]:
    """A Llama-like decoder's `tensors` with GGUF's names, and its order of query and key rows."""
    require_setting(config, "hidden_act", "silu")
    tensors = rename(tensors, gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, tensor in tensors.items():
        if name.split(".")[-2] in ("attn_q", "attn_k"):
            tensors[name] = tensor.map(partial(_pair_neighbours, head_size=head_size(config)))
    return tensors


def _pair_neighbours(rows: torch.Tensor, head_size: int) -> torch.Tensor:
    """transformers rotates element i of a head with i + half; GGUF's llama, 2i with 2i + 1."""
    return rows.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).reshape(rows.shape)


def _llama3_divisors(config: Any) -> torch.Tensor:
    """By how much Llama 3 slows each rotary frequency."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](config)
    exponents = torch.arange(0, config.head_dim, 2) / config.head_dim
    return 1 / config.rope_parameters["rope_theta"] ** exponents / scaled
