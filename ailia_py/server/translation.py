"""Another protocol's request on its way to being a chat request."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ailia_loaders.text_file import decode_text
from ailia_py.chat.json_input import field, kind_of
from ailia_py.chat.openai_parts import from_base64
from ailia_py.chat.tools import SCHEMA_KEYS
from ailia_py.errors import InvalidInputError

from .errors import ApiError, api_error
from .job import Job
from .requests import ChatMessage, Object
from .service import CHAT_URL, Service
from .writer import Json

__all__ = ["Places", "Translation", "entries", "file_part", "text_part"]

_STEP = re.compile(r"\w+|\[\d+\]")
_PATH = re.compile(r"^\w+(\[\d+\]|\.\w+)*|(?<=; use )\w+$")  # at fault, or advised in its place
_SAME_NAME = {"model", "stream", "temperature", "top_k", "top_p"}
_BESIDE_CONTENT = [name for name in ChatMessage.model_fields if name not in ("role", "content")]
_BRINGS_INPUT = {"audio", "function_call", "images", "media_data", "tool_calls"}


class Places(dict[str, str]):
    """From a field's path in the chat request to its path in what the client sent."""

    def renamed(self, path: str) -> str:
        for end in reversed([step.end() for step in _STEP.finditer(path)]):
            if path[:end] in self:
                return self[path[:end]] + path[end:]
        return path

    def reworded(self, error: ApiError) -> ApiError:
        message = _PATH.sub(lambda path: self.renamed(path[0]), str(error))
        param = error.param and self.renamed(error.param)
        return ApiError(message, param, status=error.status, code=error.code)


class Translation:
    """Fields that `request` does not declare pass as they are, so chat's own serve here too.

    Each `where` is a path in the client's request.
    """

    def __init__(self, request: Object) -> None:
        self.places = Places()
        self.skipped: list[str] = []  # paths, to be named with the ignored fields
        self.messages: list[Json] = []
        self._tools: list[Json] = []
        self._body = dict(request.model_extra or {})
        self._body |= request.model_dump(include=_SAME_NAME, exclude_none=True)
        if self._body.get("n", 1) != 1:
            raise ApiError("n is not supported on this route", "n", code="unsupported_parameter")

    def set(self, name: str, value: Any, where: str) -> None:
        """Give the chat request's field `name` a `value`, unless that is None."""
        if value is not None:
            if name in self._body:
                self.skipped.append(name)
            self._body[name], self.places[name] = value, where

    def add_message(self, role: str, where: str, **fields: Any) -> None:
        self.places[f"messages[{len(self.messages)}]"] = where
        self.messages.append({"role": role, "content": [], **fields})

    def continue_turn(self, role: str, where: str) -> None:
        """Add a message, unless the last one has that `role`."""
        if not self.messages or self.messages[-1]["role"] != role:
            self.add_message(role, where)

    def check_message(self, message: Mapping[str, Any], where: str) -> None:
        """Name or refuse the keys of a chat's message, which `message` may have kept from one."""
        for key in filter(message.get, _BESIDE_CONTENT):
            if key in _BRINGS_INPUT:
                raise InvalidInputError(
                    f"{where}.{key} is not read on this route; give it in this API's own form"
                )
            self.skipped.append(f"{where}.{key}")

    def add_part(self, part: Json, where: str) -> None:
        """Add one of chat's content parts to the last message, as the next four methods do."""
        self.messages[-1]["content"].append(part)
        self.places[self._last_part()] = where

    def add_image(self, url: str, detail: Any, where: str, key: str) -> None:
        """`key` leads from `where` to the `url`."""
        self.add_part({"type": "image_url", "image_url": {"url": url, "detail": detail}}, where)
        path = self._last_part()
        self.places[f"{path}.image_url"] = where
        self.places[f"{path}.image_url.url"] = f"{where}.{key}"

    def add_audio(self, data: str, where: str, key: str) -> None:
        self.add_part({"type": "input_audio", "input_audio": {"data": data}}, where)
        self.places[f"{self._last_part()}.input_audio.data"] = f"{where}.{key}"

    def add_thought(self, text: str) -> None:
        if text:
            self.messages[-1].setdefault("reasoning_content", []).append(text)

    def add_call(self, call_id: str, name: str, arguments: Any, where: str) -> None:
        calls = self.messages[-1].setdefault("tool_calls", [])
        path = f"messages[{len(self.messages) - 1}].tool_calls[{len(calls)}]"
        self.places[path] = self.places[f"{path}.function"] = where
        calls.append({"id": call_id, "function": {"name": name, "arguments": arguments}})

    def add_tool(self, tool: Mapping[str, Any], where: str, schema: str = "parameters") -> None:
        """`tool` has a function's fields. Its parameters are under `schema`, or a like key."""
        schema = next(filter(tool.get, (schema, *SCHEMA_KEYS)), schema)
        function = {
            "name": tool.get("name"),
            "description": tool.get("description"),
            "parameters": tool.get(schema),
            "strict": tool.get("strict") or None,
        }
        path = f"tools[{len(self._tools)}].function"
        self.places[path], self.places[f"{path}.parameters"] = where, f"{where}.{schema}"
        given = {key: value for key, value in function.items() if value is not None}
        self._tools.append({"type": "function", "function": given})

    def job(self, service: Service) -> Job:
        """The job, which still has chat's writer."""
        with self._in_the_clients_words():
            skipped = service.ignore(self.skipped)
            job = service.job(CHAT_URL, self._chat_body())
        job.ignored = [*map(self.places.renamed, job.ignored), *skipped]
        return job

    def count_tokens(self, service: Service) -> tuple[int, list[str]]:
        """The length of the prompt, and the fields that were ignored."""
        with self._in_the_clients_words():
            skipped = service.ignore(self.skipped)
            prompt, ignored = service.chat_prompt(self._chat_body())
        return len(prompt.ids), [*map(self.places.renamed, ignored), *skipped]

    def _last_part(self) -> str:
        return (
            f"messages[{len(self.messages) - 1}].content[{len(self.messages[-1]['content']) - 1}]"
        )

    def _chat_body(self) -> Json:
        messages = [
            message | {"reasoning_content": "\n\n".join(message.get("reasoning_content", ()))}
            for message in self.messages
        ]
        return self._body | {"messages": messages, "tools": self._tools}

    @contextmanager
    def _in_the_clients_words(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise self.places.reworded(api_error(error)) from error


def entries(value: Any, where: str) -> Iterator[tuple[Json, str]]:
    """The objects in the array `value`, each with its path. Null is an empty array."""
    if not isinstance(value, list | None):
        raise InvalidInputError(f"{where} must be an array, not {kind_of(value)}")
    for index, entry in enumerate(value or ()):
        if not isinstance(entry, dict):
            raise InvalidInputError(f"{where}[{index}] must be an object, not {kind_of(entry)}")
        yield entry, f"{where}[{index}]"


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def file_part(owner: Json, key: str, title: str, where: str) -> Json:
    """The part for a file in Base64 under `key`: an image, or a text with its `title`."""
    encoded, where = field(owner, key, str, where), f"{where}.{key}"
    if encoded.startswith("data:image/"):
        return {"type": "image_url", "image_url": {"url": encoded}}
    if (data := from_base64(encoded, where)).startswith(b"%PDF-"):
        raise InvalidInputError(f"{where} is a PDF; send its text, or its pages as images")
    return text_part("\n".join(filter(None, [title, decode_text(data, where)])))
