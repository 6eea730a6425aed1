"""A service that answers from a script. Requests, parsers and writers are the real ones."""

import json
import logging
import threading
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, cast

from ailia_py.chat import Message, Prompt, ReplyParser, Tool
from ailia_py.chat.formats.call_reader import CallReader, Reading
from ailia_py.chat.formats.gemma4 import Gemma4
from ailia_py.compat.runtime import Capabilities
from ailia_py.compat.scripting.calls import Question
from ailia_py.compat.scripting.harness import stamp_of
from ailia_py.compat.scripting.lines import ReplyLine, ScriptedCall
from ailia_py.compat.scripting.player import Playback, render, scripted_chat, take_line, vocabulary
from ailia_py.compat.scripting.script import DEFAULT_CONTEXT, Script
from ailia_py.compat.scripting.vocabulary import Piece, pieces_of
from ailia_py.compat.status import InjectedError, Status, status_of
from ailia_py.engine import Logprobs, Sampling
from ailia_py.errors import AiliaError, InvalidInputError, ScriptError

from .choice import Choice
from .errors import ApiError, api_error
from .job import Job
from .service import Service

if TYPE_CHECKING:
    from ailia_loaders.tokenizer import Tokenizer
    from ailia_py.engine import Engine

__all__ = ["ScriptedService"]

_LONGEST_SLEEP = 0.01  # so that one reply's delay holds up no new request
_ENDLESS_PAUSE = 0.001  # an endless reply must not outrun a client that is about to hang up

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _ScriptedPrompt(Prompt):
    question: Question | None = None
    playback: Playback | None = None


class ScriptedService(Service):
    """Answers from the script at `path`, which starts anew whenever it is saved.

    `n_ctx` serves unless the script sets `context_size`. `options` are those of `Service`.
    """

    def __init__(
        self, path: Path, name: str, parallel: int = 4, n_ctx: int = 0, **options: Any
    ) -> None:
        self._scripted = _ScriptedEngine(path, parallel, n_ctx)
        super().__init__(cast("Engine", self._scripted), name, **options)

    def job(self, url: str, body: Any) -> Job:
        """Each choice takes its line here, so that a failure's status precedes a stream."""
        field = None
        try:
            self._scripted.follow_file()
            job = super().job(url, body)
            field, model = job.prompt_field, str(job.request.model)
            if any(choice.echo_offsets for choice in job.choices):
                raise ApiError("a script cannot score a prompt", "echo")
            for choice in job.choices:
                self._scripted.answer(choice, model)
        except AiliaError as error:
            raise _refusal(error, field) from None
        return job


def _refusal(error: AiliaError, field: str | None = None) -> ApiError:
    if isinstance(error, ScriptError):  # not a 500, which clients would try again
        _log.error("ailia-py: %s", error)
        return ApiError(str(error), code="script_error")
    if not isinstance(error, InjectedError):
        return api_error(error, field)
    if error.status == Status.CONTEXT_FULL:
        return ApiError(str(error), field, code="context_length_exceeded")
    status = 400 if error.status == Status.INVALID_ARGUMENT else 500
    return ApiError(str(error), status=error.status if error.status > 0 else status)


