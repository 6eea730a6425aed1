"""Turns a GGUF file's tensors into modules."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias, get_args

import gguf
import torch
from torch import Tensor, nn

from ailia_kernels import FORMATS, Packed, Stack, ops
from ailia_kernels.operands import TILE_ROWS
from ailia_kernels.reference import FLOAT_TYPES
from ailia_loaders.gguf.file import GGUFFile, TensorInfo
from ailia_loaders.gguf.header import CUT_OFF
from ailia_py.errors import BrokenFileError, InvalidInputError, UnsupportedError

from .devices import in_host_memory, pick_device
from .fused import split_rows
from .layers import (
    MappedEmbedding,
    NarrowLinear,
    PackedEmbedding,
    PackedLinear,
    RMSNorm,
    frozen,
    plain_linear,
)
from .tile_cache import TileCache

__all__ = ["WeightMode", "Weights", "as_stored", "is_readable", "pick_device"]

WeightMode: TypeAlias = Literal["packed", "float32", "bfloat16"]
Shape: TypeAlias = tuple[int, ...]


def is_readable(type: gguf.GGMLQuantizationType) -> bool:
    return type in FLOAT_TYPES or hasattr(gguf.quants, type.name)


@dataclass(frozen=True)
class Weights:
    """A view of a file's tensors. Where a shape is given, the file's must equal it.

    Each tensor that is asked for counts as used; see `GGUFFile.usage`.
    """

    file: GGUFFile
    mode: WeightMode
    device: torch.device
    prefix: str = ""
    share: tuple[int, int] | None = None  # see `part`
    # Tensors that this view has in place of the file's, or with None, hides.
    overlay: Mapping[str, TensorInfo | None] = field(default_factory=dict, kw_only=True, hash=False)
    # The modules, by name, that are not on their parents' device.
    device_map: Mapping[str, torch.device] = field(default_factory=dict, kw_only=True, hash=False)
    exact: bool = field(default=False, kw_only=True)  # see `load_model`
    tile_cache: TileCache | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if self.mode not in get_args(WeightMode):
            choices = ", ".join(get_args(WeightMode))
            raise InvalidInputError(f"weights must be one of {choices}, not {self.mode!r}")
        if self.exact and self.mode == "bfloat16":
            raise InvalidInputError(
                'exact=True needs weights="packed" or "float32": bfloat16 rounds'
            )

    @property
    def dtype(self) -> torch.dtype:
        """The type of activations."""
        return torch.bfloat16 if self.mode == "bfloat16" else torch.float32

    def at(self, prefix: str) -> "Weights":
        return replace(self.placed(prefix), prefix=f"{self.prefix}{prefix}.")

    def placed(self, module: str) -> "Weights":
        """A view on the device of the module of this name."""
        device = self.device_map.get(self.prefix + module)
        return self if device is None else replace(self, device=device)

    def part(self, index: int, count: int) -> "Weights":
        """A view in which a stack of matrices is one of `count` equal runs of its rows."""
        return replace(self, share=(index, count))

    def unfused(self, fused: str, inputs: int, /, **rows: int) -> "Weights":
        """A view with the linear layers named in `rows`, where the file stacks them as `fused`."""
        if f"{fused}.weight" not in self:
            return self
        if twice := [name for name in rows if f"{name}.weight" in self]:
            raise BrokenFileError(
                f"{self.file.path.name} has both {self.prefix}{fused} and {self.prefix}{twice[0]}"
            )
        self.info(f"{fused}.weight", (sum(rows.values()), inputs))
        if f"{fused}.bias" in self:
            self.info(f"{fused}.bias", (sum(rows.values()),))
        layers = {self.prefix + name: count for name, count in rows.items()}
        names = (f"{self.prefix}{fused}.{kind}" for kind in ("weight", "bias", "scale"))
        held = {name: info.windowed() for name in names if (info := self.file.tensors.get(name))}
        parts = split_rows(held, self.prefix + fused, layers)
        return replace(self, overlay={**self.overlay, **parts})

    def without(self, *names: str) -> "Weights":
        """A view that lacks these tensors."""
        hidden = dict.fromkeys(self.prefix + name for name in names)
        return replace(self, overlay={**self.overlay, **hidden})

    def ignore(self, *patterns: str) -> None:
        """Let the file have tensors that match these shell patterns, although none is read."""
        self.file.usage.harmless_tensors.update(self.prefix + each for each in patterns)

    def __contains__(self, name: str) -> bool:
        return self._find(self.prefix + name) is not None

    def _find(self, name: str) -> TensorInfo | None:
        return self.overlay.get(name, self.file.tensors.get(name))

    def info(self, name: str, shape: Shape | None = None) -> TensorInfo:
        name = self.prefix + name
        if (info := self._find(name)) is None:
            raise BrokenFileError(f"{self.file.path.name} lacks the tensor {name}")
        self.file.check_unchanged()
        self.file.usage.tensors.add(info.name)
        info = info.windowed()
        if self.share is not None:
            index, count = self.share
            data, rows = info.data.view(count, -1)[index], math.prod(info.shape[:-1]) // count
            info = replace(info, shape=(rows, info.shape[-1]), n_bytes=len(data), data=data)
        if (shape is not None and info.shape != shape) or not min(info.shape, default=0):
            raise BrokenFileError(
                f"{self.file.path.name}: {name} has the shape {info.shape}, "
                f"but the metadata implies {shape or 'one that is not empty'}"
            )
        if not is_readable(info.type):
            raise UnsupportedError(f"{name} has the type {info.type.name}, which cannot be read")
        return info

    def tensor(
        self, name: str, dtype: torch.dtype | None = None, shape: Shape | None = None
    ) -> Tensor:
        info = self.info(name, shape)
        dtype = dtype or self.dtype
        # Downloaders make the whole file first. A warning only, since people also zero layers.
        if name.endswith("norm.weight") and _is_all_zero(info):
            problem = f"{self.file.path.name} has norms that are all zero"
            warnings.warn(f"{problem}: unless that is meant, {CUT_OFF}", RuntimeWarning, 1)
        if info.type in FLOAT_TYPES:
            values = info.data.view(FLOAT_TYPES[info.type]).to(self.device, dtype, copy=True)
        else:
            stored = as_stored(replace(info, data=info.data.to(self.device)))
            values = ops.dequantize(stored, dtype)
        self.file.release(info.name)
        return values.view(info.shape)

    def parameter(self, name: str, shape: Shape | None = None) -> nn.Parameter:
        return frozen(self.tensor(name, shape=shape))

    def rms_norm(self, name: str, eps: float, width: int | None = None) -> RMSNorm:
        return RMSNorm(self.tensor(f"{name}.weight", shape=(width,) if width else None), eps)

    def linear(self, name: str, shape: Shape | None = None) -> nn.Module:
        """A layer of the shape (outputs, inputs), with the bias and scale that the file has."""
        matrix = self._matrix(f"{name}.weight", shape)
        has_bias = f"{name}.bias" in self
        bias = self.tensor(f"{name}.bias", shape=(matrix.shape[0],)) if has_bias else None
        return self._linear(matrix, bias, self._scale(name))

    def stacks(self, name: str, shape: tuple[int, int, int], fused: int = 1) -> list[Stack]:
        """Layers of the shape (experts, outputs, inputs), with the file's biases and scales.

        There are `fused` of them, whose rows follow each other within each expert.
        """
        count, rows, columns = shape
        info = self.info(f"{name}.weight", (count, fused * rows, columns))
        type = info.type if self.mode == "packed" and info.type in FORMATS else None
        if type is None:
            data = self._floats(f"{name}.weight", info).view(count, fused, rows, columns)
        else:
            stored = info.data.view(count * fused, rows, -1)
            if missing := -rows % TILE_ROWS:  # each matrix starts a tile
                stored = nn.functional.pad(stored, (0, 0, 0, missing))
            whole = replace(info, shape=(*stored.shape[:2], columns), data=stored)
            data = self._tiled(whole).data.unflatten(0, (count, fused, -1))
        bias = scale = None
        if f"{name}.bias" in self:
            bias = self.tensor(f"{name}.bias", shape=(count, fused * rows)).view(count, fused, rows)
        if (scales := self._scales(name)) is not None and (scales != 1).any():
            scale = scales.to(self.device)[:, None].repeat(1, fused)
            if data.dtype == self.dtype:  # an `nn.Linear` has the scale in its weight
                data, scale = data.mul_(scale[..., None, None]), None

        def own(term: Tensor | None, index: int) -> Tensor | None:
            return None if term is None else term[:, index].contiguous()

        return [
            Stack(data[:, i], type, (rows, columns), own(bias, i), own(scale, i))
            for i in range(fused)
        ]

    def embedding(self, name: str, shape: Shape) -> nn.Module:
        matrix = self._matrix(f"{name}.weight", shape)
        if isinstance(matrix, Packed):
            return PackedEmbedding(matrix)
        return nn.Embedding.from_pretrained(matrix)

    def tied_linear(self, embedding: nn.Module) -> nn.Module:
        """An output head that shares the table's memory."""
        if isinstance(embedding, PackedEmbedding):
            return self._linear(embedding.packed, None)
        return self._linear(embedding.get_parameter("weight"), None)

    def mapped_table(self, name: str, shape: Shape) -> PackedEmbedding:
        """A table too large to expand in any mode. On the CPU it stays in the mapped file."""
        stored = as_stored(self.info(f"{name}.weight", shape))
        if self.placed(name).device.type != "cpu":
            data = stored.data.to(self.device)
        elif self.device_map.keys() == {name}:  # all else is on one GPU, whose steps are captured
            data = in_host_memory(stored.data, self.device)
        else:
            return MappedEmbedding(stored, self.file.watches)
        self.file.release(f"{self.prefix}{name}.weight")
        return PackedEmbedding(replace(stored, data=data))

    def _scale(self, name: str) -> float:
        if (scales := self._scales(name)) is None:
            return 1.0
        index, count = self.share or (0, 1)
        return scales[index * len(scales) // count].item()

    def _scales(self, name: str) -> Tensor | None:
        """What multiplies a layer's product. A stack of matrices has a number for each."""
        if f"{name}.scale" not in self:
            return None
        whole = replace(self, share=None, device=torch.device("cpu"))
        matrices = whole.info(f"{name}.weight").shape[:-2] or (1,)
        scales = whole.tensor(f"{name}.scale", torch.float32, matrices).flatten()
        if bad := scales[~scales.isfinite()].tolist():
            raise BrokenFileError(f"{self.file.path.name}: {self.prefix}{name}.scale is {bad[0]}")
        return scales

    def _linear(self, matrix: Packed | Tensor, bias: Tensor | None, scale: float = 1) -> nn.Module:
        if isinstance(matrix, Tensor) and matrix.dtype == self.dtype:
            return plain_linear(matrix if scale == 1 else matrix.mul_(scale), bias)
        held = None if scale == 1 else torch.tensor(scale, dtype=torch.float32, device=self.device)
        if isinstance(matrix, Packed):
            return PackedLinear(matrix, bias, held)
        return NarrowLinear(matrix, bias, held)

    def _matrix(self, name: str, shape: Shape | None) -> Packed | Tensor:
        info = self.info(name, shape)
        if len(info.shape) != 2:
            raise BrokenFileError(f"{self.file.path.name}: {info.name} is not a matrix")
        if self.mode == "packed" and info.type in FORMATS:
            return self._tiled(info)
        return self._floats(name, info)

    def _tiled(self, info: TensorInfo) -> Packed:
        tiled = (self.tile_cache or ops).tile(as_stored(info))
        self.file.release(info.name)
        return replace(tiled, data=tiled.data.to(self.device))

    def _floats(self, name: str, info: TensorInfo) -> Tensor:
        if self.mode != "packed":
            return self.tensor(name)
        if info.type == gguf.GGMLQuantizationType.F32 and _holds_bfloat16(info):
            return self.tensor(name, torch.bfloat16)
        # The rarer quantized types lose far more than bfloat16 does.
        return self.tensor(name, FLOAT_TYPES.get(info.type, None if self.exact else torch.bfloat16))


def _is_all_zero(info: TensorInfo) -> bool:
    return not info.data.numpy().any()


def _holds_bfloat16(info: TensorInfo) -> bool:
    """Converters often widen bfloat16 to F32. Narrowing it again loses nothing."""
    low_halves = info.data.view(torch.int16)[::2]
    return not (low_halves[:64].any() or low_halves.any())


def as_stored(info: TensorInfo) -> Packed:
    rows = math.prod(info.shape[:-1])
    return Packed(info.data.view(rows, -1), info.type, (rows, info.shape[-1]))
