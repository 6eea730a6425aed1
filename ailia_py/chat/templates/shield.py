"""Keeps users' text from spelling markers on its way through a template.

A template returns one string, in which its own markers and the user's look alike. So each
spelling in the user's text gets a mark inside it first. The mark is a secret run of digits, which
passes unchanged through `trim`, `upper` and `tojson`; afterwards it is cut out, and the character
behind it is tokenized as plain text.
"""

from __future__ import annotations

import re
import secrets
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ailia_loaders.tokenizer import Tokenizer

__all__ = ["Shield", "new_mark"]


def new_mark() -> str:
    return str(10**30 + secrets.randbelow(9 * 10**30))


class Shield:
    """Guards `spellings`, also where they appear only once the tokenizer's `normalize` has run."""

    def __init__(self, spellings: Iterable[str], normalize: Callable[[str], str] = str) -> None:
        self.mark, self._normalize = new_mark(), normalize
        # Some vocabularies add runs of blanks as tokens; those are ordinary text.
        self._spellings = {text for text in spellings if text.replace("▁", " ").strip()}
        self._lengths = sorted({len(text) for text in self._spellings})
        self._openings = {
            text[:length]
            for text in self._spellings
            if not text[0].isalnum()
            for length in range(1, len(text))
        }
        starts = sorted({re.escape(text[:2]) for text in self._spellings})
        self._start = re.compile(f"(?={'|'.join(starts)})" if starts else "(?!)")

    @classmethod
    def for_template(cls, tokenizer: Tokenizer, template: str, format_ids: Iterable[int]) -> Shield:
        """Guards the markers of the vocabulary, of `template` and of the reply format.

        Other added tokens are words that the model was trained on, so users' text keeps them.
        """
        ids = tokenizer.marker_ids.union(tokenizer.markers_written_by(template), format_ids)
        return cls((tokenizer.tokens[token] for token in ids), tokenizer.normalize)

    def text(self, text: str) -> str:
        if (normal := self._normalize(text)) != text and self._cuts(normal):
            text = normal
        edges = sorted(self._cuts(text))
        return self.mark.join(text[a:b] for a, b in zip([0, *edges], [*edges, None], strict=True))

    def _cuts(self, text: str) -> set[int]:
        """Where a mark must go."""
        cuts = set()
        for match in self._start.finditer(text):
            start = match.start()
            for length in self._lengths:
                if (spelling := text[start : start + length]) in self._spellings:
                    cuts.add(start + min(1, len(spelling) - 1))
                    break
        # What the template writes next must not complete a spelling either.
        end = len(text.rstrip())
        longest = min(end, self._lengths[-1] if self._lengths else 0)
        if any(text[end - length : end] in self._openings for length in range(1, longest + 1)):
            cuts.add(end - 1)
        return cuts

    def json(self, value: Any) -> Any:
        """A copy of a JSON value with every string and key shielded."""
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, list):
            return [self.json(item) for item in value]
        if isinstance(value, dict):
            return {self.text(key): self.json(item) for key, item in value.items()}
        return value

    def segments(self, rendered: str) -> list[tuple[str, bool]]:
        """Rendered text as (text, parse_special) runs, without the marks."""
        first, *pieces = rendered.split(self.mark)
        runs = [(first, True)]
        for piece in pieces:
            runs += [(piece[:1], False), (piece[1:], True)]
        return [run for run in runs if run[0]]
