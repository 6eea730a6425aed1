"""A reply's biases and penalties, as a short table of edits to its logits."""

from collections import Counter, deque
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from .sampling_params import Sampling

__all__ = ["NO_EDIT", "Penalties", "apply_edits"]

# A row of edits: a logit's index, what is added to it, its repetition penalty, what is then taken.
NO_EDIT = (0.0, 0.0, 1.0, 0.0)
_MOST_PENALTY = 1e20  # and its inverse the least: float32 logits stay finite


def apply_edits(logits: Tensor, edits: Tensor) -> None:
    """Change contiguous `logits` in place. Rows of `edits` that share an index must be equal."""
    flat, indices = logits.view(-1), edits[:, 0].long()
    added, penalty, taken = edits[:, 1:].to(logits.dtype).unbind(1)
    values = flat.index_select(0, indices) + added
    flat.index_copy_(
        0, indices, torch.where(values > 0, values / penalty, values * penalty) - taken
    )


class Penalties:
    """A token changes two rows at most, so a step costs no more as the reply grows."""

    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling
        self._penalty = min(max(sampling.repetition_penalty, 1 / _MOST_PENALTY), _MOST_PENALTY)
        self._repeats = self._penalty != 1 and sampling.repeat_last_n != 0
        # Whether the edits change with each token.
        self.counts = bool(self._repeats or sampling.presence_penalty or sampling.frequency_penalty)
        self._generated: Counter[int] = Counter()
        self._window: deque[int] = deque()
        self._in_window: Counter[int] = Counter()
        self._rows: dict[int, int] = {}  # of `_table`, by token
        self._table = np.empty((16, len(NO_EDIT)))
        for token in sampling.logit_bias:
            self._update(token)

    @property
    def edits(self) -> np.ndarray:
        """Float64 [tokens, 4], for `apply_edits`. The next token overwrites it."""
        return self._table[: len(self._rows)]

    def see(self, tokens: Iterable[int]) -> None:
        """Put tokens in the repetition penalty's window. Negative ones are media, and left out."""
        if not self._repeats:
            return
        most, tokens = self._sampling.repeat_last_n, [token for token in tokens if token >= 0]
        tokens = tokens[-most:] if most > 0 else tokens
        self._in_window.update(tokens)
        if most > 0:
            self._window += tokens
            while len(self._window) > most:
                tokens.append(oldest := self._window.popleft())
                self._in_window[oldest] -= 1
        for token in set(tokens):
            self._update(token)

    def accept(self, token: int) -> None:
        """Count a generated token."""
        if self.counts:
            self._generated[token] += 1
            self.see([token]) if self._repeats else self._update(token)

    def _update(self, token: int) -> None:
        sampling, count = self._sampling, self._generated[token]
        bias = sampling.logit_bias.get(token, 0)
        taken = sampling.presence_penalty + count * sampling.frequency_penalty if count else 0
        if self._in_window[token]:
            self._write(token, bias, self._penalty, taken)
        elif bias or taken:
            self._write(token, bias - taken, 1, 0)
        elif (row := self._rows.pop(token, None)) is not None and row < len(self._rows):
            self._table[row] = self._table[len(self._rows)]
            self._rows[int(self._table[row, 0])] = row

    def _write(self, token: int, *edit: float) -> None:
        if (row := self._rows.setdefault(token, len(self._rows))) == len(self._table):
            self._table = np.concatenate([self._table, self._table])
        self._table[row] = token, *edit
