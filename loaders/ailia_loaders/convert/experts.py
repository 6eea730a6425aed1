"""`qwen3moe`, `qwen3vlmoe`, `qwen35moe` and Mixtral: decoders whose MLPs are routed experts."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import gguf
from torch import Tensor

from ailia_loaders.convert import llama, qwen3vl, qwen35
from ailia_loaders.convert.checkpoint import Checkpoint, Conversion, rename, require_setting
from ailia_loaders.convert.decoder import decoder_metadata, rope_settings
from ailia_loaders.convert.writer import TensorSource
from ailia_loaders.errors import BrokenFileError

__all__ = [
    "describe_mixtral",
    "describe_qwen3_moe",
    "describe_qwen3_vl_moe",
    "describe_qwen35_moe",
    "expert_counts",
]


def describe_mixtral(checkpoint: Checkpoint) -> Conversion:
    config = checkpoint.config
    tensors = llama.llama_layout(_gate_and_up_apart(checkpoint.decoder_tensors()), config)
    settings = rope_settings(config.rope_parameters) | expert_counts(
        config, config.num_local_experts
    )
    settings["attention.sliding_window"] = config.sliding_window
    return decoder_metadata(checkpoint, "llama", settings), tensors


def describe_qwen3_moe(checkpoint: Checkpoint) -> Conversion:
    require_setting(checkpoint.config, "use_sliding_window", False)
    require_setting(checkpoint.config, "norm_topk_prob", True)
    return _qwen3_moe(checkpoint, "qwen3moe", {})


def describe_qwen3_vl_moe(checkpoint: Checkpoint) -> Conversion:
    require_setting(checkpoint.config.text_config, "attention_bias", False)
    return _qwen3_moe(checkpoint, "qwen3vlmoe", qwen3vl.multimodal_settings(checkpoint.config))


def _qwen3_moe(checkpoint: Checkpoint, architecture: str, own: dict[str, Any]) -> Conversion:
    config = checkpoint.config.get_text_config()
    require_setting(config, "hidden_act", "silu")
    require_setting(config, "decoder_sparse_step", 1)
    require_setting(config, "mlp_only_layers", [])
    found = _gate_and_up_apart(checkpoint.decoder_tensors())
    tensors = rename(found, gguf.MODEL_ARCH.QWEN3MOE, config.num_hidden_layers)
    settings = rope_settings(config.rope_parameters) | expert_counts(config, config.num_experts)
    settings["expert_feed_forward_length"] = config.moe_intermediate_size
    return decoder_metadata(checkpoint, architecture, settings | own), tensors


def describe_qwen35_moe(checkpoint: Checkpoint) -> Conversion:
    config = checkpoint.config.get_text_config()
    metadata, tensors = qwen35.describe(checkpoint, "qwen35moe")
    settings = expert_counts(config, config.num_experts) | {
        "expert_feed_forward_length": config.moe_intermediate_size,
        "expert_shared_feed_forward_length": config.shared_expert_intermediate_size,
    }
    for name, tensor in tensors.items():
        if name.endswith("ffn_gate_inp_shexp.weight"):
            tensors[name] = tensor.map(Tensor.flatten)
    metadata |= {f"qwen35moe.{key}": value for key, value in settings.items()}
    return metadata, _gate_and_up_apart(tensors)


def expert_counts(config: Any, experts: int) -> dict[str, Any]:
    if not 0 < (used := config.num_experts_per_tok) <= experts:
        raise BrokenFileError(f"config.json has num_experts_per_tok = {used}, of {experts} experts")
    return {"expert_count": experts, "expert_used_count": used}


def _gate_and_up_apart(tensors: dict[str, TensorSource]) -> dict[str, TensorSource]:
    """transformers fuses the two stacks. llama.cpp reads them so in few architectures."""
    apart = {}
    for name, tensor in tensors.items():
        if "gate_up" not in name:
            apart[name] = tensor
            continue
        experts, rows, width = tensor.shape
        for index, role in enumerate(("gate", "up")):
            pieces = partial(_halves, tensor, index)
            apart[name.replace("gate_up", role)] = TensorSource((experts, rows // 2, width), pieces)
    return apart


def _halves(fused: TensorSource, index: int) -> Iterator[Tensor]:
    return (piece.chunk(2, -2)[index] for piece in fused.pieces())  # a piece is whole experts
