"""Lets a model call Python functions until it can answer."""

import asyncio
import hashlib
import inspect
import itertools
import json
import math
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic_core import to_json

from ailia_py.chat import Message, Prompt, ToolCall, messages_from_json, parse_tools
from ailia_py.compat.llm import AiliaLLM
from ailia_py.engine import Engine, Sampling
from ailia_py.errors import AiliaError, ContextFullError, InvalidInputError
from ailia_py.tools.functions import CallId, ToolFunction

__all__ = ["CallId", "ToolLoopError", "ToolRequest", "run_tools"]

History = list[dict[str, Any]]
Function = Callable[..., Any]
Reason = Literal["rounds", "time", "length", "context", "error"]


@dataclass(frozen=True)
class ToolRequest:
    """A whole call with valid arguments, which has not run yet."""

    id: str
    name: str
    arguments: dict[str, Any]


class ToolLoopError(AiliaError):
    """The loop ended with no answer. `history` has each call that ran, and can be continued."""

    def __init__(self, message: str, reason: Reason = "error") -> None:
        super().__init__(message)
        self.reason = reason
        self.history: History = []


def run_tools(
    model: Engine | AiliaLLM,
    messages: str | Sequence[Mapping[str, Any]],
    functions: Iterable[Function] | Mapping[str, Function],
    *,
    approve: Callable[[ToolRequest], Any] | None = None,
    max_rounds: int = 8,
    max_tokens: int | None = 2048,
    max_result_length: int = 8000,
    timeout: float | None = 600,
    call_timeout: float | None = None,
    run_id: str | None = None,
    sampling: Sampling | None = None,
    thinking: bool = False,
) -> History:
    """Let `model` call `functions` until it answers `messages`, a JSON history or one question.

    Returns the history, extended by calls, their results and, last, the answer. A limit raises
    `ToolLoopError`.

    `approve`: gets each `ToolRequest`; the call runs only if it returns true.
    `max_rounds`, `max_tokens`: the most replies, and the most tokens in each.
    `max_result_length`: a longer result is cut to this many characters.
    `timeout`, `call_timeout`: seconds for the whole loop, and for one function.
    `run_id`: the seed of call ids, so that a retried run repeats them.
    `sampling`, `thinking`: how tokens are drawn, and whether the model may think first.
    """
    limits = max_rounds, max_tokens, max_result_length, timeout, call_timeout
    if not all(limit is None or limit > 0 for limit in limits):
        raise InvalidInputError("the tool loop's limits must be positive")
    deadline = time.monotonic() + (timeout or math.inf)
    tools = _Tools(_by_name(functions), approve, deadline, call_timeout, max_result_length)
    definitions = parse_tools([function.definition for function in tools.functions.values()])
    given = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    turns, history = messages_from_json(given, openai=True), [dict(each) for each in given]
    engine, run_id = _engine_of(model), secrets.token_hex() if run_id is None else run_id

    def append(message: Message) -> None:
        turns.append(message)
        history.append(message.to_json())

    try:
        for _ in range(max_rounds):
            try:
                prompt = engine.prompt(turns, definitions, thinking)
                reply = _whole_reply(engine, prompt, sampling, max_tokens, deadline)
            except ToolLoopError:
                raise
            except AiliaError as error:
                reason: Reason = "context" if isinstance(error, ContextFullError) else "error"
                raise ToolLoopError(str(error), reason) from error
            calls = _identified(reply.tool_calls, turns, run_id)
            append(replace(reply, tool_calls=calls))
            if not calls:
                return history
            for call in calls:
                append(Message("tool", (tools.result(call),), tool_call_id=call.id))
        raise ToolLoopError(
            f"the model was still calling tools after {max_rounds} rounds", "rounds"
        )
    except ToolLoopError as error:
        error.history = history
        raise


def _by_name(functions: Iterable[Function] | Mapping[str, Function]) -> dict[str, ToolFunction]:
    if isinstance(functions, Mapping):
        return {name: ToolFunction(name, function) for name, function in functions.items()}
    named: dict[str, ToolFunction] = {}
    for function in functions:
        name = getattr(function, "__name__", "")
        if not name.isidentifier() or name in named:
            raise InvalidInputError(
                f"{function!r:.80} has no name of its own; pass a dict of names and functions"
            )
        named[name] = ToolFunction(name, function)
    return named


