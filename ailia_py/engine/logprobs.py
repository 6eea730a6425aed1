"""How likely the model found given tokens, and which it found likeliest."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .reply import Logprobs
from .sampling import drawn, largest
from .transfer import send

__all__ = ["Logprobs", "logprobs_of"]


def logprobs_of(logits: Tensor, tokens: Sequence[int], top: int) -> list[Logprobs]:
    """For each row of `logits` and its token, with the `top` likeliest. Waits for the device."""
    logprobs = logits.log_softmax(1)
    chosen = logprobs.gather(1, send(torch.tensor(tokens), logits.device)[:, None])[:, 0].tolist()
    if any(map(math.isnan, chosen)):
        drawn(-1)  # raises, as for any logits that are no numbers
    values, ids = (
        torch.stack(each) for each in zip(*(largest(r, top) for r in logprobs), strict=True)
    )
    return [
        Logprobs(own, list(zip(others, likelihoods, strict=True)))
        for own, others, likelihoods in zip(chosen, ids.tolist(), values.tolist(), strict=True)
    ]
