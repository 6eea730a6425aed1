"""The settings of a sampler. They are checked, and can be passed around, without PyTorch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from ailia_py.errors import InvalidInputError

__all__ = ["Sampling"]


@dataclass(frozen=True)
class Sampling:
    """How each token is drawn. The defaults are ailia's.

    `top_k` keeps that many tokens (0 is all), and `top_p` the likeliest of those that hold that
    much probability. A `temperature` of 0 or less is greedy. `logit_bias` maps token ids to amounts
    that are added to their logits.

    `min_p` drops the tokens that are less than that share as likely as the likeliest.
    `repetition_penalty` divides the positive logits, and multiplies the negative ones, of the last
    `repeat_last_n` tokens, the prompt's included; -1 is all of them, as in transformers and vLLM.

    Every reply starts from `seed`, so one prompt gives one text, at any temperature. With None,
    each reply takes a new seed from PyTorch's generator, which `torch.manual_seed` sets.

    The order is llama.cpp's: bias, penalties, top-k, top-p, min-p, temperature.
    """

    top_k: int = 40
    top_p: float = 0.9
    temperature: float = 0.4
    seed: int | None = 1234
    presence_penalty: float = 0.0  # both count generated tokens, as OpenAI's do
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    repeat_last_n: int = 64

    def __post_init__(self) -> None:
        if not isinstance(self.top_k, int) or self.top_k < 0:
            raise InvalidInputError(f"top_k must be a whole number of 0 or more, not {self.top_k}")
        if not 0 <= self.top_p <= 1:
            raise InvalidInputError(f"top_p must be from 0 to 1, not {self.top_p}")
        if not 0 <= self.min_p <= 1:
            raise InvalidInputError(f"min_p must be from 0 to 1, not {self.min_p}")
        if not 0 < self.repetition_penalty < math.inf:
            raise InvalidInputError(
                f"repetition_penalty must be above 0 (1 is none), not {self.repetition_penalty}"
            )
        if not isinstance(self.repeat_last_n, int) or self.repeat_last_n < -1:
            raise InvalidInputError(
                f"repeat_last_n must be a whole number, or -1 for all, not {self.repeat_last_n}"
            )
        numbers = self.temperature, self.presence_penalty, self.frequency_penalty
        if not all(map(math.isfinite, (*numbers, *self.logit_bias.values()))):
            raise InvalidInputError("temperature, penalties and biases must be finite")
