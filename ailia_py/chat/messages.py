"""The one message type, and its builder for ailia's message structs."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ailia_py.chat.json_input import checked_text, kind_of
from ailia_py.errors import InvalidInputError, StateError

if TYPE_CHECKING:
    from ailia_loaders.media import Media

__all__ = ["ROLES", "Message", "ToolCall", "message_from_struct"]

ROLES = ("system", "user", "assistant", "tool")
_MEDIA_MARKER = re.compile("<__media__>|<__image__>")


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # one JSON object, unless the call was cut off

    def to_json(self) -> dict[str, Any]:
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": self.id, "type": "function", "function": function}


@dataclass(frozen=True)
class Message:
    """One turn of a history, or a whole reply."""

    role: str
    parts: tuple[str | Media, ...] = ()
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    parse_special: bool = False  # whether spellings such as <turn|> in the text become tokens
    name: str = ""  # of a result's function, for when the history has lost the call

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))

    @property
    def media(self) -> list[Media]:
        return [part for part in self.parts if not isinstance(part, str)]

    def to_json(self) -> dict[str, Any]:
        """The message without its media, as a JSON history takes it: a reply's response JSON."""
        result: dict[str, Any] = {"role": self.role, "content": self.text}
        if self.reasoning:
            result["reasoning_content"] = self.reasoning
        if self.tool_calls:
            result["tool_calls"] = [call.to_json() for call in self.tool_calls]
        if self.tool_call_id is not None:
            result["tool_call_id"] = self.tool_call_id
        return result


def message_from_struct(
    role: str, content: str, media: Sequence[Media] = (), index: int = 0
) -> Message:
    """A struct setter's message: each marker takes the next entry of `media`.

    `index` is the message's place in its history, for error messages.
    """
    where = f"messages[{index}]"
    if role == "tool":
        raise StateError(f"{where}: a tool result needs its call, so pass the history as JSON")
    if role not in ROLES:
        raise InvalidInputError(f"{where}.role is {role!r}; use system, user or assistant")
    if not isinstance(content, str):
        raise InvalidInputError(f"{where}.content must be a string, not {kind_of(content)}")
    texts = _MEDIA_MARKER.split(checked_text(content, f"{where}.content"))
    if len(texts) - 1 != len(media):
        raise InvalidInputError(
            f"{where} has {len(texts) - 1} <__media__> markers but {len(media)} media entries"
        )
    parts: list[str | Media] = [texts[0]]
    for item, text in zip(media, texts[1:], strict=True):
        parts += [item, text]
    return Message(role, tuple(part for part in parts if part != ""), parse_special=True)
