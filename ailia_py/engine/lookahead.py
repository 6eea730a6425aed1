"""Keeps a GPU busy: the next decode step is queued before this step's tokens are read.

A token counts only in its own step, after its grammar and its penalties have seen the one before,
so the replies are the same as without it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .batch_sampling import BatchSampler, draw_with
from .generation import Generation
from .runner import Chunk, Runner
from .sampling import Sampler, Sampling
from .transfer import fetch, send

__all__ = ["Lookahead"]


class _Queued(NamedTuple):
    generations: list[Generation]
    logits: Tensor


class Lookahead:
    def __init__(self, runner: Runner) -> None:
        self._runner, self._sampler = runner, BatchSampler(runner)
        self._queued: _Queued | None = None
        self._drawn: tuple[Tensor, Tensor] | None = None  # a step's logits, and its own draws

    @property
    def queued(self) -> list[Generation]:
        """The replies that the queued step decodes."""
        return self._queued.generations if self._queued else []

    def warm_up(self, chunk: int, mixed: int) -> None:
        """`Runner.warm_up`, with the draws."""
        pick = draw_with([Sampler(Sampling())])
        self._runner.warm_up(chunk, mixed, pick)
        self._sampler.warm_up(pick.settings)

    def take(self, generations: Sequence[Generation]) -> Tensor | None:
        """The queued step's logits for these replies, if it decoded them. Call it on every step.

        A step that is not taken did no harm: it wrote only past the ends of its sequences.
        """
        queued, self._queued = self._queued, None
        if queued is None or queued.generations == generations:
            return None if queued is None else queued.logits
        rows = {each: row for row, each in enumerate(queued.generations)}
        if not (self._drawn and generations and all(each in rows for each in generations)):
            return None
        kept = send(torch.tensor([rows[each] for each in generations]), queued.logits.device)
        logits, tokens = (tensor.index_select(0, kept) for tensor in self._drawn)
        self._drawn = logits, tokens
        return logits

    def run(self, chunks: Sequence[Chunk], ready: list[Generation], may_replay: bool) -> Tensor:
        """The logits of a step that was not queued, a row for each reply that is `ready`."""
        pick = draw_with([each.sampler for each in ready]) if ready else None
        logits, _ = self._runner.run(chunks, may_replay, pick)
        self._drawn = (logits, self._runner.picked) if ready else None
        return logits

    def advance(
        self,
        generations: list[Generation],
        slots: list[int],
        logits: Tensor,
        may_replay: bool = True,
    ) -> None:
        """Give each reply a token from its row of logits.

        Given their `slots`, which must have room for another token, queue the next step.
        """
        samplers = [each.sampler for each in generations]
        masks: list[Tensor | None] = [None] * len(generations)
        drawn, self._drawn, plain = self._drawn, None, True
        for row, each in enumerate(generations):
            if each.needs_preparing:
                masks[row] = each.prepare(logits, row)
                plain &= each.sampler.is_plain and masks[row] is None
        if plain and drawn is not None and drawn[0] is logits:
            tokens = drawn[1][: len(samplers)]
            for sampler in samplers:
                sampler.uniform()
        else:
            tokens = self._sampler.draw(samplers, logits, masks, may_replay)
        read = fetch(tokens)
        if slots and all(each.room > 1 and each.finish is None for each in generations):
            logits = self._runner.run_ahead(slots, tokens, draw_with(samplers))
            self._queued, self._drawn = _Queued(generations, logits), (logits, self._runner.picked)
        for generation, token in zip(generations, read(), strict=True):
            generation.settle(token)
