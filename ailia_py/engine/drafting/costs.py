"""What a step with drafts costs, and so how many to verify.

Costs are estimated from the model's shapes, never timed: where the size of a step changes its
rounding, a clock would make a seeded reply differ from run to run.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import chain

import torch

from ailia_py.models import Decoder
from ailia_py.models.config import Config

__all__ = ["StepCosts", "may_guess"]

# The rows of a step with drafts. Each size is captured by itself, which takes time and memory.
_CPU_SIZES, _GPU_SIZES = (2, 3, 4, 8, 12, 16), (2, 4, 8, 16, 32)
# Up to so many rows, products are as precise as for one: a GPU's, and the CPU's of float matrices.
_GPU_EXACT_ROWS, _CPU_EXACT_ROWS = 4, 8
_PANEL_COST = 1.0  # of as many more rows as the CPU's registers hold
_FIRST_PANEL_SHARE = 0.7  # of their cost; the rest passes while the weights arrive
_GPU_ROW_COST, _GPU_WAIT = 0.05, 0.3  # a step with drafts is not queued ahead
_LEAST_GAIN = 1.05  # the chances are only estimates
_DRAFT_OVERHEAD, _MOST_DRAFT_COST = 1.4, 0.2  # a small model takes longer for each weight


def may_guess(model: Decoder) -> bool:
    """Not in bfloat16 on a CPU, where rows change the rounding, and can each cost a whole step."""
    return model.dtype == torch.float32 or model.device.type != "cpu"


class StepCosts:
    """The unit of time is the products of one token."""

    def __init__(self, model: Decoder, queues: bool, recurrent: bool) -> None:
        config = model.config
        self._queues, self._recurrent = queues, recurrent
        self._weights, self._routed = _weights_of(config)
        self._routing = max(
            (x.experts_used / x.experts for x in config.layers if x.experts), default=1
        )
        self._attention: Counter[int] = Counter()  # for each position that a row sees, by window
        for layer in config.layers:
            if layer.key_heads:
                self._attention[layer.scoring.window] += 2 * layer.heads * layer.head_size
        self._sizes: Sequence[int]
        if queues:
            self._row, self._panel, self._sizes = _GPU_ROW_COST, 0, _GPU_SIZES
        else:
            from ailia_kernels.cpu import isa

            most = max(_CPU_SIZES) if _is_all_packed(model) else _CPU_EXACT_ROWS
            most = most if may_guess(model) else 0
            self._panel = isa.selected().rows
            self._row = _PANEL_COST / self._panel
            self._sizes = tuple(size for size in _CPU_SIZES if size <= most)

    def sizes(self, replies: int) -> list[int]:
        """The rows that a step of so many replies may have with drafts, and round no worse."""
        exact = self._queues and replies <= _GPU_EXACT_ROWS
        return [n for n in self._sizes if n > replies and not (exact and n > _GPU_EXACT_ROWS)]

    def time(self, rows: float, depth: int) -> float:
        """Of a step over so many `rows`, each `depth` tokens into its sequence."""
        dense = 1 + self._row * (rows - 1)
        if rows <= self._panel:
            dense = 1 + _FIRST_PANEL_SHARE * (dense - 1)
        elif self._panel:
            dense += self._row
        experts = (1 - (1 - self._routing) ** rows) / self._routing  # rows seldom share them
        seen = sum(cost * min(window or depth, depth) for window, cost in self._attention.items())
        return dense + self._routed * max(0, experts - dense) + rows * seen / self._weights

    def draft_time(self, draft: Decoder) -> float:
        """Of one pass of a `draft` model. Whoever gives a large one still means it to be used."""
        share = _weights_of(draft.config)[0] / self._weights
        return min(_DRAFT_OVERHEAD * share, _MOST_DRAFT_COST)

    def break_even(self, replies: int, depth: int, extra: float = 0) -> float:
        """The chance that a first draft needs, if making it takes `extra` time."""
        plain = self.time(replies, depth)
        return replies * (self.time(replies + 1, depth) + extra - plain) / plain

    def best_counts(self, chances: Sequence[Sequence[float]], depth: int) -> list[int]:
        """How many of each reply's guesses to verify, for the most tokens in a given time.

        `chances` has, for each guess of a reply, the chance that it and all before it are right.
        """
        replies = len(chances)
        ranked = sorted(
            chain.from_iterable(((-c, i) for c in own) for i, own in enumerate(chances))
        )
        best, most = [0] * replies, _LEAST_GAIN * replies / self.time(replies, depth)
        for rows in self.sizes(replies):
            if len(chosen := ranked[: rows - replies]) < rows - replies:
                break
            owners = Counter(index for _, index in chosen)
            counts = [owners[index] for index in range(replies)]
            time = self.time(rows, depth) + self._queues * _GPU_WAIT
            if self._recurrent:
                again = sum(_rerun(own[:n]) for own, n in zip(chances, counts, strict=True) if n)
                time += self.time(replies + again, depth) - self.time(replies, depth)
            if (rate := (replies - sum(chance for chance, _ in chosen)) / time) > most:
                best, most = counts, rate
        return best


def _rerun(chances: Sequence[float]) -> float:
    """The rows that a recurrent model can expect to run again, after a rejection."""
    return 1 + sum(chances) - chances[-1] * (1 + len(chances))


def _weights_of(config: Config) -> tuple[int, float]:
    """Roughly how many a token is multiplied by, and the share of those that are in experts."""
    total, routed = config.vocabulary, 0
    for layer in config.layers:
        mixing = 2 * (layer.heads + layer.key_heads) * layer.head_size
        total += mixing if layer.key_heads else 4 * config.width
        total += 3 * (layer.mlp_width * (layer.experts_used or 1) + layer.shared_expert_width)
        routed += 3 * layer.mlp_width * layer.experts_used
    return total * config.width, routed / total


def _is_all_packed(model: Decoder) -> bool:
    if any(layer.experts for layer in model.config.layers):  # routers never are
        return False
    return all(each.dtype == torch.uint8 for each in model.parameters() if each.dim() == 2)
