"""Speculative decoding: drafted tokens, for the model to verify in one step."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from ailia_py.models.gemma4_assistant import Gemma4Assistant
from ailia_py.models.stack import BlockStack

from .generation import Draft, Generation
from .runner import Runner

__all__ = ["Drafter", "Proposer"]


class Proposer(Protocol):
    """Guesses a reply's next tokens. Verifying them leaves the model's distribution unchanged."""

    @property
    def n_draft(self) -> int:
        """The most tokens that one call drafts."""

    @property
    def modules(self) -> list[BlockStack]:
        """What it computes with, so that the scheduler notices hooks and edits."""

    def draft(
        self, runner: Runner, generation: Generation, slot: int, most: int, may_replay: bool
    ) -> list[Draft]:
        """Up to `most` tokens to follow the newest one of the reply in `slot`."""


@dataclass(frozen=True)
class Drafter:
    """Drafts with an assistant that reads the model's own cache."""

    assistant: Gemma4Assistant
    n_draft: int

    @property
    def modules(self) -> list[BlockStack]:
        return [self.assistant]

    def draft(
        self, runner: Runner, generation: Generation, slot: int, most: int, may_replay: bool
    ) -> list[Draft]:
        def forward(table: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
            step = runner.cache.step_of(table[1:])
            return self.assistant(runner.model.embed(table[:1]), hidden, step)

        if generation.hidden is None:
            return []
        # Every draft stands at the newest token's position, which is not yet in the cache.
        token, position = generation.sequence[-1], len(generation.sequence) - 1
        runner.cache.reserve(position)
        hidden, drafts = generation.hidden[None, None], []
        for _ in range(min(self.n_draft, most, generation.room - 1)):
            table = torch.tensor([[token], [slot], [position], [position]])
            if may_replay:
                logits, hidden = runner.replay("draft", forward, table, hidden)
            else:
                logits, hidden = forward(table.to(hidden.device), hidden)
            distribution = generation.sampler.distribution(logits[0, 0])
            token = generation.sampler.draw(distribution)
            drafts.append(Draft(token, distribution))
        return drafts
