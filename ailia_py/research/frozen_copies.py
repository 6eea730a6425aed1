"""Tells a copy of a model's own matrix, stored beside an adapter, from one that was retrained."""

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from torch import Tensor, nn

from ailia_kernels import ops
from ailia_kernels.reference import FLOAT_TYPES
from ailia_loaders.gguf.file import GGUFFile
from ailia_py.errors import UnsupportedError
from ailia_py.models import Decoder
from ailia_py.models.layers import PackedLinear, StoredLinear

from .lora import LoRALinear, linear_layers

__all__ = ["check_frozen_copy"]

_ELEMENTS_AT_ONCE = 1 << 23


def check_frozen_copy(model: Decoder, name: str, copy: Tensor, where: str) -> None:
    """Refuse `copy` unless each row is that of the layer `name`, up to the rounding of either.

    `where` names the copy in the error.
    """
    layer = linear_layers(model).get(name)
    layer = layer.base if isinstance(layer, LoRALinear) else layer
    if layer is None or copy.shape != (layer.out_features, layer.in_features):
        raise UnsupportedError(f"{where} fits no linear layer of {model.path.name}")
    tensors = GGUFFile(model.path).tensors
    stored = tensors.get(f"{name}.weight", tensors["token_embd.weight"])  # a tied head has none
    weight = layer.get_parameter("weight")
    floats = [each.dtype for each in (copy, weight) if each.is_floating_point()]
    tolerance = max([_rounding(stored.type), *(torch.finfo(each).eps for each in floats)])

    every, gaps, norms = torch.arange(len(copy)), [], []
    for ids in every.split(_ELEMENTS_AT_ONCE // layer.in_features + 1):
        ours = _rows(layer, ids)
        gaps.append((copy[ids].float() - ours).norm(dim=1))
        norms.append(ours.norm(dim=1))
    norm = torch.cat(norms)
    # The rows of untrained tokens can be too small for the file's type to hold.
    same = torch.cat(gaps) <= tolerance * norm.clamp(min=0.1 * norm.mean())
    if not same.all():
        raise UnsupportedError(
            f"{where} differs from {name} of {model.path.name} in {int((~same).sum()):,} rows, so "
            "it was retrained or is another model's; merge the adapter with PEFT, and convert that"
        )


def _rounding(type: GGMLQuantizationType) -> float:
    """How far storing a row as `type` may move it, relative to its norm."""
    if type in FLOAT_TYPES:
        return torch.finfo(FLOAT_TYPES[type]).eps
    block_size, block_bytes = GGML_QUANT_SIZES[type]
    # About 2.5 times the usual error, which covers blocks that one outlier dominates.
    return 5 * 2 ** (-8 * block_bytes / block_size)


def _rows(layer: nn.Module, ids: Tensor) -> Tensor:
    weight = layer.get_parameter("weight").detach()
    ids = ids.to(weight.device)
    rows = ops.lookup(layer.packed, ids) if isinstance(layer, PackedLinear) else weight[ids].float()
    scale = layer.scale if isinstance(layer, StoredLinear) else None
    return (rows if scale is None else rows * scale.detach()).cpu()
