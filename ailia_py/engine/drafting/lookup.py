"""Prompt lookup: guess that a sequence goes on as it did when it last ended the same way."""

import sys
from collections.abc import Iterable
from typing import NamedTuple

__all__ = ["LONGEST_MATCH", "Lookup", "Match"]

LONGEST_MATCH = 16  # tokens; a longer one would predict no better


class Match(NamedTuple):
    """The `length` tokens before `stop` are also the sequence's last."""

    stop: int = 0
    length: int = 0


class Lookup:
    """A sequence, held as a string with a character for each token.

    `str.rfind` then searches 100,000 tokens in a fraction of a millisecond, and needs no index.
    """

    def __init__(self, text: str = "", match: Match = Match()) -> None:  # noqa: B008
        self._text, self.match = text, match

    def __len__(self) -> int:
        return len(self._text)

    def copy(self) -> "Lookup":
        return Lookup(self._text, self.match)

    @property
    def guess(self) -> int | None:
        """The token after the longest match, or the latest of equals. None if that is media."""
        return ord(self._text[self.match.stop]) - 1 if self._continues else None

    def extend(self, tokens: Iterable[int]) -> None:
        """Append `tokens`, in which a negative number stands for media."""
        new = "".join(chr(token + 1 if 0 <= token < sys.maxunicode else 0) for token in tokens)
        (stop, length), self._text = self.match, self._text + new
        if length and self._text.startswith(new, stop):
            self.match = Match(stop + len(new), min(length + len(new), LONGEST_MATCH))
        else:
            self.match = self._search()

    @property
    def _continues(self) -> bool:
        return self.match.length > 0 and self._text[self.match.stop] != "\0"

    def _search(self) -> Match:
        """A longer match lies no later than a shorter one, so the text is read once."""
        text, match, stop = self._text, Match(), len(self._text) - 1
        for length in range(1, min(LONGEST_MATCH, stop) + 1):
            if (start := text.rfind(text[-length:], 0, stop)) < 0:
                break
            stop = start + length
            match = Match(stop, length)
        return match
