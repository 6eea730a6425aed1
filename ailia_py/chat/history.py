"""Messages from a JSON history, read by ailia's rules or as OpenAI's clients write it."""

from __future__ import annotations

import base64
import itertools
import json
import os
from collections.abc import Mapping, Sequence, Sized
from typing import TYPE_CHECKING, Any, NamedTuple

from ailia_py.chat.json_input import (
    checked_text,
    field,
    kind_of,
    load_json,
    plain_json,
    well_formed,
)
from ailia_py.chat.messages import ROLES, Message, ToolCall
from ailia_py.chat.openai_parts import from_openai_part
from ailia_py.chat.transformers_parts import from_transformers_part
from ailia_py.errors import AiliaError, InvalidInputError

if TYPE_CHECKING:
    from ailia_loaders.media import Media

__all__ = ["messages_from_json"]

MAX_MESSAGES = 20_000

_OPENAI_ROLES = {"developer": "system", "function": "tool"}
_MEDIA_KEYS = ("media_data", "images")  # where ailia's structs and Ollama put it


class _PartRules(NamedTuple):
    """Which content parts are taken, besides ailia's own with their data."""

    paths: bool
    openai: bool
    transformers: bool


def messages_from_json(
    history: str | Sequence[Any], *, allow_paths: bool = True, openai: bool = False
) -> list[Message]:
    """Check a history, given as JSON text or as Python objects, and open its media.

    `allow_paths=False` refuses media that names a local file. `openai=True` takes what OpenAI's
    clients send, where ailia's rules refuse it: their parts, for any role, arguments that are no
    JSON object, results without their calls, and half a surrogate pair. It joins text parts by
    newlines. Python objects may also hold parts in transformers' form, with images and arrays.
    """
    entries = load_json(history, "messages") if isinstance(history, str) else history
    if not isinstance(entries, list | tuple):
        raise InvalidInputError(f"messages must be an array, not {kind_of(entries)}")
    if not entries:
        raise InvalidInputError("messages must not be empty")
    if len(entries) > MAX_MESSAGES:
        raise InvalidInputError(f"messages has more than {MAX_MESSAGES:,} entries")

    rules = _PartRules(allow_paths, openai, transformers=not isinstance(history, str))
    if openai:
        return [_openai_message(e, f"messages[{i}]", rules) for i, e in enumerate(entries)]
    return _ailia_messages(entries, rules)


def _ailia_messages(entries: Sequence[Any], rules: _PartRules) -> list[Message]:
    messages = []
    calls: dict[str, ToolCall] = {}  # of the assistant message that results would now answer
    answered: set[str] = set()
    for index, entry in enumerate(entries):
        where = f"messages[{index}]"
        message = _ailia_message(_entry(entry, where), where, rules)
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


def _entry(value: Any, where: str) -> Mapping[str, Any]:
    """Unknown keys are ignored, but not one whose media the answer would then be without."""
    entry = _object(value, where)
    for key in _MEDIA_KEYS:
        if (media := entry.get(key)) is not None and not (
            isinstance(media, Sized) and not len(media)
        ):
            raise InvalidInputError(f"{where}.{key} is not read here; give media as content parts")
    return entry


def _text(owner: Mapping[str, Any], key: str, where: str, required: bool = True) -> str:
    return checked_text(field(owner, key, str, where, required) or "", f"{where}.{key}")


def _name(owner: Mapping[str, Any], key: str, where: str) -> str:
    if not (name := _text(owner, key, where)):
        raise InvalidInputError(f"{where}.{key} must not be empty")
    return name


def _role(entry: Mapping[str, Any], where: str, aliases: Mapping[str, str]) -> str:
    role = _text(entry, "role", where)
    if (role := aliases.get(role, role)) not in ROLES:
        raise InvalidInputError(f"{where}.role is {role!r}; use one of {', '.join(ROLES)}")
    return role


def _parts(content: Sequence[Any], owner: str, rules: _PartRules) -> tuple[str | Media, ...]:
    parts = []
    for index, item in enumerate(content):
        where = f"{owner}.content[{index}]"
        if rules.transformers and not isinstance(item, Mapping):
            raise InvalidInputError(
                f"{where} must be an object, not {kind_of(item)}; "
                'write {"type": "image", "image": ...}, or the same for "text" or "audio"'
            )
        part = _object(item, where)
        part = from_transformers_part(part, where) if rules.transformers else part
        parts.append(_part(from_openai_part(part, where) if rules.openai else part, where, rules))
    return tuple(parts)


