"""Tells a copy of a model's own matrix, stored beside an adapter, from one that was retrained."""

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from torch import Tensor, nn

from ailia_kernels import ops
from ailia_kernels.reference import FLOAT_TYPES
from ailia_loaders.gguf.file import GGUFFile
from ailia_py.models import Decoder
from ailia_py.models.adapted import Adapted
from ailia_py.models.layers import PackedEmbedding, PackedLinear, StoredLinear

__all__ = ["changed_rows", "stored_rows"]

_ELEMENTS_AT_ONCE = 1 << 23


def changed_rows(model: Decoder, name: str, layer: nn.Module, copy: Tensor) -> int:
    """How many rows of `copy` differ from those of `layer` by more than the rounding of either.

    `name` is the layer's in `model`.
    """
    layer = layer.base if isinstance(layer, Adapted) else layer
    tensors = GGUFFile(model.path).tensors
    stored = tensors.get(f"{name}.weight", tensors["token_embd.weight"])  # a tied head has none
    weight = layer.get_parameter("weight")
    floats = [each.dtype for each in (copy, weight) if each.is_floating_point()]
    tolerance = max([_rounding(stored.type), *(torch.finfo(each).eps for each in floats)])

    every, gaps, norms = torch.arange(len(copy)), [], []
    for ids in every.split(_ELEMENTS_AT_ONCE // copy.shape[1] + 1):
        ours = stored_rows(layer, ids)
        gaps.append((copy[ids].float() - ours).norm(dim=1))
        norms.append(ours.norm(dim=1))
    norm = torch.cat(norms)
    # The rows of untrained tokens can be too small for the file's type to hold.
    same = torch.cat(gaps) <= tolerance * norm.clamp(min=0.1 * norm.mean())
    return int((~same).sum())


def _rounding(type: GGMLQuantizationType) -> float:
    """How far storing a row as `type` may move it, relative to its norm."""
    if type in FLOAT_TYPES:
        return torch.finfo(FLOAT_TYPES[type]).eps
    block_size, block_bytes = GGML_QUANT_SIZES[type]
    # About 2.5 times the usual error, which covers blocks that one outlier dominates.
    return 5 * 2 ** (-8 * block_bytes / block_size)


def stored_rows(layer: nn.Module, ids: Tensor) -> Tensor:
    """These rows of a layer's own matrix, as float32 on the CPU."""
    layer = layer.base if isinstance(layer, Adapted) else layer
    weight = layer.get_parameter("weight").detach()
    ids = ids.to(weight.device)
    if isinstance(layer, PackedLinear | PackedEmbedding):
        rows = ops.lookup(layer.packed, ids)
    else:
        rows = weight[ids].float()
    scale = layer.scale if isinstance(layer, StoredLinear) else None
    return (rows if scale is None else rows * scale.detach()).cpu()
