"""Lark rules for arguments in Gemma 4's syntax: bare keys, and raw strings between two tokens."""

import re

from ailia_py.chat.grammar.characters import Characters
from ailia_py.chat.grammar.lark import literal
from ailia_py.chat.grammar.rules import ValueRules
from ailia_py.chat.grammar.schema import Schema

__all__ = ["ArgumentRules"]

_NOT_IN_KEY = r":{}\[\],\x00-\x1f"
_BARE_KEY = rf"""[^\s"'{_NOT_IN_KEY}]([^{_NOT_IN_KEY}]{{0,126}}[^\s{_NOT_IN_KEY}])?"""


class ArgumentRules(ValueRules):
    """`quote` is the token around a string, in Lark."""

    def __init__(self, quote: str) -> None:
        super().__init__()
        self._quote = quote

    def members(self, root: Schema) -> str:
        """A tool's arguments, from after their opening brace."""
        self._define_all(root)
        return self._opened(root)

    def _opened(self, node: Schema) -> str:
        if "anyOf" in node:
            return self._rule(" | ".join(map(self._opened, node["anyOf"])))
        if "enum" in node:
            return self._rule(" | ".join(map(self._constant_members, node["enum"])))
        return self._members(node)

    def _spell(self, characters: Characters) -> str:
        return self._raw(characters)

    def _quoted(self, terminal: str) -> str:
        return self._rule(f"{self._quote} {terminal} {self._quote}")

    def text(self, text: str) -> str:
        return f"{self._quote} {literal(text) if text else ''} {self._quote}"

    def _key(self, name: str) -> str:
        return literal(name + ":") if re.fullmatch(_BARE_KEY, name) else f'{self.text(name)} ":"'

    def _other_key(self, names: list[str]) -> str:
        listed = " | ".join(literal(name + ":") for name in names)
        return self._terminal(f"/{_BARE_KEY}:/" + (f" & ~({listed})" if names else ""))
