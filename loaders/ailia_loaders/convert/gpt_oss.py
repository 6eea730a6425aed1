"""`gpt-oss`. Experts that are published in MXFP4 keep their bits, in GGUF's order."""

from collections.abc import Iterator
from functools import partial

import gguf
import torch
from torch import Tensor

from ailia_loaders.convert.checkpoint import Checkpoint, Conversion, rename, require_setting
from ailia_loaders.convert.decoder import decoder_metadata, rope_settings
from ailia_loaders.convert.experts import expert_counts
from ailia_loaders.convert.writer import TensorSource
from ailia_loaders.errors import BrokenFileError, UnsupportedError

__all__ = ["describe"]

_BLOCK = 32  # weights that share a scale
_EVEN, _ODD, _ALL = slice(0, None, 2), slice(1, None, 2), slice(None)
# Each GGUF stack, with the checkpoint's tensor and the outputs of it that it takes.
_STACKS = {
    "ffn_gate_exps": ("gate_up_proj", _EVEN),
    "ffn_up_exps": ("gate_up_proj", _ODD),
    "ffn_down_exps": ("down_proj", _ALL),
}


def describe(checkpoint: Checkpoint) -> Conversion:
    config = checkpoint.config
    depth = config.num_hidden_layers
    require_setting(config, "swiglu_alpha", 1.702)
    require_setting(config, "swiglu_limit", 7)
    require_setting(config, "attention_bias", True)
    require_setting(
        config, "layer_types", (["sliding_attention", "full_attention"] * depth)[:depth]
    )
    rope = config.rope_parameters
    if rope["rope_type"] == "yarn" and rope.get("truncate", True):  # we read it as false
        raise UnsupportedError("cannot convert gpt_oss with yarn scaling that has truncate = True")
    tensors = rename(checkpoint.decoder_tensors(".experts."), gguf.MODEL_ARCH.GPT_OSS, depth)
    tensors.setdefault("output.weight", tensors["token_embd.weight"])  # llama.cpp ties none
    for index in range(depth):
        for stack, (name, outputs) in _STACKS.items():
            weight, bias = _experts(checkpoint, f"model.layers.{index}.mlp.experts.{name}", outputs)
            tensors |= {f"blk.{index}.{stack}.weight": weight, f"blk.{index}.{stack}.bias": bias}
    settings = rope_settings(rope | {"truncate": None}) | expert_counts(config, config.num_experts)
    settings["expert_feed_forward_length"] = config.intermediate_size
    settings["attention.sliding_window"] = config.sliding_window
    return decoder_metadata(checkpoint, "gpt-oss", settings), tensors


def _experts(
    checkpoint: Checkpoint, name: str, outputs: slice
) -> tuple[TensorSource, TensorSource]:
    """Some of the `outputs` of a stack, as weights [experts, outputs, inputs] and biases."""
    config = checkpoint.config
    count, width, hidden = config.num_experts, config.hidden_size, config.intermediate_size
    columns, rows = (hidden, width) if outputs == _ALL else (width, 2 * hidden)
    shape = (count, len(range(rows)[outputs]), columns)
    bias = checkpoint.tensor(f"{name}_bias", (count, rows)).map(lambda x: x[:, outputs])
    if not checkpoint.is_mxfp4:
        stored = checkpoint.tensor(name, (count, columns, rows))  # a piece is whole experts
        return TensorSource(shape, lambda: (x.mT[:, outputs] for x in stored.pieces())), bias
    if columns % _BLOCK:
        raise BrokenFileError(f"config.json gives {name} {columns} inputs, which MXFP4 cannot hold")
    blocks = checkpoint.tensor(f"{name}_blocks", (count, rows, columns // _BLOCK, _BLOCK // 2))
    scales = checkpoint.tensor(f"{name}_scales", (count, rows, columns // _BLOCK))
    pieces = partial(_repacked, blocks, scales, outputs)
    return TensorSource(shape, pieces, gguf.GGMLQuantizationType.MXFP4), bias


def _repacked(blocks: TensorSource, scales: TensorSource, outputs: slice) -> Iterator[Tensor]:
    """A checkpoint's byte holds two neighbours; a GGUF's holds weights i and i + 16."""
    by_expert = (
        (x[outputs] for piece in each.pieces() for x in piece) for each in (blocks, scales)
    )
    for pairs, exponents in zip(*by_expert, strict=True):
        low, high = torch.stack([pairs & 0xF, pairs >> 4], -1).flatten(-2).chunk(2, -1)
        yield torch.cat([exponents[..., None], low | high << 4], -1).flatten(1)
