"""Which tensor gets which type in a file such as Q4_K_M: the choices of llama-quantize."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from gguf import GGML_QUANT_SIZES, LlamaFileType
from gguf import GGMLQuantizationType as Type

from ailia_loaders.errors import InvalidInputError

__all__ = ["EMBEDDINGS", "FILE_TYPES", "FileType", "check_type", "choose_types"]

Shapes = Mapping[str, tuple[int, ...]]


class FileType(NamedTuple):
    code: LlamaFileType
    base: Type  # of most matrices


FILE_TYPES = {
    "F32": FileType(LlamaFileType.ALL_F32, Type.F32),
    "F16": FileType(LlamaFileType.MOSTLY_F16, Type.F16),
    "BF16": FileType(LlamaFileType.MOSTLY_BF16, Type.BF16),
    "Q8_0": FileType(LlamaFileType.MOSTLY_Q8_0, Type.Q8_0),
    "Q6_K": FileType(LlamaFileType.MOSTLY_Q6_K, Type.Q6_K),
    "Q5_K_M": FileType(LlamaFileType.MOSTLY_Q5_K_M, Type.Q5_K),
    "Q5_K_S": FileType(LlamaFileType.MOSTLY_Q5_K_S, Type.Q5_K),
    "Q5_1": FileType(LlamaFileType.MOSTLY_Q5_1, Type.Q5_1),
    "Q5_0": FileType(LlamaFileType.MOSTLY_Q5_0, Type.Q5_0),
    "Q4_K_M": FileType(LlamaFileType.MOSTLY_Q4_K_M, Type.Q4_K),
    "Q4_K_S": FileType(LlamaFileType.MOSTLY_Q4_K_S, Type.Q4_K),
    "Q4_1": FileType(LlamaFileType.MOSTLY_Q4_1, Type.Q4_1),
    "Q4_0": FileType(LlamaFileType.MOSTLY_Q4_0, Type.Q4_0),
    "IQ4_NL": FileType(LlamaFileType.MOSTLY_IQ4_NL, Type.IQ4_NL),
    "IQ4_XS": FileType(LlamaFileType.MOSTLY_IQ4_XS, Type.IQ4_XS),
    "Q3_K_L": FileType(LlamaFileType.MOSTLY_Q3_K_L, Type.Q3_K),
    "Q3_K_M": FileType(LlamaFileType.MOSTLY_Q3_K_M, Type.Q3_K),
    "Q3_K_S": FileType(LlamaFileType.MOSTLY_Q3_K_S, Type.Q3_K),
    "Q2_K": FileType(LlamaFileType.MOSTLY_Q2_K, Type.Q2_K),
}
_ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}

_FLOATS = (Type.F32, Type.F16, Type.BF16)
# Convolutions, position tables, the audio encoder's first projection, routers, and AltUp's mixes.
_ALWAYS_F32 = re.compile(
    r"v\.(patch|position)_embd\.|a\.(conv1d|input_projection)\."
    r"|.*\.(conv_dw|shortconv\.conv|ssm_conv1d|ffn_gate_inp|altup_\w+_coef)\."
)
_NEVER_QUANTIZED = re.compile(r"per_layer_model_proj|altup_|laurel_")
EMBEDDINGS = ("token_embd.weight", "per_layer_token_embd.weight")
_NON_LINEAR = (Type.IQ4_NL, Type.IQ4_XS)
# In the smallest files, the type of `attn_v`, `attn_output` and `ffn_down`.
_WIDER = {
    LlamaFileType.MOSTLY_Q2_K: Type.Q3_K,
    LlamaFileType.MOSTLY_Q3_K_M: Type.Q4_K,
    LlamaFileType.MOSTLY_Q3_K_L: Type.Q5_K,
}
# For rows that are no multiple of 256: a type with blocks of 32 and at least as many bits.
_NARROW = {
    Type.Q2_K: Type.Q4_0,
    Type.Q3_K: Type.Q4_0,
    Type.IQ4_XS: Type.IQ4_NL,
    Type.Q4_K: Type.Q5_0,
    Type.Q5_K: Type.Q5_1,
    Type.Q6_K: Type.Q8_0,
}


def check_type(name: str) -> FileType:
    """The file type that a user's spelling names."""
    key = _ALIASES.get(name.upper(), name.upper())
    if key not in FILE_TYPES:
        raise InvalidInputError(f"unknown type {name!r}; choose one of {', '.join(FILE_TYPES)}")
    return FILE_TYPES[key]


def choose_types(shapes: Shapes, file_type: FileType, weighted: bool = False) -> dict[str, Type]:
    """The type of each tensor, from the GGUF names and PyTorch-order shapes of a whole file.

    `weighted` is for a file that is made with an importance matrix, which changes a few mixes.
    """
    exceptions = {} if file_type.base in _FLOATS else _exceptions(shapes, file_type, weighted)
    types = {}
    for name, shape in shapes.items():
        if len(shape) < 2 or not name.endswith(".weight") or _ALWAYS_F32.match(name):
            types[name] = Type.F32
        else:
            types[name] = _fit(exceptions.get(name, file_type.base), shape[-1])
    return types


