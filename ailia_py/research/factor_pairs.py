"""Finds the two factors of each layer among an adapter file's tensors."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from ailia_py.errors import BrokenFileError, UnsupportedError

__all__ = ["Pairs", "pair_up"]

Pairs = dict[str, tuple[Tensor, Tensor]]  # by layer: a [rank, inputs] and b [outputs, rank]


def pair_up(path: Path, tensors: Mapping[str, Tensor], suffixes: tuple[str, str]) -> Pairs:
    pairs = {}
    for name in tensors:
        suffix = next((each for each in suffixes if name.endswith(each)), None)
        if suffix is None:
            raise UnsupportedError(
                f"{path}: {name} is not supported; only low-rank changes are, "
                "and in a PEFT folder a retrained embedding or head"
            )
        layer = name.removesuffix(suffix)
        if missing := [layer + each for each in suffixes if layer + each not in tensors]:
            raise BrokenFileError(f"{path} lacks the tensor {missing[0]}")
        a, b = (tensors[layer + each] for each in suffixes)
        if not (a.ndim == b.ndim == 2 and len(a) == b.shape[1] and a.numel() and b.numel()):
            raise BrokenFileError(
                f"{path}: the factors of {layer} are {list(b.shape)} and {list(a.shape)}, "
                "which do not multiply to a matrix"
            )
        pairs[layer] = a.float(), b.float()
    return pairs
