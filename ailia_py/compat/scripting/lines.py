"""The three kinds of line that people write in a script: replies, failing calls and settings."""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ailia_py.chat import Message
from ailia_py.chat.json_input import kind_of, load_json, plain_json
from ailia_py.compat.scripting.calls import CALLS, OPENERS, VERSION, short_name
from ailia_py.compat.scripting.conditions import read_condition
from ailia_py.compat.scripting.reading import check_keys, one_of, value_of
from ailia_py.compat.scripting.vocabulary import SPLITS, Piece, pieces_of
from ailia_py.compat.status import InjectedError, Status
from ailia_py.errors import InvalidInputError

__all__ = [
    "CallLine",
    "Failure",
    "Recording",
    "ReplyLine",
    "ScriptedCall",
    "read_delta",
    "read_line",
    "read_status",
]

_MAX_DELAY = 3600
_SHARED_KEYS = ("status", "detail", "delay", "times")
_TEXT_KEYS = ("reply", "thought", "tool_calls")
_REPLY_KEYS = (*_TEXT_KEYS, "deltas", "split", "endless", "token_delay", "prompt_tokens", "when")
_CALL_KEYS = ("on", "path", "after")
_SETTINGS = {
    **dict.fromkeys(("version", "context_size"), int),
    **dict.fromkeys(("vision", "audio"), bool),
    **dict.fromkeys(("qnn_model", "match", "recorded_by"), str),
    "backends": list,
}


class ScriptedCall(NamedTuple):
    name: str
    arguments: dict[str, Any] | str  # a string if they are no JSON object


class Failure(NamedTuple):
    status: int  # ailia's, or an HTTP status for the server
    detail: str

    def error(self) -> InjectedError:
        return InjectedError(self.detail, self.status)


@dataclass
class Recording:
    """What a trace knows of a reply besides its deltas."""

    key: str  # of its question
    run: int
    responses: dict[int, Message | str] = field(default_factory=dict)  # by deltas; str: an error
    finished: bool = False


@dataclass(eq=False)
class ReplyLine:
    where: str
    pieces: list[Piece] | None  # None if the prompt's setter fails
    failure: Failure | None = None  # it follows the pieces
    condition: dict[str, Any] = field(default_factory=dict)
    times: float = 1
    delay: float = 0
    token_delay: float = 0
    endless: bool = False
    prompt_tokens: int | None = None
    recording: Recording | None = None
    calls: list[ScriptedCall] = field(default_factory=list)  # those that `pieces` spell


@dataclass(eq=False)
class CallLine:
    where: str
    name: str
    failure: Failure | None
    path: str | None = None
    after: int = 0  # calls that pass first
    times: float = 1
    delay: float = 0


def read_line(entry: dict[str, Any], where: str) -> ReplyLine | CallLine | dict[str, Any]:
    """What the JSON object `entry` says; settings stay a dict."""
    entry = plain_json(entry, "the line")
    check_keys(entry, (*_REPLY_KEYS, *_SHARED_KEYS, *_CALL_KEYS, *_SETTINGS), "a line")
    if "on" in entry:
        check_keys(entry, (*_CALL_KEYS, *_SHARED_KEYS), "a line with 'on'")
        return _call_line(entry, where)
    if entry and entry.keys() <= _SETTINGS.keys():
        return _settings(entry)
    for key in entry:
        if key in _SETTINGS:
            raise InvalidInputError(f"{key} is a setting, and settings take a line of their own")
        if key in _CALL_KEYS:
            raise InvalidInputError(f"{key} needs 'on', the name of a call")
    return _reply_line(entry, where)


def read_status(value: object) -> int:
    """From a status's name, with or without its prefix, or from a number."""
    if isinstance(value, str):
        name = value.upper().removeprefix("AILIA_LLM_STATUS_")
        return Status[one_of(name, Status.__members__, "a status")]
    if type(value) is int and (value in list(Status) or 400 <= value < 600):
        return value
    raise InvalidInputError(f"status must be a name such as 'CONTEXT_FULL', not {value!r:.100}")


def read_delta(value: object) -> bytes:
    match value:
        case str():
            return value.encode()
        case {"hex": str(digits), **others} if not others:
            try:
                return bytes.fromhex(digits)
            except ValueError:
                raise InvalidInputError(f"{digits[:100]!r} is not pairs of hex digits") from None
    raise InvalidInputError(f'a delta is a string or {{"hex": "e4b8"}}, not {value!r:.100}')


def _settings(entry: dict[str, Any]) -> dict[str, Any]:
    settings = {key: value_of(entry, key, _SETTINGS[key]) for key in entry}
    settings = {key: value for key, value in settings.items() if value is not None}
    if (version := settings.get("version", VERSION)) != VERSION:
        raise InvalidInputError(f"this is version {version}; this ailia-py reads version {VERSION}")
    if settings.get("context_size") == 0:
        raise InvalidInputError("context_size must be at least 1")
    one_of(settings.get("match", "prompt"), ("prompt", "order"), "a value of match")
    if "backends" in settings:
        settings["backends"] = [_backend(each) for each in settings["backends"]]
    return settings


