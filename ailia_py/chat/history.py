"""Messages from ailia's JSON history."""

import base64
import os
from collections.abc import Mapping, Sequence
from typing import Any

from PIL.Image import Image

from ailia_loaders.media import Media, open_media
from ailia_py.chat.json_input import checked_text, field, kind_of, load_json, plain_json
from ailia_py.chat.messages import ROLES, Message, ToolCall
from ailia_py.errors import AiliaError, InvalidInputError

__all__ = ["messages_from_json"]

MAX_MESSAGES = 20_000


def messages_from_json(
    history: str | Sequence[Any], *, allow_paths: bool = True, openai: bool = False
) -> list[Message]:
    """Check a history, given as JSON text or as Python objects, and open its media.

    `allow_paths=False` refuses media that names a local file. `openai=True` also takes the role
    `developer`, and a list of text parts for any role.
    """
    entries = load_json(history, "messages") if isinstance(history, str) else history
    if not isinstance(entries, list | tuple):
        raise InvalidInputError(f"messages must be an array, not {kind_of(entries)}")
    if not entries:
        raise InvalidInputError("messages must not be empty")
    if len(entries) > MAX_MESSAGES:
        raise InvalidInputError(f"messages has more than {MAX_MESSAGES:,} entries")

    messages = []
    calls: dict[str, ToolCall] = {}  # of the assistant message that results would now answer
    answered: set[str] = set()
    for index, entry in enumerate(entries):
        where = f"messages[{index}]"
        message = _message(_object(entry, where), where, allow_paths, openai)
        if (call_id := message.tool_call_id) is None:
            calls, answered = {call.id: call for call in message.tool_calls}, set()
        elif call_id not in calls:
            raise InvalidInputError(
                f"{where}.tool_call_id {call_id!r} matches no call of the assistant message "
                "before it"
            )
        elif call_id in answered:
            raise InvalidInputError(f"{where}.tool_call_id {call_id!r} is already answered")
        elif (name := _text(entry, "name", where, required=False)) and name != calls[call_id].name:
            raise InvalidInputError(
                f"{where}.name is {name!r}, but the call was to {calls[call_id].name!r}"
            )
        else:
            answered.add(call_id)
        messages.append(message)
    return messages


def _object(value: Any, where: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise InvalidInputError(f"{where} must be an object, not {kind_of(value)}")
    return value


def _text(owner: Mapping[str, Any], key: str, where: str, required: bool = True) -> str:
    return checked_text(field(owner, key, str, where, required) or "", f"{where}.{key}")


def _name(owner: Mapping[str, Any], key: str, where: str) -> str:
    if not (name := _text(owner, key, where)):
        raise InvalidInputError(f"{where}.{key} must not be empty")
    return name


def _message(entry: Mapping[str, Any], where: str, allow_paths: bool, openai: bool) -> Message:
    role = _text(entry, "role", where)
    if openai and role == "developer":
        role = "system"
    if role not in ROLES:
        raise InvalidInputError(f"{where}.role is {role!r}; use one of {', '.join(ROLES)}")

    content = entry.get("content")
    if isinstance(content, list | tuple) and (role == "user" or openai):
        parts = tuple(
            _part(part, f"{where}.content[{index}]", role, allow_paths)
            for index, part in enumerate(content)
        )
    else:
        parts = (_text(entry, "content", where, required=role == "tool"),)

    if role == "assistant":
        reasoning = _text(entry, "reasoning_content", where, required=False)
        return Message(role, parts, reasoning, _calls(entry, where))
    if role == "tool":
        return Message(role, parts, tool_call_id=_name(entry, "tool_call_id", where))
    # Only the system text is the application's own; it may spell tokens such as <|think|>.
    return Message(role, parts, parse_special=role == "system")


def _calls(entry: Mapping[str, Any], owner: str) -> tuple[ToolCall, ...]:
    calls: dict[str, ToolCall] = {}
    for index, item in enumerate(field(entry, "tool_calls", list, owner, required=False) or ()):
        where = f"{owner}.tool_calls[{index}]"
        if (kind := _text(_object(item, where), "type", where)) != "function":
            raise InvalidInputError(f"{where}.type must be 'function', not {kind!r}")
        if (call_id := _name(item, "id", where)) in calls:
            raise InvalidInputError(f"{where}.id {call_id!r} is repeated within its message")
        function = field(item, "function", Mapping, where)
        name = _name(function, "name", f"{where}.function")
        arguments = _text(function, "arguments", f"{where}.function")
        where += ".function.arguments"
        value = plain_json(load_json(arguments, where), where)
        if not isinstance(value, dict):
            raise InvalidInputError(f"{where} must hold a JSON object, not {kind_of(value)}")
        calls[call_id] = ToolCall(call_id, name, arguments)
    return tuple(calls.values())


def _part(part: Any, where: str, role: str, allow_paths: bool) -> str | Media:
    kind = _text(_object(part, where), "type", where)
    if kind == "text":
        return _text(part, "text", where)
    if kind not in ("image", "audio"):
        raise InvalidInputError(f"{where}.type is {kind!r}; use text, image or audio")
    if role != "user":
        raise InvalidInputError(f"{where}: only a user message can hold {kind}")
    source = _media_source(part, where, allow_paths)
    try:
        return open_media(kind, source)
    except AiliaError as error:
        raise type(error)(f"{where}: {error}") from error


def _media_source(part: Mapping[str, Any], where: str, allow_paths: bool) -> Any:
    path, data = part.get("file_path"), part.get("data")
    if (path is None) == (data is None):
        raise InvalidInputError(f"{where} needs exactly one of file_path and data")
    if path is not None or isinstance(data, os.PathLike):
        if not allow_paths:
            raise InvalidInputError(f"{where}: local files are not read here; send the data")
        source = data if path is None else path
        return source if isinstance(source, os.PathLike) else field(part, "file_path", str, where)
    if isinstance(data, str):
        try:
            return base64.b64decode(data, validate=True)
        except ValueError as error:
            cause = "it is a URL" if data.startswith(("data:", "http:", "https:")) else error
            raise InvalidInputError(f"{where}.data is not padded Base64: {cause}") from None
    if isinstance(data, bytes | bytearray | memoryview):
        return bytes(data)
    if isinstance(data, Image if part["type"] == "image" else tuple):
        return data
    raise InvalidInputError(f"{where}.data must be a Base64 string, not {kind_of(data)}")