def _engine_of(model: Engine | AiliaLLM) -> Engine:
    if isinstance(model, Engine):
        return model
    engine = model.engine
    for abandoned in (*engine.running, *engine.waiting):  # as any new prompt does in that class
        engine.cancel(abandoned)
    return engine


def _whole_reply(
    engine: Engine,
    prompt: Prompt,
    sampling: Sampling | None,
    max_tokens: int | None,
    deadline: float,
) -> Message:
    """Only a reply that the model itself ended is read, so no unfinished call can run."""
    reply = engine.reply(prompt, sampling, max_tokens=max_tokens)
    try:
        while reply.finish is None:  # a step at a time, so that a long prefill can time out
            if time.monotonic() > deadline:
                raise ToolLoopError("the time limit passed before the model answered", "time")
            engine.step()
            reply.poll()
    finally:
        reply.cancel()
    reply.raise_if_context_full()
    if reply.finish == "length":
        raise ToolLoopError(f"a reply reached the limit of {max_tokens} tokens", "length")
    if reply.finish != "stop":
        raise ToolLoopError("the reply was cancelled")
    return reply.checked_message()


def _identified(
    calls: Sequence[ToolCall], turns: Sequence[Message], run_id: str
) -> tuple[ToolCall, ...]:
    """An id depends on the run, the call, and how often the history already has that call."""
    taken = {call.id for turn in turns for call in turn.tool_calls}
    identified = []
    for call in calls:
        for repeat in itertools.count():
            key = json.dumps(
                [run_id, call.name, json.loads(call.arguments), repeat], sort_keys=True
            )
            if (id := f"call_{hashlib.sha256(key.encode()).hexdigest()[:24]}") not in taken:
                break
        taken.add(id)
        identified.append(replace(call, id=id))
    return tuple(identified)


@dataclass(frozen=True)
class _Tools:
    functions: Mapping[str, ToolFunction]
    approve: Callable[[ToolRequest], Any] | None
    deadline: float
    call_timeout: float | None
    max_result_length: int

    def result(self, call: ToolCall) -> str:
        """What the model is told: the function's value, or why there is none."""
        try:
            text = self._dispatch(call)
        except Exception as error:
            kind = "" if isinstance(error, AiliaError) else f"{type(error).__name__}: "
            text = f"Error: {kind}{error}"
        if len(text) > self.max_result_length:
            mark = f" [cut short; {len(text):,} characters in all]"
            text = text[: max(0, self.max_result_length - len(mark))] + mark
        return text[: self.max_result_length].encode(errors="replace").decode()

    def _dispatch(self, call: ToolCall) -> str:
        if (tool := self.functions.get(call.name)) is None:
            raise InvalidInputError(f"there is no function {call.name}")
        request = ToolRequest(call.id, call.name, tool.arguments(call.arguments, call.id))
        self._check_time()
        if self.approve is not None and not _awaited(self.approve(request)):
            raise AiliaError("the call was not approved, and did not run")
        self._check_time()
        value = _within(self.call_timeout, lambda: _awaited(tool.function(**request.arguments)))
        if isinstance(value, str):
            return value
        return to_json(value, fallback=str, bytes_mode="base64").decode()

    def _check_time(self) -> None:
        if time.monotonic() > self.deadline:
            raise AiliaError("time ran out, and the call did not run")


def _awaited(value: Any) -> Any:
    return asyncio.run(value) if inspect.iscoroutine(value) else value


def _within(seconds: float | None, action: Callable[[], Any]) -> Any:
    """Python cannot stop a function, so a late one is left behind on a daemon thread."""
    if seconds is None:
        return action()
    outcome: Future[Any] = Future()

    def work() -> None:
        try:
            outcome.set_result(action())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    if not wait([outcome], seconds).done:
        raise AiliaError(f"no result after {seconds:g} s; the call may still take effect")
    return outcome.result()
