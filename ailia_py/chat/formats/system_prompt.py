"""For templates that know no tools: they go in the system prompt, and calls come back as JSON."""

from __future__ import annotations

import itertools
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ailia_py.chat.formats.base import Turn
from ailia_py.chat.formats.tool_call_json import ToolCallJson
from ailia_py.chat.grammar.lark import BLANKS
from ailia_py.chat.templates.shield import Shield
from ailia_py.chat.tools import Tool

if TYPE_CHECKING:
    from ailia_loaders.tokenizer import Tokenizer

__all__ = ["SystemPrompt"]

INSTRUCTIONS = """\
You can call the functions listed here:
<tools>{tools}</tools>

When a function is needed to answer, reply with the call and nothing else, in this form:
<tool_call>[{{"name": "function_name", "arguments": {{"parameter": "value"}}}}]</tool_call>
When no function is needed, or you have been given its result, answer in plain words."""

# In words, not tags: a small model that is shown a tag writes it back, and calls again.
RESULT = "The function {name} returned this result:\n{content}"
AFTER_RESULTS = "\n\nNow answer my question in a plain sentence, using the result."


class SystemPrompt(ToolCallJson):
    name = "system prompt"
    _hides_limits = False  # the schemas are written out here

    @staticmethod
    def fits(template: str, tokenizer: Tokenizer) -> bool:
        return True

    def adapt(
        self, turns: list[Turn], tools: Sequence[Tool], shield: Shield
    ) -> tuple[list[Turn], list[Any]]:
        turns, declarations = super().adapt(turns, tools, shield)
        adapted: list[Turn] = []
        for is_result, run in itertools.groupby(turns, lambda turn: turn["role"] == "tool"):
            if is_result:
                results = "\n\n".join(map(_result, run))
                adapted.append({"role": "user", "content": results + AFTER_RESULTS})
                continue
            for turn in run:
                if calls := turn.pop("tool_calls", None):
                    listed = _dump([call["function"] for call in calls])
                    turn["content"] += f"<tool_call>{listed}</tool_call>"
                adapted.append(turn)
        if declarations:
            text = INSTRUCTIONS.format(tools=_dump(declarations))
            if adapted[0]["role"] == "system":
                text = f"{adapted.pop(0)['content']}\n\n{text}".lstrip()
            adapted.insert(0, {"role": "system", "content": text})
        return adapted, []

    def _calls_rule(self, several: bool) -> str:
        more = f'("," {BLANKS} call)*' if several else ""
        return f'(call | "[" {BLANKS} call {more} {BLANKS} "]")'


def _defused(text: str) -> str:
    """These tags are plain text to the model, so the user's text must not close one."""
    return text.replace("</tool", "<\\/tool")


def _dump(value: Any) -> str:
    return _defused(json.dumps(value, ensure_ascii=False))


def _result(turn: Turn) -> str:
    return RESULT.format(name=_defused(turn["name"]), content=_defused(turn["content"]))
