"""A chat in any of the layouts that data sets use, as messages and tools.

Each layout is first put into OpenAI's, which the server's reader then checks.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

from ailia_py.chat import Message, Tool, messages_from_json, parse_tools
from ailia_py.chat.json_input import field, kind_of, load_json, plain_json
from ailia_py.errors import AiliaError, InvalidInputError

from .chat_files import Entry
from .media_parts import MediaLists, with_media_parts

__all__ = ["Chat", "Turn", "has_media", "read_chat", "read_tools"]

_LISTS = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue")
_QUESTIONS = ("prompt", "instruction", "question", "query", "input")
_CONTEXTS = ("context", "input")  # Dolly's and Alpaca's text to work on
_ANSWERS = ("completion", "response", "output", "answer")
_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "function_response": "tool",
    "ipython": "tool",
}
_CONTENTS = ("content", "value", "text", "parts")
_WEIGHTS = ("weight", "train", "training")
_THOUGHTS = ("reasoning_content", "reasoning", "thinking")


@dataclass(frozen=True)
class Turn:
    message: Message
    where: str  # its place in the entry, for errors
    trained: bool


@dataclass(frozen=True)
class Chat:
    turns: list[Turn]
    tools: tuple[Tool, ...]
    thinking: bool | None
    template_kwargs: dict[str, Any]


def read_chat(value: Any, folder: Path) -> Chat:
    """`value` is a list of messages, or an object that holds them. Paths start from `folder`."""
    if isinstance(value, list | tuple):
        value = {"messages": value}
    if not isinstance(value, Mapping):
        raise InvalidInputError(f"a chat is an object or a list of messages, not {kind_of(value)}")
    entry = _without_nulls(value)
    given = [_openai_message(item, f"messages[{i}]") for i, item in enumerate(_messages_of(entry))]
    lists = MediaLists(entry)
    objects = with_media_parts([m for m, _ in given], lists, folder)
    # One list, so that errors count the messages as the file does.
    stand_ins = [{"role": "user"} if isinstance(m, Message) else m for m in objects]
    read = messages_from_json(stand_ins, openai=True)
    turns = [
        Turn(made if isinstance(made, Message) else message, f"messages[{i}]", trained)
        for i, ((made, trained), message) in enumerate(zip(given, read, strict=True))
    ]
    system = entry.get("system") or entry.get("system_prompt") or ""
    if not isinstance(system, str):
        raise InvalidInputError(f"system must be a string, not {kind_of(system)}")
    if system and not (turns[0].message.role == "system" and turns[0].message.text == system):
        [message] = messages_from_json([{"role": "system", "content": system}], openai=True)
        turns.insert(0, Turn(message, "system", trained=False))
    variables = field(entry, "chat_template_kwargs", Mapping, "the chat", required=False) or {}
    variables = _without_nulls(plain_json(variables, "chat_template_kwargs"))
    thinking = field(variables, "enable_thinking", bool, "chat_template_kwargs", required=False)
    tools = read_tools(entry.get("tools") or entry.get("functions"))
    return Chat(_paired(_joined(turns)), tools, thinking, variables)


def has_media(entry: Entry) -> bool:
    """Whether it needs a projector. What is wrong with it is told when it is labelled."""
    try:
        return any(turn.message.media for turn in read_chat(entry.value, entry.folder).turns)
    except AiliaError:
        return False


def read_tools(tools: Any) -> tuple[Tool, ...]:
    """OpenAI's tools, or their functions alone, also as JSON text."""
    if isinstance(tools, str) and tools.strip():
        tools = load_json(tools, "tools")
    if isinstance(tools, list | tuple):
        tools = [_wrapped(each) for each in tools]
    return parse_tools(tools)


def _without_nulls(value: Mapping[str, Any]) -> dict[str, Any]:
    """A table that was exported has every key in every row."""
    return {key: item for key, item in value.items() if item is not None}


