"""The cache for stepping a model by hand."""

import torch

from ailia_kernels import LayerCache
from ailia_kernels.operands import row_length
from ailia_py.errors import InvalidInputError
from ailia_py.models import Decoder, Step
from ailia_py.models.step import FIRST_CAPACITY

from .slots import CacheType, SlotCache

__all__ = ["KVCache"]

_GROWTH = 4


class KVCache(SlotCache):
    """Room for `slots` sequences of up to `n_ctx` tokens; 0 means the model's own length.

        cache = KVCache(model)
        logits = model(ids, cache.step(ids.shape[1]))

    A slot is one page that is never evicted, so `layers[i].keys` is a tensor to read and edit.
    Lower one of `lengths` to forget the end of a sequence; recurrent layers can go back one step.
    `cache_type` is as for `Engine`. With "q8" those tensors are bytes: see `ailia_kernels.q8_rows`.
    """

    layers: dict[int, LayerCache]

    def __init__(
        self, model: Decoder, n_ctx: int = 0, slots: int = 1, *, cache_type: CacheType = "auto"
    ) -> None:
        super().__init__(model, n_ctx, slots, cache_type=cache_type)
        self.layers, self.capacity = {}, 0

    def reserve(self, length: int) -> None:
        """Make room for sequences of this length. Growing replaces `layers`."""
        super().reserve(length)
        if length <= self.capacity:
            return
        capacity = FIRST_CAPACITY
        while capacity < length:
            capacity *= _GROWTH
        capacity = min(capacity, self.n_ctx)
        grown = {}
        for index, layer in self.attention.items():
            row = row_length(self.dtype, layer.head_size)
            shape = (len(self.lengths), layer.key_heads, capacity, row)
            device = self.devices[index]
            parts = [torch.empty(shape, dtype=self.dtype, device=device) for _ in range(2)]
            for new, old in zip(parts, self.layers.get(index, ()), strict=False):
                for slot, used in enumerate(self.lengths):
                    new[slot, :, :used] = old[slot, :, :used]
            grown[index] = LayerCache(*parts)
        self.layers, self.capacity = grown, capacity

    def copy(self, source: int, target: int, length: int) -> None:
        """Start the slot `target` with the first `length` tokens of the slot `source`."""
        if self.recurrent.layers:
            self.recurrent.restore(target, length, self.recurrent.read(source, length))
        if source != target:
            for layer in self.layers.values():
                for part in layer:
                    part[target, :, :length] = part[source, :, :length]
        if self.positions:
            self.positions[target] = self.positions[source].copy()
        self.lengths[target] = length

    def step(self, count: int, slot: int = 0, last_only: bool = False) -> Step:
        """The step that appends `count` tokens to a slot; `last_only` keeps one row of logits."""
        if not 0 <= slot < len(self.lengths):
            raise InvalidInputError(f"slot must be from 0 to {len(self.lengths) - 1}, not {slot}")
        start = self.lengths[slot]
        if start < 0 or count < 1:
            raise InvalidInputError(f"cannot append {count} tokens to a sequence of {start}")
        self.reserve(start + count)
        table = torch.tensor(self.rows(slot, count), device=self.device)
        self.lengths[slot] += count
        wanted = torch.tensor([count - 1], device=self.device) if last_only else None
        step = self.step_of(table, wanted)
        if self.positions:  # they depend on the ids, which only the model will see
            step.positions, step.sequence = None, (self.positions[slot], start)
        return step
