"""Drafts tokens with an MTP assistant, for the model to verify in one step."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ailia_kernels import Places
from ailia_py.models import Step
from ailia_py.models.gemma4_assistant import Gemma4Assistant

from .generation import Draft, Generation
from .runner import Runner

__all__ = ["Drafter"]


@dataclass(frozen=True)
class Drafter:
    assistant: Gemma4Assistant
    n_draft: int

    def draft(
        self, runner: Runner, generation: Generation, slot: int, most: int, may_replay: bool
    ) -> list[Draft]:
        def forward(table: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
            step = Step(runner.cache.layers, Places(*table[1:]))
            return self.assistant(runner.model.embed(table[:1]), hidden, step)

        if generation.hidden is None:
            return []
        # Every draft stands at the newest token's position, which is not yet in the cache.
        token, position = generation.keys[-1], len(generation.keys) - 1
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
