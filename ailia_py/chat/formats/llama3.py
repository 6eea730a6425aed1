"""Llama 3.1 to 3.3: a reply that is `{"name": ..., "parameters": {...}}` and nothing else."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ailia_py.chat.formats.base import Turn, one_call_a_turn
from ailia_py.chat.formats.call_reader import CallReader, Reading
from ailia_py.chat.formats.tool_call_json import ToolCallJson, named_rules, read_members
from ailia_py.chat.templates.shield import Shield
from ailia_py.chat.tools import Tool

if TYPE_CHECKING:
    from ailia_loaders.tokenizer import Tokenizer

__all__ = ["Llama3"]


class Llama3(ToolCallJson):
    name = "Llama 3 JSON"
    call = ('{"name":', "")  # no marker tells a call from an answer, so its first key has to
    other_openers = ('{"type": "function", "name":',)
    call_is_whole_reply = call_ends_reply = True

    @staticmethod
    def fits(template: str, tokenizer: Tokenizer) -> bool:
        return "<|start_header_id|>ipython" in template and "'\"parameters\": '" in template

    def adapt(
        self, turns: list[Turn], tools: Sequence[Tool], shield: Shield
    ) -> tuple[list[Turn], list[Any]]:
        return super().adapt(one_call_a_turn(turns), tools, shield)

    def read_calls(self, reader: CallReader, tools: Sequence[Tool]) -> Reading[None]:
        reader.start_call(name := (yield from reader.text()))
        yield from reader.skip(",")
        yield from read_members(reader, name)

    def call_grammar(self, tools: Sequence[Tool], several: bool) -> str:
        return "\n".join(['start: " "? named "}"', *named_rules(tools, "parameters")])

    def symbol(self, marker: str) -> str:
        # In JSON's own lexemes: the lexer is greedy, and would otherwise shut out a JSON answer.
        return r'"{" "\"name\"" ":"' if marker == self.call[0] else super().symbol(marker)
