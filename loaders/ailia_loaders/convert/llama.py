"""`llama`: Llama, SmolLM, Mistral, and the language model inside Idefics3 and SmolVLM."""

from functools import partial
from typing import Any

import gguf
import torch

from ailia_loaders.convert.checkpoint import Checkpoint, Conversion, rename, require_setting
from ailia_loaders.convert.vocabulary import read_vocabulary
from ailia_loaders.convert.writer import TensorSource
from ailia_loaders.errors import UnsupportedError

__all__ = ["describe"]


def describe(checkpoint: Checkpoint) -> Conversion:
    config = checkpoint.config.get_text_config()
    require_setting(config, "model_type", "llama", "mistral")
    require_setting(config, "hidden_act", "silu")

    tensors = rename(checkpoint.decoder_tensors(), gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, tensor in tensors.items():
        if name.split(".")[-2] in ("attn_q", "attn_k"):
            tensors[name] = tensor.map(partial(_pair_neighbours, head_size=config.head_dim))

    rope = config.rope_parameters
    settings = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "vocab_size": config.vocab_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
        "rope.dimension_count": config.head_dim,
        "rope.freq_base": float(rope["rope_theta"]),
    }
    if rope["rope_type"] == "llama3":
        tensors["rope_freqs.weight"] = TensorSource.of(_llama3_divisors(config))
    elif rope["rope_type"] == "linear":
        settings |= {"rope.scaling.type": "linear", "rope.scaling.factor": float(rope["factor"])}
    elif rope["rope_type"] != "default":
        raise UnsupportedError(
            f"cannot convert rotary scaling {rope['rope_type']!r}; "
            "the supported kinds are default, linear and llama3"
        )

    metadata: dict[str, Any] = {"general.architecture": "llama"}
    metadata |= {f"llama.{key}": value for key, value in settings.items()}
    return metadata | read_vocabulary(checkpoint), tensors


def _pair_neighbours(rows: torch.Tensor, head_size: int) -> torch.Tensor:
    """transformers rotates element i of a head with i + half; GGUF's llama, 2i with 2i + 1."""
    return rows.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).reshape(rows.shape)


def _llama3_divisors(config: Any) -> torch.Tensor:
    """By how much Llama 3 slows each rotary frequency."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](config)
    exponents = torch.arange(0, config.head_dim, 2) / config.head_dim
    return 1 / config.rope_parameters["rope_theta"] ** exponents / scaled
