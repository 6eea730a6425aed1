"""transformers' `DynamicCache`, with recurrent states, and a fast form for `generate`."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache
from transformers.cache_utils import DynamicLayer

from ailia_py.errors import InvalidInputError, StateError, UnsupportedError
from ailia_py.models import Decoder
from ailia_py.models.batch import Past
from ailia_py.models.state import RecurrentState

from .replayed import ReplayedBatch

__all__ = ["AiliaCache", "past_of"]

_OTHER_MODEL = "the cache was filled by another model, or before its blocks were changed"


class AiliaCache(DynamicCache):
    """Keys and values by a block's position in `blk`. A block that writes none has an empty layer.

    While `replayed` is set, the tokens are there instead. The first look at `layers` moves them
    here, so every inherited method is right.
    `n_ctx` is how long the sequences may get, where that is known.
    """

    def __init__(self, n_ctx: int = 0, replayed: ReplayedBatch | None = None) -> None:
        super().__init__()
        self.n_ctx, self.replayed = n_ctx, replayed
        self.states: dict[int, Tensor] = {}  # of recurrent layers: [batch, elements]
        self.ids: Tensor | None = None  # with M-RoPE, where positions depend on earlier images

    @property
    def layers(self) -> list[Any]:
        if (replayed := self.replayed) is not None:
            self.replayed = None
            for index, keys, values in replayed.keys_and_values():
                self.update(keys, values, index)
            self.states = replayed.recurrent_states()
        return self._layers

    @layers.setter
    def layers(self, layers: list[Any]) -> None:
        self._layers = layers

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no model."""
        return {"_layers": self.layers} | vars(self)

    @property
    def is_compileable(self) -> bool:
        return False

    @property
    def is_croppable(self) -> bool:
        return not (self.states if self.replayed is None else self.replayed.is_recurrent)

    def activate_past_recording(self, **_: Any) -> None:
        """Keys behind a window are always kept."""

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """The same for every layer, whatever it keeps."""
        if self.replayed is not None:
            return self.replayed.columns
        return max((layer.get_seq_length() for layer in self.layers), default=0)

    def reset(self) -> None:
        self.layers, self.replayed, self.states, self.ids = [], None, {}, None

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise InvalidInputError(f"crop(-n) removes n tokens; {tokens_to_remove} is positive")
        if not tokens_to_remove:
            return
        if not self.is_croppable:
            raise StateError("this model's recurrent layers cannot go back to an earlier token")
        self.ids = None if self.ids is None else self.ids[:, :tokens_to_remove]
        if self.replayed is None:
            super().crop(tokens_to_remove)
        else:
            self.replayed.crop(-tokens_to_remove)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.replayed is not None and len(beam_idx) == self.replayed.rows:
            self.replayed.reorder(beam_idx.tolist())
        else:
            super().reorder_cache(beam_idx)
            self.states = {i: x[beam_idx.to(x.device)] for i, x in self.states.items()}
        self.ids = None if self.ids is None else self.ids[beam_idx.to(self.ids.device)]

    def batch_select_indices(self, indices: Tensor) -> None:
        self.reorder_cache(torch.arange(self._rows())[torch.as_tensor(indices).cpu()])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.reorder_cache(torch.arange(self._rows()).repeat_interleave(repeats))

    def _rows(self) -> int:
        return next((len(layer.keys) for layer in self.layers if layer.get_seq_length()), 0)


def past_of(cache: Cache, model: Decoder, rows: int) -> Past:
    """What `model` reads and extends, in a batch of so many `rows`."""
    if not isinstance(cache, Cache) or not all(isinstance(x, DynamicLayer) for x in cache.layers):
        raise UnsupportedError(
            f"a {type(cache).__name__} is not supported; use the cache that the model returns, "
            "or a DynamicCache"
        )
    states, columns = model.layer_states(), cache.get_seq_length()
    sizes = {i: math.prod(s.shape) for i, s in states.items() if isinstance(s, RecurrentState)}
    filled = {i: layer for i, layer in enumerate(cache.layers) if layer.get_seq_length()}
    tracked = any(x.keys.requires_grad or x.values.requires_grad for x in filled.values())
    if not isinstance(cache, AiliaCache):
        if sizes:
            raise UnsupportedError(
                f"a {type(cache).__name__} has no place for this model's recurrent states; "
                "pass none, and go on with the one that it returns"
            )
        if columns and not filled.keys() >= states.keys():
            raise InvalidInputError(_OTHER_MODEL)
        return Past(columns, cache.update, {}, tracked)
    if not columns:
        cache.states = {i: torch.zeros(rows, n, device=model.device) for i, n in sizes.items()}
    if columns and (filled.keys() | cache.states.keys()) != states.keys():
        raise InvalidInputError(_OTHER_MODEL)
    tracked = tracked or any(state.requires_grad for state in cache.states.values())
    return Past(columns, cache.update, cache.states, tracked, cache.n_ctx)
