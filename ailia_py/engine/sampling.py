"""Logits to a token: top-k, top-p, min-p, temperature, draw. The vocabulary is never sorted."""

import random
from collections.abc import Iterable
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

__all__ = ["Distribution", "Sampler", "Sampling", "Shortlist", "drawn", "largest", "sample"]

_MIN_TEMPERATURE = 1e-30  # the lowest that float32 can still divide by
_MOST_BIASES = 16  # that a step's own graph adds: suppressed tokens, a tool opener, stop tokens
_UNIFORM = 4  # the random number's place in a sampler's `settings`
_GROUP = 64  # logits whose maximum stands for them in the first round of `largest`


class Distribution(NamedTuple):
    ids: Tensor
    probabilities: Tensor

    def probability(self, token: int) -> float:
        return float((self.probabilities * (self.ids == token)).sum())


class Shortlist(NamedTuple):
    """The highest logits of each row: so few that the host can verify drafts by itself."""

    logits: Tensor
    ids: Tensor

    @staticmethod
    def of(logits: Tensor, settings: Tensor) -> "Shortlist":
        """With the biases in each row's `Sampler.settings`."""
        return Shortlist(*_biased(logits, settings).topk(min(MOST_CANDIDATES, logits.shape[-1])))

    def rows(self) -> list["Shortlist"]:
        """On the host. Waits for the device."""
        return list(map(Shortlist, self.logits.cpu(), self.ids.cpu()))


def sample(logits: Tensor, settings: Tensor, with_biases: bool = True) -> Tensor:
    """A token from each row of logits, given a row of `Sampler.settings` for each."""
    logits = _biased(logits, settings) if with_biases else logits
    return ops.sample(logits, settings[:, : _UNIFORM + 1].contiguous())


def _biased(logits: Tensor, settings: Tensor) -> Tensor:
    ids, biases = settings[:, _UNIFORM + 1 :].chunk(2, 1)
    return logits.scatter_add(1, ids.long(), biases.to(logits.dtype))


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
        seed = sampling.seed
        if seed is None and sampling.temperature > 0:  # so that `torch.manual_seed` repeats a run
            seed = int(torch.randint(2**63 - 1, (), device="cpu"))
        self._random = random.Random(seed)
        self._penalties = Penalties(sampling)
        top_k = sampling.top_k if sampling.temperature > 0 else 1
        self.fits_kernel = 0 < top_k <= MOST_CANDIDATES
        # Whether `sample` can draw its tokens, from the model's own logits.
        self.is_plain = (
            self.fits_kernel and not self._penalties.counts and len(self.edits) <= _MOST_BIASES
        )
        biases = np.zeros((2, _MOST_BIASES))
        if self.is_plain:
            biases[:, : len(self.edits)] = self.edits[:, :2].T
        # A row for `ops.sample`, then the ids of the biases, then their sizes. The next random
        # number is known early, for a step that is queued ahead.
        self.settings = np.array(
            [
                top_k if self.fits_kernel else 1,
                sampling.top_p,
                sampling.min_p,
                max(sampling.temperature, _MIN_TEMPERATURE),
                self._random.random(),
                *biases.flat,
            ]
        )

    @property
    def edits(self) -> np.ndarray:
        """Its biases and penalties as they stand, for `apply_edits`."""
        return self._penalties.edits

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
        return self.truncated(self.adjusted(logits, allowed))

    def adjusted(self, logits: Tensor, allowed: Tensor | None = None) -> Tensor:
        """`logits` [vocabulary] with its biases and penalties, and only the `allowed` ids."""
        if len(edits := self.edits):
            logits = logits.clone(memory_format=torch.contiguous_format)
            apply_edits(logits, send(torch.from_numpy(edits), logits.device))
        if allowed is not None:
            logits = logits.masked_fill(~send(allowed, logits.device), -torch.inf)
        return logits

    def among(self, shortlist: Shortlist) -> Distribution:
        """The `distribution` of a sampler that `is_plain`, from one row of a shortlist."""
        ranks, probabilities = self.truncated(shortlist.logits)
        return Distribution(shortlist.ids[ranks], probabilities)

    def uniform(self) -> float:
        """Spend the random number in `settings`."""
        number, self.settings[_UNIFORM] = self.settings.item(_UNIFORM), self._random.random()
        return number

    def draw(self, distribution: Distribution) -> int:
        """A token id from `distribution`. Waits for the device."""
        return drawn(int(self.pick(distribution)))

    def pick(self, distribution: Distribution) -> Tensor:
        """Draw without waiting for the device: [1], which is -1 if there is no distribution."""
        totals = distribution.probabilities.cumsum(0, dtype=torch.float64)
        index = torch.searchsorted(totals, totals[-1:] * self.uniform(), right=True)
        return F.pad(distribution.ids, (0, 1), value=-1).index_select(0, index)

    def verify(self, target: Distribution, draft: Distribution, token: int) -> int:
        """Keep a drafted token or replace it, so that the result follows `target` exactly."""
        if self.uniform() * draft.probability(token) < target.probability(token):
            return token
        drafted = draft.probabilities.new_zeros(int(max(draft.ids.max(), target.ids.max())) + 1)
        drafted[draft.ids] = draft.probabilities
        excess = (target.probabilities - drafted[target.ids]).clamp(min=0)
        return self.draw(Distribution(target.ids, excess) if excess.sum() > 0 else target)

    def truncated(self, logits: Tensor) -> Distribution:
        """The `distribution` of logits that have had their biases, penalties and mask."""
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
