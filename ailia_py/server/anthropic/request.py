"""Anthropic's request as a chat request."""

import re
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import ConfigDict, Field

from ailia_py.chat.history import MAX_MESSAGES
from ailia_py.chat.json_input import field, well_formed
from ailia_py.errors import InvalidInputError

from ..errors import ApiError, blaming
from ..job import Job
from ..requests import Object
from ..service import Service
from ..translation import Translation, entries, file_part, text_part
from ..writer import Answer, Json
from .writer import MessageWriter

__all__ = ["MESSAGES_URL", "MessagesRequest", "count_message_tokens", "create_message"]

MESSAGES_URL = "/v1/messages"

# Claude Code's first system line. It can change with each request, so no prefix would be reused.
_ATTRIBUTION = re.compile(r"\Ax-anthropic-billing-header:.*\s*")
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class Turn(Object):
    model_config = ConfigDict(extra="allow")

    role: Literal["user", "assistant", "system"]
    content: Any = Field(description="A string, or an array of blocks.")


class ToolChoice(Object):
    type: Literal["auto", "any", "none", "tool"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Object):
    type: str = Field(description="enabled, adaptive or disabled.")
    budget_tokens: int | None = None


class OutputConfig(Object):
    model_config = ConfigDict(extra="allow")

    effort: str | None = None
    format: dict[str, Any] | None = None


