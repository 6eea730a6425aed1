"""The keys and values of the tokens seen so far."""

import torch

from ailia_kernels import LayerCache, Places
from ailia_py.errors import ContextFullError, InvalidInputError
from ailia_py.models import Decoder, Step
from ailia_py.models.state import KeysAndValues, RecurrentRows
from ailia_py.models.step import FIRST_CAPACITY

from .recurrent import RecurrentStates

__all__ = ["KVCache"]

_GROWTH = 4


class KVCache:
    """Room for `slots` sequences of up to `n_ctx` tokens; 0 means the model's own length.

    Sliding layers keep their full length, so any prefix of a sequence can be continued.

        cache = KVCache(model)
        logits = model(ids, cache.step(ids.shape[1]))
    """

    def __init__(self, model: Decoder, n_ctx: int = 0, slots: int = 1) -> None:
        if n_ctx < 0 or slots < 1:
            raise InvalidInputError("n_ctx must not be negative, and there must be a slot")
        self.n_ctx = n_ctx or model.config.context_length
        self.lengths = [0] * slots  # lower one to forget the end of a sequence
        self.device = model.device
        narrow = model.weight_mode == "packed" and model.dtype == torch.float32
        self.dtype = torch.float16 if narrow else model.dtype
        self.capacity = 0
        self.layers: dict[int, LayerCache] = {}
        self._states = model.layer_states()
        self.recurrent = RecurrentStates(self._states, slots, self.device)

    def reserve(self, length: int) -> None:
        """Make room for sequences of this length. Growing replaces `layers`."""
        if length > self.n_ctx:
            raise ContextFullError(f"{length:,} tokens do not fit a context of {self.n_ctx:,}")
        if length <= self.capacity:
            return
        capacity = FIRST_CAPACITY
        while capacity < length:
            capacity *= _GROWTH
        capacity = min(capacity, self.n_ctx)
        grown = {}
        for index, layer in self._states.items():
            if not isinstance(layer, KeysAndValues):
                continue
            shape = (len(self.lengths), layer.key_heads, capacity, layer.head_size)
            parts = [torch.empty(shape, dtype=self.dtype, device=self.device) for _ in range(2)]
            for new, old in zip(parts, self.layers.get(index, ()), strict=False):
                for slot, used in enumerate(self.lengths):
                    new[slot, :, :used] = old[slot, :, :used]
            grown[index] = LayerCache(*parts)
        self.layers, self.capacity = grown, capacity

    def copy(self, source: int, target: int, length: int) -> None:
        """Start one slot with the first tokens of another."""
        if self.recurrent.layers:
            self.recurrent.restore(target, length, self.recurrent.read(source, length))
        if source != target:
            for layer in self.layers.values():
                for part in layer:
                    part[target, :, :length] = part[source, :, :length]
        self.lengths[target] = length

    def step(self, count: int, slot: int = 0, last_only: bool = False) -> Step:
        """The step that appends `count` tokens to a slot."""
        if not 0 <= slot < len(self.lengths):
            raise InvalidInputError(f"slot must be from 0 to {len(self.lengths) - 1}, not {slot}")
        start = self.lengths[slot]
        if start < 0 or count < 1:
            raise InvalidInputError(f"cannot append {count} tokens to a sequence of {start}")
        self.reserve(start + count)
        recurrent = None
        if self.recurrent.layers:
            rows = torch.tensor(self.recurrent.advance(slot, start, count), device=self.device)
            recurrent = RecurrentRows(self.recurrent.layers, *rows)
        self.lengths[slot] += count
        positions = torch.arange(start, start + count, device=self.device)
        places = Places(torch.full_like(positions, slot), positions, positions + 1)
        wanted = torch.tensor([count - 1], device=self.device) if last_only else None
        return Step(self.layers, places, wanted, n_ctx=self.n_ctx, recurrent=recurrent)
