"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Iterable

from ailia_py.errors import InvalidInputError

__all__ = ["StopFilter"]


class StopFilter:
    """Passes text on as soon as it cannot be the start of a stop string.

    `stops` is one string or several; empty ones are ignored.
    """

    def __init__(self, stops: str | Iterable[str] = ()) -> None:
        given = list(stops) if isinstance(stops, Iterable) and type(stops) is not str else [stops]
        if not all(isinstance(stop, str) for stop in given):
            raise InvalidInputError(f"stop must be a string or a list of them, not {stops!r:.80}")
        self.stops = [stop for stop in given if stop]
        self.matched: str | None = None
        self._longest = max(map(len, self.stops), default=0)
        self._held = ""

    @property
    def stopped(self) -> bool:
        return self.matched is not None

    def feed(self, text: str) -> str:
        """What may be shown now that `text` has arrived. It ends where a stop string begins."""
        if not self.stops:
            return text
        text = self._held + text
        found = [(at + len(stop), at) for stop in self.stops if (at := text.find(stop)) >= 0]
        if found:  # the one that ends first, so that the result does not depend on the tokens
            end, start = min(found)
            self.matched, self._held = text[start:end], ""
            return text[:start]
        starts = range(max(0, len(text) - self._longest + 1), len(text))
        doubtful = (at for at in starts if any(s.startswith(text[at:]) for s in self.stops))
        safe = next(doubtful, len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """The text that was held back, once nothing can follow it."""
        held, self._held = self._held, ""
        return held
