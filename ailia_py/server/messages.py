"""OpenAI's messages as ours. Media comes only from the request: no path is read, no URL fetched."""

import base64
import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

from ailia_loaders.media import open_image
from ailia_py.chat import Message, messages_from_json
from ailia_py.errors import AiliaError, InvalidInputError

from .requests import ChatMessage, Part

__all__ = ["read_messages"]

MAX_MEDIA = 64
LOW_DETAIL_SIDE = 512

_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)


def read_messages(messages: Sequence[ChatMessage]) -> list[Message]:
    """A request's `messages` as a history, with their media opened."""
    kinds = [part.type for message in messages for part in message.content]
    if kinds.count("image_url") + kinds.count("input_audio") > MAX_MEDIA:
        raise InvalidInputError(f"messages hold more than {MAX_MEDIA} images and recordings")
    history = [_entry(message, f"messages[{index}]") for index, message in enumerate(messages)]
    return messages_from_json(history, allow_paths=False, openai=True)


def _entry(message: ChatMessage, where: str) -> dict[str, Any]:
    parts = [_part(part, f"{where}.content[{index}]") for index, part in enumerate(message.content)]
    return dict(message) | {"content": parts}


def _part(part: Part, where: str) -> dict[str, Any]:
    content, where = getattr(part, part.type), f"{where}.{part.type}"
    if content is None:
        raise InvalidInputError(f"{where} is missing")
    if isinstance(content, str):
        return {"type": "text", "text": content}
    if part.type == "input_audio":
        return {"type": "audio", "data": _decoded(content.data, f"{where}.data")}
    if not _DATA_URL.match(content.url):
        raise InvalidInputError(
            f"{where}.url must be a URL such as data:image/png;base64,... "
            "The server reads no file and fetches no URL"
        )
    data = _decoded(content.url, f"{where}.url")
    return {"type": "image", "data": _shrunk(data, where) if content.detail == "low" else data}


def _decoded(text: str, where: str) -> bytes:
    """Base64 as tools write it: also in lines, unpadded, URL-safe or percent-escaped."""
    if header := _DATA_URL.match(text):
        text = unquote(text[header.end() :])
    try:
        digits = text.encode("ascii").translate(None, b" \t\r\n").rstrip(b"=")
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), b"-_", validate=True)
    except ValueError as error:
        raise InvalidInputError(f"{where} is not Base64: {error}") from None


def _shrunk(data: bytes, where: str) -> Any:
    try:
        image = open_image(data).decode()
    except AiliaError as error:
        raise InvalidInputError(f"{where}: {error}") from error
    image.thumbnail((LOW_DETAIL_SIDE, LOW_DETAIL_SIDE))
    return image
