"""Folds a trace's calls into the replies, failures and facts that play it again."""

import json
from collections import Counter
from collections.abc import Iterable
from glob import escape
from os.path import commonprefix
from pathlib import PureWindowsPath
from typing import Any

from ailia_py.chat import Message, ToolCall
from ailia_py.compat.scripting.calls import OPENERS, SETTERS, Call, Question, short_name
from ailia_py.compat.scripting.lines import (
    CallLine,
    Failure,
    Recording,
    ReplyLine,
    read_delta,
    read_status,
)
from ailia_py.compat.scripting.reading import check_keys, value_of
from ailia_py.compat.scripting.vocabulary import Piece
from ailia_py.errors import InvalidInputError

__all__ = ["Replay", "difference", "read_call"]

_FIELDS = {"handle": int, "arguments": dict, "status": str, "result": dict}
_FIELDS |= {"detail": str, "cause": str}


def read_call(entry: dict[str, Any]) -> Call:
    """The inverse of `Call.to_json`."""
    if "run" not in entry:
        raise InvalidInputError("'call' marks a recorded line; to make a call fail, write 'on'")
    check_keys(entry, ("call", "run", *_FIELDS), "a recorded call")
    given = {key: value_of(entry, key, kind) for key, kind in _FIELDS.items()}
    name = value_of(entry, "call", str, "")
    return Call(name, **{key: value for key, value in given.items() if value is not None})


def _file_name(path: object) -> str:
    return PureWindowsPath(str(path)).name  # either kind of slash


class Replay:
    """What real checks find again, such as a wrong order of calls, is not taken from a trace."""

    def __init__(self) -> None:
        self.failures: list[CallLine] = []  # of the latest run
        self._facts: dict[tuple[Any, ...], Any] = {}
        self._latest_run = 0
        self._latest_run_of: dict[str, int] = {}  # for each question
        self._counts: Counter[tuple[str, str | None]] = Counter()
        self._models: dict[tuple[int, int | None], str] = {}  # by run and handle
        self._replies: dict[tuple[int, int | None], ReplyLine] = {}

    def fact(self, path: object, *name: object) -> Any:
        """What was recorded of the file at `path`, or else of another; None if nothing was."""
        return self._facts.get((_file_name(path), *name), self._facts.get((None, *name)))

    def current(self, lines: Iterable[ReplyLine], in_order: bool) -> list[ReplyLine]:
        """`lines` without the recorded replies that a later run has replaced."""
        return [
            line
            for line in lines
            if (recorded := line.recording) is None
            or recorded.run == (self._latest_run if in_order else self._latest_run_of[recorded.key])
        ]

    def add(self, entry: dict[str, Any], where: str) -> ReplyLine | None:
        """Take in one recorded call. If it begins a reply, return that; later calls fill it."""
        call, run = read_call(entry), value_of(entry, "run", int, 0)
        if run > self._latest_run:
            self._latest_run, self.failures, self._counts = run, [], Counter()
        try:
            return self._add(call, run, where)
        except (AttributeError, KeyError, TypeError, UnicodeError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise InvalidInputError(f"this is no {call.name} as recorded: {cause}") from None

    def _add(self, call: Call, run: int, where: str) -> ReplyLine | None:
        name, owner, result = short_name(call.name), (run, call.handle), call.result
        status = read_status(call.status)
        failure = Failure(status, call.detail) if status else None
        if name in SETTERS:
            self._replies.pop(owner, None)
            if "tools" not in call.arguments or call.cause == "script":
                return None  # no model was asked
            recording = Recording(Question.key_of(call.arguments), run)
            self._latest_run_of[recording.key] = max(run, self._latest_run_of.get(recording.key, 0))
            line = ReplyLine(where, None if failure else [], failure, recording=recording)
            line.prompt_tokens = value_of(result, "prompt_tokens", int)
            self._replies[owner] = line
            return line
        if owner in self._replies and call.cause != "script":
            self._extend(self._replies[owner], name, call, failure)
        if name != "Generate" and run == self._latest_run:
            self._count(name, call, failure, where)
        if name == "OpenModelFile" and not failure:
            self._models[owner] = _file_name(call.arguments["path"])
        if not failure:
            self._learn(name, call, self._models.get(owner, ""))
        return None

    def _extend(self, line: ReplyLine, name: str, call: Call, failure: Failure | None) -> None:
        recording, pieces, result = line.recording, line.pieces, call.result
        if recording is None or pieces is None:
            return
        if "response" in result:
            recording.responses[len(pieces)] = _message(result["response"])
        elif "parse_error" in result:
            recording.responses[len(pieces)] = value_of(result, "parse_error", str, "")
        if name != "Generate" or recording.finished or not result:
            return
        if failure or result["done"]:
            line.failure, recording.finished = failure, True
        else:
            pieces.append(Piece.raw(read_delta(result["delta"])))

    def _count(self, name: str, call: Call, failure: Failure | None, where: str) -> None:
        path = escape(_file_name(call.arguments.get("path"))) if name in OPENERS else None
        about_a_file = name in OPENERS and call.status != "INVALID_STATE" and not call.cause
        if failure and (about_a_file or call.cause == "line"):
            self.failures.append(CallLine(where, name, failure, path, self._counts[name, path]))
        self._counts[name, path] += 1

    def _learn(self, name: str, call: Call, model: str) -> None:
        arguments, result = call.arguments, call.result
        facts: dict[tuple[str, ...], Any] = {}
        if "backends" in result:
            facts["backends",] = [(str(x["name"]), str(x["device"])) for x in result["backends"]]
        if name == "GetTokenCount":
            facts["tokens", arguments["text"]] = value_of(result, "count", int)
        elif name == "OpenModelFile":
            facts["context_size", arguments["n_ctx"]] = value_of(result, "context_size", int)
        elif name == "GetQNNModelName":
            facts["qnn_model",] = value_of(result, "name", str)
        elif name == "OpenMultimodalProjectorFile":
            model = _file_name(arguments["path"])
            facts = {(kind,): value_of(result, kind, bool) for kind in ("vision", "audio")}
        for key, value in facts.items():
            self._facts[model, *key] = self._facts[None, *key] = value


def _message(response: Any) -> Message:
    """Exactly as recorded: the reader of histories would repair and respell it."""
    calls = tuple(
        ToolCall(str(call["id"]), str(call["function"]["name"]), str(call["function"]["arguments"]))
        for call in response.get("tool_calls", ())
    )
    text, thought = (value_of(response, key, str, "") for key in ("content", "reasoning_content"))
    return Message("assistant", (text,), thought, calls)


def difference(recorded: str, asked: str) -> str:
    """Where two questions' keys first differ, and how."""
    old, new, place = json.loads(recorded), json.loads(asked), ""
    while type(old) is type(new) and isinstance(old, dict | list):
        if isinstance(old, list):
            old, new = dict(enumerate(old)), dict(enumerate(new))
        step = next((key for key in old | new if old.get(key, ()) != new.get(key, ())), None)
        if step is None:  # Python takes 1, 1.0 and true for the same
            return f"differs in a number in {place.lstrip('.')}"
        old, new = old.get(step), new.get(step)
        place += f"[{step}]" if isinstance(step, int) else f".{step}"
    both_text = isinstance(old, str) and isinstance(new, str)
    if both_text and (same := len(commonprefix([old, new]))) > 40:  # noqa: RUF071
        old, new = "…" + old[same - 20 :], "…" + new[same - 20 :]
    return f"has {old!r:.100} at {place.lstrip('.')}, where this one has {new!r:.100}"
