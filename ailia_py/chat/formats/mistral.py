"""Mistral's `[TOOL_CALLS]`: a JSON list up to Nemo, and `NAME[ARGS]{...}` from Small 3.2 on."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ailia_py.chat.formats.base import Turn
from ailia_py.chat.formats.call_reader import CallReader, Reading
from ailia_py.chat.formats.tool_call_json import ToolCallJson, named_rules, read_members
from ailia_py.chat.grammar.lark import BLANKS, literal
from ailia_py.chat.grammar.rules import JsonRules
from ailia_py.chat.templates.shield import Shield
from ailia_py.chat.tools import Tool
from ailia_py.errors import ReplyParseError

if TYPE_CHECKING:
    from ailia_loaders.tokenizer import Tokenizer

__all__ = ["MistralArgs", "MistralList"]

_ARGS, _CALL_ID = "[ARGS]", "[CALL_ID]"
_ID = "/[A-Za-z0-9]{9}/"  # the models write one; ours replace it


class MistralList(ToolCallJson):
    name = "Mistral JSON list"
    call = ("[TOOL_CALLS]", "")
    thought_padding = ("", "", "")

    def __init__(self, template: str, tokenizer: Tokenizer) -> None:
        if "[THINK]" in template:
            self.thought = ("[THINK]", "[/THINK]")
        super().__init__(template, tokenizer)
        self._has_system_turn = "[SYSTEM_PROMPT]" in template

    @staticmethod
    def fits(template: str, tokenizer: Tokenizer) -> bool:
        return "[TOOL_CALLS]" in template and "[AVAILABLE_TOOLS]" in template

    def adapt(
        self, turns: list[Turn], tools: Sequence[Tool], shield: Shield
    ) -> tuple[list[Turn], list[Any]]:
        ids: dict[str, str] = {}
        numbers = itertools.count()
        for turn in turns:  # the templates refuse an id that is not nine letters and digits
            for call in turn.get("tool_calls", ()):
                ids[call["id"]] = f"c{next(numbers):08}"
                call["id"] = ids[call["id"]]
            if "tool_call_id" in turn:
                turn["tool_call_id"] = ids.get(turn["tool_call_id"], "unmatched")
        # Older templates put the system text in the last question, and lose it if results follow.
        questions = [turn for turn in turns if turn["role"] == "user"]
        if not self._has_system_turn and turns[0]["role"] == "system" and questions:
            system, *turns = turns
            questions[-1]["content"] = f"{system['content']}\n\n{questions[-1]['content']}"
        return super().adapt(turns, tools, shield)

    def read_calls(self, reader: CallReader, tools: Sequence[Tool]) -> Reading[None]:
        yield from reader.expect("[")
        while not (yield from reader.skip("]")):
            yield from reader.expect("{")
            yield from read_members(reader)
            yield from reader.skip(",")

    def call_grammar(self, tools: Sequence[Tool], several: bool) -> str:
        more = '("," " "? call)*' if several else ""
        rules = [
            f'start: {BLANKS} "[" call {more} "]"',
            r'call: "{\"name\":" " "? named id? "}"',
            rf'id: "," " "? "\"id\":" " "? "\"" {_ID} "\""',
        ]
        return "\n".join(rules + named_rules(tools, "arguments"))


class MistralArgs(MistralList):
    """Each call has its own opener."""

    name = "Mistral [ARGS]"
    inner_markers = (_ARGS, _CALL_ID)

    @staticmethod
    def fits(template: str, tokenizer: Tokenizer) -> bool:
        has_marker = _ARGS in template and tokenizer.token_id(_ARGS) is not None
        return has_marker and MistralList.fits(template, tokenizer)

    def read_calls(self, reader: CallReader, tools: Sequence[Tool]) -> Reading[None]:
        reader.start_call((yield from reader.until("")).strip())
        if (yield from reader.skip(_CALL_ID)):
            yield from reader.until("")
        yield from reader.expect(_ARGS)
        if (yield from reader.peek()) != "{":
            raise ReplyParseError("its arguments are not an object")
        yield from reader.value(reader.write)

    def call_grammar(self, tools: Sequence[Tool], several: bool) -> str:
        call_id = f"({self.symbol(_CALL_ID)} {_ID})?" if _CALL_ID in self.marker_ids else ""
        rules, marker = JsonRules(), self.symbol(_ARGS)
        calls = [f"{literal(x.name)} {call_id} {marker} {rules.value(x.enforced)}" for x in tools]
        return rules.grammar(" | ".join(calls))
