"""One of a request's replies, as OpenAI's deltas and finish reasons."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

from ailia_py.chat import Constraint, Content, Event, Prompt, ReplyParser
from ailia_py.engine import Sampling, Usage
from ailia_py.engine.reply import ReplyReader, Scored
from ailia_py.engine.stop_strings import StopFilter

from .echo import scored_prompt

if TYPE_CHECKING:
    from ailia_py.engine import Generation

__all__ = ["Choice", "Delta", "Scored", "StopFilter"]

FinishReason = Literal["stop", "length", "tool_calls"]


class Delta(NamedTuple):
    """What a choice has added. The first delta of a choice adds nothing."""

    choice: int
    events: Sequence[Event] = ()
    scored: Sequence[Scored] = ()
    finish: FinishReason | None = None


@dataclass(eq=False)
class Choice:
    """What `Job.start` submits for choice number `index`, and what has been read of it."""

    index: int
    prompt: Prompt
    sampling: Sampling
    parser: ReplyParser
    stops: StopFilter
    constraint: Constraint | None = None
    echo: str = ""

    finish: FinishReason | None = None
    _reader: ReplyReader | None = None
    skip_special_tokens: bool = field(default=True, kw_only=True)
    echo_offsets: Sequence[int] = field(default=(), kw_only=True)  # if the prompt is to be scored

    @property
    def usage(self) -> Usage:
        """All zeros until the choice has been read."""
        return Usage() if self._reader is None else self._reader.usage

    @property
    def tokens(self) -> int:
        return self.usage.completion_tokens

    @property
    def reasoning_tokens(self) -> int:
        return self.usage.reasoning_tokens

    @property
    def filled_context(self) -> bool:
        return self._reader is not None and self._reader.finish == "context"

    def start(self) -> list[Delta]:
        """The deltas that come before any token."""
        echo = (
            [Delta(self.index, [Content(self.echo)])] if self.echo and not self.echo_offsets else []
        )
        return [Delta(self.index), *echo]

    def read(self, generation: Generation) -> list[Delta]:
        """A delta for each event that `generation` has added since the last call."""
        deltas = []
        if self._reader is None:
            if generation.unscored and not generation.finish:
                return []
            if self.echo_offsets and not generation.unscored:
                scores = scored_prompt(generation, self.echo_offsets)
                deltas.append(Delta(self.index, [Content(self.echo)], scores))
            self._reader = ReplyReader(
                generation, self.parser, self.stops, self.skip_special_tokens
            )
        for _, events, scored, finish in self._reader.poll():
            if self.echo_offsets:
                scored = self._after_echo(self._reader, scored, finish)
            for event in events:
                if isinstance(event, Content):
                    deltas.append(Delta(self.index, [event], scored))
                    scored = ()
                else:
                    deltas.append(Delta(self.index, [event]))
            if finish:
                self.finish = self._finish_reason(finish)
                deltas.append(Delta(self.index, (), scored, self.finish))
        if self.parser.error:  # nothing after an unreadable call would be sent
            self._reader.cancel()
        return deltas

    def _after_echo(
        self, reader: ReplyReader, scored: Sequence[Scored], finish: str | None
    ) -> list[Scored]:
        """A stop token is listed too, as scorers drop the last entry for not being the prompt's."""
        if finish and not self.stops.stopped and (last := reader.generation.stop_logprobs):
            scored = [*scored, Scored(*last, len(reader.message.text))]
        return [each._replace(offset=len(self.echo) + each.offset) for each in scored]

    def _finish_reason(self, finish: str) -> FinishReason:
        if self.stops.stopped:
            return "stop"
        if finish != "stop" or self.parser.state == "call":
            return "length"  # clients run a call only when they see "tool_calls"
        return "tool_calls" if self.parser.call_count else "stop"
