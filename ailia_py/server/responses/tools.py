"""The kinds of tool in a Responses request, all as plain functions."""

from typing import Any, NamedTuple

from ailia_py.chat.json_input import field
from ailia_py.errors import InvalidInputError

from ..translation import Translation, entries
from ..writer import Json

__all__ = ["Callee", "Toolbox", "function_name"]

_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Callee(NamedTuple):
    """A function as the client knows it. A `custom` one takes a text, and not arguments."""

    name: str
    namespace: str | None = None
    custom: bool = False


def function_name(owner: Json, where: str, namespace: str | None = None) -> str:
    """The one name that the model knows, for a tool, a call or a choice."""
    name = field(owner, "name", str, where)
    namespace = namespace or field(owner, "namespace", str, where, required=False)
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class Toolbox:
    """Gives tools to `chat`, and remembers what the client calls each."""

    def __init__(self, chat: Translation) -> None:
        self.callees: dict[str, Callee] = {}  # by the model's name for it
        self.offered: list[Json] = []  # as they were sent, without those that are skipped
        self._chat = chat

    def add(self, tools: Any, owner: str) -> None:
        for tool, where in entries(tools, owner):
            if tool.get("type") == "namespace":
                namespace = field(tool, "name", str, where)
                about = field(tool, "description", str, where, required=False)
                for inner, place in entries(tool.get("tools"), f"{where}.tools"):
                    self._add(inner, place, namespace, about)
                    about = None  # said once, with the first
                self.offered.append(tool)
            elif self._add(tool, where):
                self.offered.append(tool)

    def choice(self, choice: Any) -> Any:
        """`tool_choice` as chat writes it."""
        if not isinstance(choice, dict):
            return choice
        if choice.get("type") == "allowed_tools":
            listed = entries(choice.get("tools"), "tool_choice.tools")
            tools = [_named(*entry) for entry in listed if _is_function(entry[0])]
            allowed = {"mode": choice.get("mode"), "tools": tools}
            return {"type": "allowed_tools", "allowed_tools": allowed}
        if not _is_function(choice):
            kind = choice.get("type")
            raise InvalidInputError(f"tool_choice.type is {kind!r}, but only functions are called")
        return _named(choice, "tool_choice")

    def _add(
        self, tool: Json, where: str, namespace: str | None = None, about: str | None = None
    ) -> bool:
        field(tool, "type", str, where)
        if not _is_function(tool):  # one that OpenAI hosts, or whose schema only its models know
            self._chat.skipped.append(where)
            return False
        name, custom = function_name(tool, where, namespace), tool["type"] == "custom"
        notes = [about, field(tool, "description", str, where, required=False)]
        match tool.get("format"):
            case {"definition": str(grammar), "syntax": str(syntax)} if custom:
                notes.append(f"The input must fit this {syntax} grammar:\n{grammar}")
                self._chat.skipped.append(f"{where}.format")  # shown, but not enforced
        function = tool | {"name": name}
        if any(notes):
            function["description"] = "\n\n".join(filter(None, notes))
        self._chat.add_tool(function | {"parameters": _FREE_TEXT} if custom else function, where)
        self.callees[name] = Callee(tool["name"], namespace, custom)
        return True


def _is_function(tool: Json) -> bool:
    return tool.get("type") in ("function", "custom")


def _named(tool: Json, where: str) -> Json:
    return {"type": "function", "function": {"name": function_name(tool, where)}}
