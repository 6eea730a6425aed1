"""A job as Anthropic's message and its events."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from pydantic_core import from_json

from ailia_py.chat import CallStart, Content, Reasoning

from ..blocks import Block, BlockWriter
from ..choice import Scored
from ..errors import ApiError
from ..job import Job
from ..translation import Places
from ..writer import Json

__all__ = ["MessageWriter", "anthropic_card", "anthropic_error"]

_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}
_DELTAS: dict[type, tuple[str, str]] = {
    Content: ("text_delta", "text"),
    Reasoning: ("thinking_delta", "thinking"),
    CallStart: ("input_json_delta", "partial_json"),
}


def anthropic_error(error: ApiError) -> Json:
    kind = _ERRORS.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    details = {"details": {"error_code": error.code}} if error.code else {}
    return {"type": "error", "error": {"type": kind, "message": str(error), **details}}


def anthropic_card(card: Json) -> Json:
    """What Anthropic's clients read of a model whose entry in OpenAI's list is `card`."""
    return {
        "type": "model",
        "id": card["id"],
        "display_name": card["id"],
        "created_at": datetime.fromtimestamp(card["created"], UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": card["context_length"],
    }


class MessageWriter(BlockWriter):
    """The stream begins with the first token, when the cached part of the prompt is known."""

    def __init__(self, model: str, places: Places) -> None:
        super().__init__(places)
        self._head = {"id": f"msg_{self._key}", "type": "message", "role": "assistant"}
        self._head["model"] = model

    def error_events(self, error: ApiError) -> list[Json]:
        return [anthropic_error(error)]

    def keep_alive(self, job: Job) -> Iterator[Json]:
        yield from self._begin_once(job)
        yield {"type": "ping"}

    def _begin(self, job: Job) -> Iterator[Json]:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        usage = _input_usage(job) | {"output_tokens": 0}
        yield {"type": "message_start", "message": self._head | empty | {"usage": usage}}

    def _open(self, block: Block) -> Iterator[Json]:
        empty = self._content(block, signed=False)
        yield {"type": "content_block_start", "index": block.index, "content_block": empty}

    def _grow(self, block: Block, text: str, scored: Sequence[Scored]) -> Iterator[Json]:
        kind, key = _DELTAS[type(block.first)]
        yield _delta(block, {"type": kind, key: text})

    def _close(self, block: Block, complete: bool) -> Iterator[Json]:
        if isinstance(block.first, Reasoning):
            yield _delta(block, {"type": "signature_delta", "signature": self._key})
        yield {"type": "content_block_stop", "index": block.index}

    def _end(self, job: Job) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": _ending(job), "usage": _usage(job)}
        yield {"type": "message_stop"}

    def _whole(self, job: Job) -> Json:
        content = [self._content(block) for block in self._blocks]
        return self._head | {"content": content, **_ending(job), "usage": _usage(job)}

    def _content(self, block: Block, signed: bool = True) -> Json:
        match block.first:
            case CallStart(name=name):
                call_id, arguments = f"toolu_{self._key}{block.index}", _input(block.text)
                return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}
            case Reasoning():  # some clients drop a thought that has no signature; none is checked
                signature = self._key if signed else ""
                return {"type": "thinking", "thinking": block.text, "signature": signature}
        return {"type": "text", "text": block.text}


def _input(arguments: str) -> Json:
    """Of arguments that a limit cut off, the values that are whole, as in the SDK's fold."""
    try:
        value = from_json(arguments, allow_partial=True)
    except ValueError:  # none has come yet, or a script has written them wrongly
        return {}
    return value if isinstance(value, dict) else {}


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _ending(job: Job) -> Json:
    [choice] = job.choices
    if choice.stops.stopped:
        reason = "stop_sequence"
    elif choice.finish == "length":
        reason = "model_context_window_exceeded" if choice.filled_context else "max_tokens"
    else:
        reason = "tool_use" if choice.finish == "tool_calls" else "end_turn"
    return {"stop_reason": reason, "stop_sequence": choice.stops.matched}


def _input_usage(job: Job) -> Json:
    [choice] = job.choices
    cached = choice.usage.cached_tokens
    return {
        "input_tokens": len(choice.prompt.ids) - cached,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": cached,
    }


def _usage(job: Job) -> Json:
    [choice] = job.choices
    details = {"thinking_tokens": choice.reasoning_tokens}
    return _input_usage(job) | {"output_tokens": choice.tokens, "output_tokens_details": details}
