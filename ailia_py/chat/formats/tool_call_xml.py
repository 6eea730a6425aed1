"""`<tool_call><function=NAME><parameter=KEY>`, each tag on a line: Qwen 3.5, Qwen3-Coder.

Strings have no quotes, so only a tool's schema says whether `12` is a number.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING

from ailia_py.chat.formats.base import HIGH_EFFORTS
from ailia_py.chat.formats.call_reader import CallReader, Reading, quoted, scalar_json
from ailia_py.chat.formats.tool_call_json import ToolCallJson
from ailia_py.chat.formats.tool_call_xml_grammar import CLOSER, ParameterRules, branches, objects
from ailia_py.chat.grammar.lark import BLANKS, accepts, literal
from ailia_py.chat.grammar.rules import JsonRules
from ailia_py.chat.grammar.schema import Schema
from ailia_py.chat.json_input import load_json
from ailia_py.chat.tools import Tool
from ailia_py.errors import InvalidInputError

if TYPE_CHECKING:
    from ailia_loaders.tokenizer import Tokenizer

__all__ = ["ToolCallXml"]

_ANY_OBJECT: Schema = {"type": "object", "properties": {}, "additionalProperties": {}}
_LONGEST_WORD = len("false")


class ToolCallXml(ToolCallJson):
    name = "tool_call XML"
    call_ends_thought = True  # the prompt opens the thought, and a model may forget to close it

    def __init__(self, template: str, tokenizer: Tokenizer) -> None:
        super().__init__(template, tokenizer)
        if "xhigh" in template:  # Qwen 3.8's, which refuses "high"
            self.efforts = {"low": "low", "medium": "medium"} | dict.fromkeys(HIGH_EFFORTS, "xhigh")

    @staticmethod
    def fits(template: str, tokenizer: Tokenizer) -> bool:
        return all(tag in template for tag in ("<tool_call>", "<function=", "<parameter="))

    def read_calls(self, reader: CallReader, tools: Sequence[Tool]) -> Reading[None]:
        roots = {tool.name: tool.enforced for tool in tools}
        yield from reader.expect("<function=")
        reader.start_call(name := (yield from _name(reader, roots)))
        yield from _arguments(reader, roots.get(name, _ANY_OBJECT))
        yield from reader.expect(self.call[1])

    def call_grammar(self, tools: Sequence[Tool], several: bool) -> str:
        rules = ParameterRules()
        calls = [
            literal(f"<function={x.name}>\n") + f" {rules.parameters(x.enforced)}" for x in tools
        ]
        start = f"{BLANKS} ({' | '.join(calls)}) {BLANKS} {self.symbol(self.call[1])}"
        return rules.grammar(start)


def _name(reader: CallReader, known: Collection[str]) -> Reading[str]:
    """The rest of a tag, and the line break behind it."""
    name = ""
    while True:
        name += yield from reader.until(">")
        yield from reader.expect(">")
        if (after := (yield from reader.take())) == "\n":
            return name
        reader.put_back(after)
        if not any(each.startswith(name + ">") for each in known):
            return name
        name += ">"


def _next_key(reader: CallReader, known: Collection[str]) -> Reading[str | None]:
    """None at the end of the function."""
    yield from reader.expect("<")
    if (yield from reader.skip("/")):
        yield from reader.expect("function>")
        return None
    yield from reader.expect("parameter=")
    return (yield from _name(reader, known))


def _arguments(reader: CallReader, root: Schema) -> Reading[None]:
    shapes = objects(root)
    known = {key for shape in shapes for key in shape["properties"]}
    if len(shapes) > 1:  # a later argument may decide the type of an earlier one
        texts: dict[str, list[str]] = {}
        while (key := (yield from _next_key(reader, known))) is not None:
            texts[key] = []
            yield from _raw_text(reader, texts[key].append)
        reader.write(_fitting({key: "".join(text) for key, text in texts.items()}, shapes, root))
        return
    reader.write("{")
    comma = ""
    while (key := (yield from _next_key(reader, known))) is not None:
        reader.write(f"{comma}{quoted(key)}:")
        yield from _value(reader, _property(shapes[0], key), root)
        comma = ","
    reader.write("}")


def _property(shape: Schema, key: str) -> Schema:
    return shape["properties"].get(key, shape["additionalProperties"] or {})


def _fitting(texts: dict[str, str], shapes: list[Schema], root: Schema) -> str:
    """The arguments as read by the first of `shapes` that they then fit."""
    for shape in shapes:
        members = (
            f"{quoted(x)}:{_as_json(y, _property(shape, x), root)}" for x, y in texts.items()
        )
        if _is_valid(arguments := f"{{{','.join(members)}}}", [shape], root):
            break
    return arguments


def _value(reader: CallReader, node: Schema, root: Schema) -> Reading[None]:
    """Writes a value as it comes, from where its type is certain."""
    strings, others = branches(node, root)
    reader.put_back(first := (yield from reader.take()))
    if not strings and first in ("{", "["):
        yield from reader.value(reader.write)
        yield from reader.expect(CLOSER.lstrip())
        return
    held: list[str] = []
    is_string = False

    def write(piece: str) -> None:
        nonlocal is_string
        if not is_string:
            held.append(piece)
            undecided = len(held) <= _LONGEST_WORD or held[0] in "{[-0123456789"
            if not strings or (others and undecided):
                return
            reader.write('"')
            is_string, piece = True, "".join(held)
        reader.write(quoted(piece)[1:-1])

    yield from _raw_text(reader, write)
    reader.write('"' if is_string else _as_json("".join(held), node, root))


def _raw_text(reader: CallReader, write: Callable[[str], None]) -> Reading[None]:
    """The characters before the closing tag, which is taken too."""
    held, skipped = "\n", 1  # the opening tag's line break also serves an empty value's closer
    while held != CLOSER:
        held += yield from reader.take()
        while not CLOSER.startswith(held):
            if not skipped:
                write(held[0])
            held, skipped = held[1:], 0


def _as_json(text: str, node: Schema, root: Schema) -> str:
    """Where the schema allows both, a text that spells another value is that value."""
    strings, others = branches(node, root)
    bare = text if strings else text.strip()
    is_container = bare.startswith(("{", "["))
    spelled = bare if is_container else scalar_json(bare)
    if not others or spelled.startswith('"'):
        return quoted(text)
    if not (strings or is_container) or _is_valid(spelled, others, root):
        return spelled
    return quoted(text)


def _is_valid(text: str, choices: list[Schema], root: Schema) -> bool:
    try:
        compact = json.dumps(load_json(text, "a value"))
    except InvalidInputError:
        return False
    rules = JsonRules()
    start = rules.value({"anyOf": choices, "$defs": root.get("$defs", {})})
    return accepts(rules.grammar(start), compact)
