"""A reply line's `when`: what a prompt must be like for the line to answer it."""

import re
from collections.abc import Callable
from typing import Any

from ailia_py.chat.messages import ROLES
from ailia_py.compat.scripting.calls import Question
from ailia_py.compat.scripting.reading import check_keys, one_of, path_matches, value_of
from ailia_py.errors import InvalidInputError

__all__ = ["read_condition", "unmet"]

_TESTS: dict[str, Callable[[Question, Any], object]] = {
    "contains": lambda asked, text: text in asked.messages[-1].text,
    "matches": lambda asked, pattern: re.search(pattern, asked.messages[-1].text),
    "role": lambda asked, role: asked.messages[-1].role == role,
    "media": lambda asked, kind: any(item.kind == kind for item in asked.messages[-1].media),
    "system": lambda asked, text: any(text in m.text for m in asked.messages if m.role == "system"),
    "history": lambda asked, text: any(text in message.text for message in asked.messages),
    "tool": lambda asked, name: any(tool.name == name for tool in asked.tools),
    "thinking": lambda asked, enabled: asked.thinking == enabled,
    "model": lambda asked, pattern: path_matches(asked.model, pattern),
}
_CHOICES = {"role": ROLES, "media": ("image", "audio")}


def read_condition(line: dict[str, Any]) -> dict[str, Any]:
    """The checked `when` of `line`. A string is short for `contains`."""
    if isinstance(text := line.get("when"), str):
        return {"contains": text}
    given = value_of(line, "when", dict, {})
    check_keys(given, _TESTS, "when")
    condition = {key: value for key, value in given.items() if value is not None}
    for key in condition:
        value = value_of(condition, key, bool if key == "thinking" else str)
        if key in _CHOICES:
            one_of(value, _CHOICES[key], f"a value of {key}")
    try:
        re.compile(condition.get("matches", ""))
    except (re.error, OverflowError, RecursionError) as error:
        raise InvalidInputError(f"matches is not a regular expression: {error}") from None
    return condition


def unmet(condition: dict[str, Any], question: Question) -> str | None:
    """The first key of `condition` that `question` does not meet, if there is one."""
    return next((key for key, value in condition.items() if not _TESTS[key](question, value)), None)
