"""Messages to prompt text, in the shape that a particular template can take."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ailia_py.chat.formats import ReplyFormat, Turn
from ailia_py.chat.json_input import load_json, well_formed
from ailia_py.chat.messages import Message
from ailia_py.chat.templates.adaptations import (
    AFTER_FORMAT,
    BEFORE_FORMAT,
    REWRITE_REPLIES,
    paragraphs,
    user_turn,
)
from ailia_py.chat.templates.fitting import Adaptations, Fitter
from ailia_py.chat.templates.pairing import pair_results
from ailia_py.chat.templates.shield import Shield, new_mark
from ailia_py.chat.templates.template import Template
from ailia_py.chat.tools import Tool
from ailia_py.errors import InvalidInputError

if TYPE_CHECKING:
    from ailia_loaders.tokenizer import Tokenizer

__all__ = ["OWN_VARIABLES", "Renderer"]

MAX_TEXT_LENGTH = 1 << 24  # far more than any context holds
# What a template gets from the history, the tokenizer and the other arguments.
OWN_VARIABLES = frozenset(
    {"messages", "tools", "add_generation_prompt", "enable_thinking", "bos_token", "eos_token"}
)


class Renderer:
    """Renders with user text shielded, and with a numbered mark where each media item goes."""

    def __init__(self, source: str, tokenizer: Tokenizer, format: ReplyFormat) -> None:
        self._template = Template(source)
        self._format = format
        self.variables = self._template.variables - OWN_VARIABLES - {format.tools_variable}
        self._bos, self._eos = (
            "" if token is None else tokenizer.tokens[token]
            for token in (tokenizer.bos_id, tokenizer.eos_id)
        )
        self.shield = Shield.for_template(tokenizer, source, format.marker_ids.values())
        self._media_mark, self._end_mark = new_mark(), new_mark()
        # Templates often take another path when there are tools.
        self._fitters = {tools: Fitter(self._write, tools) for tools in (False, True)}

        # What the template can take is found by trying it.
        a, b = new_mark(), new_mark()
        self._no_tools: list[Any] | None = None
        if not self._try(("user", a)) and not self._try(("user", [_text_part(a)])):
            self._no_tools = []  # Hermes loops over the tools without asking if there are any
        as_string, as_parts = self._try(("user", a)), self._try(("user", [_text_part(a)]))
        self._takes_strings = a in as_string or a not in as_parts
        shown = self._try(("user", [_text_part(a), {"type": "image"}, _text_part(b)]))
        between = re.search(f"{a}(.+){b}", shown, re.DOTALL)
        typed = between and "'type'" not in between[1] and format.typed_media
        self._placeholder = between[1] if between and typed else ""
        self._image_mark = re.compile(rf"({self._media_mark}i\d+i)")
        self.media_pattern = re.compile(
            rf"(?:{re.escape(self._placeholder)})?{self._media_mark}[ia](\d+)[ia]"
        )

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        thinking: bool,
        note: str = "",
        continuing: bool = False,
        effort: str | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """The prompt, with all the text of `messages`.

        `note` ends the last user turn, so that all before it stays a prefix of other prompts.
        When `continuing`, the prompt ends with the last message's text. Of `variables`, the
        template gets those that are among its own `self.variables`.
        """
        given = self.shield.json(
            {k: v for k, v in (variables or {}).items() if k in self.variables}
        )
        if level := self._format.efforts.get(effort or ""):  # a default needs it undefined
            given["reasoning_effort"] = level
        length = sum(
            len(message.text)
            + len(message.reasoning)
            + sum(len(call.arguments) for call in message.tool_calls)
            for message in messages
        )
        if length > MAX_TEXT_LENGTH:
            raise InvalidInputError(f"the messages hold more than {MAX_TEXT_LENGTH:,} characters")
        turns = pair_results(self._turns(messages))
        last = turns.pop() if continuing else None
        if note:
            questions = [turn for turn in turns if turn["role"] == "user"]
            if not questions:
                turns += (questions := [user_turn()])
            questions[-1]["content"] = paragraphs(
                [questions[-1]["content"], self.shield.text(note)]
            )

        fitter = self._fitters[bool(tools)]
        if last is not None:
            whole = [*turns, last | {"content": last["content"] + self._end_mark}]
            if (chosen := fitter.fit(whole, continuing=True)) is not None:
                text = self._write(whole, chosen, tools, thinking, given)
                if self._end_mark not in text:
                    raise InvalidInputError("the chat template drops the last message's text")
                return text.partition(self._end_mark)[0]
            # The template writes no assistant turn, so the text follows its opening of a reply.
            turns, thinking = turns or [user_turn()], False
        if (chosen := fitter.fit(turns)) is None:
            raise InvalidInputError("the chat template drops some of these messages")
        return self._write(turns, chosen, tools, thinking, given) + (
            last["content"] if last else ""
        )

    def render_reply(
        self, reply: Message, tools: Sequence[Tool], thinking: bool
    ) -> tuple[str, str]:
        """What the template writes behind a lone question: in a prompt, and with `reply` given.

        Both are empty if it writes no such turn.
        """
        question = Message("user", (self._end_mark,))
        chosen = self._fitters[bool(tools)].fit([user_turn(self._end_mark)]) or frozenset()

        def behind_question(*messages: Message) -> str:
            turns, closed = pair_results(self._turns(messages)), len(messages) > 1
            text = self._write(turns, chosen - REWRITE_REPLIES, tools, thinking, closed=closed)
            return text.partition(self._end_mark)[2]

        with contextlib.suppress(InvalidInputError):
            if finished := behind_question(question, reply):
                return behind_question(question), finished
        return "", ""

    def _write(
        self,
        turns: list[Turn],
        chosen: Adaptations,
        tools: Sequence[Tool],
        thinking: bool = False,
        given: Mapping[str, Any] | None = None,
        closed: bool = False,
    ) -> str:
        """A `closed` text ends with the last turn, and opens no reply."""
        for adaptation in filter(chosen.__contains__, BEFORE_FORMAT):
            turns = adaptation(turns)
        turns, declarations = self._format.adapt(turns, tools, self.shield)
        for adaptation in filter(chosen.__contains__, AFTER_FORMAT):
            turns = adaptation(turns)
        turns = [turn | {"content": self._content(turn)} | _thought(turn) for turn in turns]
        text = self._run(turns, declarations, thinking, given, closed)
        text = self._media_behind_results(self._format.repair(text, thinking))
        return text.lstrip() if self._bos and text.lstrip().startswith(self._bos) else text

    def _media_behind_results(self, text: str) -> str:
        if self._format.result is None or self._media_mark not in text:
            return text
        opener, closer = self._format.result
        pieces = text.split(opener)
        for index, piece in enumerate(pieces[1:], 1):
            result, end, after = piece.partition(closer)
            if end:
                media = "".join(match[0] for match in self.media_pattern.finditer(result))
                pieces[index] = self.media_pattern.sub("", result) + end + media + after
        return opener.join(pieces)

    def _run(
        self,
        turns: list[Turn],
        tools: list[Any] | None,
        thinking: bool,
        given: Mapping[str, Any] | None = None,
        closed: bool = False,
    ) -> str:
        variables = {"documents": None, **(given or {})}
        variables[self._format.tools_variable] = tools or self._no_tools
        return self._template.render(
            messages=turns,
            add_generation_prompt=not closed,
            enable_thinking=thinking,
            bos_token=self._bos,
            eos_token=self._eos,
            **variables,
        )

    def _try(self, *turns: tuple[str, Any]) -> str:
        try:
            return self._run([{"role": role, "content": said} for role, said in turns], None, False)
        except InvalidInputError:
            return ""

    def _turns(self, messages: Sequence[Message]) -> Iterator[Turn]:
        """The history as transformers would hand it to a template, each content one string."""
        shield, numbers = self.shield, itertools.count()
        for message in messages:
            pieces = []
            for is_text, run in itertools.groupby(message.parts, lambda x: isinstance(x, str)):
                parts: list[Any] = list(run)
                if is_text:
                    text = "".join(parts)
                    pieces.append(text if message.parse_special else shield.text(text))
                else:
                    for kind in (part.kind[0] for part in parts):
                        pieces.append(f"{self._media_mark}{kind}{next(numbers)}{kind}")
            turn: Turn = {"role": message.role, "content": "".join(pieces)}
            if message.reasoning:
                turn["reasoning_content"] = shield.text(message.reasoning)
            if message.tool_calls:
                calls = [call.to_json() for call in message.tool_calls]
                for function in (call["function"] for call in calls):
                    function["arguments"] = _arguments(function["arguments"])
                turn["tool_calls"] = shield.json(calls)
            if message.role == "tool":
                turn["tool_call_id"] = shield.text(message.tool_call_id or "")
                turn["name"] = shield.text(message.name)
            yield turn

    def _content(self, turn: Turn) -> str | list[dict[str, str]]:
        """Typed parts where the template needs them, or words a turn differently for an image."""
        text, typed = turn["content"], self._placeholder and turn["role"] == "user"
        first, *rest = self._image_mark.split(text) if typed else [text]
        if self._takes_strings and not rest:
            return text
        parts = [_text_part(first)] if first or not rest else []
        for mark, after in zip(rest[::2], rest[1::2], strict=True):
            parts += [{"type": "image"}, _text_part(mark + after)]
        return parts


def _text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _thought(turn: Turn) -> dict[str, str]:
    """Templates differ in the key that they read it from."""
    thought: str = turn.get("reasoning_content", "")
    return dict.fromkeys(("reasoning", "thinking"), thought) if thought else {}


def _arguments(text: str) -> dict[str, Any]:
    """Templates want an object. Other text, such as a call that was cut off, is shown as it is."""
    with contextlib.suppress(InvalidInputError):
        value = well_formed(load_json(text.strip() or "null", "arguments"))
        if value is None or isinstance(value, dict):
            return value or {}
    return {"invalid_arguments": text}
