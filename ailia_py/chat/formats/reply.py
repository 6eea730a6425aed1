"""Turns a reply's token ids into events, one token at a time."""

from __future__ import annotations

import codecs
import itertools
from typing import TYPE_CHECKING, Literal

from ailia_py.chat.events import CallArguments, Content, Event, Reasoning, fold
from ailia_py.chat.formats import ReplyFormat
from ailia_py.chat.formats.call_reader import CallReader, Reading
from ailia_py.chat.messages import Message
from ailia_py.chat.prompt import Prompt
from ailia_py.errors import ReplyParseError

if TYPE_CHECKING:
    from ailia_loaders.tokenizer import Tokenizer

__all__ = ["ReplyParser", "State"]

State = Literal["content", "thought", "call", "header"]  # Harmony alone has headers


class ReplyParser:
    """A marker counts by its id where the vocabulary has a token for it, otherwise as text."""

    def __init__(self, tokenizer: Tokenizer, format: ReplyFormat, prompt: Prompt) -> None:
        self.state: State = "thought" if prompt.in_thought else "content"
        self.held = ""  # text that may yet become a marker
        self.has_content = False
        self.has_thought = prompt.in_thought
        self.error = ""  # why a call could not be read
        self.unprinted = ""  # the last token's spelling, if it was a special one that gave no text
        self._tokenizer, self._format, self._prompt = tokenizer, format, prompt
        self._markers = {token: text for text, token in format.marker_ids.items()}
        self._decoder = codecs.getincrementaldecoder("utf-8")("ignore")
        self._events: list[Event] = []
        self._fresh: list[Event] = []
        self._reader = CallReader(self._fresh.append, format.quote)
        self._call: Reading[None] | None = None
        self._blank: list[str] = []  # whitespace, dropped if it turns out to border a marker
        self._label = ""  # what is still to come of the word that heads a thought
        self._has_reasoning = self._has_special = False
        self._started = False

    @property
    def call_count(self) -> int:
        return self._reader.count

    def feed(self, token: int, skip_special_tokens: bool = True) -> list[Event]:
        """The events that this token completes. A stop token brings none.

        Without `skip_special_tokens`, a control token that is no part of the format is text.
        """
        tokenizer, before = self._tokenizer, self.state
        self._started, self.unprinted = True, ""
        if not 0 <= token < len(tokenizer):
            return []
        if token in tokenizer.stop_ids:
            self.unprinted = tokenizer.tokens[token]
        elif marker := self._markers.get(token):
            self._decoder.reset()
            self._release()
            counts = marker in self.exits()
            self._take(marker)
            if counts or self.state != before:
                self.unprinted = marker
        elif data := tokenizer.token_bytes(token):
            for character in self._decoder.decode(data):
                self._take(character)
        elif self.state != "call" and (data := tokenizer.token_bytes(token, special=True)):
            self._release()
            if skip_special_tokens:
                self.unprinted = data.decode()
            else:
                self._write_special(data.decode())
        return self._publish()

    def finish(self) -> list[Event]:
        """The reply has ended, by a stop token or a limit: the events that were held back."""
        self._fresh += self._pending()
        self.held, self._blank = "", []
        return self._publish()

    def reply(self) -> Message:
        """The reply so far; asking changes nothing. Its `to_json()` is ailia's response JSON."""
        if self.error:
            raise ReplyParseError(f"the reply has a tool call that cannot be read: {self.error}")
        if self._started and self.state in ("thought", "call"):
            what = "tool call" if self.state == "call" else "thought"
            raise ReplyParseError(f"the reply stops inside a {what}")
        return self.partial_reply()

    def partial_reply(self) -> Message:
        """Like `reply`, but keeps an unfinished thought or call, as after a token limit."""
        return fold([*self._events, *self._pending()])

    def exits(self) -> dict[str, State]:
        """The markers that count here, and the state that each leads to."""
        format, found = self._format, dict[str, State]()
        if self._prompt.raw or self.state == "call":
            return found
        if format.thought:
            opener, closer = format.thought
            if self.state == "thought" or format.markers_count_anywhere:
                found[closer] = "content"
            if format.markers_count_anywhere or not (
                self.has_content or self.has_thought or self.call_count
            ):
                found[opener] = "thought"
        if format.call_is_whole_reply and (self.has_content or self.call_count):
            return found
        may_call = self.state == "content" or format.call_ends_thought
        if format.markers_count_anywhere or (self._prompt.tools and may_call):
            found |= dict.fromkeys((format.call[0], *format.other_openers), "call")
        return found

    def _take(self, item: str) -> None:
        if self.state == "call":
            self._read(item)
            return
        exits = self.exits()
        self.held += item
        while self.held:
            if self.held in exits and (
                item == self.held or self.held not in self._format.marker_ids
            ):
                self._enter(exits[self.held])
            elif len(item) > 1:
                self._release()
            elif any(x.startswith(self.held) for x in exits.keys() - self._format.marker_ids):
                return
            else:
                self._write(self.held[0])
                self.held = self.held[1:]

    def _release(self) -> None:
        for character in self.held:
            self._write(character)
        self.held = ""

    def _enter(self, state: State) -> None:
        self.state, self.held, self._blank = state, "", []
        if state == "thought":
            self.has_thought, self._label = True, self._format.thought_label
        elif state == "call":
            self._call = self._format.read_calls(self._reader, self._prompt.tools)
            next(self._call)

    def _read(self, item: str) -> None:
        if self._call is None:  # unreadable, so nothing after it can be trusted
            return
        try:
            self._call.send(item)
        except StopIteration:
            self.state = "content"
        except ReplyParseError as error:
            self.error, self._call = str(error), None

    def _write(self, character: str) -> None:
        if self.state == "thought":
            self._write_thought(character)
        elif self.has_content and not self.call_count:
            self._fresh.append(Content(character))
        elif character.isspace() and not self._prompt.raw:
            self._blank.append(character)
        else:
            self._write_content(character)
            self.has_content = True

    def _write_special(self, spelling: str) -> None:
        """It does not count as content: showing it must not change how the reply is parsed."""
        if self.state == "thought":
            for character in spelling:
                self._write_thought(character)
        else:
            self._write_content(spelling)
            self._has_special = True

    def _write_content(self, text: str) -> None:
        keep = self.has_content or self._has_special or not (self.has_thought or self.call_count)
        self._fresh.append(Content("".join(self._blank) * keep + text))
        self._blank = []

    def _write_thought(self, character: str) -> None:
        if self._label:
            label, matched = self._format.thought_label, self._label.startswith(character)
            if matched:
                self._label = self._label[1:]
                if not self._label and self._has_reasoning:
                    self._blank = ["\n"]
                return
            seen, self._label = label[: -len(self._label)], ""
            for earlier in seen:
                self._write_thought(earlier)
        if character.isspace():
            self._blank.append(character)
        else:
            self._fresh.append(Reasoning("".join(self._blank) * self._has_reasoning + character))
            self._has_reasoning, self._blank = True, []

    def _pending(self) -> list[Event]:
        blank = "".join(self._blank)
        if self.state == "thought":
            return [Reasoning(blank * self._has_reasoning + self.held)] if self.held else []
        keep = bool(self.held) if self.call_count else self.has_content or not self.has_thought
        return [Content(text)] if (text := blank * keep + self.held) else []

    def _publish(self) -> list[Event]:
        """Hand out the fresh events, with each run of text joined into one."""
        events: list[Event] = []
        for kind, group in itertools.groupby(self._fresh, type):
            run = list(group)
            text = "".join(getattr(event, "text", "") for event in run)
            if isinstance(first := run[0], CallArguments):
                events += [CallArguments(first.index, text)] if text else []
            else:
                events += [kind(text)] if kind in (Content, Reasoning) else run
        self._fresh.clear()
        self._events += events
        return events
