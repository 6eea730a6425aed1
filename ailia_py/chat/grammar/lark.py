"""Pieces of llguidance's Lark dialect. The library is imported on first use."""

import json
import re
from typing import Any

__all__ = ["BLANKS", "check_grammar", "json_rule", "literal", "parser_limits", "search_pattern"]

BLANKS = r"/[ \n]{1,4}/?"  # bounded, or a model could write nothing else
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_PATTERN_PIECE = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|.", re.DOTALL)


def literal(text: str) -> str:
    return json.dumps(text)


def json_rule(schema: dict[str, Any], **style: str) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": _JSON_STYLE | style})


def search_pattern(pattern: str) -> str:
    """A terminal for the texts in which a JSON Schema `pattern` finds a match."""
    from llguidance import regex_to_lark

    branches: list[list[str]] = [[]]
    depth = 0
    for piece in _PATTERN_PIECE.findall(pattern):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and depth == 0:
            branches.append([])
        else:
            branches[-1].append(piece)
    whole = []
    for pieces in branches:
        pieces = pieces[1:] if pieces[:1] == ["^"] else ["(?s:.*)", *pieces]
        pieces = pieces[:-1] if pieces[-1:] == ["$"] else [*pieces, "(?s:.*)"]
        whole.append("".join(pieces))
    return f"/(?:{regex_to_lark('|'.join(whole), 'dw')})/"


def parser_limits() -> Any:
    """Above llguidance's defaults, which hundreds of tools or a long enum would pass."""
    from llguidance import LLParserLimits

    return LLParserLimits(
        max_items_in_row=50_000,
        step_max_items=500_000,
        step_lexer_fuel=2_000_000,
        initial_lexer_fuel=20_000_000,
        max_grammar_size=5_000_000,
        verbose_errors=False,
    )


def check_grammar(grammar: str) -> str:
    """What is wrong with a grammar, or nothing."""
    from llguidance import LLMatcher

    failed, messages = LLMatcher.validate_grammar_with_warnings(
        LLMatcher.grammar_from_lark(grammar), limits=parser_limits()
    )
    return re.sub(r"^at \d+\(\d+\): ", "", messages[0].splitlines()[0])[:300] if failed else ""
