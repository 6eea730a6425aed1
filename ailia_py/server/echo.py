"""A completion's prompt, sent back with the log-probabilities of its tokens."""

from __future__ import annotations

import codecs
import math
from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING

from ailia_loaders.tokenizer import Tokenizer
from ailia_py.engine import Logprobs
from ailia_py.engine.reply import Scored

if TYPE_CHECKING:
    from ailia_py.engine import Generation

__all__ = ["UNSCORED", "prompt_offsets", "scored_prompt"]

UNSCORED = Logprobs(math.nan, [])  # a prompt's first token, which nothing predicts


def prompt_offsets(tokenizer: Tokenizer, ids: Sequence[int], text: str, special: bool) -> list[int]:
    """Where each of the `ids` starts in their `text`, which spells `special` tokens or not.

    They are counted from the end, because the text lacks a BOS or a space that was put before it.
    """
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    lengths = (len(decoder.decode(tokenizer.token_bytes(token, special))) for token in ids)
    *starts, total = accumulate(lengths, initial=0)
    added = total + len(decoder.decode(b"", final=True)) - len(text)
    return [max(0, start - added) for start in starts]


def scored_prompt(generation: Generation, offsets: Sequence[int]) -> list[Scored]:
    logprobs = [UNSCORED, *generation.prompt_logprobs]
    return [Scored(*each) for each in zip(generation.prompt.ids, logprobs, offsets, strict=True)]
