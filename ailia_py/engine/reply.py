"""The one reply loop: tokens become events, cut at a stop string, scored and counted.

Every front end folds or forwards its updates, so a whole reply cannot differ from its stream.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ailia_py.chat import Content, Event, Message, ReplyParser, fold
from ailia_py.errors import ContextFullError

from .stop_strings import StopFilter

if TYPE_CHECKING:
    from .engine import Engine
    from .generation import Finish, Generation

__all__ = ["Logprobs", "Reply", "ReplyReader", "Scored", "Update", "Usage"]


class Logprobs(NamedTuple):
    """From the model's own logits, before any bias, mask or temperature."""

    chosen: float
    top: list[tuple[int, float]]


class Scored(NamedTuple):
    """A token of the content, with its log-probabilities."""

    token: int
    logprobs: Logprobs
    offset: int  # in the content, in characters


class Update(NamedTuple):
    """What one token adds. A reply's last update has no token: it has `finish`."""

    token: int | None
    events: Sequence[Event] = ()
    scored: Sequence[Scored] = ()  # the tokens whose content these events release
    finish: Finish | None = None

    @property
    def text(self) -> str:
        """The content among the events: no thought and no tool call."""
        return "".join(event.text for event in self.events if isinstance(event, Content))


class Usage(NamedTuple):
    """The token that ends a reply is not counted."""

    prompt_tokens: int = 0
    cached_tokens: int = 0  # of the prompt
    completion_tokens: int = 0
    reasoning_tokens: int = 0  # of the completion


class ReplyReader:
    """Reads a `generation` that someone else steps, with a new `parser` and new `stops`.

    It describes the tokens that it has read; the generation may be ahead. One thread reads it.
    `skip_special_tokens` is that of `Engine.reply`.
    """

    def __init__(
        self,
        generation: Generation,
        parser: ReplyParser,
        stops: StopFilter,
        skip_special_tokens: bool = True,
    ) -> None:
        self.generation, self.parser = generation, parser
        self.finish: Finish | None = None  # set with the last update
        self._stops, self._skip_special_tokens = stops, skip_special_tokens
        self._count = self._reasoning_count = self._content_length = 0
        self._events: list[Event] = []
        self._held_scores: list[Scored] = []  # their text is still held back

    @property
    def tokens(self) -> list[int]:
        """The ids, without the stop token. Those that spell a stop string are among them."""
        return self.generation.tokens[: self._count]

    @property
    def stop_string(self) -> str | None:
        """The stop string that ended the reply, if one did."""
        return self._stops.matched

    @property
    def usage(self) -> Usage:
        prompt_tokens, cached_tokens = (
            len(self.generation.prompt.ids),
            self.generation.cached_tokens,
        )
        return Usage(prompt_tokens, cached_tokens, self._count, self._reasoning_count)

    @property
    def message(self) -> Message:
        """The reply so far, with an unfinished thought or tool call as far as it got."""
        return fold(self._events) if self._stops.stopped else self.parser.partial_reply()

    def checked_message(self) -> Message:
        """`message`, but an unfinished thought or an unusable call raises `ReplyParseError`."""
        return self.message if self._stops.stopped else self.parser.reply()

    def poll(self) -> list[Update]:
        """The updates that are ready, without stepping. Raises the error of a reply that failed."""
        updates = []
        while self.finish is None and (update := self._next()):
            updates.append(update)
        return updates

    def cancel(self) -> None:
        """Generate no more. Tokens that already exist can still be read. Any thread may call it."""
        self.generation.end("cancelled")

    def _next(self) -> Update | None:
        generation, parser, index = self.generation, self.parser, self._count
        ended = generation.finish  # read first: another thread may add the last token meanwhile
        if self._stops.matched is not None:
            return self._last("stop")
        if index == len(generation.tokens):
            if ended and generation.error is not None:
                raise generation.error
            return self._last(ended) if ended else None
        token, before = generation.tokens[index], parser.state
        events = parser.feed(token, self._skip_special_tokens)
        self._count += 1
        if before == parser.state == "content":
            if generation.logprobs:
                score = Scored(token, generation.logprobs[index], self._content_length)
                self._held_scores.append(score)
        elif "thought" in (before, parser.state):
            self._reasoning_count += 1
        if self._stops.stops or generation.logprobs:
            return Update(token, *self._release(events, parser.unprinted))
        return Update(token, events)

    def _last(self, finish: Finish) -> Update:
        events, scored = self._release(self.parser.finish(), last=True)
        self.finish = "stop" if self._stops.stopped else finish
        return Update(None, events, scored, self.finish)

    def _release(
        self, events: Sequence[Event], unprinted: str = "", last: bool = False
    ) -> tuple[list[Event], list[Scored]]:
        """Stop strings apply to content and `unprinted` tokens, not to a call or a thought."""
        released: list[Event] = []
        scored: list[Scored] = []
        items: list[Event | str | None] = [*events, unprinted] if unprinted else [*events]
        for event in [*items, None] if last else items:
            if self._stops.stopped:
                break
            if isinstance(event, Content):
                self._content_length += len(event.text)
                text = self._stops.feed(event.text)
            elif isinstance(event, str):
                text = self._stops.feed_unprinted(event)
            else:
                text = self._stops.flush()
            if text:
                released.append(Content(text))
            if text or event is None:
                scored += self._held_scores
                self._held_scores = []
            if not (event is None or isinstance(event, Content | str)):
                released.append(event)
                self._held_scores = []  # they spelled a marker
        if self._stops.stopped:
            self.generation.end("stop")
        self._events += released
        return released, scored


class Reply(ReplyReader):
    """A reply that steps `engine` when it needs a token of `generation`; see `Engine.reply`.

    Iterating yields an `Update` for each token, and a last one. Leaving early cancels the reply,
    and so does dropping it.
    """

    def __init__(
        self,
        engine: Engine,
        generation: Generation,
        stop: str | Iterable[str] = (),
        skip_special_tokens: bool = True,
    ) -> None:
        parser = engine.chat.parser(generation.prompt)
        super().__init__(generation, parser, StopFilter(stop), skip_special_tokens)
        self._engine = engine
        weakref.finalize(self, generation.end, "cancelled")

    def __iter__(self) -> Iterator[Update]:
        try:
            while self.finish is None:
                yield self.read()
        finally:
            self.cancel()

    def read(self) -> Update:
        """Wait for the next update. After the last, there is only `finish` again."""
        if self.finish is not None:
            return Update(None, finish=self.finish)
        while (update := self._next()) is None:
            self._engine.wait_for_token(self.generation, self._count)
        return update

    def result(self) -> Message:
        """Read to the end, and return `message`. `finish` says why it ended."""
        for _ in self:
            pass
        return self.message

    def raise_if_context_full(self) -> None:
        """Raise `ContextFullError`, naming the limit, if the reply ended for lack of room."""
        if self.finish == "context":
            length = len(self.generation.sequence)
            limit = "context" if length >= self._engine.n_ctx else "cache memory"
            raise ContextFullError(
                f"the reply was cut off: it filled the {limit} at {length:,} tokens"
            )
