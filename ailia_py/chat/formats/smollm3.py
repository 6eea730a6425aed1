"""SmolLM3: JSON in `<tool_call>`, through a template that lists tools but writes no call."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ailia_py.chat.formats.base import Turn
from ailia_py.chat.formats.system_prompt import SystemPrompt
from ailia_py.chat.formats.tool_call_json import ToolCallJson
from ailia_py.chat.templates.shield import Shield
from ailia_py.chat.tools import Tool

if TYPE_CHECKING:
    from ailia_loaders.tokenizer import Tokenizer

__all__ = ["SmolLm3"]

# The template takes "/think" in the system text as a switch and cuts it out, even from "</think>"
# or "/home/thinkpad". This is the place behind the slash of those.
_INSIDE_A_WORD = re.compile(r"(?<=[\w<]/)(?=think)|(?<=/)(?=think\w)")


class SmolLm3(SystemPrompt):
    name = "SmolLM3"
    tools_variable = "xml_tools"  # the first revision reads no `tools`

    @staticmethod
    def fits(template: str, tokenizer: Tokenizer) -> bool:
        return "xml_tools" in template and "<tool_call>" in template

    def adapt(
        self, turns: list[Turn], tools: Sequence[Tool], shield: Shield
    ) -> tuple[list[Turn], list[Any]]:
        if turns[0]["role"] == "system":
            system = turns[0]["content"] = _INSIDE_A_WORD.sub(shield.mark, turns[0]["content"])
            if "/system_override" in system:  # the template then leaves the tools out
                return super().adapt(turns, tools, shield)
        for turn in turns:
            calls = [_written(call["function"]) for call in turn.pop("tool_calls", ())]
            if calls:
                turn["content"] = "\n".join(filter(None, [turn["content"].rstrip(), *calls]))
        return ToolCallJson.adapt(self, turns, tools, shield)


def _written(function: dict[str, Any]) -> str:
    return f"<tool_call>\n{json.dumps(function, ensure_ascii=False)}\n</tool_call>"
