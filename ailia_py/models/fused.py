"""Reads a tensor that stacks several layers' rows as if the file held each layer alone."""

from collections.abc import Container, Mapping
from dataclasses import replace

from ailia_loaders.gguf.file import TensorInfo

__all__ = ["held_apart", "split_rows"]

# Each stack's layers, in the order of their rows.
_STACKS = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}


def held_apart(fused: str, layers: Container[str]) -> list[str]:
    """Those of a model's `layers` that a file's layer `fused` stacks; none if it is no stack."""
    block, _, role = fused.rpartition(".")
    return [name for part in _STACKS.get(role, ()) if (name := f"{block}.{part}") in layers]


def split_rows(
    tensors: Mapping[str, TensorInfo], fused: str, rows: Mapping[str, int]
) -> dict[str, TensorInfo]:
    """The weight, bias and scale of each layer in `rows`, cut in turn from those of `fused`.

    A row is whole blocks in any type, so nothing is copied. Each part keeps its stored `name`.
    """
    parts, start = {}, 0
    for layer, count in rows.items():
        for suffix in (".weight", ".bias"):
            if (whole := tensors.get(fused + suffix)) is not None:
                row_bytes = whole.n_bytes // whole.shape[0]
                data = whole.data[start * row_bytes : (start + count) * row_bytes]
                shape = (count, *whole.shape[1:])
                parts[layer + suffix] = replace(whole, shape=shape, n_bytes=len(data), data=data)
        if (scale := tensors.get(f"{fused}.scale")) is not None:
            parts[f"{layer}.scale"] = scale
        start += count
    return parts