class MessagesRequest(Object):
    model_config = ConfigDict(
        extra="allow",
        json_schema_extra={
            "examples": [{"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 32}]
        },
    )

    model: str = Field("", description="A name from /v1/models; any, without adapters.")
    messages: list[Turn] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: Any = Field(None, description="A string, or an array of text blocks.")
    max_tokens: int | None = None
    stop_sequences: list[Any] | None = None
    stream: bool = False
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    tools: list[Any] = Field([])
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: dict[str, Any] | None = Field(None, description="As `output_config.format`.")
    cache_control: Any = Field(None, description="Every prefix is cached anyway.")
    thread: dict[str, Any] | None = Field(None, description="None is kept, so none is continued.")
    compaction: None = None  # declared to be refused: it asks for a summary in place of an answer


def create_message(service: Service, body: Any) -> Job:
    """The job for the parsed JSON `body`."""
    request = MessagesRequest.model_validate(well_formed(body))
    chat = _translated(request)
    job = chat.job(service)
    job.shape = MessageWriter(service.served_as(request.model), chat.places)
    if request.max_tokens == 0:  # fills the cache, and says nothing
        job.max_tokens = 0
    return job


def count_message_tokens(service: Service, body: Any) -> Answer:
    """The length of the prompt that `body` would get, even beyond the context."""
    count, ignored = _translated(MessagesRequest.model_validate(well_formed(body))).count_tokens(
        service
    )
    return Answer({"input_tokens": count}, ignored)


def _translated(request: MessagesRequest) -> Translation:
    chat = Translation(request)
    if request.thread and request.thread.get("type") != "create":
        # Only the last turn has come. On this code, the SDK sends the whole conversation.
        message = "thread was not found: this server keeps none; send all the messages"
        raise ApiError(message, "thread", status=404, code="thread_not_found")
    chat.skipped += ["thread"] if request.thread else []
    with blaming("system"):
        for block, where in _blocks(request.system, "system"):
            if text := _ATTRIBUTION.sub("", field(block, "text", str, where)):
                chat.continue_turn("system", "system")
                chat.add_part(text_part(text), where)
    with blaming("messages"):
        for index, turn in enumerate(request.messages):
            _add_turn(chat, turn, f"messages[{index}]")
    if (last := chat.messages[-1])["role"] == "assistant" and "tool_calls" not in last:
        chat.set("continue_final_message", True, "messages")
    with blaming("tools"):
        for tool, where in entries(request.tools, "tools"):
            if tool.get("type") in (None, "custom", "function"):
                chat.add_tool(tool, where, "input_schema")
            else:  # Anthropic's own, which come with no schema
                chat.skipped.append(where)
    choice = request.tool_choice
    named = {"type": "function", "function": {"name": choice.name}}
    chat.set("tool_choice", _CHOICES.get(choice.type, named), "tool_choice")
    chat.places["tool_choice.function"] = "tool_choice"
    chat.set("parallel_tool_calls", not choice.disable_parallel_tool_use, "tool_choice")
    chat.set("max_tokens", request.max_tokens or None, "max_tokens")
    chat.set("stop", request.stop_sequences, "stop_sequences")
    _set_output(chat, request)
    return chat


def _set_output(chat: Translation, request: MessagesRequest) -> None:
    config, thinking = request.output_config, request.thinking
    chat.skipped += [f"output_config.{name}" for name in config.model_extra or ()]
    for answer, where in (
        (request.output_format, "output_format"),
        (config.format, "output_config.format"),
    ):
        chat.set("response_format", answer and answer | {"strict": True}, where)
    if thinking and thinking.type != "disabled":
        where = "output_config.effort" if config.effort else "thinking"
        chat.set("reasoning_effort", config.effort or "medium", where)
        chat.set("thinking_budget", thinking.budget_tokens, "thinking.budget_tokens")
    else:
        chat.set("reasoning_effort", thinking and "none", "thinking")
        chat.skipped += ["output_config.effort"] if config.effort else []


def _add_turn(chat: Translation, turn: Turn, owner: str) -> None:
    chat.check_message(turn.model_extra or {}, owner)
    blocks = list(_blocks(turn.content, f"{owner}.content"))
    for block, where in blocks or _blocks("", f"{owner}.content"):
        kind = field(block, "type", str, where)
        if kind == "tool_result":
            chat.add_message("tool", where, tool_call_id=field(block, "tool_use_id", str, where))
            if block.get("is_error"):  # no template has a place for the flag
                chat.add_part(text_part("Error:"), where)
            for inner, place in _blocks(block.get("content"), f"{where}.content"):
                _add_content(chat, inner, place)
            continue
        chat.continue_turn(turn.role, owner)
        if kind == "tool_use" and turn.role == "assistant":
            call_id, name = (field(block, key, str, where) for key in ("id", "name"))
            chat.add_call(call_id, name, block.get("input") or {}, where)
        elif kind == "thinking" and turn.role == "assistant":
            chat.add_thought(field(block, "thinking", str, where))
        elif kind == "redacted_thinking" or kind.endswith(("_tool_use", "_tool_result")):
            chat.skipped.append(where)  # left by Anthropic's servers
        else:
            _add_content(chat, block, where)


def _add_content(chat: Translation, block: Json, where: str) -> None:
    match field(block, "type", str, where):
        case "text":
            chat.add_part(text_part(field(block, "text", str, where)), where)
        case "tool_reference":
            chat.add_part(text_part(field(block, "tool_name", str, where)), where)
        case "image":
            source = field(block, "source", dict, where)
            key, header = ("url", "") if source.get("type") == "url" else ("data", "data:;base64,")
            url = header + field(source, key, str, f"{where}.source")
            chat.add_image(url, None, where, f"source.{key}")
        case "document":
            _add_document(chat, block, field(block, "source", dict, where), where)
        case "search_result":
            inner = {"type": "content", "content": block.get("content")}
            _add_document(chat, block | {"context": block.get("source")}, inner, where)
        case kind:
            raise InvalidInputError(f"{where}.type is {kind!r}, which cannot be read here")


def _add_document(chat: Translation, block: Json, source: Json, owner: str) -> None:
    for key in ("title", "context"):
        chat.add_part(text_part(field(block, key, str, owner, required=False) or ""), owner)
    where = f"{owner}.source"
    match source.get("type"):
        case "text":
            chat.add_part(text_part(field(source, "data", str, where)), owner)
        case "base64":
            chat.add_part(file_part(source, "data", "", where), owner)
        case "content":
            for inner, place in _blocks(source.get("content"), f"{where}.content"):
                _add_content(chat, inner, place)
        case _:
            raise InvalidInputError(f"{where} must hold the document itself; nothing is fetched")


def _blocks(content: Any, where: str) -> Iterator[tuple[Json, str]]:
    if isinstance(content, str):
        return iter([(text_part(content), where)])
    return entries(content, where)
