"""Deltas in OpenAI's shapes: a chunk for each, or a whole response folded from all of them."""

from __future__ import annotations

import secrets
import time
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from ailia_loaders.tokenizer import Tokenizer
from ailia_py.chat import CallStart, Content, Reasoning, fold
from ailia_py.engine.reply import Scored

from .choice import Delta
from .echo import UNSCORED
from .writer import Json, Writer

if TYPE_CHECKING:
    from .job import Job

__all__ = ["ChatShape", "Json", "Shape", "TextShape", "token_logprobs"]

_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class Shape(Writer):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, model: str, tokenizer: Tokenizer, logprobs: bool) -> None:
        self._key = secrets.token_hex(12)
        self._head = {"id": self.id_prefix + self._key, "created": int(time.time()), "model": model}
        self._tokenizer, self._wants_logprobs = tokenizer, logprobs

    def response(self, job: Job) -> Json:
        return self.whole(job.deltas) | {"usage": job.usage()}

    def events(self, job: Job, deltas: Sequence[Delta]) -> Iterable[Json]:
        usage = {"usage": None} if job.request.stream_options.include_usage else {}
        return [self.chunk(delta) | usage for delta in deltas]

    def last_events(self, job: Job) -> Iterable[Json | str]:
        if job.request.stream_options.include_usage:
            yield self.chunk(None) | {"usage": job.usage()}
        yield "[DONE]"

    def keep_alive(self, job: Job) -> Iterable[Json]:
        """An empty chunk, since hand-written readers take every line for data."""
        unfinished = [choice.index for choice in job.choices if not choice.finish]
        return self.events(job, [Delta(index, [Content("")]) for index in unfinished[:1]])

    def chunk(self, delta: Delta | None) -> Json:
        """With no delta, the chunk that carries the usage."""
        choices = [] if delta is None else [self._choice(delta, whole=False)]
        return self._head | {"object": self.chunk_object, "choices": choices}

    def whole(self, deltas: Sequence[Delta]) -> Json:
        """The response that all of a job's `deltas` add up to, without its usage."""
        streams: dict[int, list[Delta]] = {}
        for delta in deltas:
            streams.setdefault(delta.choice, []).append(delta)
        choices = []
        for index, stream in sorted(streams.items()):
            events = [event for delta in stream for event in delta.events]
            scored = [entry for delta in stream for entry in delta.scored]
            joined = Delta(index, events, scored, stream[-1].finish)
            choices.append(self._choice(joined, whole=True))
        return self._head | {"object": self.whole_object, "choices": choices}

    def _choice(self, delta: Delta, whole: bool) -> Json:
        shown = delta.scored or (whole and self._wants_logprobs)
        return {
            "index": delta.choice,
            **self._said(delta, whole),
            "logprobs": self._logprobs(delta.scored) if shown else None,
            "finish_reason": delta.finish,
        }

    @abstractmethod
    def _said(self, delta: Delta, whole: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, scored: Sequence[Scored]) -> Json: ...


class ChatShape(Shape):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def _said(self, delta: Delta, whole: bool) -> Json:
        return {"message": self._message(delta)} if whole else {"delta": self._change(delta)}

    def _message(self, delta: Delta) -> Json:
        message: Json = {**fold(delta.events).to_json(), "refusal": None}
        for index, call in enumerate(message.get("tool_calls", ())):
            call["id"] = self._call_id(delta.choice, index)
            message["content"] = message["content"] or None
        return message

    def _change(self, delta: Delta) -> Json:
        if not delta.events:
            return {} if delta.finish else {"role": "assistant", "content": ""}
        [event] = delta.events
        if isinstance(event, Content):
            return {"content": event.text}
        if isinstance(event, Reasoning):
            return {"reasoning_content": event.text}
        call: Json = {"index": event.index}
        if isinstance(event, CallStart):
            call |= {"id": self._call_id(delta.choice, event.index), "type": "function"}
            call["function"] = {"name": event.name, "arguments": ""}
        else:
            call["function"] = {"arguments": event.text}
        return {"tool_calls": [call]}

    def _call_id(self, choice: int, index: int) -> str:
        return f"call_{self._key}{choice:02x}{index}"

    def _logprobs(self, scored: Sequence[Scored]) -> Json:
        return {"content": token_logprobs(self._tokenizer, scored), "refusal": None}


class TextShape(Shape):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def _said(self, delta: Delta, whole: bool) -> Json:
        return {"text": fold(delta.events).text}

    def _logprobs(self, scored: Sequence[Scored]) -> Json:
        chosen = [self._entry(token, logprobs.chosen) for token, logprobs, _ in scored]
        return {
            "tokens": [text for text, _ in chosen],
            "token_logprobs": [
                None if entry.logprobs is UNSCORED else logprob
                for entry, (_, logprob) in zip(scored, chosen, strict=True)
            ],
            "top_logprobs": [
                None
                if entry.logprobs is UNSCORED
                else dict([*(self._entry(*other) for other in entry.logprobs.top), own])
                for entry, own in zip(scored, chosen, strict=True)
            ],
            "text_offset": [entry.offset for entry in scored],
        }

    def _entry(self, token: int, logprob: float) -> tuple[str, float]:
        entry = _spelled(self._tokenizer, token, logprob)
        return entry["token"], entry["logprob"]


def token_logprobs(tokenizer: Tokenizer, scored: Sequence[Scored]) -> list[Json]:
    """As chat and Responses list them."""
    return [
        _spelled(tokenizer, token, logprobs.chosen)
        | {"top_logprobs": [_spelled(tokenizer, *other) for other in logprobs.top]}
        for token, logprobs, _ in scored
    ]


def _spelled(tokenizer: Tokenizer, token: int, logprob: float) -> Json:
    """Part of a character is written as escapes, so that different tokens stay different."""
    data = tokenizer.token_bytes(token, special=True)
    text = data.decode(errors="backslashreplace")
    return {"token": text, "bytes": list(data), "logprob": max(logprob, _IMPOSSIBLE)}
