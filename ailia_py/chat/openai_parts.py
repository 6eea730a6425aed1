"""OpenAI's content parts as ours. They hold their media: no path is read, and no URL fetched."""

import base64
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from ailia_py.chat.json_input import field
from ailia_py.errors import AiliaError, InvalidInputError

__all__ = ["from_base64", "from_openai_part"]

LOW_DETAIL_SIDE = 512

_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)


def from_openai_part(part: Mapping[str, Any], where: str) -> Mapping[str, Any]:
    """A `refusal`, `image_url` or `input_audio` part as a `text`, `image` or `audio` one."""
    match part.get("type"):
        case "refusal":
            return {"type": "text", "text": field(part, "refusal", str, where)}
        case "input_audio":
            audio, where = field(part, "input_audio", Mapping, where), f"{where}.input_audio"
            data = from_base64(field(audio, "data", str, where), f"{where}.data")
            return {"type": "audio", "data": data}
        case "image_url":
            url = part.get("image_url")
            image = (
                {"url": url} if isinstance(url, str) else field(part, "image_url", Mapping, where)
            )
            return {"type": "image", "data": _image(image, f"{where}.image_url")}
    return part


def _image(image: Mapping[str, Any], where: str) -> Any:
    if not _DATA_URL.match(url := field(image, "url", str, where)):
        raise InvalidInputError(
            f"{where}.url must be a URL such as data:image/png;base64,... "
            "This part reads no file and fetches no URL"
        )
    data = from_base64(url, f"{where}.url")
    if image.get("detail") != "low":
        return data
    from ailia_loaders.media import open_image

    try:
        picture = open_image(data).decode()
    except AiliaError as error:
        raise InvalidInputError(f"{where}: {error}") from error
    picture.thumbnail((LOW_DETAIL_SIDE, LOW_DETAIL_SIDE))
    return picture


def from_base64(text: str, where: str) -> bytes:
    """Base64 as tools write it: also in lines, unpadded, URL-safe or percent-escaped."""
    if header := _DATA_URL.match(text):
        text = unquote(text[header.end() :])
    try:
        digits = text.encode("ascii").translate(None, b" \t\r\n").rstrip(b"=")
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), b"-_", validate=True)
    except ValueError as error:
        raise InvalidInputError(f"{where} is not Base64: {error}") from None
