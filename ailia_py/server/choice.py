"""One of a request's replies: its tokens become deltas, cut at a stop string."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ailia_py.chat import Constraint, Content, Event, Prompt, ReplyParser
from ailia_py.engine import Generation, Logprobs, Sampling

__all__ = ["Choice", "Delta", "Scored", "StopFilter"]

FinishReason = Literal["stop", "length", "tool_calls"]


class Scored(NamedTuple):
    token: int
    logprobs: Logprobs
    offset: int  # in the content, in characters


class Delta(NamedTuple):
    """What a choice has added. The first delta of a choice adds nothing."""

    choice: int
    events: Sequence[Event] = ()
    scored: Sequence[Scored] = ()
    finish: FinishReason | None = None


class StopFilter:
    """Passes text on as soon as it cannot be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped = False
        self._stops = [stop for stop in stops if stop]
        self._longest = max(map(len, self._stops), default=0)
        self._held = ""

    def feed(self, text: str) -> str:
        text = self._held + text
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:  # the one that ends first, so that the result does not depend on the tokens
            self.stopped, self._held = True, ""
            return text[: min(found)[1]]
        starts = range(max(0, len(text) - self._longest + 1), len(text))
        doubtful = (at for at in starts if any(s.startswith(text[at:]) for s in self._stops))
        safe = next(doubtful, len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


@dataclass(eq=False)
class Choice:
    index: int
    prompt: Prompt
    sampling: Sampling
    parser: ReplyParser
    stops: StopFilter
    constraint: Constraint | None = None
    echo: str = ""

    finish: FinishReason | None = None
    tokens: int = 0  # read so far
    reasoning_tokens: int = 0
    _length: int = 0
    _scored: list[Scored] = field(default_factory=list)  # their text is still held back

    def start(self) -> list[Delta]:
        self._length = len(self.echo)
        echo = [Delta(self.index, [Content(self.echo)])] if self.echo else []
        return [Delta(self.index), *echo]

    def read(self, generation: Generation) -> list[Delta]:
        """The deltas of the tokens that are new since the last call."""
        parser, deltas = self.parser, []
        while self.tokens < len(generation.tokens) and not (self.stops.stopped or parser.error):
            token, before = generation.tokens[self.tokens], parser.state
            events = parser.feed(token)
            if generation.logprobs and before == parser.state == "content":
                self._scored.append(Scored(token, generation.logprobs[self.tokens], self._length))
            self.reasoning_tokens += "thought" in (before, parser.state)
            self.tokens += 1
            deltas += self._deltas(events)
        if generation.finish or self.stops.stopped or parser.error:
            deltas += self._end(generation)
        return deltas

    def _deltas(self, events: Sequence[Event]) -> list[Delta]:
        """Stop strings apply to the content alone: they must not cut a call or a thought."""
        deltas = []
        for event in events:
            if self.stops.stopped:
                break
            if isinstance(event, Content):
                self._length += len(event.text)
                deltas += self._content(self.stops.feed(event.text))
            else:
                deltas += [*self._content(self.stops.flush()), Delta(self.index, [event])]
                self._scored = []  # they spelled a marker
        return deltas

    def _content(self, text: str) -> list[Delta]:
        if not text:
            return []
        scored, self._scored = self._scored, []
        return [Delta(self.index, [Content(text)], scored)]

    def _end(self, generation: Generation) -> list[Delta]:
        deltas = self._deltas(self.parser.finish()) + self._content(self.stops.flush())
        if self.stops.stopped:
            self.finish = "stop"
        elif generation.finish != "stop" or self.parser.state == "call":
            self.finish = "length"  # clients run a call only when they see "tool_calls"
        else:
            self.finish = "tool_calls" if self.parser.call_count else "stop"
        unprinted = [] if self.stops.stopped else self._scored
        return [*deltas, Delta(self.index, (), unprinted, self.finish)]
