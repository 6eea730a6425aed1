"""Prompt lookup: guess that a sequence goes on as it did when it last ended the same way."""

import sys
from collections.abc import Iterable
from copy import copy
from typing import NamedTuple

__all__ = ["LONGEST_MATCH", "Lookup", "Match"]

LONGEST_MATCH = 16  # tokens; a longer one would predict no better
# An edit breaks a copy, which then mostly goes on close by: a match there is better than it looks.
_LEAST_COPY, _EDIT_TOKENS, _RESUMED_CREDIT = 4, 8, 2


class Match(NamedTuple):
    """The `length` tokens before `stop` are also the sequence's last."""

    stop: int = 0
    length: int = 0
    credit: int = 0  # it predicts as well as one that is longer by so much

    @property
    def strength(self) -> int:
        return self.length + self.credit


class Lookup:
    """A sequence, held as a string with a character for each token.

    `str.rfind` then searches 100,000 tokens in a fraction of a millisecond, and needs no index.
    """

    def __init__(self) -> None:
        self._text, self.match = "", Match()
        self._broken = 0  # where the source of the last copy stopped matching

    def __len__(self) -> int:
        return len(self._text)

    def copy(self) -> "Lookup":
        return copy(self)

    @property
    def guess(self) -> int | None:
        """The token after the longest match. None if that is media."""
        return ord(self._text[self.match.stop]) - 1 if self._continues else None

    def extend(self, tokens: Iterable[int]) -> None:
        """Append `tokens`, in which a negative number stands for media."""
        new = "".join(chr(token + 1 if 0 <= token < sys.maxunicode else 0) for token in tokens)
        for part in new if len(new) <= LONGEST_MATCH else [new]:  # a step's tokens, or a prompt
            (stop, length, credit), self._text = self.match, self._text + part
            if length and self._text.startswith(part, stop):
                self.match = Match(stop + len(part), min(length + len(part), LONGEST_MATCH), credit)
                continue
            self._broken = stop if self.match.strength >= _LEAST_COPY else self._broken
            self.match = self._resumed(self._search())

    @property
    def _continues(self) -> bool:
        return self.match.length > 0 and self._text[self.match.stop] != "\0"

    def _resumed(self, match: Match) -> Match:
        """The same tokens just after where the last copy broke, if they are there too."""
        text, length = self._text, match.length
        if not (length and self._broken):
            return match
        first, last = self._broken + 1, min(self._broken + _EDIT_TOKENS, len(text) - 1)
        start = text.find(text[-length:], max(0, first - length), last)
        return match if start < 0 else Match(start + length, length, _RESUMED_CREDIT)

    def _search(self) -> Match:
        """A longer match lies no later than a shorter one, so the text is read once."""
        text, match, stop = self._text, Match(), len(self._text) - 1
        for length in range(1, min(LONGEST_MATCH, stop) + 1):
            if (start := text.rfind(text[-length:], 0, stop)) < 0:
                break
            stop = start + length
            match = Match(stop, length)
        return match