def _wrapped(value: Any) -> Any:
    """A bare function, or a bare call to one, in OpenAI's envelope."""
    if isinstance(value, Tool):
        return {"type": "function", "function": value.definition}
    if not isinstance(value, Mapping) or value.get("name") is None or value.get("function"):
        return value
    inner = {key: item for key, item in value.items() if key not in ("id", "type")}
    return {"id": value.get("id"), "type": "function", "function": inner}


def _messages_of(entry: Mapping[str, Any]) -> list[Any]:
    if entry.get("label") is False:
        raise InvalidInputError("its `label` marks it as an answer to avoid, not one to learn")
    asked, answered = (next((k for k in keys if k in entry), "") for keys in (_QUESTIONS, _ANSWERS))
    if key := next((key for key in _LISTS if key in entry), None):
        messages = load_json(entry[key], key) if isinstance(entry[key], str) else entry[key]
        if not isinstance(messages, list | tuple):
            raise InvalidInputError(f"{key} must be an array, not {kind_of(messages)}")
        last = messages[-1] if messages and isinstance(messages[-1], Mapping) else {}
        if answered and last.get("role", last.get("from")) in ("user", "human"):
            return [*messages, *_answers(entry[answered], entry)]
        return list(messages)
    if asked and answered:
        return _exchange(entry, asked, answered)
    if "chosen" in entry:
        raise InvalidInputError("it is a preference pair; to learn `chosen`, name it `completion`")
    raise InvalidInputError(
        f"it has no `messages`, nor `prompt` and `completion`; its keys are {list(entry)!r:.200}"
    )


def _exchange(entry: Mapping[str, Any], asked: str, answered: str) -> list[Any]:
    """A question and its answer, as texts or as messages. Replies in a question aren't learned."""
    messages = []
    for pair in field(entry, "history", list, "the chat", required=False) or ():
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise InvalidInputError("history must hold pairs of a question and an answer")
        messages += [{"role": "user", "content": pair[0]}, *_answers(pair[1], {})]
    if isinstance(question := entry[asked], list | tuple):
        messages += [{**m, "weight": 0} if isinstance(m, Mapping) else m for m in question]
    else:
        keys = [asked, *(key for key in _CONTEXTS if key != asked and key in entry)]
        texts = [field(entry, key, str, "the chat") for key in keys]
        # One may be the other's instruction, or its rendering with the answer already in it.
        for key in _QUESTIONS:
            if isinstance(other := entry.get(key), str) and other.strip() and other not in texts:
                raise InvalidInputError(
                    f"it has both `{asked}` and `{key}`; join them, or rename the one that the "
                    "user does not say (a system prompt is `system`)"
                )
        messages.append({"role": "user", "content": "\n\n".join(filter(str.strip, texts))})
    return [*messages, *_answers(entry[answered], entry)]


def _answers(value: Any, beside: Mapping[str, Any]) -> Sequence[Any]:
    """An answer that is only a text has its thought `beside` it."""
    if isinstance(value, list | tuple):
        return value
    thoughts = {key: beside[key] for key in _THOUGHTS if isinstance(beside.get(key), str)}
    return [{"role": "assistant", "content": value, **thoughts}]


