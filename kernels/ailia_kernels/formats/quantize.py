"""Float rows to GGUF's block layouts."""

from collections.abc import Callable
from functools import partial

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from ailia_kernels.formats.quantize_k import quantize_q4_k, quantize_q5_k, quantize_q6_k
from ailia_kernels.formats.quantize_search import SCHEMES, quantize_weighted

__all__ = ["QUANTIZERS", "check_values", "quantize"]

# Weights handled at a time. The searches pass over them dozens of times: they must stay in cache.
_CHUNK = 1 << 17


def _cast(blocks: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return blocks.to(dtype).view(torch.uint8)


def _with_gguf(blocks: torch.Tensor, type: Type) -> torch.Tensor:
    # The reciprocal of a denormal scale overflows; that block's stored scale is zero anyway.
    with np.errstate(over="ignore", invalid="ignore"):
        return torch.from_numpy(gguf.quantize(blocks.numpy(), type))


def _with_search(blocks: torch.Tensor, type: Type) -> torch.Tensor:
    return quantize_weighted(blocks, type, torch.ones(blocks.shape[1]))


# Each takes float32 [blocks, block size] and gives uint8 [blocks, block bytes].
QUANTIZERS: dict[Type, Callable[[torch.Tensor], torch.Tensor]] = {
    Type.F32: partial(_cast, dtype=torch.float32),
    Type.F16: partial(_cast, dtype=torch.float16),
    Type.BF16: partial(_cast, dtype=torch.bfloat16),
    Type.Q4_0: partial(_with_gguf, type=Type.Q4_0),
    Type.Q4_1: partial(_with_gguf, type=Type.Q4_1),
    Type.Q5_0: partial(_with_gguf, type=Type.Q5_0),
    Type.Q5_1: partial(_with_gguf, type=Type.Q5_1),
    Type.Q8_0: partial(_with_gguf, type=Type.Q8_0),
    Type.Q2_K: partial(_with_search, type=Type.Q2_K),
    Type.Q3_K: partial(_with_search, type=Type.Q3_K),
    Type.Q4_K: quantize_q4_k,
    Type.Q5_K: quantize_q5_k,
    Type.Q6_K: quantize_q6_k,
    Type.IQ4_NL: partial(_with_search, type=Type.IQ4_NL),
    Type.IQ4_XS: partial(_with_search, type=Type.IQ4_XS),
}


def quantize(
    values: torch.Tensor, type: Type, importance: torch.Tensor | None = None
) -> torch.Tensor:
    """Packs `values` [rows, columns] as `type`, into uint8 [rows, row bytes] on the CPU.

    `importance` [columns] weights each column's squared error. Floats and Q8_0 have no use for it.
    Every type but F32 and BF16 keeps its values or scales in float16, so it raises ValueError
    for a value that float16 cannot hold.
    """
    if type not in QUANTIZERS:
        names = ", ".join(known.name for known in QUANTIZERS)
        raise ValueError(f"cannot quantize to {type.name}; the supported types are {names}")
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[type]
    rows, columns = values.shape
    if columns % block_size:
        raise ValueError(f"{type.name} needs a multiple of {block_size} columns, not {columns}")

    if importance is not None and importance.shape != (columns,):
        raise ValueError(f"{columns} columns cannot have an importance {list(importance.shape)}")
    if importance is not None and type in SCHEMES:
        if not (importance.isfinite() & (importance >= 0)).all():
            raise ValueError("an importance must be finite and not negative")
        check_values(values, type)
        return quantize_weighted(values.detach().cpu(), type, importance.to("cpu", torch.float32))

    blocks = values.detach().reshape(-1, block_size)
    packed = torch.empty(len(blocks), block_bytes, dtype=torch.uint8)
    step = _CHUNK // block_size
    for start in range(0, len(blocks), step):
        chunk = blocks[start : start + step].to("cpu", torch.float32).contiguous()
        check_values(chunk, type)
        packed[start : start + step] = QUANTIZERS[type](chunk)
    return packed.view(rows, columns // block_size * block_bytes)


def check_values(values: torch.Tensor, type: Type) -> None:
    """Raises ValueError for `values` that `type` cannot hold."""
    if type not in (Type.F32, Type.BF16):
        largest = values.abs().max().item()
        if not largest <= torch.finfo(torch.float16).max:  # written so that NaN fails too
            raise ValueError(f"{type.name} cannot hold a value of magnitude {largest:g}")
