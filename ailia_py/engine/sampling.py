"""Logits to a token: top-k, top-p, min-p, temperature, draw. The vocabulary is never sorted."""

import random
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ailia_kernels import ops
from ailia_kernels.reference import MOST_CANDIDATES
from ailia_py.errors import BrokenFileError

from .penalties import Penalties, apply_edits
from .sampling_params import Sampling
from .transfer import send

__all__ = ["Distribution", "Sampler", "Sampling", "drawn", "largest"]

_MIN_TEMPERATURE = 1e-30  # the lowest that float32 can still divide by
_GROUP = 64  # logits whose maximum stands for them in the first round of `largest`


class Distribution(NamedTuple):
    ids: Tensor
    probabilities: Tensor

    def probability(self, token: int) -> float:
        return float((self.probabilities * (self.ids == token)).sum())


def largest(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`logits.topk(count)`, which can only lie in the `count` groups with the highest maxima."""
    if len(logits) % _GROUP or count * _GROUP * 4 > len(logits):
        values, ids = logits.topk(min(count, len(logits)))
        return values, ids
    groups = logits.view(-1, _GROUP)
    best = groups.amax(1).topk(count, sorted=False).indices
    values, indices = groups.index_select(0, best).view(-1).topk(count)
    return values, best[indices // _GROUP] * _GROUP + indices % _GROUP


def drawn(token: int) -> int:
    """The token that `Sampler.pick` gave, once it has been read."""
    if token < 0:
        raise BrokenFileError("the model's logits are not numbers; its weights may be damaged")
    return token


class Sampler:
    """Draws the tokens of one reply."""

    def __init__(self, sampling: Sampling) -> None:
        self.sampling = sampling
        self._random = random.Random(sampling.seed)
        self._penalties = Penalties(sampling)

    def __call__(self, logits: Tensor, allowed: Tensor | None = None) -> int:
        return self.draw(self.distribution(logits, allowed))

    def accept(self, token: int) -> None:
        """Count a committed `token`, for the penalties."""
        self._penalties.accept(token)

    def accept_prompt(self, tokens: Iterable[int]) -> None:
        """Count the prompt's `tokens`, which only the repetition penalty looks at."""
        self._penalties.see(tokens)

    def distribution(self, logits: Tensor, allowed: Tensor | None = None) -> Distribution:
        """What a token is drawn from, given `logits` [vocabulary] and a mask of `allowed` ids."""
        return self._truncated(self._adjusted([self], logits[None], [allowed])[0])

    @staticmethod
    def pick_together(
        samplers: Sequence["Sampler"], logits: Tensor, masks: Sequence[Tensor | None]
    ) -> Tensor:
        """What each sampler would `pick` from its row of logits and its mask: [rows]."""
        logits, settings, apart = Sampler._adjusted(samplers, logits, masks), [], []
        for row, sampler in enumerate(samplers):
            sampling = sampler.sampling
            top_k = sampling.top_k if sampling.temperature > 0 else 1
            if 0 < top_k <= MOST_CANDIDATES:
                temperature = max(sampling.temperature, _MIN_TEMPERATURE)
                uniform = sampler._random.random()
                settings.append((top_k, sampling.top_p, sampling.min_p, temperature, uniform))
            else:
                settings.append((1, 1, 0, 1, 0))
                apart.append((row, sampler))
        tokens = ops.sample(
            logits, send(torch.from_numpy(np.array(settings, float)), logits.device)
        )
        for row, sampler in apart:
            tokens[row : row + 1] = sampler.pick(sampler._truncated(logits[row]))
        return tokens

    def draw(self, distribution: Distribution) -> int:
        """A token id from `distribution`. Waits for the device."""
        return drawn(int(self.pick(distribution)))

    def pick(self, distribution: Distribution) -> Tensor:
        """Draw without waiting for the device: [1], which is -1 if there is no distribution."""
        totals = distribution.probabilities.cumsum(0, dtype=torch.float64)
        index = torch.searchsorted(totals, totals[-1:] * self._random.random(), right=True)
        return F.pad(distribution.ids, (0, 1), value=-1).index_select(0, index)

    def verify(self, target: Distribution, draft: Distribution, token: int) -> int:
        """Keep a drafted token or replace it, so that the result follows `target` exactly."""
        if self._random.random() * draft.probability(token) < target.probability(token):
            return token
        drafted = draft.probabilities.new_zeros(int(max(draft.ids.max(), target.ids.max())) + 1)
        drafted[draft.ids] = draft.probabilities
        excess = (target.probabilities - drafted[target.ids]).clamp(min=0)
        return self.draw(Distribution(target.ids, excess) if excess.sum() > 0 else target)

    @staticmethod
    def _adjusted(
        samplers: Sequence["Sampler"], logits: Tensor, masks: Sequence[Tensor | None]
    ) -> Tensor:
        """Logits [rows, vocabulary] after each row's biases, penalties and mask."""
        device, vocabulary = logits.device, logits.shape[1]
        edits = [
            own + np.array([row * vocabulary, 0, 0, 0])
            for row, sampler in enumerate(samplers)
            if len(own := sampler._penalties.edits)
        ]
        masked = [(row, mask) for row, mask in enumerate(masks) if mask is not None]
        if edits or masked:
            logits = logits.clone(memory_format=torch.contiguous_format)
        if edits:
            apply_edits(logits, send(torch.from_numpy(np.concatenate(edits)), device))
        for row, mask in masked:
            logits[row].masked_fill_(~send(mask, device), -torch.inf)
        return logits

    def _truncated(self, logits: Tensor) -> Distribution:
        if (temperature := self.sampling.temperature) <= 0:
            values, ids = largest(logits, 1)
            return Distribution(ids, values.softmax(0))
        values, ids = self._candidates(logits)
        values = values - values.max()
        if min_p := self.sampling.min_p:
            values.masked_fill_(values.exp() < min_p, -torch.inf)
        return Distribution(ids, (values / max(temperature, _MIN_TEMPERATURE)).softmax(0))

    def _candidates(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        top_k, top_p = self.sampling.top_k, self.sampling.top_p
        if top_k:
            values, ids = largest(logits, top_k)
            shares = values.softmax(0)
        elif top_p == 1:
            return logits, torch.arange(len(logits), device=logits.device)
        else:
            everything, count = logits.softmax(0), 256
            values, ids = largest(logits, count)
            while count < len(logits) and everything[ids].sum() < top_p:
                count *= 16
                values, ids = largest(logits, count)
            shares = everything[ids]
        if top_p < 1:  # a token stays while those before it hold less than top_p
            values[1:].masked_fill_(shares.cumsum(0)[:-1] >= top_p, -torch.inf)
        return values, ids
