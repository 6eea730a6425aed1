"""Holds a Harmony reply to its tools and its response format, by what its headers may say."""

from __future__ import annotations

from ailia_py.chat.formats.harmony import (
    CHANNEL,
    CONSTRAIN,
    END,
    MESSAGE,
    RECIPIENT,
    START,
    Harmony,
)
from ailia_py.chat.formats.harmony_parser import HarmonyParser
from ailia_py.chat.formats.reply import State
from ailia_py.chat.grammar.constraint import STOP, Constraint
from ailia_py.chat.grammar.lark import literal

__all__ = ["HarmonyConstraint"]


class HarmonyConstraint(Constraint):
    parser_type = HarmonyParser
    _pads_answer = False
    _format: Harmony
    _parser: HarmonyParser

    def _grammar(self, state: State) -> str | None:
        parser = self._parser
        if state == "header":
            return self._header_grammar()
        if state == "call":
            called = [tool for tool in self._tools if tool.name == parser.recipient]
            return self._format.call_grammar(called, self._several) if called else None
        if parser.recipient:  # its arguments are complete
            return f"start: {self._format.symbol(END)}?" if self._several else STOP
        if state == "content" and self._answer is not None:
            return self._answer_grammar([])
        return None

    def _header_grammar(self) -> str:
        """Each text between two markers is one terminal, as the lexer gives nothing back."""
        parser, symbol = self._parser, self._format.symbol
        # The prompt has begun the first header.
        start, role = (symbol(START), 'PAD "assistant"') if parser.has_ended_message else ("", "")
        channel = symbol(CHANNEL)
        lines = ["PAD: / {0,2}/" if parser.pads_markers else 'PAD: ""']

        def text(body: str) -> str:
            lines.append(f"{(name := f'T{len(lines)}')}: {body}")
            return name

        def typed(body: str) -> str:
            """With or without a content type."""
            ways = [text(f'{body} " json"?')]
            if CONSTRAIN in self._format.marker_ids:
                before, kind = (
                    text(f'{body} " "?'),
                    text(f'PAD ("json" | "{self._format.content_type}")'),
                )
                ways.append(f"{before} {symbol(CONSTRAIN)} {kind}")
            return f"({' | '.join(ways)})"

        opening = f"{text(role) if role else ''} {channel}"
        ways = []
        if self._may_call:
            names = " | ".join(literal(tool.name) for tool in self._tools)
            to = f'" " PAD {literal(RECIPIENT)} {text(names)}'
            either = 'PAD ("commentary" | "analysis")'
            ways.append(f"{text(f'{role} {to}')} {channel} {typed(either)}")
            ways.append(f"{opening} {typed(f'{either} {to}')}")
        is_free = not self._required and self._answer is None
        if not parser.call_count:
            if self._prompt.thinking and self._may_think and (is_free or not parser.has_thought):
                ways.append(f"{opening} " + text('PAD "analysis"'))
            if is_free:  # words for the user before a call
                ways.append(f"{opening} " + text('PAD "commentary"'))
            if not self._required:
                ways.append(f"{opening} " + typed('PAD "final"'))
        may_stop = parser.call_count or (is_free and parser.has_content)
        header = f"({start} ({' | '.join(ways)}) {symbol(MESSAGE)})" + "?" * bool(may_stop)
        return "\n".join([f"start: {header}", *lines])

    def _banned(self) -> list[int]:
        """Free text ends with `<|end|>`. It ends the reply only if nothing more is asked for."""
        if self._matcher is not None:
            return []
        banned = [token for marker, token in self._format.marker_ids.items() if marker != END]
        if self._required or self._answer is not None:
            banned += self._grammars.tokenizer.stop_ids
        return banned
