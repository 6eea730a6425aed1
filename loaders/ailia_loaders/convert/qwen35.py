"""`qwen35`: Qwen 3.5 and its successors, with their drafting block."""

from functools import partial
from typing import Any

import gguf
import torch
from torch import Tensor

from ailia_loaders.convert.checkpoint import Checkpoint, Conversion, rename, require_setting
from ailia_loaders.convert.decoder import decoder_metadata, rope_settings
from ailia_loaders.convert.writer import TensorSource
from ailia_loaders.errors import UnsupportedError

__all__ = ["describe", "value_head_order"]

_LAYER_TYPES = ("linear_attention", "full_attention")
_DRAFTING = {
    "mtp.fc.weight": "nextn.eh_proj.weight",
    "mtp.pre_fc_norm_embedding.weight": "nextn.enorm.weight",
    "mtp.pre_fc_norm_hidden.weight": "nextn.hnorm.weight",
    "mtp.norm.weight": "nextn.shared_head_norm.weight",
}


def value_head_order(
    role: str, key_heads: int, value_heads: int, size: int
) -> tuple[int, Tensor] | None:
    """The dimension and the indices that take a delta net's tensor from transformers to GGUF.

    Value head j uses key head j // group in the one, and j % key_heads in the other.
    """
    heads = torch.arange(value_heads, device="cpu").view(key_heads, -1).T.flatten()
    channels = (heads[:, None] * size + torch.arange(size, device="cpu")).flatten()
    before = 2 * key_heads * size  # the queries and the keys
    joined = torch.cat([torch.arange(before, device="cpu"), before + channels])
    orders = dict.fromkeys(("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta"), (0, heads))
    orders |= {"attn_qkv": (0, joined), "ssm_conv1d": (0, joined)}
    return (orders | {"attn_gate": (0, channels), "ssm_out": (1, channels)}).get(role)


def describe(checkpoint: Checkpoint, architecture: str = "qwen35") -> Conversion:
    config = checkpoint.config.get_text_config()
    require_setting(config, "hidden_act", "silu")
    require_setting(config, "attention_bias", False)  # llama.cpp would not load the file
    require_setting(config, "linear_value_head_dim", config.linear_key_head_dim)
    if unknown := set(config.layer_types) - set(_LAYER_TYPES):
        raise UnsupportedError(f"cannot convert qwen35 with layers of the type {min(unknown)!r}")
    sizes = config.linear_num_key_heads, config.linear_num_value_heads, config.linear_key_head_dim
    if sizes[1] % sizes[0]:
        raise UnsupportedError(f"cannot convert {sizes[1]} value heads over {sizes[0]} key heads")

    found = checkpoint.decoder_tensors()
    block, head = _drafting_tensors(checkpoint, config, found)
    depth = config.num_hidden_layers + bool(block)
    found = {name.replace(".dt_bias", ".dt_proj.bias"): x for name, x in (found | block).items()}
    tensors = {}
    for name, tensor in (
        rename(found, gguf.MODEL_ARCH[architecture.upper()], depth) | head
    ).items():
        role = name.split(".")[-2]
        if role == "ssm_a":
            name, tensor = name.removesuffix(".weight"), tensor.map(lambda log: -log.exp())
        elif role == "ssm_conv1d":
            tensor = tensor.map(lambda taps: taps.squeeze(1))
        elif role.endswith("norm") and role != "ssm_norm":
            tensor = tensor.map(lambda weight: weight + 1)
        if order := value_head_order(role, *sizes):
            tensor = tensor.map(partial(_select, *order))
        tensors[name] = tensor

    rope = config.rope_parameters
    settings = (
        rope_settings(rope)
        | _layer_pattern(config.layer_types, depth)
        | {
            "block_count": depth,
            "nextn_predict_layers": 1 if block else None,
            "rope.dimension_count": int(config.head_dim * rope.get("partial_rotary_factor", 1)),
            "rope.dimension_sections": [*rope.get("mrope_section", (11, 11, 10)), 0],
            "ssm.conv_kernel": config.linear_conv_kernel_dim,
            "ssm.group_count": sizes[0],
            "ssm.time_step_rank": sizes[1],
            "ssm.state_size": sizes[2],
            "ssm.inner_size": sizes[1] * sizes[2],
        }
    )
    return decoder_metadata(checkpoint, architecture, settings), tensors


def _select(dimension: int, indices: Tensor, values: Tensor) -> Tensor:
    return values.index_select(dimension, indices.to(values.device))


def _layer_pattern(layer_types: list[str], depth: int) -> dict[str, Any]:
    """As an interval where there is one, which is all that older readers know."""
    recurs = [kind == _LAYER_TYPES[0] for kind in layer_types]
    interval = [*recurs, False].index(False) + 1
    if recurs == [(index + 1) % interval != 0 for index in range(len(recurs))]:
        return {"full_attention_interval": interval}
    return {"attention.recurrent_layers": recurs + [False] * (depth - len(recurs))}


def _drafting_tensors(
    checkpoint: Checkpoint, config: Any, decoder: dict[str, TensorSource]
) -> tuple[dict[str, TensorSource], dict[str, TensorSource]]:
    """The drafting block as one more layer of the decoder, and its own tensors by GGUF names.

    Both are empty where the checkpoint has none, as after fine-tuning with transformers.
    """
    if _LAYER_TYPES[1] not in config.layer_types:
        return {}, {}
    like, own = f"model.layers.{config.layer_types.index(_LAYER_TYPES[1])}.", "mtp.layers.0."
    width, index = config.hidden_size, config.num_hidden_layers
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(_DRAFTING, (width,))
    shapes["mtp.fc.weight"] = width, 2 * width
    shapes |= {n.replace(like, own): x.shape for n, x in decoder.items() if n.startswith(like)}
    found = checkpoint.extra_tensors(shapes)
    head = {f"blk.{index}.{new}": found.pop(old) for old, new in _DRAFTING.items() if old in found}
    return {name.replace(own, f"model.layers.{index}."): x for name, x in found.items()}, head
