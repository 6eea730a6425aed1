"""OpenAI's `tool_choice` of the type `allowed_tools`."""

from typing import Any

from ailia_py.chat import Tool
from ailia_py.chat.json_input import field
from ailia_py.errors import InvalidInputError

__all__ = ["narrowed"]


def narrowed(tools: tuple[Tool, ...], choice: Any) -> tuple[tuple[Tool, ...], Any]:
    """The tools to offer, and the choice among them. Other kinds of choice change nothing."""
    if not isinstance(choice, dict) or choice.get("type") != "allowed_tools":
        return tools, choice
    allowed, where = (
        field(choice, "allowed_tools", dict, "tool_choice"),
        "tool_choice.allowed_tools",
    )
    if (mode := allowed.get("mode")) not in ("auto", "required"):
        raise InvalidInputError(f"{where}.mode must be auto or required")
    known, names = {tool.name for tool in tools}, set()
    for index, entry in enumerate(field(allowed, "tools", list, where)):
        match entry:
            case {"function": {"name": str(name)}} if name in known:
                names.add(name)
            case _:
                raise InvalidInputError(f"{where}.tools[{index}] names no function among tools")
    return tuple(tool for tool in tools if tool.name in names), mode
