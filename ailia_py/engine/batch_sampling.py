"""Draws for all the replies of a step on a GPU, in one replay.

The step's own graph ends with a draw from the model's logits. A mask or a penalty follows from the
token before, which the host has not read when it queues that graph. So a step that has one draws
again, with the same random numbers, in the small graph that is here.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from .penalties import NO_EDIT, apply_edits
from .runner import Pick, Runner, padded
from .sampling import Sampler, Shortlist, sample
from .transfer import send, staged

__all__ = ["BatchSampler", "draw_with", "shortlist_with"]

_EDITS = (256, 4096, 65_536)  # the table is padded to one of these, or a multiple of the last


def draw_with(samplers: Sequence[Sampler]) -> Pick:
    """Ends a step with each sampler's next draw. It spends no random number."""
    return Pick(sample, np.array([each.settings for each in samplers]))


def shortlist_with(samplers: Sequence[Sampler]) -> Pick:
    """Ends a step with a `Shortlist`, given a sampler for each row of logits."""
    return draw_with(samplers)._replace(function=Shortlist.of)


class BatchSampler:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._masked = False  # whether `_allowed` holds a mask

    def draw(
        self,
        samplers: Sequence[Sampler],
        logits: Tensor,
        masks: Sequence[Tensor | None],
        may_replay: bool,
    ) -> Tensor:
        """What each sampler would `pick` from its row of logits and its mask: [rows]."""
        count, vocabulary = logits.shape
        self._logits[:count] = logits
        if self._masked:
            self._allowed.fill_(True)
        self._masked = any(mask is not None for mask in masks)
        for row, mask in enumerate(masks):
            if mask is not None:
                self._allowed[row].copy_(staged(mask, logits.device), non_blocking=logits.is_cuda)
        own = [each.edits for each in samplers]
        edits = np.concatenate(own)
        edits[:, 0] += np.repeat(np.arange(count) * vocabulary, list(map(len, own)))
        adjusted, tokens = self._run(draw_with(samplers).settings, edits, may_replay)
        for row, sampler in enumerate(samplers):
            if sampler.fits_kernel:
                sampler.uniform()
            else:
                tokens[row : row + 1] = sampler.pick(sampler.truncated(adjusted[row]))
        return tokens[:count]

    def warm_up(self, settings: np.ndarray) -> None:
        """Capture the draws of any number of replies, given one's `settings`."""
        for count in range(len(self._runner.cache.lengths), 0, -1):
            for edits in _EDITS[:2]:
                self._run(padded(settings, count), np.array([NO_EDIT] * edits), may_replay=True)

    def _run(
        self, settings: np.ndarray, edits: np.ndarray, may_replay: bool
    ) -> tuple[Tensor, Tensor]:
        runner, edits = self._runner, edits if len(edits) else np.array([NO_EDIT])
        if may_replay and (shape := runner.captured_shape(len(settings), len(settings))):
            unit = next((size for size in _EDITS if size >= len(edits)), _EDITS[-1])
            tables = padded(settings, shape[0]), padded(edits, -(-len(edits) // unit) * unit)
            return runner.replay("draw", self._draw, *map(torch.from_numpy, tables))
        return self._draw(
            *(send(torch.from_numpy(x), runner.cache.device) for x in (settings, edits))
        )

    def _draw(self, settings: Tensor, edits: Tensor) -> tuple[Tensor, Tensor]:
        rows = len(settings)
        logits = torch.where(self._allowed[:rows], self._logits[:rows], -torch.inf)
        apply_edits(logits, edits)
        return logits, sample(logits, settings, with_biases=False)

    @cached_property
    def _logits(self) -> Tensor:
        """One copy for the graphs of all sizes, as is `_allowed`: a row can be a megabyte."""
        runner, slots = self._runner, len(self._runner.cache.lengths)
        rows = max(
            shape[0] if (shape := runner.captured_shape(n, n)) else n for n in range(1, slots + 1)
        )
        size = rows, runner.model.config.vocabulary
        return torch.zeros(size, dtype=torch.float32, device=runner.cache.device)

    @cached_property
    def _allowed(self) -> Tensor:
        return torch.ones_like(self._logits, dtype=torch.bool)