class _ScriptedEngine:
    """As much of an `Engine` as the server uses."""

    cache_memory = cache_used = 0
    adapters = ()

    def __init__(self, path: Path, parallel: int, n_ctx: int) -> None:
        self.parallel, self.chat = parallel, scripted_chat()
        self.model = SimpleNamespace(tokenizer=vocabulary(), device=SimpleNamespace(type="cpu"))
        self.running: list[_ScriptedGeneration] = []
        self._path, self._n_ctx, self._lock = path, n_ctx, threading.Lock()
        self._read(stamp_of(path))

    def follow_file(self) -> None:
        with self._lock:
            if (stamp := stamp_of(self._path)) not in (None, self._stamp):
                self._read(stamp)

    def _read(self, stamp: object) -> None:
        self._script, self._stamp = Script(str(self._path)).read(self._path), stamp
        for line in self._script.call_lines:
            _log.warning("ailia-py: %s is left out: a server makes no %s", line.where, line.name)

    @property
    def n_ctx(self) -> int:
        return self._script.settings.get("context_size") or self._n_ctx or DEFAULT_CONTEXT

    @property
    def longest_prompt(self) -> int:
        return self.n_ctx - 1

    @property
    def projector(self) -> SimpleNamespace:
        setting = self._script.setting
        return SimpleNamespace(has_vision=setting("vision"), has_audio=setting("audio"))

    def prompt(
        self, messages: Sequence[Message], tools: Sequence[Tool], thinking: bool, **options: Any
    ) -> Prompt:
        question, projector = Question(messages, tools, thinking), self.projector
        capabilities = Capabilities(projector.has_vision, projector.has_audio)
        # Not `continued`: no grammar is to be led through the text, as none holds a script.
        prompt = replace(render(question, capabilities, **options), continued="")
        return _ScriptedPrompt(**vars(prompt), question=replace(question, tools=prompt.tools))

    def check(self, prompt: Prompt, sampling: Sampling) -> None:
        """Any `logit_bias` passes: its ids are those of the model that the client is meant for."""

    def answer(self, choice: Choice, model: str) -> None:
        """Give the prompt of `choice` the play of the line that answers it."""
        prompt = choice.prompt
        question = getattr(prompt, "question", None)
        question = question or Question([Message("user", (vocabulary().decode(prompt.ids),))])
        script = self._script
        line = take_line(script, replace(question, model=model), len(prompt.ids), self.n_ctx)
        pieces = _respelled(line)
        if line.calls and isinstance(line.calls[-1].arguments, str):
            tokenizer = cast("Tokenizer", vocabulary())
            choice.parser = ReplyParser(
                tokenizer, _LastCallAsWritten(line.calls, tokenizer), prompt
            )
            pieces = [*(line.pieces or ()), Piece.raw(Gemma4.call[1].encode())]
        changes: dict[str, Any] = {"playback": Playback(script, line, pieces)}
        if line.prompt_tokens:
            changes["ids"] = range(line.prompt_tokens)  # from here on, they are only counted
        choice.prompt = _ScriptedPrompt(**vars(prompt) | changes)

    def submit(
        self,
        prompt: _ScriptedPrompt,
        sampling: Sampling,
        *,
        max_tokens: int | None,
        top_logprobs: int | None,
        **_: Any,
    ) -> "_ScriptedGeneration":
        self.running.append(_ScriptedGeneration(prompt, self.n_ctx, max_tokens, top_logprobs))
        return self.running[-1]

    def step(self) -> None:
        now = time.monotonic()
        due = [each for each in self.running if each.due <= now]
        for generation in due:
            generation.advance()
        self.running = [each for each in self.running if each.finish is None]
        if not due:
            time.sleep(min([_LONGEST_SLEEP, *(each.due - now for each in self.running)]))

    def cancel(self, generation: "_ScriptedGeneration") -> None:
        generation.end("cancelled")
        self.running = [each for each in self.running if each is not generation]

    def warm_up(self) -> None:
        """There is nothing to compile."""

    def frozen(self) -> AbstractContextManager[None]:
        return nullcontext()


class _ScriptedGeneration:
    """As much of a `Generation` as a `Choice` reads. Each token is certain."""

    cached_tokens, unscored, stop_logprobs = 0, range(0), None

    def __init__(
        self, prompt: _ScriptedPrompt, n_ctx: int, max_tokens: int | None, top_logprobs: int | None
    ) -> None:
        assert prompt.playback is not None
        self.prompt, self._playback = prompt, prompt.playback
        self.tokens: list[int] = []
        self.logprobs: list[Logprobs] = []
        self.finish: str | None = None
        self.error: ApiError | None = None
        self.due = time.monotonic() + self._playback.pause
        self._room, self._max_tokens, self._top = n_ctx - len(prompt.ids), max_tokens, top_logprobs
        if max_tokens == 0:
            self.end("length")

    def advance(self) -> None:
        try:
            if (token := None if self.finish else self._playback.next_token()) is None:
                self.end("stop")
            else:
                self._add(token)
        except AiliaError as error:
            if status_of(error) == Status.CONTEXT_FULL:
                self.end("context")
            else:
                self.end("error", _refusal(error))

    def _add(self, token: int) -> None:
        if self._top is not None:
            self.logprobs.append(Logprobs(0.0, [(token, 0.0)][: self._top]))
        self.tokens.append(token)
        pause = self._playback.pause or _ENDLESS_PAUSE * self._playback.line.endless
        self.due = time.monotonic() + pause
        if len(self.tokens) in (self._max_tokens, self._room):
            self.end("length" if len(self.tokens) == self._max_tokens else "context")

    def end(self, finish: str, error: ApiError | None = None) -> None:
        if self.finish is None:
            self.error, self.finish = error, finish
            self._playback.close()


class _LastCallAsWritten(Gemma4):
    """Gemma 4's own reader mends what it can, and the client would never meet the fault."""

    def __init__(self, calls: Sequence[ScriptedCall], tokenizer: "Tokenizer") -> None:
        super().__init__("", tokenizer)
        self._calls = calls

    def read_calls(self, reader: CallReader, tools: Sequence[Tool]) -> Reading[None]:
        name, arguments = self._calls[reader.count % len(self._calls)]  # an endless reply repeats
        if not isinstance(arguments, str):
            yield from super().read_calls(reader, tools)
            return
        yield from reader.expect(f"call:{name}")
        reader.start_call(name)
        while (item := (yield from reader.take())) != self.call[1]:
            reader.write(item)


def _respelled(line: ReplyLine) -> list[Piece] | None:
    """A recorded reply's thought and calls, from its own model's syntax into the script's."""
    reply = line.recording and line.recording.responses.get(len(line.pieces or ()))
    if not isinstance(reply, Message) or not (reply.reasoning or reply.tool_calls):
        return None
    try:
        calls = [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]
    except ValueError as error:
        raise InvalidInputError(f"{line.where}: a call's arguments are not JSON: {error}") from None
    return pieces_of(reply.reasoning or None, reply.text, calls)
