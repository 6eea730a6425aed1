"""Messages to prompt text, in the shape that a particular template can take."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from ailia_py.chat.formats import ReplyFormat, Turn
from ailia_py.chat.json_input import load_json
from ailia_py.chat.messages import Message
from ailia_py.chat.templates.shield import Shield, new_mark
from ailia_py.chat.templates.template import Template
from ailia_py.chat.tools import Tool
from ailia_py.errors import InvalidInputError

if TYPE_CHECKING:
    from ailia_loaders.tokenizer import Tokenizer

__all__ = ["Renderer"]

MAX_TEXT_LENGTH = 1 << 24  # far more than any context holds


class Renderer:
    """Renders with user text shielded, and with a numbered mark where each media item goes."""

    def __init__(self, source: str, tokenizer: Tokenizer, format: ReplyFormat) -> None:
        self._template = Template(source)
        self._format = format
        self._bos, self._eos = (
            "" if token is None else tokenizer.tokens[token]
            for token in (tokenizer.bos_id, tokenizer.eos_id)
        )
        special = tokenizer.added_ids | tokenizer.stop_ids
        self.shield = Shield(tokenizer.tokens[token] for token in special)
        self._media_mark = new_mark()

        # What the template can take is found by trying it.
        a, b = new_mark(), new_mark()
        self._no_tools: list[Any] | None = None
        if not self._try(("user", a)) and not self._try(("user", [_text_part(a)])):
            self._no_tools = []  # Hermes loops over the tools without asking if there are any
        as_string, as_parts = self._try(("user", a)), self._try(("user", [_text_part(a)]))
        self._takes_strings = a in as_string or a not in as_parts
        said = (lambda text: text) if self._takes_strings else (lambda text: [_text_part(text)])
        self._takes_system = a in self._try(("system", said(a)), ("user", said(b)))
        shown = self._try(("user", [_text_part(a), {"type": "image"}, _text_part(b)]))
        between = re.search(f"{a}(.+){b}", shown, re.DOTALL)
        typed = between and "'type'" not in between[1] and format.typed_media
        self._placeholder = between[1] if between and typed else ""
        self._image_mark = re.compile(rf"({self._media_mark}i\d+i)")
        self.media_pattern = re.compile(
            rf"(?:{re.escape(self._placeholder)})?{self._media_mark}[ia](\d+)[ia]"
        )

    def render(self, messages: Sequence[Message], tools: Sequence[Tool], thinking: bool) -> str:
        length = sum(
            len(message.text)
            + len(message.reasoning)
            + sum(len(call.arguments) for call in message.tool_calls)
            for message in messages
        )
        if length > MAX_TEXT_LENGTH:
            raise InvalidInputError(f"the messages hold more than {MAX_TEXT_LENGTH:,} characters")
        turns = _results_in_call_order(self._turns(messages))
        turns, declarations = self._format.adapt(turns, tools, self.shield)
        if not self._takes_system:
            turns = _fold_system(turns)
        for turn in turns:
            turn["content"] = self._content(turn["content"])
        text = self._format.repair(self._run(turns, declarations, thinking), thinking)
        return text.lstrip() if self._bos and text.lstrip().startswith(self._bos) else text

    def _run(self, turns: list[Turn], tools: list[Any] | None, thinking: bool) -> str:
        return self._template.render(
            messages=turns,
            tools=tools or self._no_tools,
            documents=None,
            add_generation_prompt=True,
            enable_thinking=thinking,
            bos_token=self._bos,
            eos_token=self._eos,
        )

    def _try(self, *turns: tuple[str, Any]) -> str:
        try:
            return self._run([{"role": role, "content": said} for role, said in turns], None, False)
        except InvalidInputError:
            return ""

    def _turns(self, messages: Sequence[Message]) -> Iterator[Turn]:
        """The history as transformers would hand it to a template, each content one string."""
        shield, numbers = self.shield, itertools.count()
        names: dict[str, str] = {}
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
                names = {call.id: call.name for call in message.tool_calls}
                calls = [call.to_json() for call in message.tool_calls]
                for function in (call["function"] for call in calls):
                    function["arguments"] = load_json(function["arguments"], "a call's arguments")
                turn["tool_calls"] = shield.json(calls)
            if message.tool_call_id is not None:
                turn["tool_call_id"] = shield.text(message.tool_call_id)
                turn["name"] = shield.text(names.get(message.tool_call_id, "unknown"))
            yield turn

    def _content(self, text: str) -> str | list[dict[str, str]]:
        """Typed parts where the template needs them, or words a turn differently for an image."""
        first, *rest = self._image_mark.split(text) if self._placeholder else [text]
        if self._takes_strings and not rest:
            return text
        parts = [_text_part(first)] if first or not rest else []
        for mark, after in zip(rest[::2], rest[1::2], strict=True):
            parts += [{"type": "image"}, _text_part(mark + after)]
        return parts


def _text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _results_in_call_order(turns: Iterator[Turn]) -> list[Turn]:
    """Most templates show no ids, so the model pairs calls and results by position."""
    ordered: list[Turn] = []
    for is_result, run in itertools.groupby(turns, lambda turn: turn["role"] == "tool"):
        calls = ordered[-1].get("tool_calls", ()) if is_result and ordered else ()
        places = {call["id"]: place for place, call in enumerate(calls)}
        ordered += sorted(run, key=lambda turn: places.get(turn.get("tool_call_id"), 0))
    return ordered


def _fold_system(turns: list[Turn]) -> list[Turn]:
    """Put each system text in front of the user turn that follows it."""
    folded: list[Turn] = []
    held: list[str] = []
    for turn in turns:
        if turn["role"] == "system":
            held += [turn["content"]] if turn["content"] else []
            continue
        if held and turn["role"] == "user":
            turn = turn | {"content": "\n\n".join([*held, turn["content"]])}
        elif held:
            folded.append({"role": "user", "content": "\n\n".join(held)})
        held = []
        folded.append(turn)
    if held or not folded:
        folded.append({"role": "user", "content": "\n\n".join(held)})
    return folded
