"""A mixture of experts with Qwen3-30B-A3B's layers and seeded weights, in Q4_K_M.

python benchmarks/seeded_moe.py moe.gguf [--layers 48]
"""

import argparse
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from gguf import TokenType
from seeded_models import Layout, _pieces
from tokenizers.pre_tokenizers import ByteLevel

from ailia_loaders.convert import check_type, choose_types
from ailia_loaders.convert.writer import TensorSource, write_gguf

_CONTROL = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


@dataclass(frozen=True)
class Shape:
    layers: int = 10  # of the real model's 48
    width: int = 2048
    experts: int = 128
    experts_used: int = 8
    expert_width: int = 768
    heads: int = 32
    key_heads: int = 4
    head_size: int = 128
    vocabulary: int = 151_936


def model_layout(shape: Shape) -> Layout:
    """The types are those that llama-quantize chooses."""
    width, size = shape.width, shape.head_size
    settings = {
        "block_count": shape.layers,
        "context_length": 40_960,
        "embedding_length": width,
        "feed_forward_length": 3 * width,
        "expert_count": shape.experts,
        "expert_used_count": shape.experts_used,
        "expert_feed_forward_length": shape.expert_width,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.key_heads,
        "attention.key_length": size,
        "attention.value_length": size,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e6,
    }
    block = {
        **dict.fromkeys(("attn_norm", "ffn_norm"), (width,)),
        **dict.fromkeys(("attn_q_norm", "attn_k_norm"), (size,)),
        "attn_q": (shape.heads * size, width),
        **dict.fromkeys(("attn_k", "attn_v"), (shape.key_heads * size, width)),
        "attn_output": (width, shape.heads * size),
        "ffn_gate_inp": (shape.experts, width),
        "ffn_gate_exps": (shape.experts, shape.expert_width, width),
        "ffn_up_exps": (shape.experts, shape.expert_width, width),
        "ffn_down_exps": (shape.experts, width, shape.expert_width),
    }
    sizes: dict[str, tuple[int, ...]] = {"output_norm.weight": (width,)}
    sizes |= dict.fromkeys(("token_embd.weight", "output.weight"), (shape.vocabulary, width))
    sizes |= {f"blk.{i}.{name}.weight": n for i in range(shape.layers) for name, n in block.items()}
    types = choose_types(sizes, check_type("Q4_K_M"))
    metadata = {"general.architecture": "qwen3moe", **_vocabulary(shape.vocabulary)}
    metadata |= {f"qwen3moe.{key}": value for key, value in settings.items()}
    return metadata, {name: (each, types[name]) for name, each in sizes.items()}


def write(path: Path, layout: Layout) -> Path:
    metadata, tensors = layout
    sources = {
        name: TensorSource(size, partial(_pieces, name, _as_seeded(name, size), type))
        for name, (size, type) in tensors.items()
    }
    write_gguf(path, metadata, sources, {name: type for name, (_, type) in tensors.items()})
    return path


def _as_seeded(name: str, size: tuple[int, ...]) -> tuple[int, ...]:
    """A shape with as many weights. Their spread is one over the root of its second side.

    Small embeddings would drown in what attention adds, which is much the same for every token,
    and all tokens would then go to the same few experts.
    """
    if name == "token_embd.weight":
        return size[0] * size[1], 1
    return (size[0] * size[1], size[2]) if len(size) == 3 else size


def _vocabulary(size: int) -> dict[str, Any]:
    kinds = dict.fromkeys(_CONTROL, TokenType.CONTROL)
    kinds |= dict.fromkeys((*sorted(ByteLevel.alphabet()), "Ġt"), TokenType.NORMAL)
    kinds |= {f"Ġt{index}": TokenType.NORMAL for index in range(size - len(kinds))}
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen2",
        "tokenizer.ggml.tokens": list(kinds),
        "tokenizer.ggml.token_type": list(map(int, kinds.values())),
        "tokenizer.ggml.merges": ["Ġ t"],
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": _TEMPLATE,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--layers", type=int, default=Shape.layers)
    arguments = parser.parse_args()
    write(arguments.output, model_layout(Shape(arguments.layers)))
