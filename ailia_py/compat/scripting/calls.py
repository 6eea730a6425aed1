"""One ailia call as a trace holds it, and the question that a prompt setter asks."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ailia_py.chat import Message, Tool
from ailia_py.compat.message_structs import StructMedia, StructMessage

if TYPE_CHECKING:
    from ailia_loaders.media import Media

__all__ = ["CALLS", "OPENERS", "SETTERS", "VERSION", "Call", "Question", "plain", "short_name"]

VERSION = 1  # of scripts and traces

OPENERS = ("OpenModelFile", "OpenMtpModelFile", "OpenMultimodalProjectorFile")
SETTERS = ("SetPrompt", "SetMultimodalPrompt", "SetPromptJson")
# Those that a script can make fail. Destroy and GetErrorDetail have no status.
CALLS = (
    *("GetBackendCount", "GetBackendName", "GetBackendDeviceName", "GetQNNModelName", "Create"),
    *("SetBackend", "SetNumThreads", "SetQNNGraphSwitching", *OPENERS),
    *("GetMultimodalCapabilities", "GetContextSize", "SetSamplingParams", "SetThinking"),
    *("SetTools", *SETTERS, "Generate", "GetDeltaText", "GetResponseJson", "GetTokenCount"),
    *("GetPromptTokenCount", "GetGeneratedTokenCount"),
)


def short_name(name: str) -> str:
    """A C function's name among `CALLS`: its `A`, `W` and `Size` twins count as one."""
    name = name.removeprefix("ailiaLLM")
    twins = (name.removesuffix(suffix) for suffix in ("A", "W", "Size"))
    return next((twin for twin in twins if twin in CALLS), name)


@dataclass
class Call:
    """`name` is the C function's, without `ailiaLLM`, `A` or `W`; `status` is a status's name.

    `handle` counts a process's handles from 1. `cause` says who made a call fail, if the model or
    the app did not: "line" for a script's line, and "script" for a script that had no answer.
    """

    name: str
    handle: int | None = None
    arguments: dict[str, Any] = field(default_factory=dict)
    status: str = "SUCCESS"
    result: dict[str, Any] = field(default_factory=dict)
    detail: str = ""
    cause: str = ""

    def to_json(self) -> dict[str, Any]:
        """The call's line in a trace."""
        given = {key: value for key, value in vars(self).items() if value}
        return {"call": given.pop("name"), **given}


def plain(value: Any) -> Any:
    """An argument or a result as JSON. Media is named by its digest, and never copied."""
    try:
        return _plain(value)
    except RecursionError:
        return "<nested without end>"


def _plain(value: Any) -> Any:
    match value:
        case None | bool() | int() | str():
            return value
        case float():
            return value if value - value == 0 else repr(value)  # JSON has no NaN or infinity
        case bytes():
            try:
                return value.decode()
            except UnicodeDecodeError:
                return {"hex": value.hex()}
        case os.PathLike():
            return os.fsdecode(value)
        case Tool():
            return {"type": "function", "function": plain(value.definition)}
        case Message():
            return value.to_json() | (
                {"content": [*map(_part, value.parts)]} if value.media else {}
            )
        case StructMedia():  # of a call that was refused
            data = None if value.data is None else f"<{type(value.data).__name__}>"
            return _plain(value._asdict() | {"data": data})
        case StructMessage():
            return _plain(value._asdict())
        case Mapping():
            return {str(key): _plain(item) for key, item in value.items()}
        case list() | tuple():
            return [_plain(item) for item in value]
    return f"<{type(value).__name__}>"


def _part(part: str | Media) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    sizes = ("width", "height") if part.kind == "image" else ("seconds",)
    source = {"file_path": os.fspath(part.path)} if part.path else {}
    return {"type": part.kind, **source, **{key: getattr(part, key) for key in (*sizes, "digest")}}


@dataclass(frozen=True)
class Question:
    """What a reply line is matched against. `model` is the path that the app opened."""

    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    thinking: bool = False
    model: str = ""

    @cached_property
    def key(self) -> str:
        return self.key_of({name: plain(getattr(self, name)) for name in _ASKED})

    @staticmethod
    def key_of(arguments: Mapping[str, Any]) -> str:
        """Equal for two setters' recorded `arguments` if a model would get the same prompt."""
        asked = {name: arguments[name] for name in _ASKED}
        numbers: dict[str, int] = {}
        asked["messages"] = [_portable(message, numbers) for message in asked["messages"]]
        return json.dumps(asked, ensure_ascii=False, sort_keys=True)


_ASKED = ("messages", "tools", "thinking")


def _portable(message: dict[str, Any], numbers: dict[str, int]) -> dict[str, Any]:
    """Without what differs from run to run: a picture's folder, and how calls are spelled."""
    message = dict(message)
    if isinstance(content := message["content"], list):
        message["content"] = [{k: v for k, v in x.items() if k != "file_path"} for x in content]
    if calls := message.get("tool_calls"):
        numbers |= {call["id"]: number for number, call in enumerate(calls)}
        message["tool_calls"] = [_call_key(**call["function"]) for call in calls]
    if "tool_call_id" in message:
        message["tool_call_id"] = numbers.get(message["tool_call_id"])
    return message


def _call_key(name: str, arguments: str) -> dict[str, Any]:
    try:
        return {"name": name, "arguments": json.loads(arguments)}
    except (ValueError, RecursionError):
        return {"name": name, "arguments": arguments}
