"""A Responses request as a chat request."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from pydantic import ConfigDict, Field

from ailia_py.chat.history import MAX_MESSAGES
from ailia_py.chat.json_input import field, well_formed
from ailia_py.errors import InvalidInputError

from ..errors import ApiError, blaming
from ..job import Job
from ..requests import Object
from ..service import Service
from ..translation import Translation, entries, file_part, text_part
from ..writer import EVENT_STREAM, Answer, Json, encode
from .store import ResponseStore
from .tools import Toolbox, function_name
from .writer import ResponseWriter

__all__ = ["RESPONSES_URL", "ResponsesRequest", "count_input_tokens", "create_response"]

RESPONSES_URL = "/v1/responses"

_LOGPROBS = "message.output_text.logprobs"
_CONTENT_KEYS = {"content", "text", "image_url", "file_data"}
# Items that cannot be skipped, as the answer would be to another question.
_UNREADABLE = {
    "compaction": "only OpenAI can read it; send the messages that it stands for",
    "compaction_trigger": "no history is compacted here; ask the model for a summary",
    "configuration_update": "set reasoning, text and tools in the request itself",
}
_ECHOED = {
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "previous_response_id",
    "reasoning",
    "store",
    "text",
    "tool_choice",
    "top_logprobs",
}


class ReasoningOptions(Object):
    model_config = ConfigDict(extra="allow")

    effort: str | None = None
    summary: str | None = Field(default=None, description="With any, thoughts come as the summary.")


class TextOptions(Object):
    model_config = ConfigDict(extra="allow")

    format: dict[str, Any] = Field(default={"type": "text"})
    verbosity: str | None = None


class ResponsesRequest(Object):
    model_config = ConfigDict(
        extra="allow", json_schema_extra={"examples": [{"input": "Hello", "max_output_tokens": 32}]}
    )

    model: str = Field("", description="A name from /v1/models; any, without adapters.")
    input: Any = Field(None, description="A string, or an array of items.")
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    stream: bool = False
    max_output_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_logprobs: int = 0
    include: list[str] = Field([], fail_fast=True, description=f"Only {_LOGPROBS} adds anything.")
    tools: list[Any] = Field([])
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions = ReasoningOptions()
    text: TextOptions = TextOptions()
    metadata: dict[str, Any] = Field({})
    background: bool = Field(False, description="Ignored: the response comes when it is done.")
    truncation: str = Field("disabled", description="Ignored: no turn is dropped.")
    max_tool_calls: Any = Field(None, description="Counts only hosted tools.")

    # Declared to be refused: they stand for text that only OpenAI has.
    conversation: None = None
    prompt: None = None


def create_response(service: Service, store: ResponseStore, body: Any) -> Job | Answer:
    """The job for the parsed JSON `body`, which may refer to `store`, and may be kept there."""
    request = ResponsesRequest.model_validate(well_formed(body))
    chat, toolbox, items = _translated(request, store)
    echo = request.model_dump(include=_ECHOED) | {"tools": toolbox.offered}
    echo["model"] = service.served_as(request.model)
    keep = partial(store.add, input_items=list(map(encode, items))) if request.store else None
    writer = ResponseWriter(service, chat.places, echo, toolbox.callees, keep)
    try:
        job = chat.job(service)
    except ApiError as error:
        if request.stream and error.code == "context_length_exceeded":  # Codex looks only there
            return Answer(writer.frame(writer.error_events(error)), media_type=EVENT_STREAM)
        raise
    job.shape = writer
    return job


def count_input_tokens(service: Service, store: ResponseStore, body: Any) -> Answer:
    """The length of the prompt that `body` would get, even beyond the context."""
    chat, _, _ = _translated(ResponsesRequest.model_validate(well_formed(body)), store)
    count, ignored = chat.count_tokens(service)
    return Answer({"object": "response.input_tokens", "input_tokens": count}, ignored)


def _translated(
    request: ResponsesRequest, store: ResponseStore
) -> tuple[Translation, Toolbox, list[Json]]:
    if (request.model_extra or {}).get("messages"):
        raise ApiError(
            "messages is not supported; use input", "messages", code="unsupported_parameter"
        )
    chat = Translation(request)
    chat.places["messages"] = "input"
    toolbox, items = Toolbox(chat), []
    with blaming("tools"):
        toolbox.add(request.tools, "tools")
    if request.instructions:
        chat.add_message("system", "instructions", content=[text_part(request.instructions)])
    with blaming("input"):
        for item, where in _items(request, store):
            items.append(item)
            if item.get("type") == "additional_tools":
                toolbox.add(item.get("tools"), f"{where}.tools")
            else:
                _add_item(chat, item, where)
    with blaming("tool_choice"):
        chat.set("tool_choice", toolbox.choice(request.tool_choice), "tool_choice")
    chat.places["tool_choice.function"] = chat.places["tool_choice.allowed_tools"] = "tool_choice"
    chat.set("parallel_tool_calls", request.parallel_tool_calls, "parallel_tool_calls")
    _set_output(chat, request)
    return chat, toolbox, items


def _set_output(chat: Translation, request: ResponsesRequest) -> None:
    text, reasoning = request.text, request.reasoning
    if "format" in text.model_fields_set:
        chat.set("response_format", text.format, "text.format")
    chat.set("verbosity", text.verbosity, "text.verbosity")
    chat.set("reasoning_effort", reasoning.effort, "reasoning.effort")
    chat.set("max_tokens", request.max_output_tokens, "max_output_tokens")
    if _LOGPROBS in request.include or request.top_logprobs:
        chat.set("logprobs", True, "include")
        chat.set("top_logprobs", request.top_logprobs, "top_logprobs")
    chat.skipped += [f"text.{name}" for name in text.model_extra or ()]
    chat.skipped += [f"reasoning.{name}" for name in reasoning.model_extra or ()]
    chat.skipped += ["background"] if request.background else []
    chat.skipped += ["truncation"] if request.truncation != "disabled" else []


def _items(request: ResponsesRequest, store: ResponseStore) -> Iterator[tuple[Json, str]]:
    """The whole conversation, with references looked up."""
    if request.previous_response_id:
        for item in store.conversation(request.previous_response_id):
            yield item, "previous_response_id"
    elif request.input in (None, []):
        raise ApiError("input is missing or empty", "input", code="missing_required_parameter")
    if isinstance(request.input, str):
        yield {"role": "user", "content": request.input}, "input"
        return
    if isinstance(request.input, list) and len(request.input) > MAX_MESSAGES:
        raise InvalidInputError(f"input has more than {MAX_MESSAGES:,} items")
    for item, where in entries(request.input, "input"):
        if item.get("type") == "item_reference" or item.keys() - {"type"} == {"id"}:
            item = store.item(field(item, "id", str, where), f"{where}.id")
        yield item, where


def _add_item(chat: Translation, item: Json, where: str) -> None:
    """One assistant turn is a run of items: thoughts, messages and calls, in any order."""
    match field(item, "type", str, where, required=False) or "message":
        case "message":
            role = field(item, "role", str, where)
            chat.check_message(item, where)
            (chat.continue_turn if role == "assistant" else chat.add_message)(role, where)
            _add_content(chat, item, "content", where)
        case "reasoning":
            chat.continue_turn("assistant", where)
            key = "content" if item.get("content") else "summary"
            for part, place in entries(item.get(key), f"{where}.{key}"):
                chat.add_thought(field(part, "text", str, place))
        case "function_call" | "custom_tool_call" as kind:
            chat.continue_turn("assistant", where)
            free_text = {"input": item.get("input")}
            arguments = item.get("arguments") or "" if kind == "function_call" else free_text
            call_id = field(item, "call_id", str, where)
            chat.add_call(call_id, function_name(item, where), arguments, where)
        case "function_call_output" | "custom_tool_call_output":
            chat.add_message("tool", where, tool_call_id=field(item, "call_id", str, where))
            _add_content(chat, item, "output", where)
        case kind if kind in _UNREADABLE:
            raise InvalidInputError(f"{where}.type is {kind!r}: {_UNREADABLE[kind]}")
        case kind if item.keys() & _CONTENT_KEYS:
            raise InvalidInputError(f"{where}.type is {kind!r}; content belongs in a message")
        case _:  # the record of a hosted tool
            chat.skipped.append(where)


def _add_content(chat: Translation, item: Json, key: str, owner: str) -> None:
    if key not in item:
        raise InvalidInputError(f"{owner}.{key} is missing")
    if isinstance(item[key], str):
        chat.add_part(text_part(item[key]), f"{owner}.{key}")
        return
    for part, where in entries(item[key], f"{owner}.{key}"):
        if part.get("file_id") or part.get("file_url"):
            raise InvalidInputError(f"{where} must hold the file itself; nothing is fetched")
        match field(part, "type", str, where):
            case "input_text" | "output_text":
                chat.add_part(text_part(field(part, "text", str, where)), where)
            case "input_image":
                url = field(part, "image_url", str, where)
                chat.add_image(url, part.get("detail"), where, "image_url")
            case "input_file":
                name = field(part, "filename", str, where, required=False) or ""
                chat.add_part(file_part(part, "file_data", name, where), where)
            case "input_audio" if "audio_url" in part:
                chat.add_audio(field(part, "audio_url", str, where), where, "audio_url")
            case "text" | "refusal" | "image_url" | "input_audio":  # as chat writes them
                chat.add_part(part, where)
            case kind:
                known = "input_text, input_image, input_file or input_audio"
                raise InvalidInputError(f"{where}.type is {kind!r}; use {known}")
