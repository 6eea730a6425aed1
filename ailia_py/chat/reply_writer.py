"""The inverse of the reply parser: an assistant's message as the tokens that a model generates.

A history does not show them. Templates drop earlier thoughts, end a turn with another token, and
put the text of a call behind its result. So the template writes the message as the answer to a lone
question, and that is fitted to the way in which the real prompt ends.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ailia_py.chat.formats import ReplyFormat
from ailia_py.chat.formats.reply import ReplyParser
from ailia_py.chat.json_input import load_json
from ailia_py.chat.messages import Message
from ailia_py.chat.prompt import Prompt
from ailia_py.chat.templates.renderer import Renderer
from ailia_py.errors import InvalidInputError, ReplyParseError, UnsupportedError

if TYPE_CHECKING:
    from ailia_loaders.tokenizer import Tokenizer

__all__ = ["ReplyWriter"]

_ENDING = 64  # tokens of a prompt that hold an empty thought, even if its markers are text
_NEVER = "(?!)"


class ReplyWriter:
    def __init__(
        self, tokenizer: Tokenizer, format: ReplyFormat, renderer: Renderer, prompt: Prompt
    ) -> None:
        self._tokenizer, self._format = tokenizer, format
        self._renderer, self._prompt = renderer, prompt
        opener = closer = _NEVER
        if format.thought:
            opener = re.escape((format.thought[0] + format.thought_label).rstrip())
            closer = re.escape(format.thought[1] + format.thought_padding[2].strip())
        self._thought = re.compile(rf"\s*{opener}.*?{closer}\n*", re.DOTALL)
        self._empty_thought = re.compile(rf"{opener}\s*(?P<closed>{closer}\s*)?\Z")
        ending = tokenizer.decode((i for i in prompt.ids[-_ENDING:] if i >= 0), special=True)
        self._begun = self._empty_thought.search(ending)

    def ids(self, reply: Message, new_parser: Callable[[], ReplyParser]) -> list[int]:
        """The first way of writing `reply` that a new parser reads back as it."""
        self._check(reply)
        problem = ""
        for text in self._texts(reply):
            ids, parser = self._encode(text), new_parser()
            for token in ids:
                parser.feed(token)
            parser.finish()
            try:
                problem = self._difference(reply, parser.reply())
            except ReplyParseError as error:
                problem = str(error)
            if not problem:
                return ids
        raise InvalidInputError(f"this model cannot write it as one reply: {problem}")

    def _check(self, reply: Message) -> None:
        if reply.media:
            raise InvalidInputError(f"a reply cannot hold {reply.media[0].kind} data")
        if reply.reasoning.strip() and self._format.thought is None:
            raise InvalidInputError("it has a thought, and this model's replies have none")
        if reply.reasoning.strip() and self._begun and self._begun["closed"]:
            raise InvalidInputError("it has a thought, and its prompt turns thinking off")
        if reply.tool_calls and reply.text.strip() and self._format.call_is_whole_reply:
            raise InvalidInputError("it has text beside a call, and this model writes only one")
        for call in reply.tool_calls:
            if call.name not in {tool.name for tool in self._prompt.tools}:
                raise InvalidInputError(f"it calls {call.name!r:.80}, which is not among the tools")
            _arguments(call.name, call.arguments)

    def _texts(self, reply: Message) -> Iterator[str]:
        thought, answer = self._by_template(reply)
        thought = self._rest_of_thought(thought, reply.reasoning.strip())
        if answer:
            yield thought + answer
        text = self._renderer.shield.text(reply.text)
        if reply.tool_calls:  # the model writes its text first
            calls = self._by_template(replace(reply, parts=()))[1]
            yield thought + text + calls
        else:
            yield thought + text

    def _by_template(self, reply: Message) -> tuple[str, str]:
        """The reply's thought and all that follows it, as far as the template writes them."""
        tools, thinking = self._prompt.tools, self._prompt.thinking
        opening, finished = self._renderer.render_reply(reply, tools, thinking)
        header = self._empty_thought.sub("", opening)
        if finished.startswith(header):
            turn = finished.removeprefix(header)
        elif finished.startswith(header.rstrip()):
            turn = finished.removeprefix(header.rstrip()).lstrip()
        else:
            return "", ""
        if not self._tokenizer.stop_ids.intersection(self._tokens(turn)):
            # What ends its turns would not stop a reply, so the end token takes its place.
            text = self._renderer.shield.text(reply.text).strip()
            last = self._format.call[1] if reply.tool_calls else text
            turn = "".join(turn.rpartition(last)[:2]) if last else turn.rstrip()
        thought = found[0] if (found := self._thought.match(turn)) else ""
        return thought, turn.removeprefix(thought)

    def _rest_of_thought(self, written: str, reasoning: str) -> str:
        """What the model adds to the part of the thought that the prompt has."""
        if not self._begun and not reasoning:
            return written if self._prompt.thinking else ""
        if self._begun and self._begun["closed"]:
            return ""
        reasoning = self._renderer.shield.text(reasoning)
        if not written or reasoning not in written:
            written = self._format.written_thought(reasoning)
        if not self._begun:
            return written
        begun, written = self._begun[0], written.lstrip()
        if written.startswith(begun):
            return written.removeprefix(begun)
        return written.removeprefix(begun.rstrip()).lstrip()

    def _encode(self, text: str) -> list[int]:
        """`text` behind the prompt, up to the first token that stops a reply."""
        tokenizer = self._tokenizer
        # Alone, it could get SentencePiece's space. And none of it may merge into the prompt.
        last = tokenizer.token_bytes(max(self._prompt.ids[-1], 0), special=True)
        for before in filter(None, (last.decode(errors="ignore"), "\n", "0")):
            head, ids = self._tokens(before), self._tokens(before + text)
            if ids[: len(head)] == head:
                ids = ids[len(head) :]
                break
        else:
            ids = self._tokens(text)
        for index, token in enumerate(ids):
            if token in tokenizer.stop_ids:
                return ids[: index + 1]
        if tokenizer.eos_id is None:
            raise UnsupportedError("the model has no token that ends a reply")
        return [*ids, tokenizer.eos_id]

    def _tokens(self, text: str) -> list[int]:
        return self._tokenizer.encode_segments(self._renderer.shield.segments(text))

    def _difference(self, wanted: Message, read: Message) -> str:
        def plain(text: str) -> str:
            """A vocabulary may respell white space, and a template may trim it."""
            return "".join(self._tokenizer.normalize(text).replace("▁", " ").split())

        def calls(message: Message) -> list[Any]:
            # A format without quotes gives each value the type that the tool's schema has.
            return [(x.name, set(_arguments(x.name, x.arguments))) for x in message.tool_calls]

        if calls(read) != calls(wanted):
            names = [call.name for call in read.tool_calls]
            return f"its tool calls would be read as {names!r:.80}, or lose arguments"
        if plain(read.reasoning) != plain(wanted.reasoning):
            return f"its thought would be read as {read.reasoning!r:.80}"
        if plain(read.text) != plain(wanted.text):
            return f"its text would be read as {read.text!r:.80}"
        return ""


def _arguments(name: str, text: str) -> dict[str, Any]:
    where = f"the arguments of its call to {name!r:.80}"
    value = load_json(text.strip() or "null", f"the text of {where}")
    if not isinstance(value, dict | None):
        raise InvalidInputError(f"{where} are no JSON object")
    return value or {}
