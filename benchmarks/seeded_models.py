"""Files of real shapes and seeded weights. They time like real ones, and talk nonsense.

Run as a script, with a path, it writes Qwen 3.5 4B in Q4_K_M.
"""

import math
import sys
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from gguf import GGMLQuantizationType as Type
from gguf import TokenType

from ailia_kernels import FORMATS, Packed, reference
from ailia_loaders.convert.file_types import FILE_TYPES, choose_types
from ailia_loaders.convert.writer import TensorSource, write_gguf

Tensors = dict[str, tuple[tuple[int, ...], Type]]
Layout = tuple[dict[str, Any], Tensors]

_CONTROL = ("<pad>", "<eos>", "<bos>", "<unk>", "<|image>", "<image|>", "<|audio>", "<audio|>")
_TEMPLATE = "{{ bos_token }}{% for message in messages %}{{ message.content }}{% endfor %}"
_PIECE = 1 << 26  # weights made at a time


@dataclass(frozen=True)
class Shape:
    width: int
    mlp_widths: tuple[int, ...]  # of each layer
    key_heads: int
    shared_layers: int
    period: int  # every this-many-th layer is global
    vocabulary: int = 262_144
    heads: int = 8
    head_size: int = 256  # twice that in global layers
    window: int = 512
    vision: tuple[int, int] = (768, 16)  # width and depth
    audio: tuple[int, int] = (1024, 12)

    def is_sliding(self, layer: int) -> bool:
        return (layer + 1) % self.period != 0


SHAPES = {
    "E2B": Shape(1536, (6144,) * 15 + (12288,) * 20, key_heads=1, shared_layers=20, period=5),
    "E4B": Shape(2560, (10240,) * 42, key_heads=2, shared_layers=18, period=6),
    "tiny": Shape(256, (256,) * 4, 1, 2, 2, 512, 4, 64, 8, vision=(64, 1), audio=(64, 1)),
}


