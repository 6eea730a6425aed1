"""Harmony, of gpt-oss and LLM-jp-4: a reply is a series of messages, each behind a header.

    <|channel|>analysis<|message|>A thought<|end|>
    <|start|>assistant to=functions.NAME<|channel|>commentary json<|message|>{...}<|call|>

`harmony_parser.py` reads it, and `grammar/harmony_constraint.py` holds a model to it.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ailia_py.chat.formats.base import HIGH_EFFORTS, ReplyFormat, Turn, one_call_a_turn
from ailia_py.chat.formats.call_reader import CallReader, Reading
from ailia_py.chat.grammar.lark import BLANKS
from ailia_py.chat.grammar.rules import JsonRules
from ailia_py.chat.grammar.schema import Schema
from ailia_py.chat.grammar.schema_view import described, inline_references, single_typed
from ailia_py.chat.templates.shield import Shield, new_mark
from ailia_py.chat.tools import Tool
from ailia_py.errors import ReplyParseError

if TYPE_CHECKING:
    from ailia_loaders.tokenizer import Tokenizer

__all__ = ["CHANNEL", "CONSTRAIN", "END", "MESSAGE", "RECIPIENT", "START", "Harmony"]

START, CHANNEL, CONSTRAIN = "<|start|>", "<|channel|>", "<|constrain|>"
MESSAGE, END = "<|message|>", "<|end|>"
RECIPIENT = "to=functions."
_OPENING = f"{START}assistant"
_SCALARS = ("string", "number", "integer", "boolean")


class Harmony(ReplyFormat):
    name = "Harmony"
    call = (RECIPIENT, "")
    thought = (f"{CHANNEL}analysis{MESSAGE}", END)
    thought_padding = ("", "", _OPENING)
    call_ends_reply = True
    inner_markers = (START, CHANNEL, CONSTRAIN, MESSAGE)

    def __init__(self, template: str, tokenizer: Tokenizer) -> None:
        super().__init__(template, tokenizer)
        self._shows_one_call = "tool_calls[0]" in template
        self.efforts = {"low": "low", "medium": "medium"} | dict.fromkeys(HIGH_EFFORTS, "high")
        self.content_type = " json" if f"{CONSTRAIN} json" in template else "json"
        self._preamble = new_mark()

    @staticmethod
    def fits(template: str, tokenizer: Tokenizer) -> bool:
        markers = (START, CHANNEL, MESSAGE, END)
        has_markers = all(x in template and tokenizer.token_id(x) is not None for x in markers)
        return has_markers and f"{CONSTRAIN}xml" not in template  # a dialect with other calls

    def adapt(
        self, turns: list[Turn], tools: Sequence[Tool], shield: Shield
    ) -> tuple[list[Turn], list[Any]]:
        adapted: list[Turn] = []
        for turn in turns:
            if "tool_calls" in turn:  # the templates would make a thought of its text, or drop it
                if turn["content"].strip():
                    text = self._preamble + turn["content"]
                    adapted.append({"role": "assistant", "content": text})
                turn["content"] = ""
            adapted.append(turn)
        declarations = [{"type": "function", "function": shield.json(_declared(x))} for x in tools]
        return one_call_a_turn(adapted) if self._shows_one_call else adapted, declarations

    def repair(self, text: str, thinking: bool) -> str:
        before, *preambles = text.split(f"{CHANNEL}final{MESSAGE}{self._preamble}")
        text = "".join([before, *map(self._as_commentary, preambles)]).replace(self._preamble, "")
        if not thinking and text.endswith(_OPENING):  # no switch turns it off; an empty one does
            text += f"{CHANNEL}analysis{MESSAGE}{END}{_OPENING}"
        return text

    def _as_commentary(self, text: str) -> str:
        """`text` starts with the words before a call. The model wrote its thought before those."""
        words, end, rest = text.partition(END + _OPENING)
        commentary = f"{CHANNEL}commentary{MESSAGE}{words}{end}"
        if not rest.startswith(self.thought[0]):
            return commentary + rest
        thought, end, rest = rest.partition(END + _OPENING)
        return thought + end + commentary + rest

    def read_calls(self, reader: CallReader, tools: Sequence[Tool]) -> Reading[None]:
        """The header has named the function."""
        if (yield from reader.peek()) != "{":
            raise ReplyParseError("its arguments are not an object")
        yield from reader.value(reader.write)

    def call_grammar(self, tools: Sequence[Tool], several: bool) -> str:
        rules = JsonRules()
        arguments = " | ".join(rules.value(tool.enforced) for tool in tools)
        return rules.grammar(f"{BLANKS} ({arguments})")


def _declared(tool: Tool) -> dict[str, Any]:
    """The templates write a TypeScript type. What that leaves out goes into the comments."""
    schema = inline_references(tool.definition.get("parameters") or {}) | {"type": "object"}
    schema["description"] = tool.definition.get("description", "")
    schema = described(single_typed(schema), ("properties", "required"))
    schema["properties"] = {name: _parameter(x) for name, x in schema["properties"].items()}
    return {"name": tool.name, "description": schema.pop("description"), "parameters": schema}


def _parameter(node: Schema) -> Schema:
    printed = []
    if node["type"] == "string" and all(isinstance(x, str) for x in _values(node)):
        printed.append("enum")
    if node["type"] == "array" and node.get("items") in [{"type": x} for x in _SCALARS]:
        printed.append("items")
    notes = []
    if node.get("nullable") and (_values(node) or node["type"] not in ("string", "array")):
        notes.append("May be null.")
    node = _typed(described(node, printed))
    if "enum" in node and not isinstance(node.get("default", ""), str):  # the template would fail
        notes.append(f"Default: {json.dumps(node.pop('default'), ensure_ascii=False)}.")
    return node | {"description": " ".join([str(node.get("description") or ""), *notes]).strip()}


def _values(node: Schema) -> list[Any]:
    return node["enum"] if isinstance(node.get("enum"), list) else []


def _typed(node: Schema) -> Schema:
    """A union as the list that the templates print; they call any other type `any`."""
    return node | {"type": node["type"].split(" or ")} if " or " in node["type"] else node
