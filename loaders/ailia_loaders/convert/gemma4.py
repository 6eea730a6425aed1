"""`gemma4`: the language model, from a text-only or a multimodal checkpoint."""

from typing import Any

import gguf
import torch

from ailia_loaders.convert.checkpoint import Checkpoint, Conversion, rename, require_setting
from ailia_loaders.convert.vocabulary import read_gemma4_vocabulary
from ailia_loaders.convert.writer import TensorSource
from ailia_loaders.errors import UnsupportedError

__all__ = ["describe", "one_or_each"]

_NEVER_TURNS = 1e30  # a divisor that brings a rotary frequency to nothing
_ROUTER_SCALES = {"scale": "ffn_gate_inp.scale", "per_expert_scale": "ffn_down_exps.scale"}


def describe(checkpoint: Checkpoint) -> Conversion:
    config = checkpoint.config.get_text_config()
    # The 12B's configuration has neither of these two settings.
    per_layer_width = getattr(config, "hidden_size_per_layer_input", None) or 0
    require_setting(config, "attention_bias", False)
    require_setting(config, "hidden_activation", "gelu_pytorch_tanh")
    require_setting(config, "use_bidirectional_attention", None, "vision")
    if getattr(checkpoint.config, "vision_config", None) is not None:
        # GGUF has no key for this: readers take models with per-layer inputs to be causal.
        mode = None if per_layer_width else "vision"
        require_setting(config, "use_bidirectional_attention", mode)
    if per_layer_width:
        require_setting(config, "vocab_size_per_layer_input", config.vocab_size)

    # transformers builds no K and V for layers that share a cache, so the dead ones are left out.
    found, layers = checkpoint.decoder_tensors(), range(config.num_hidden_layers)
    has_experts = getattr(config, "enable_moe_block", False)
    scales = {
        f"blk.{layer}.{new}": found.pop(f"model.layers.{layer}.router.{old}")
        for layer in (layers if has_experts else ())
        for old, new in _ROUTER_SCALES.items()
    }
    tensors = rename(found, gguf.MODEL_ARCH.GEMMA4, len(layers)) | scales
    sliding = [kind == "sliding_attention" for kind in config.layer_types]
    global_size = config.per_layer_config[sliding.index(False)].head_dim
    sliding_size = config.per_layer_config[sliding.index(any(sliding))].head_dim
    global_rope = _rope(config, "full_attention", "proportional")
    sliding_rope = _rope(config, "sliding_attention", "default")

    divisors = torch.full((global_size // 2,), _NEVER_TURNS)
    divisors[: int(global_rope.get("partial_rotary_factor", 1.0) * global_size // 2)] = 1.0
    tensors["rope_freqs.weight"] = TensorSource.of(divisors)

    mlp_widths = [tensors[f"blk.{layer}.ffn_up.weight"].shape[0] for layer in layers]
    kv_heads = [config.per_layer_config[layer].num_key_value_heads for layer in layers]
    settings = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "embedding_length_per_layer_input": per_layer_width,
        "feed_forward_length": one_or_each(mlp_widths),
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": one_or_each(kv_heads),
        "attention.key_length": global_size,
        "attention.value_length": global_size,
        "attention.key_length_swa": sliding_size,
        "attention.value_length_swa": sliding_size,
        "attention.sliding_window": config.sliding_window,
        "attention.sliding_window_pattern": sliding,
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
        "rope.freq_base": float(global_rope["rope_theta"]),
        "rope.freq_base_swa": float(sliding_rope["rope_theta"]),
        "rope.dimension_count": global_size,
        "rope.dimension_count_swa": sliding_size,
        # Zero is no cap. Left out, the key would default to 30 in llama.cpp.
        "final_logit_softcapping": float(config.final_logit_softcapping or 0),
    }
    if has_experts:
        settings["expert_count"] = config.num_experts
        settings["expert_used_count"] = config.top_k_experts
        settings["expert_feed_forward_length"] = config.moe_intermediate_size
    metadata: dict[str, Any] = {"general.architecture": "gemma4"}
    metadata |= {f"gemma4.{key}": value for key, value in settings.items()}
    suppressed = checkpoint.optional_json("generation_config.json").get("suppress_tokens")
    if isinstance(suppressed, list) and all(id in range(config.vocab_size) for id in suppressed):
        metadata["tokenizer.ggml.suppress_tokens"] = [int(id) for id in suppressed]
    return metadata | read_gemma4_vocabulary(checkpoint), tensors


def _rope(config: Any, layer_type: str, rope_type: str) -> dict[str, Any]:
    rope = config.rope_parameters.get(layer_type) or {}
    if rope.get("rope_type") != rope_type or rope.get("factor", 1) != 1:
        raise UnsupportedError(
            f"cannot convert the rotary settings {rope} of Gemma 4's {layer_type} layers; "
            f"only unscaled {rope_type!r} works"
        )
    return rope


def one_or_each(per_layer: list[int]) -> int | list[int]:
    return per_layer[0] if len(set(per_layer)) == 1 else per_layer