def _openai_message(item: Any, where: str) -> tuple[dict[str, Any] | Message, bool]:
    """And whether it is to be learned."""
    if isinstance(item, Message):
        return item, item.role == "assistant"
    if not isinstance(item, Mapping):
        raise InvalidInputError(f"{where} must be an object, not {kind_of(item)}")
    message = _without_nulls(item)
    said = field(message, "role" if "from" not in message else "from", str, where).lower()
    role = message["role"] = _ROLES.get(said, said)
    content = next((message[key] for key in _CONTENTS if key in message), None)
    if role != "assistant" and not item.keys() & _CONTENTS:
        raise InvalidInputError(f"{where}.content is missing")
    if said == "function_call":  # ShareGPT's call is its text
        calls = load_json(content, f"{where}.value") if isinstance(content, str) else content
        message["tool_calls"], content = calls if isinstance(calls, list) else [calls], ""
    elif role in ("tool", "function") and content is not None and not _is_content(content):
        content = json.dumps(plain_json(content, f"{where}.content"), ensure_ascii=False)
    elif type(content) in (int, float):  # an answer from a column of numbers
        content = str(content)
    message["content"] = content
    if isinstance(calls := message.get("tool_calls"), str):
        calls = load_json(calls.strip() or "[]", f"{where}.tool_calls")
    if isinstance(calls, list | tuple):
        message["tool_calls"] = [_wrapped(call) for call in calls]
    if thought := next((key for key in _THOUGHTS if message.get(key)), None):
        message["reasoning_content"] = field(message, thought, str, where)
    key = next((key for key in _WEIGHTS if key in message), "weight")
    if (weight := message.get(key, 1)) not in (0, 1):
        raise InvalidInputError(f"{where}.{key} must be 0 or 1, not {weight!r:.40}")
    return message, role == "assistant" and bool(weight)


def _is_content(value: Any) -> bool:
    """Text or parts, and not a result that is JSON itself."""
    kinds = ("text", "image", "image_url", "audio", "input_audio")
    return isinstance(value, str) or (
        isinstance(value, list | tuple)
        and bool(value)
        and all(isinstance(part, Mapping) and part.get("type") in kinds for part in value)
    )


def _joined(turns: list[Turn]) -> list[Turn]:
    """Some clients log a reply's text and each of its calls as messages of their own."""
    joined: list[Turn] = []
    for turn, following in zip_longest(turns, turns[1:]):
        earlier, later = joined[-1].message if joined else None, turn.message
        in_round = later.tool_calls or (following and following.message.role == "tool")
        if not (earlier and earlier.role == later.role == "assistant" and in_round):
            joined.append(turn)
            continue
        if joined[-1].trained != turn.trained:
            raise InvalidInputError(f"{turn.where} goes on from a reply that has another weight")
        gap = ["\n\n"] if earlier.text and later.text else []
        whole = Message(
            "assistant",
            (*earlier.parts, *gap, *later.parts),
            "\n\n".join(filter(None, [earlier.reasoning, later.reasoning])),
            earlier.tool_calls + later.tool_calls,
        )
        joined[-1] = replace(joined[-1], message=whole)
    return joined


def _paired(turns: Sequence[Turn]) -> list[Turn]:
    """Every call has an id of its own, and every result its call's. One without goes in order."""
    paired: list[Turn] = []
    waiting: list[tuple[str, str, str]] = []  # each unanswered call's given id, new id and name
    for turn in turns:
        message = turn.message
        if message.role == "assistant":
            if waiting and paired[-1].message.role != "user":  # who may have cut the call short
                raise InvalidInputError(
                    f"{turn.where} follows a call to {waiting[0][2]!r:.80} that has no result"
                )
            given = [call.id for call in message.tool_calls]
            ids = given if len(set(given) - {""}) == len(given) else None
            calls = tuple(
                replace(call, id=ids[i] if ids else f"call_{i}")
                for i, call in enumerate(message.tool_calls)
            )
            waiting = [(old, call.id, call.name) for old, call in zip(given, calls, strict=True)]
            message = replace(message, tool_calls=calls)
        elif message.role == "tool":
            wanted = message.tool_call_id
            fitting = [x for x in waiting if x[0] == wanted or not (wanted and x[0])]
            if not fitting:
                raise InvalidInputError(
                    f"{turn.where} is a tool's result, and answers no call of the reply before it"
                )
            call = next((x for x in fitting if x[2] == message.name), fitting[0])
            waiting.remove(call)
            message = replace(message, tool_call_id=call[1])
        paired.append(replace(turn, message=message))
    return paired
