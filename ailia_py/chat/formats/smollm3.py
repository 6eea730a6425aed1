"""SmolLM3: JSON in `<tool_call>`, through a template that lists tools but writes no call."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ailia_py.chat.formats.base import Turn
from ailia_py.chat.formats.system_prompt import RESULT, SystemPrompt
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
    thought = ("<think>", "</think>")
    thought_padding = ("\n", "\n", "\n")

    @staticmethod
    def fits(template: str, tokenizer: Tokenizer) -> bool:
        return "xml_tools" in template and "<tool_call>" in template

    def adapt(
        self, turns: list[Turn], tools: Sequence[Tool], shield: Shield
    ) -> tuple[list[Turn], list[Any]]:
        # A thinking model that sees calls with no thought before them calls again and again.
        for turn in turns:
            if "tool_calls" in turn:
                thought = self.written_thought(turn.get("reasoning_content", ""))
                turn["content"] = thought + turn["content"]
        if turns[0]["role"] == "system":
            system = turns[0]["content"] = _INSIDE_A_WORD.sub(shield.mark, turns[0]["content"])
            if "/system_override" in system:  # the template then leaves the tools out
                return super().adapt(turns, tools, shield)
        for turn in turns:
            if calls := [_written(call["function"]) for call in turn.pop("tool_calls", ())]:
                turn["content"] = "\n".join([turn["content"].rstrip(), *calls])
            elif turn["role"] == "tool":  # the template shows it as something that the user said
                turn["content"] = RESULT.format(name=turn["name"], content=turn["content"])
        return ToolCallJson.adapt(self, turns, tools, shield)

    def repair(self, text: str, thinking: bool) -> str:
        # With thinking off, the template puts an empty thought before ours.
        text = text.replace(self.written_thought("") + "<think>", "<think>")
        return super().repair(text, thinking)


def _written(function: dict[str, Any]) -> str:
    return f"<tool_call>\n{json.dumps(function, ensure_ascii=False)}\n</tool_call>"