def _backend(entry: object) -> tuple[str, str]:
    if isinstance(entry, str):
        entry = {"name": entry}
    if not isinstance(entry, dict) or not entry.get("name"):
        raise InvalidInputError('a backend is a name, or {"name": …, "device": …}')
    check_keys(entry, ("name", "device"), "a backend")
    name = value_of(entry, "name", str)
    return name, value_of(entry, "device", str, f"Scripted {name}")


def _failure(entry: dict[str, Any], where: str) -> Failure | None:
    detail = value_of(entry, "detail", str)
    if entry.get("status") is not None and (status := read_status(entry["status"])):
        return Failure(status, f"{where} asks for this failure" if detail is None else detail)
    if detail is not None:
        raise InvalidInputError("detail needs a status that is not SUCCESS")
    return None


def _times(entry: dict[str, Any]) -> float:
    if (times := entry.get("times")) == "always":
        return float("inf")
    if times is not None and (type(times) is not int or times < 1):
        raise InvalidInputError(f"times must be 1 or more, or 'always', not {times!r:.100}")
    return times or 1


def _seconds(entry: dict[str, Any], key: str) -> float:
    if (seconds := value_of(entry, key, float, 0)) > _MAX_DELAY:
        raise InvalidInputError(f"{key} is in seconds, and at most {_MAX_DELAY:,}, not {seconds}")
    return seconds


def _call_line(entry: dict[str, Any], where: str) -> CallLine:
    name = one_of(short_name(value_of(entry, "on", str, "")), CALLS, "a call that can fail")
    line = CallLine(where, name, _failure(entry, where), value_of(entry, "path", str))
    line.after, line.times = value_of(entry, "after", int, 0), _times(entry)
    line.delay = _seconds(entry, "delay")
    if not (line.failure or line.delay):
        raise InvalidInputError("a line with 'on' needs a failing status or a delay")
    if line.path is not None and name not in OPENERS:
        raise InvalidInputError(f"{name} has no path")
    return line


def _reply_line(entry: dict[str, Any], where: str) -> ReplyLine:
    calls = [_tool_call(call) for call in value_of(entry, "tool_calls", list, [])]
    pieces = _pieces(entry, calls)
    line = ReplyLine(where, pieces, _failure(entry, where), read_condition(entry), calls=calls)
    line.times, line.endless = _times(entry), value_of(entry, "endless", bool, False)
    line.delay, line.token_delay = _seconds(entry, "delay"), _seconds(entry, "token_delay")
    line.prompt_tokens = value_of(entry, "prompt_tokens", int)
    if line.pieces is None and line.failure is None:
        raise InvalidInputError("the line needs a reply, thought, tool_calls, deltas or status")
    if line.endless and (line.failure or not line.pieces):
        raise InvalidInputError("an endless reply needs some text to repeat, and has no status")
    return line


def _pieces(entry: dict[str, Any], calls: list[ScriptedCall]) -> list[Piece] | None:
    given = [key for key in (*_TEXT_KEYS, "split") if entry.get(key) is not None]
    if (deltas := value_of(entry, "deltas", list)) is not None:
        if given:
            raise InvalidInputError(f"deltas are the whole reply, so leave out {given[0]}")
        return [Piece.raw(read_delta(delta)) for delta in deltas]
    if not set(given) & set(_TEXT_KEYS):
        return None
    if any(isinstance(arguments, str) for _, arguments in calls[:-1]):
        raise InvalidInputError("nothing is read after a malformed call, so it must be the last")
    split = one_of(value_of(entry, "split", str, "words"), SPLITS, "a value of split")
    thought, text = value_of(entry, "thought", str), value_of(entry, "reply", str, "")
    return pieces_of(thought, text, calls, split)


def _tool_call(call: object) -> ScriptedCall:
    if isinstance(call, dict) and "function" in call:  # as in a response JSON
        check_keys(call, ("id", "type", "function"), "a tool call")
        call = call["function"]
    if not isinstance(call, dict):
        raise InvalidInputError(f"a tool call must be an object, not {kind_of(call)}")
    check_keys(call, ("name", "arguments"), "a tool call")
    name = value_of(call, "name", str, "")
    if not name or name != name.strip() or "{" in name:
        raise InvalidInputError(f"a tool call needs a name, and {json.dumps(name)} is none")
    if not isinstance(text := call.get("arguments"), str):
        return ScriptedCall(name, value_of(call, "arguments", dict, {}))
    try:
        arguments = plain_json(load_json(text, "arguments"), "arguments")
    except InvalidInputError:
        return ScriptedCall(name, text)
    return ScriptedCall(name, arguments if isinstance(arguments, dict) else text)
