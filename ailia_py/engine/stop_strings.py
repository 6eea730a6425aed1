"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Iterable

from ailia_py.errors import InvalidInputError

__all__ = ["StopFilter"]

_SURROGATES = range(0xD800, 0xE000)  # no decoded text holds one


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
        # An unprinted token is one surrogate, both in the text and in a copy of each stop string.
        self._stand_ins: dict[str, str] = {}
        self._copies = list(self.stops)
        self._patterns = {stop: stop for stop in self.stops}

    @property
    def stopped(self) -> bool:
        return self.matched is not None

    def feed(self, text: str) -> str:
        """What may be shown now that `text` has arrived. It ends where a stop string begins."""
        if not self.stops:
            return text
        text = self._held + text
        patterns = self._patterns
        found = [(at + len(stop), at) for stop in patterns if (at := text.find(stop)) >= 0]
        if found:  # the one that ends first, so that the result does not depend on the tokens
            end, start = min(found)
            self.matched, self._held = patterns[text[start:end]], ""
            return self._printed(text[:start])
        starts = range(max(0, len(text) - self._longest + 1), len(text))
        doubtful = (at for at in starts if any(s.startswith(text[at:]) for s in patterns))
        safe = next(doubtful, len(text))
        self._held = text[safe:]
        return self._printed(text[:safe])

    def feed_unprinted(self, spelling: str) -> str:
        """`feed` for a special token that gives no text. It counts where a stop spells it whole."""
        if spelling not in self._stand_ins:
            if not any(spelling in copy for copy in self._copies):
                return ""
            stand_in = chr(_SURROGATES[len(self._stand_ins) % len(_SURROGATES)])
            self._stand_ins[spelling] = stand_in
            self._copies = [copy.replace(spelling, stand_in) for copy in self._copies]
            self._patterns = dict(zip(self.stops + self._copies, self.stops * 2, strict=True))
        return self.feed(self._stand_ins[spelling])

    def flush(self) -> str:
        """The text that was held back, once nothing can follow it."""
        held, self._held = self._held, ""
        return self._printed(held)

    def _printed(self, text: str) -> str:
        for stand_in in self._stand_ins.values():
            text = text.replace(stand_in, "")
        return text