def _exceptions(shapes: Shapes, file_type: FileType, weighted: bool) -> dict[str, Type]:
    """The matrices that suffer most from rounding, with the wider types they get."""
    heads = ("output.weight",) if "output.weight" in shapes else EMBEDDINGS
    types = dict.fromkeys(heads, Type.Q8_0 if file_type.base == Type.Q8_0 else Type.Q6_K)
    types |= dict.fromkeys(filter(_NEVER_QUANTIZED.search, shapes), Type.BF16)
    if "mm.soft_emb_norm.weight" in shapes:  # Gemma 3 stores it transposed, so blocks would not do
        types["mm.input_projection.weight"] = Type.F16

    values, outputs = (_in_layer_order(shapes, r) for r in ("attn_(v|qkv)", "attn_output"))
    types |= _value_types(values, file_type, _queries_per_key(shapes) >= 4)
    for role in ("ffn_down", "ffn_down_exps", "ffn_down_shexp"):
        types |= _down_types(_in_layer_order(shapes, role), file_type, weighted)

    # Llama 70B: its grouped value matrices are so small that another bit costs nearly nothing.
    grouped = shapes.get("blk.0.attn_v.weight") != shapes.get("blk.0.attn_q.weight")
    if len(_in_layer_order(shapes, "ffn_down")) == 80 and grouped:
        small = (Type.Q3_K, Type.Q4_K)
        types |= {name: Type.Q5_K for name in values if types.get(name, file_type.base) in small}
    if shapes.get("blk.0.ffn_down_exps.weight", (0,))[0] == 8:  # Mixtral's attention is tiny
        types |= dict.fromkeys(values + _in_layer_order(shapes, "attn_k"), Type.Q8_0)
        low = (Type.Q2_K, Type.Q3_K, Type.Q4_K, *_NON_LINEAR)
        if file_type.base in low and file_type.code != LlamaFileType.MOSTLY_Q3_K_L:
            types |= dict.fromkeys(outputs, Type.Q5_K)
    elif file_type.code in _WIDER:
        types |= dict.fromkeys(outputs, _WIDER[file_type.code])
    return types


def _value_types(names: list[str], file_type: FileType, are_small: bool) -> dict[str, Type]:
    """For `attn_v`. It is small where four or more query heads share each of its own."""
    types = _shared_types(names, file_type)
    if file_type.code == LlamaFileType.MOSTLY_Q4_K_S:
        types |= dict.fromkeys(names[:4], Type.Q5_K)
    elif file_type.code == LlamaFileType.MOSTLY_Q3_K_M:
        types |= dict.fromkeys(names[:2], Type.Q5_K)
    elif are_small and file_type.base in (Type.Q2_K, *_NON_LINEAR):
        types |= dict.fromkeys(names, Type.Q4_K if file_type.base == Type.Q2_K else Type.Q5_K)
    return types


def _down_types(names: list[str], file_type: FileType, weighted: bool) -> dict[str, Type]:
    """For `ffn_down`, which is most delicate in the first layers."""
    types, first, base = _shared_types(names, file_type), names[: len(names) // 8], file_type.base
    if file_type.code == LlamaFileType.MOSTLY_Q3_K_M:
        types |= dict.fromkeys(names[: len(names) // 16], Type.Q5_K)
    elif file_type.code == LlamaFileType.MOSTLY_Q4_K_S or (base in _NON_LINEAR and not weighted):
        types |= dict.fromkeys(first, Type.Q5_K)
    elif weighted and base in (Type.Q4_0, Type.Q5_0):
        types |= dict.fromkeys(first, Type.Q4_1 if base == Type.Q4_0 else Type.Q5_1)
    return types


def _shared_types(names: list[str], file_type: FileType) -> dict[str, Type]:
    """What `attn_v` and `ffn_down` both get."""
    if file_type.code in (LlamaFileType.MOSTLY_Q4_K_M, LlamaFileType.MOSTLY_Q5_K_M):
        return dict.fromkeys(_favoured(names), Type.Q6_K)
    return dict.fromkeys(names, _WIDER[file_type.code]) if file_type.code in _WIDER else {}


def _queries_per_key(shapes: Shapes) -> int:
    """In the first block with attention. llama.cpp counts none in LFM2, which starts without."""
    outputs = _in_layer_order(shapes, "attn_output")
    if not outputs or "blk.0.shortconv.conv.weight" in shapes:
        return 0
    queries = shapes[outputs[0]][-1]
    if keys := shapes.get(outputs[0].replace("attn_output", "attn_k")):
        return queries // keys[0]
    stacked = shapes.get(outputs[0].replace("attn_output", "attn_qkv"), (0,))[0]
    return 2 * queries // (stacked - queries) if stacked > queries else 0


def _in_layer_order(shapes: Shapes, role: str) -> list[str]:
    names = [name for name in shapes if re.fullmatch(rf"blk\.\d+\.{role}\.weight", name)]
    return sorted(names, key=lambda name: int(name.split(".")[1]))


def _favoured(names: list[str]) -> list[str]:
    """The first eighth, the last eighth, and every third one between them."""
    start, end = len(names) // 8, 7 * len(names) // 8
    return names[:start] + names[start + 2 : end : 3] + names[end:]


def _fit(type: Type, columns: int) -> Type:
    for candidate in (type, _NARROW.get(type, type)):
        if columns % GGML_QUANT_SIZES[candidate][0] == 0:
            return candidate
    return Type.F16
