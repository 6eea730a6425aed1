"""Gemma 4: `<|tool_call>call:NAME{key:<|"|>text<|"|>}<tool_call|>`, and thoughts in a channel."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ailia_py.chat.formats.base import ReplyFormat, Turn
from ailia_py.chat.formats.call_reader import CallReader, Reading
from ailia_py.chat.formats.gemma4_grammar import ArgumentRules
from ailia_py.chat.grammar.lark import literal
from ailia_py.chat.grammar.schema import Schema
from ailia_py.chat.grammar.schema_view import described, inline_references, single_typed
from ailia_py.chat.templates.shield import Shield
from ailia_py.chat.tools import Tool
from ailia_py.errors import ReplyParseError

if TYPE_CHECKING:
    from ailia_loaders.tokenizer import Tokenizer

__all__ = ["Gemma4"]

_QUOTE = '<|"|>'
_KEYWORDS = ("description", "type", "properties", "required", "nullable")
_PRINTED = {"string": ("enum",), "array": ("items",), "object": ("properties", "required")}
_CLOSED_TURN = re.compile(r"<turn\|>\n(?=(<\|channel>thought\n(<channel\|>)?)?\Z)")


class _Null:
    """Before July, the templates print None as Python does."""

    def __str__(self) -> str:
        return "null"


class Gemma4(ReplyFormat):
    name = "Gemma 4"
    call = ("<|tool_call>", "<tool_call|>")
    result = ("<|tool_response>", "<tool_response|>")
    thought = ("<|channel>", "<channel|>")
    thought_label = "thought\n"
    thought_padding = ("", "\n", "")
    quote = _QUOTE
    markers_count_anywhere = True
    typed_media = False  # typed text is trimmed beside media, which llama.cpp does not do

    def __init__(self, template: str, tokenizer: Tokenizer) -> None:
        super().__init__(template, tokenizer)
        self._reads_tool_messages = "tool_call_id" in template or "tool_responses" not in template

    @staticmethod
    def fits(template: str, tokenizer: Tokenizer) -> bool:
        markers = (*Gemma4.call, _QUOTE)
        return "<|tool_call>" in template and None not in map(tokenizer.token_id, markers)

    def adapt(
        self, turns: list[Turn], tools: Sequence[Tool], shield: Shield
    ) -> tuple[list[Turn], list[Any]]:
        adapted: list[Turn] = []
        for turn in turns:
            for call in turn.get("tool_calls", ()):
                call["function"]["arguments"] = _with_nulls(call["function"]["arguments"])
            if turn["role"] == "tool" and adapted and not self._reads_tool_messages:
                response = {"name": turn["name"], "response": turn["content"]}
                adapted[-1].setdefault("tool_responses", []).append(response)
            else:
                adapted.append(turn)
        return adapted, [_declaration(tool, shield) for tool in tools]

    def repair(self, text: str, thinking: bool) -> str:
        # Results and the answer are one model turn, which must be closed before any other turn.
        text = text.replace("<tool_response|><|turn>model\n", "<tool_response|>")
        text = text.replace("<tool_response|><|turn>", "<tool_response|><turn|>\n<|turn>")
        # After a message with both text and calls, the templates close the turn and open none.
        return _CLOSED_TURN.sub("<turn|>\n<|turn>model\n", text)

    def read_calls(self, reader: CallReader, tools: Sequence[Tool]) -> Reading[None]:
        names = {tool.name for tool in tools}
        yield from reader.expect("call:")
        name = yield from reader.until("{")
        while name not in names and any(known.startswith(name + "{") for known in names):
            name += (yield from reader.take()) + (yield from reader.until("{"))
        if (found := (yield from reader.peek())) != "{":
            raise ReplyParseError(f"expected '{{' after its name, found {found!r}")
        reader.start_call(name if name in names else name.strip())
        yield from reader.value(reader.write)
        yield from reader.expect(self.call[1])

    def call_grammar(self, tools: Sequence[Tool], several: bool) -> str:
        rules = ArgumentRules(self.symbol(_QUOTE))
        calls = [f"{literal(tool.name + '{')} {rules.members(tool.enforced)}" for tool in tools]
        start = f'start: "call:" ({" | ".join(calls)}) {self.symbol(self.call[1])}'
        return "\n".join([start, *rules.lines])


def _with_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_nulls(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_nulls(item) for item in value]
    return _Null() if value is None else value


def _declaration(tool: Tool, shield: Shield) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.definition.get("description", "")}
    if parameters := tool.definition.get("parameters"):
        # The templates show no description of the parameters as a whole, so the tool's serves.
        schema = inline_references(parameters) | {"type": "object"}
        schema = single_typed(schema | {"description": function["description"]})
        function["parameters"] = _with_limits_described(schema)
        function["description"] = function["parameters"].pop("description")
    function = shield.json(function)
    _keep_keyword_names(function.get("parameters"), shield.mark)
    return {"type": "function", "function": function}


def _with_limits_described(node: Schema, is_item: bool = False) -> Schema:
    """The templates print every keyword of an array's items, but few of a property."""
    printed = node.keys() if is_item else _PRINTED.get(node["type"], ())
    node = described(node, printed)
    if "properties" in printed:
        node["properties"] = {x: _with_limits_described(y) for x, y in node["properties"].items()}
    if "items" in printed and isinstance(items := node.get("items"), dict) and items:
        node["items"] = _with_limits_described(items, is_item=True)
    return node


def _keep_keyword_names(schema: Any, mark: str) -> None:
    """Early templates drop a parameter named like a keyword; a mark behind the name hides it."""
    if isinstance(schema, dict):
        if properties := schema.get("properties"):
            schema["properties"] = {
                name + mark * (name in _KEYWORDS): value for name, value in properties.items()
            }
        for child in [*(properties or {}).values(), schema.get("items")]:
            _keep_keyword_names(child, mark)