def _ailia_message(entry: Mapping[str, Any], where: str, rules: _PartRules) -> Message:
    role, content = _role(entry, where, {}), entry.get("content")
    if isinstance(content, list | tuple) and role == "user":
        parts = _parts(content, where, rules)
    else:
        parts = (_text(entry, "content", where, required=role == "tool"),)

    if role == "assistant":
        reasoning = _text(entry, "reasoning_content", where, required=False)
        return Message(role, parts, reasoning, _ailia_calls(entry, where))
    if role == "tool":
        return Message(role, parts, tool_call_id=_name(entry, "tool_call_id", where))
    # Only the system text is the application's own; it may spell tokens such as <|think|>.
    return Message(role, parts, parse_special=role == "system")


def _ailia_calls(entry: Mapping[str, Any], owner: str) -> tuple[ToolCall, ...]:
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


def _openai_message(entry: Any, where: str, rules: _PartRules) -> Message:
    """Pairing results with calls, and reading arguments, is left to the renderer."""
    entry = well_formed(dict(_entry(entry, where)))

    def text(key: str) -> str:
        return _text(entry, key, where, required=False)

    role, content = _role(entry, where, _OPENAI_ROLES), entry.get("content")
    listed = isinstance(content, list | tuple)
    given = _parts(content, where, rules) if listed else [text("content")]
    parts: list[str | Media] = []
    if role == "user" and text("name"):  # no template has a place for it
        parts.append(f"{text('name')}: ")
    given = [part for part in (*given, text("refusal")) if part != ""]
    for is_text, group in itertools.groupby(given, lambda part: isinstance(part, str)):
        run: list[Any] = list(group)
        parts += ["\n".join(run)] if is_text else run

    if role == "assistant":
        reasoning = text("reasoning_content") or text("reasoning")
        return Message(role, tuple(parts), reasoning, _openai_calls(entry, where))
    if role == "tool":
        return Message(role, tuple(parts), tool_call_id=text("tool_call_id"), name=text("name"))
    return Message(role, tuple(parts), parse_special=role == "system")


def _openai_calls(entry: Mapping[str, Any], owner: str) -> tuple[ToolCall, ...]:
    calls = []
    for index, item in enumerate(field(entry, "tool_calls", list, owner, required=False) or ()):
        where = f"{owner}.tool_calls[{index}]"
        kind = _text(_object(item, where), "type", where, required=False) or "function"
        if kind not in ("function", "custom"):
            raise InvalidInputError(f"{where}.type must be 'function' or 'custom', not {kind!r}")
        call_id, body = _text(item, "id", where, required=False), field(item, kind, Mapping, where)
        arguments = body.get("arguments") if kind == "function" else {"input": body.get("input")}
        calls.append(_openai_call(call_id, body, arguments, f"{where}.{kind}"))
    if old := field(entry, "function_call", Mapping, owner, required=False):
        calls.append(_openai_call("", old, old.get("arguments"), f"{owner}.function_call"))
    return tuple(calls)


def _openai_call(call_id: str, body: Mapping[str, Any], arguments: Any, where: str) -> ToolCall:
    if not isinstance(arguments, str):
        arguments = json.dumps(plain_json(arguments, f"{where}.arguments"), ensure_ascii=False)
    return ToolCall(call_id, _name(body, "name", where), arguments)


def _part(part: Mapping[str, Any], where: str, rules: _PartRules) -> str | Media:
    kind = _text(part, "type", where)
    if kind == "text":
        return _text(part, "text", where)
    if kind not in ("image", "audio"):
        raise InvalidInputError(f"{where}.type is {kind!r}; use text, image or audio")
    source = _media_source(part, where, rules)
    from ailia_loaders.media import open_media  # here, so that text needs no NumPy or Pillow

    try:
        return open_media(kind, source)
    except AiliaError as error:
        raise type(error)(f"{where}: {error}") from error


def _media_source(part: Mapping[str, Any], where: str, rules: _PartRules) -> Any:
    path, data = part.get("file_path"), part.get("data")
    if (path is None) == (data is None):
        raise InvalidInputError(f"{where} needs exactly one of file_path and data")
    if path is not None or isinstance(data, os.PathLike):
        if not rules.paths:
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
    is_waveform = rules.transformers and part["type"] == "audio"
    if isinstance(data, int | float) or (isinstance(data, list | Mapping) and not is_waveform):
        raise InvalidInputError(f"{where}.data must be a Base64 string, not {kind_of(data)}")
    return data
