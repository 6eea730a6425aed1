"""Pieces of llguidance's Lark dialect. The library is imported on first use."""

import functools
import json
import re
from typing import Any

from ailia_py.chat.grammar.characters import raw
from ailia_py.chat.grammar.pattern import PatternTerminals

__all__ = [
    "BLANKS",
    "accepts",
    "can_start",
    "check_grammar",
    "json_rule",
    "literal",
    "parser_limits",
    "search_pattern",
]

BLANKS = r"/[ \n]{1,4}/?"  # bounded, or a model could write nothing else
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def literal(text: str) -> str:
    return json.dumps(text)


def json_rule(schema: dict[str, Any], **style: str) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": _JSON_STYLE | style})


def search_pattern(pattern: str) -> str:
    """A terminal for the texts in which a JSON Schema `pattern` finds a match."""
    return PatternTerminals("({})".format, lambda each: f"/{raw(each)}/").search(pattern)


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


def can_start(grammar: str) -> bool:
    """Whether a grammar compiles, and allows a first byte: its first terminal matches something."""
    matcher = _byte_matcher(grammar)
    return any(matcher.compute_logit_bias()[:256]) and not matcher.is_error()


def accepts(grammar: str, text: str) -> bool:
    """Whether the text, whole, is one of a grammar's."""
    matcher = _byte_matcher(grammar)
    return bool(matcher.consume_tokens(list(text.encode())) and matcher.is_accepting())


def _byte_matcher(grammar: str) -> Any:
    from llguidance import LLMatcher

    lark = LLMatcher.grammar_from_lark(grammar)
    return LLMatcher(_byte_vocabulary(), lark, log_level=0, limits=parser_limits())


@functools.cache
def _byte_vocabulary() -> Any:
    from llguidance import LLTokenizer

    return LLTokenizer("byte")
