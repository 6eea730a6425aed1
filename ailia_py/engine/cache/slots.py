"""What a step needs of any cache."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, TypeAlias, TypeVar

import torch
from torch import Tensor

from ailia_kernels import LayerKV, SlotMapping
from ailia_py.errors import ContextFullError, InvalidInputError, UnsupportedError
from ailia_py.models import Decoder, Step
from ailia_py.models.devices import check_supported
from ailia_py.models.mrope import SequencePositions
from ailia_py.models.state import KeysAndValues, LayerState, RecurrentRows

from .recurrent import UNREAD_ROW, ZERO_ROW, RecurrentStates

__all__ = ["CacheType", "SlotCache", "cache_dtype", "devices_of", "states_of"]

Layer = TypeVar("Layer")
CacheType: TypeAlias = Literal["auto", "q8"]


def states_of(model: Decoder, assistant: Sequence[LayerState]) -> dict[int, LayerState]:
    """What a sequence keeps, by layer. An assistant's layer i is held as ~i, which is negative."""
    check_supported(model.device)
    return model.layer_states() | {~index: state for index, state in enumerate(assistant)}


def devices_of(model: Decoder, states: Iterable[int]) -> dict[int, torch.device]:
    """Where each of `states_of` is kept: with its block. An assistant's are with the head."""
    blocks = dict(enumerate(model.watcher.block_devices()))
    return {index: blocks.get(index) or model.device for index in states}


def _part(layers: Mapping[int, Layer], assistant: bool) -> dict[int, Layer]:
    return {max(i, ~i): layer for i, layer in layers.items() if (i < 0) == assistant}


def cache_dtype(model: Decoder, cache_type: CacheType = "auto") -> torch.dtype:
    """Of the tensors that hold keys and values. The rows of "q8" are bytes."""
    if cache_type == "q8":
        if model.exact:
            raise InvalidInputError("an exact model rounds nothing, so it cannot have a q8 cache")
        if any(device.type != "cpu" for device in model.devices):
            raise UnsupportedError(
                "the q8 cache has kernels only for the CPU, and this model is on a GPU; "
                "choose the CPU (--device cpu), or leave cache_type (--cache-type) at auto"
            )
        return torch.uint8
    if cache_type != "auto":
        raise InvalidInputError(f"cache_type must be auto or q8, not {cache_type!r:.40}")
    narrow = model.weight_mode == "packed" and model.dtype == torch.float32 and not model.exact
    return torch.float16 if narrow else model.dtype


class SlotCache:
    """Sequences of up to `n_ctx` tokens, one in each slot.

    `assistant` is what one keeps beside the model. A step may end with so many `drafts`.
    """

    layers: Mapping[int, LayerKV]
    capacity: int  # the rows that `layers` can address in a slot

    def __init__(
        self,
        model: Decoder,
        n_ctx: int,
        slots: int,
        assistant: Sequence[LayerState] = (),
        drafts: int = 0,
        cache_type: CacheType = "auto",
    ) -> None:
        if n_ctx < 0 or slots < 1:
            raise InvalidInputError("n_ctx must not be negative, and there must be a slot")
        self.n_ctx = n_ctx or model.config.context_length
        self.lengths = [0] * slots
        self.adapters = [0] * slots  # the number of each sequence's own, or 0 for none
        self.device = model.device  # of a step's table
        self.is_split = len(model.devices) > 1
        self.cache_type, self.dtype = cache_type, cache_dtype(model, cache_type)
        self._layout, states = model.layout(), states_of(model, assistant)
        self.attention = {i: s for i, s in states.items() if isinstance(s, KeysAndValues)}
        self.devices = devices_of(model, states)
        self.recurrent = RecurrentStates(states, slots, self.devices, drafts)
        self.most_drafts = drafts
        # Each slot's, in a model with M-RoPE. In others, a token's position is its row.
        self.positions = [SequencePositions() for _ in self.lengths if model.config.rope_sections]

    @property
    def padding(self) -> list[int]:
        """A column of `rows` for a token that touches no cache."""
        positions = [0, 0, 0] if self.positions else []
        return [-1, 0, 0, *positions, *([ZERO_ROW, UNREAD_ROW] if self.recurrent.layers else [])]

    def reserve(self, length: int) -> None:
        """Make `layers` ready for a step that leaves sequences of up to this length."""
        if length > self.n_ctx:
            raise ContextFullError(f"{length:,} tokens do not fit a context of {self.n_ctx:,}")

    def rows(self, slot: int, count: int, drafts: int = 0) -> list[list[int]]:
        """Where the next `count` tokens of a slot belong: a list for each row of a step's table.

        Those are the fields of `SlotMapping`, then the `rotary_rows`, then `before` and `after`
        for recurrent layers.
        """
        start = self.lengths[slot]
        positions = range(start, start + count + 1)
        places = [[slot] * count, list(positions[:-1]), list(positions[1:])]
        places += self.rotary_rows(slot, start, count)
        return places + self.recurrent.advance(slot, start, count, drafts)

    def rotary_rows(self, slot: int, start: int, count: int) -> list[list[int]]:
        """With M-RoPE, the three parts of these tokens' positions; otherwise nothing."""
        return self.positions[slot].read(start, count) if self.positions else []

    def step_of(self, table: Tensor, wanted: Tensor | None = None, assistant: bool = False) -> Step:
        """The step for a table of `rows` on the device, with logits for the `wanted` tokens.

        It is on the model's layers, or on those of the `assistant`.
        """
        states = _part(self.recurrent.layers, assistant)
        first = 6 if self.positions else 3
        recurrent = RecurrentRows(states, *table[first:]) if len(table) > first else None
        return Step(
            _part(self.layers, assistant),
            SlotMapping(*table[:3]),
            wanted,
            n_ctx=self.n_ctx,
            positions=table[3:6].T if self.positions else None,
            recurrent=recurrent,
            layout=self._layout,
        )
