"""Builds a model from a file's header alone, to learn whether it would load."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from ailia_loaders.gguf.file import GGUFFile, TensorInfo

from .layers import PackedEmbedding
from .weights import Shape, Weights

__all__ = ["DryRun"]


@dataclass(frozen=True)
class DryRun(Weights):
    """Checks and lists the tensors that a model asks for, and reads none."""

    used: set[TensorInfo] = field(default_factory=set)
    mapped: set[TensorInfo] = field(default_factory=set)

    @classmethod
    def of(cls, file: GGUFFile) -> "DryRun":
        return cls(file, "float32", torch.device("cpu"))

    def info(self, name: str, shape: Shape | None = None) -> TensorInfo:
        info = super().info(name, shape)
        self.used.add(self.file.tensors[info.name])  # `info` may be a part of it
        return info

    def tensor(
        self, name: str, dtype: torch.dtype | None = None, shape: Shape | None = None
    ) -> Tensor:
        return torch.ones(()).expand(self.info(name, shape).shape)

    def mapped_table(self, name: str, shape: Shape) -> PackedEmbedding:
        self.mapped.add(self.file.tensors[self.info(f"{name}.weight", shape).name])
        return super().mapped_table(name, shape)