def model_layout(shape: Shape) -> Layout:
    """The types are those of unsloth's Q4_K_M files."""
    width, depth = shape.width, len(shape.mlp_widths)
    settings = {
        "block_count": depth,
        "context_length": 131_072,
        "embedding_length": width,
        "embedding_length_per_layer_input": 256,
        "feed_forward_length": list(shape.mlp_widths),
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.key_heads,
        "attention.sliding_window": shape.window,
        "attention.sliding_window_pattern": [shape.is_sliding(i) for i in range(depth)],
        "attention.shared_kv_layers": shape.shared_layers,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e6,
        "rope.freq_base_swa": 1e4,
        "final_logit_softcapping": 30.0,
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        settings |= {key: 2 * shape.head_size, f"{key}_swa": shape.head_size}
    tensors = {
        "token_embd": ((shape.vocabulary, width), Type.Q4_K),
        "per_layer_token_embd": ((shape.vocabulary, 256 * depth), Type.Q5_K),
        "per_layer_model_proj": ((256 * depth, width), Type.BF16),
        **_floats("", per_layer_proj_norm=(256,), output_norm=(width,)),
        **_floats("", rope_freqs=(shape.head_size,)),
    }
    for i, mlp in enumerate(shape.mlp_widths):
        at, size = f"blk.{i}.", shape.head_size * (1 if shape.is_sliding(i) else 2)
        finer = i < depth // 8 or i >= 7 * depth // 8 or (i - depth // 8) % 3 == 2
        mixed = Type.Q6_K if finer else Type.Q4_K
        norms = "attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm", "post_norm"
        tensors |= _floats(at, **dict.fromkeys(norms, (width,)), layer_output_scale=(1,))
        tensors |= _floats(at, attn_q_norm=(size,), attn_k_norm=(size,))
        tensors |= _floats(at, inp_gate=(256, width), proj=(width, 256))
        tensors |= {
            at + "attn_q": ((shape.heads * size, width), Type.Q4_K),
            at + "attn_k": ((shape.key_heads * size, width), Type.Q4_K),
            at + "attn_v": ((shape.key_heads * size, width), mixed),
            at + "attn_output": ((width, shape.heads * size), Type.Q4_K),
            at + "ffn_gate": ((mlp, width), Type.Q4_K),
            at + "ffn_up": ((mlp, width), Type.Q4_K),
            at + "ffn_down": ((width, mlp), mixed),
        }
    metadata = {"general.architecture": "gemma4", **_vocabulary(shape.vocabulary)}
    return metadata | {f"gemma4.{key}": value for key, value in settings.items()}, _named(tensors)


def projector_layout(shape: Shape) -> Layout:
    """Both towers in bfloat16, with bounds on their linear layers."""
    metadata: dict[str, Any] = {"general.architecture": "clip"}
    for tower, (width, depth), head in (("vision", shape.vision, 64), ("audio", shape.audio, 128)):
        settings = {
            "projector_type": f"gemma4{tower[0]}",
            "projection_dim": shape.width,
            "embedding_length": width,
            "feed_forward_length": 4 * width,
            "block_count": depth,
            "attention.head_count": max(1, width // head),
            "attention.layer_norm_epsilon": 1e-6,
        }
        metadata |= {f"clip.{tower}.{key}": value for key, value in settings.items()}
        metadata[f"clip.has_{tower}_encoder"] = True
    metadata |= {"clip.vision.patch_size": 16, "clip.audio.num_mel_bins": 128}

    (v, v_depth), (a, a_depth) = shape.vision, shape.audio
    tensors = _floats("v.", patch_embd=(v, 3, 16, 16), position_embd=(2, 10240, v))
    tensors |= _floats("a.conv1d.", **{"0": (128, 1, 3, 3), "0.norm": (128,)})
    tensors |= _floats("a.conv1d.", **{"1": (32, 128, 3, 3), "1.norm": (32,)})
    tensors |= _floats("a.", input_projection=(a, 1024))
    plain = {"mm.input_projection": (shape.width, v), "a.pre_encode.out": (1536, a)}
    plain["mm.a.input_projection"] = (shape.width, 1536)
    clamped = {}
    for at in (f"v.blk.{i}." for i in range(v_depth)):
        tensors |= _floats(at, ln1=(v,), ln2=(v,), attn_post_norm=(v,), ffn_post_norm=(v,))
        tensors |= _floats(at, attn_q_norm=(64,), attn_k_norm=(64,))
        clamped |= {f"{at}attn_{name}": (v, v) for name in ("q", "k", "v", "out")}
        clamped |= {at + "ffn_gate": (4 * v, v), at + "ffn_up": (4 * v, v)}
        clamped[at + "ffn_down"] = (v, 4 * v)
    for at in (f"a.blk.{i}." for i in range(a_depth)):
        norms = ["attn_pre_norm", "attn_post_norm", "conv_norm", "norm_conv", "ln2"]
        for half in ("", "_1"):
            norms += f"ffn_norm{half}", f"ffn_post_norm{half}"
            clamped |= {f"{at}ffn_up{half}": (4 * a, a), f"{at}ffn_down{half}": (a, 4 * a)}
        tensors |= _floats(at, **dict.fromkeys(norms, (a,)))
        tensors |= _floats(at, per_dim_scale=(min(a, 128),), conv_dw=(a, 5))
        clamped |= {f"{at}attn_{name}": (a, a) for name in ("q", "k", "v", "out")}
        clamped |= {at + "conv_pw1": (2 * a, a), at + "conv_pw2": (a, a)}
        plain[at + "attn_k_rel"] = (a, a)
    tensors |= {name: (size, Type.BF16) for name, size in (plain | clamped).items()}
    bounds = [f"{side}_{end}" for side in ("input", "output") for end in ("min", "max")]
    limits = {f"{name}.{bound}": ((1,), Type.F32) for name in clamped for bound in bounds}
    return metadata, _named(tensors) | limits


def qwen35_layout(depth: int = 32, vocabulary: int = 248_320) -> Layout:
    """Qwen 3.5 4B and its drafting block, in the types of a plain Q4_K_M."""
    width, mlp, channels, values = 2560, 9216, 8192, 4096
    settings = {
        "block_count": depth + 1,
        "nextn_predict_layers": 1,
        "context_length": 262_144,
        "embedding_length": width,
        "feed_forward_length": mlp,
        "full_attention_interval": 4,
        "attention.head_count": 16,
        "attention.head_count_kv": 4,
        "attention.key_length": 256,
        "attention.value_length": 256,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "rope.freq_base": 1e7,
        "ssm.conv_kernel": 4,
        "ssm.group_count": 16,
        "ssm.time_step_rank": 32,
        "ssm.state_size": 128,
        "ssm.inner_size": values,
    }
    Shapes = dict[str, tuple[int, ...]]
    common: Shapes = {"attn_norm": (width,), "post_attention_norm": (width,)}
    common |= {"ffn_gate": (mlp, width), "ffn_up": (mlp, width), "ffn_down": (width, mlp)}
    attention = common | {"attn_q": (8192, width), "attn_k": (1024, width), "attn_v": (1024, width)}
    attention |= {"attn_q_norm": (256,), "attn_k_norm": (256,), "attn_output": (width, 4096)}
    delta_net = common | {"attn_qkv": (channels, width), "attn_gate": (values, width)}
    delta_net |= {"ssm_beta": (32, width), "ssm_alpha": (32, width), "ssm_conv1d": (channels, 4)}
    delta_net |= {"ssm_norm": (128,), "ssm_out": (width, values)}
    drafting = attention | {"nextn.eh_proj": (width, 2 * width)}
    drafting |= {f"nextn.{name}norm": (width,) for name in ("e", "h", "shared_head_")}
    shapes: Shapes = {"token_embd.weight": (vocabulary, width), "output_norm.weight": (width,)}
    for i in range(depth + 1):
        block = drafting if i == depth else delta_net if (i + 1) % 4 else attention
        shapes |= {f"blk.{i}.{name}.weight": size for name, size in block.items()}
        if block is delta_net:
            shapes |= {f"blk.{i}.ssm_a": (32,), f"blk.{i}.ssm_dt.bias": (32,)}
    types = choose_types(shapes, FILE_TYPES["Q4_K_M"])
    metadata = {"general.architecture": "qwen35", **_vocabulary(vocabulary)}
    metadata |= {f"qwen35.{key}": value for key, value in settings.items()}
    return metadata, {name: (size, types[name]) for name, size in shapes.items()}


def write(path: Path, layout: Layout) -> Path:
    metadata, tensors = layout
    sources = {
        name: TensorSource(size, partial(_pieces, name, size, type))
        for name, (size, type) in tensors.items()
    }
    write_gguf(path, metadata, sources, {name: type for name, (_, type) in tensors.items()})
    return path


def _floats(prefix: str, **sizes: tuple[int, ...]) -> Tensors:
    return {prefix + name: (size, Type.F32) for name, size in sizes.items()}


def _named(tensors: Tensors) -> Tensors:
    return {f"{name}.weight": entry for name, entry in tensors.items()}


def _vocabulary(size: int) -> dict[str, Any]:
    kinds = dict.fromkeys(_CONTROL, TokenType.CONTROL)
    kinds |= {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
    kinds |= dict.fromkeys(("▁", "t", "▁t", "\n"), TokenType.NORMAL)
    kinds |= {f"▁t{index}": TokenType.NORMAL for index in range(size - len(kinds))}
    roles = ("padding", "eos", "bos", "unknown")
    return {
        "tokenizer.ggml.model": "gemma4",
        "tokenizer.ggml.tokens": list(kinds),
        "tokenizer.ggml.token_type": list(map(int, kinds.values())),
        "tokenizer.ggml.merges": ["▁ t"],
        "tokenizer.chat_template": _TEMPLATE,
        **{f"tokenizer.ggml.{role}_token_id": id for id, role in enumerate(roles)},
    }


def _pieces(name: str, size: tuple[int, ...], type: Type) -> Iterator[torch.Tensor]:
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    if type in FORMATS:
        for start in range(0, math.prod(size), _PIECE):
            yield _blocks(type, min(_PIECE, math.prod(size) - start), size[1] ** -0.5, generator)
    elif len(size) > 1:  # the published F32 matrices hold bfloat16 values too
        yield (torch.randn(size, generator=generator) * math.prod(size[1:]) ** -0.5).bfloat16()
    elif name.endswith(("_min", "_max")):
        yield torch.full(size, 8.0 if name.endswith("_max") else -8.0)
    elif name.endswith("ssm_a"):  # heads that remember from one token to hundreds
        yield -torch.logspace(-2.5, 0.5, size[0])
    elif name.startswith("rope_freqs"):
        yield torch.where(torch.arange(size[0]) < size[0] // 4, 1.0, 1e30)
    else:  # attention is unscaled, so the keys' norm is small, as in the real files
        typical = 0.1 if "k_norm" in name else 0.8 if "output_scale" in name else 1.0
        yield typical * (0.75 + 0.5 * torch.rand(size, generator=generator))


def _blocks(type: Type, weights: int, spread: float, generator: torch.Generator) -> torch.Tensor:
    """Random codes and scales, in a K type: far quicker than quantizing random floats."""
    format = FORMATS[type]
    count = weights // format.block_size
    words = torch.empty(-(-count * format.block_bytes // 8), dtype=torch.int64)
    data = words.random_(-(2**63), None, generator=generator).view(torch.uint8)
    blocks = data[: count * format.block_bytes].view(count, -1)
    # Minimums that are half the codes' range, on average, centre the weights on zero.
    fields = list(zip(format.halves, (1, (2**format.bits - 1) / 2), strict=False))

    def set_scale(scale: float) -> None:
        for offset, factor in fields:
            blocks.view(torch.float16)[:, offset // 2] = scale * factor

    set_scale(1.0)
    sample = Packed(blocks[:64], type, (len(blocks[:64]), format.block_size))
    set_scale(spread / float(reference.lookup(sample, torch.arange(sample.shape[0])).std()))
    return blocks


if __name__ == "__main__":
    write(Path(sys.argv[1]), qwen35_layout())
