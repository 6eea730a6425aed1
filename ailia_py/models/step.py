"""What a decoder is told about the tokens of one forward pass."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ailia_kernels import LayerCache, Places, Rotation

from .rotary import Rotary

__all__ = ["Run", "Step"]


@dataclass
class Step:
    """A flat run of tokens, from any number of sequences, and the cache that they extend."""

    cache: Mapping[int, LayerCache]  # by layer; must have room for every position
    places: Places
    wanted: Tensor | None = None  # the rows that need logits; None for all
    hidden: Tensor | None = None  # set by the model: those rows after the last norm


@dataclass
class Run:
    """The state that the blocks of one forward pass share."""

    fused: bool  # whether blocks may skip their child modules
    positions: Tensor  # [batch, tokens]
    step: Step | None = None
    padding: Tensor | None = None  # without a cache: bool [batch, tokens]
    wanted: Tensor | None = None  # the rows to keep, until the others are dropped
    droppable: bool = False  # whether they may be dropped before the logits
    keys_and_values: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    _rotations: dict[Rotary, Rotation] = field(default_factory=dict)

    def rotation(self, rotary: Rotary) -> Rotation:
        if rotary not in self._rotations:
            self._rotations[rotary] = rotary(self.positions)
        return self._rotations[rotary]

    def drop_unwanted(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Narrow this pass, and tensors [..., tokens, width], to the rows that need logits.

        Allowed once no later layer writes the cache.
        """
        if self.step is None or self.wanted is None or not self.droppable:
            return tensors
        rows, self.wanted = self.wanted, None
        self.step = Step(self.step.cache, Places(*(column[rows] for column in self.step.places)))
        self.positions = self.positions[:, rows]
        self._rotations.clear()
        return tuple(tensor[..., rows, :] for tensor in tensors)

    def visible(self, window: int) -> Tensor:
        """Without a cache, the keys that each query sees: [batch, 1, queries, keys]."""
        order = torch.arange(self.positions.shape[1], device=self.positions.device)
        visible = (order[:, None] >= order)[None]
        if window:
            visible = visible & (self.positions[:, :, None] - window < self.positions[:, None])
        if self.padding is not None:  # padding sees itself, so that no softmax is empty
            visible = visible & ~self.padding[:, None] | (order[:, None] == order)
        return visible[:, None]
