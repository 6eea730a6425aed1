"""`<tool_call>{"name": ..., "arguments": {...}}</tool_call>` and `<think>`: Qwen, Hermes."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ailia_py.chat.formats.base import ReplyFormat, Turn
from ailia_py.chat.formats.call_reader import CallReader, Reading
from ailia_py.chat.grammar.lark import BLANKS
from ailia_py.chat.grammar.rules import JsonRules
from ailia_py.chat.grammar.schema_view import inline_references
from ailia_py.chat.templates.shield import Shield, new_mark
from ailia_py.chat.templates.template import Template
from ailia_py.chat.tools import Tool
from ailia_py.errors import InvalidInputError, ReplyParseError

if TYPE_CHECKING:
    from ailia_loaders.tokenizer import Tokenizer

__all__ = ["ToolCallJson", "named_rules", "read_members"]


class ToolCallJson(ReplyFormat):
    name = "tool_call JSON"
    call = ("<tool_call>", "</tool_call>")
    thought_padding = ("\n", "\n", "\n\n")

    def __init__(self, template: str, tokenizer: Tokenizer) -> None:
        if "think>" in template or tokenizer.token_id("<think>") is not None:
            self.thought = ("<think>", "</think>")
        super().__init__(template, tokenizer)
        self._template = template

    @cached_property
    def _hides_limits(self) -> bool:
        """Whether the template picks from a schema, instead of printing it whole."""
        pattern = new_mark()
        text = {"type": "string", "description": "A text.", "pattern": pattern}
        parameters = {"type": "object", "properties": {"text": text}, "required": ["text"]}
        function = {"name": "probe", "description": "A tool.", "parameters": parameters}
        try:
            return pattern not in Template(self._template).render(
                messages=[{"role": "user", "content": "Hello"}],
                tools=[{"type": "function", "function": function}],
                add_generation_prompt=True,
                bos_token="",
                eos_token="",
            )
        except InvalidInputError:
            return False

    @staticmethod
    def fits(template: str, tokenizer: Tokenizer) -> bool:
        writes_json = re.search(r'\\?"arguments\\?": ', template)
        return bool(writes_json) and all(
            word in template for word in ("<tool_call>", "tool_calls", "in tools")
        )

    def adapt(
        self, turns: list[Turn], tools: Sequence[Tool], shield: Shield
    ) -> tuple[list[Turn], list[Any]]:
        declarations = []
        for tool in tools:
            function = dict(tool.definition)
            function.setdefault("description", "")
            parameters = inline_references(function.get("parameters") or {"type": "object"})
            if not isinstance(parameters.get("properties"), dict):
                parameters["properties"] = {}
            if function.get("parameters") and self._hides_limits:
                schema = json.dumps(parameters, ensure_ascii=False)
                said = f"{function['description']} Its arguments follow this schema: {schema}"
                function["description"] = said.lstrip()
            function["parameters"] = parameters
            declarations.append({"type": "function", "function": shield.json(function)})
        return turns, declarations

    def repair(self, text: str, thinking: bool) -> str:
        # Some templates open a thought whatever they are told.
        return text + "\n</think>\n\n" if self.opens_thought(text) and not thinking else text

    def read_calls(self, reader: CallReader, tools: Sequence[Tool]) -> Reading[None]:
        listed = yield from reader.skip("[")
        while not listed or not (yield from reader.skip("]")):
            yield from reader.expect("{")
            yield from read_members(reader)
            if not listed:
                break
            yield from reader.skip(",")
        yield from reader.expect(self.call[1])

    def call_grammar(self, tools: Sequence[Tool], several: bool) -> str:
        rules = [
            f"start: {BLANKS} {self._calls_rule(several)} {BLANKS} {self.symbol(self.call[1])}",
            r'call: "{\"name\":" " "? named "}"',
        ]
        return "\n".join(rules + named_rules(tools, "arguments"))

    def _calls_rule(self, several: bool) -> str:
        return "call"


def named_rules(tools: Sequence[Tool], key: str) -> list[str]:
    """The Lark rule `named`: a tool's quoted name, then its arguments under `key`."""
    rules = JsonRules()
    between = rf'"," " "? "\"{key}\":" " "?'
    calls = [f"{rules.text(tool.name)} between {rules.value(tool.enforced)}" for tool in tools]
    return ["named: " + " | ".join(calls), f"between: {between}", *rules.lines]


def read_members(reader: CallReader, name: str | None = None) -> Reading[None]:
    """The rest of a call's object, through its closing brace. `name` if that is already read."""
    written = False
    early: list[str] = []  # arguments that come before the name
    while not (yield from reader.skip("}")):
        key = yield from reader.key()
        if key == "name" and name is None:
            reader.start_call(name := (yield from reader.text()))
        elif key in ("arguments", "parameters") and not written:
            if (yield from reader.peek()) != "{":
                raise ReplyParseError("its arguments are not an object")
            yield from reader.value(early.append if name is None else reader.write)
            written = True
        else:
            yield from reader.value(lambda ignored: None)
        yield from reader.skip(",")
    if name is None:
        raise ReplyParseError("it has no name")
    reader.write("".join(early) if written else "{}")
