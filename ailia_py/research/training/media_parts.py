"""Images and sounds, wherever a data set keeps them, as content parts of their messages."""

import os
import re
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.request import url2pathname

from ailia_py.chat.json_input import kind_of
from ailia_py.chat.openai_parts import from_base64
from ailia_py.errors import InvalidInputError

__all__ = ["MediaLists", "with_media_parts"]

_KEYS = {"image": ("images", "image"), "audio": ("audios", "audio")}
_SOURCES = ("file_path", "path", "url", "data", "bytes")
_TEXT_TYPES = ("input_text", "output_text")
# LLaVA's marker stands on a line of its own, and the line break is no part of the question.
_MARKER = re.compile(r"\n?<(image|audio)>\n?|<__(?:media|image)__>")
_SCHEME = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_BASE64 = re.compile(r"data:|[A-Za-z0-9+/\r\n]{64,}={0,2}\s*\Z")


class MediaLists:
    """The media that stand beside a chat or a message, for its markers to take in order."""

    def __init__(self, owner: Mapping[str, Any]) -> None:
        if owner.get("videos") or owner.get("video"):
            raise InvalidInputError("it has a video; only images and audio can be learned from")
        self.items: deque[tuple[str, Any]] = deque()
        for kind, keys in _KEYS.items():
            found = next(filter(None, (_listed(owner.get(key)) for key in keys)), ())
            self.items += ((kind, item) for item in found)
        for item in _listed(owner.get("media_data")):  # ailia's structs
            named = item.get("media_type") if isinstance(item, Mapping) else None
            self.items.append((str(named or "image"), item))
        self.kinds, self.count = {kind for kind, _ in self.items}, len(self.items)

    def take(self, kind: str | None, where: str) -> tuple[str, Any]:
        for index, item in enumerate(self.items):
            if kind in (None, item[0]):
                del self.items[index]
                return item
        raise InvalidInputError(
            f"{where} has a place for {kind or 'media'}, and none is left for it"
        )


def _listed(value: Any) -> list[Any]:
    """One item or several. A table's empty cell is none."""
    items = value if isinstance(value, list | tuple) else [value]
    return [item for item in items if item is not None and not (isinstance(item, str) and not item)]


def with_media_parts(messages: list[Any], shared: MediaLists, folder: Path) -> list[Any]:
    """The `messages`, each with its media as parts. Media with no marker go before the question."""
    done = []
    for index, message in enumerate(messages):
        if isinstance(message, dict):
            own, where = MediaLists(message), f"messages[{index}]"
            parts = _parts(message, own if own.count else shared, folder, where)
            parts = _with_unmarked(parts, own, folder, where)
            beside = ("media_data", *(key for keys in _KEYS.values() for key in keys))
            message = {key: value for key, value in message.items() if key not in beside}
            message["content"] = parts
        done.append(message)
    if shared.items:
        first = next((m for m in done if isinstance(m, dict) and m["role"] == "user"), None)
        if first is None:
            raise InvalidInputError("it has media, and no message of the user's to hold them")
        first["content"] = _with_unmarked(first["content"], shared, folder, "the chat")
    return done


def _with_unmarked(parts: list[Any], lists: MediaLists, folder: Path, where: str) -> list[Any]:
    if 0 < len(lists.items) < lists.count:
        placed = lists.count - len(lists.items)
        raise InvalidInputError(f"{where} has {lists.count} media items, but places for {placed}")
    return [*(_part(kind, source, folder, where) for kind, source in lists.items), *parts]


def _parts(message: dict[str, Any], lists: MediaLists, folder: Path, where: str) -> list[Any]:
    content = message["content"]
    if not isinstance(content, str | list | tuple | None):
        raise InvalidInputError(f"{where}.content must be text or parts, not {kind_of(content)}")
    parts: list[Any] = []
    for given in [content] if isinstance(content, str) else content or ():
        part = {"text": given} if isinstance(given, str) else given
        if not isinstance(part, Mapping):
            parts.append(part)  # for the reader to refuse
            continue
        part = {key: value for key, value in part.items() if value is not None}
        kind = str(part.get("type", "text"))
        if kind in ("text", *_TEXT_TYPES) and isinstance(text := part.get("text"), str):
            marked = message["role"] != "assistant"
            parts += _split(text, lists, folder, where) if marked else [_text(text)]
        elif kind == "thinking" and isinstance(thought := part.get("thinking"), str):
            earlier = message.get("reasoning_content")
            message["reasoning_content"] = f"{earlier}\n\n{thought}" if earlier else thought
        elif kind in ("image", "audio", "image_url", "audio_url") and not _is_inline(part):
            name = kind.removesuffix("_url")
            source = part.get(kind, part if part.keys() & _SOURCES else None)
            source = lists.take(name, where)[1] if source is None else source
            parts.append(_part(name, source, folder, where))
        else:
            parts.append(part)
    return parts


def _is_inline(part: Mapping[str, Any]) -> bool:
    """OpenAI's own part, with its `detail`, which the reader takes as it is."""
    image = part.get("image_url")
    return isinstance(image, Mapping) and str(image.get("url")).startswith("data:")


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _split(text: str, lists: MediaLists, folder: Path, where: str) -> list[Any]:
    """`<image>` is a marker only beside a list of images: it is also a tag of SVG."""
    parts, start = [], 0
    for found in _MARKER.finditer(text):
        if found[1] is None or found[1] in lists.kinds:
            kind, source = lists.take(found[1], where)
            parts += [_text(text[start : found.start()]), _part(kind, source, folder, where)]
            start = found.end()
    return [*parts, _text(text[start:])]


def _part(kind: str, source: Any, folder: Path, where: str) -> dict[str, Any]:
    if isinstance(source, Mapping):
        # The data first: beside it, a table's path is only the name that the file once had.
        key = next((key for key in reversed(_SOURCES) if source.get(key) is not None), None)
        if key is None:
            raise InvalidInputError(f"{where} has an {kind} with neither a path nor data")
        if key in ("data", "bytes") and isinstance(source[key], str):
            return {"type": kind, "data": from_base64(source[key], f"{where}: its {kind}")}
        source = source[key]
    # Path.exists would raise for an overlong name.
    if isinstance(source, str) and _BASE64.match(source) and not os.path.exists(folder / source):  # noqa: PTH110
        return {"type": kind, "data": from_base64(source, f"{where}: its {kind}")}
    if not isinstance(source, str | os.PathLike):
        return {"type": kind, "data": source}
    location = os.fspath(source)
    if location.startswith("file://"):
        location = url2pathname(location.removeprefix("file://"))
    if not _SCHEME.match(location):  # a URL is left for the reader to refuse
        location = os.fspath(folder / os.path.expanduser(location))  # noqa: PTH111
    return {"type": kind, "file_path": location}
