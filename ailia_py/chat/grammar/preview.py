"""Looks ahead in a reply's grammar, to find the text that it dictates."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import pairwise
from typing import TYPE_CHECKING

from ailia_py.chat.grammar.grammars import Grammars

if TYPE_CHECKING:
    import numpy as np
    from llguidance import LLMatcher

__all__ = ["Preview"]

_MOST_SPELLINGS = 256  # tokens that can begin one text, escapes included
_LONGEST = 256  # bytes that are followed at a time


class Preview:
    """A copy of where a grammar stands. Tokens may be tried on it without changing the reply."""

    def __init__(self, grammars: Grammars, matcher: LLMatcher) -> None:
        self._grammars, self._matcher = grammars, matcher.deep_copy()

    def take(self, token: int) -> bool:
        """Move past `token` if the grammar allows it. Whether it does."""
        return bool(self._matcher.try_consume_tokens([token]))

    def allowed(self) -> np.ndarray:
        """Which tokens may come next."""
        return self._grammars.mask(self._matcher)

    def forced(self) -> list[int]:
        """The text that must come next, as the tokenizer spells it; or the one token that must.

        Other spellings stay allowed, and the last token may yet merge with what follows.
        """
        grammars, matcher = self._grammars, self._matcher
        if sum(matcher.validate_tokens([token]) for token in grammars.rare_letters) > 1:
            return []  # free text, whose mask is slow
        matcher, text = matcher.deep_copy(), b""
        while len(text) < _LONGEST:
            allowed = grammars.mask(matcher).nonzero()[0]
            if len(allowed) > _MOST_SPELLINGS:
                break
            ids = allowed.tolist()
            if not grammars.special_ids.isdisjoint(ids):
                if len(ids) == 1 and not text:
                    return ids
                break
            tokens = {grammars.tokenizer.token_bytes(token): token for token in ids}
            # JSON can write any character as an escape, which models do only where they must.
            if not (step := _longest_shared([x for x in tokens if b"\\" not in x] or tokens)):
                break
            text += step
            matcher.consume_token(tokens[step])
        return grammars.tokenize(text) if text else []


def _longest_shared(texts: Iterable[bytes]) -> bytes:
    """The longest of `texts` that each of the others begins, or is begun by."""
    ordered = sorted(texts)
    ends = [a for a, b in pairwise([*ordered, b""]) if not b.startswith(a)]
    return max(
        (a for a in ordered if ends[0].startswith(a) and ends[-1].startswith(a)), default=b""
    )
