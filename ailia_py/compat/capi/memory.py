"""Reads the caller's strings and structs, and writes to the caller's buffers."""

import ctypes
import sys
from contextlib import suppress
from typing import Any

from ailia_py.chat.history import MAX_MESSAGES
from ailia_py.chat.json_input import checked_text
from ailia_py.compat.capi.structs import AILIALLMMediaData, AILIALLMMultimodalChatMessage
from ailia_py.compat.message_structs import StructMedia, StructMessage
from ailia_py.errors import InvalidInputError

__all__ = ["read_messages", "read_path", "read_text", "read_wide_text", "write_text"]


def read_text(raw: bytes | None, name: str) -> str:
    """The caller's UTF-8 string `raw`. Errors call it `name`."""
    if raw is None:
        raise InvalidInputError(f"{name} is NULL")
    try:
        return raw.decode()
    except UnicodeDecodeError as error:
        raise InvalidInputError(f"{name} is not UTF-8, at byte {error.start}") from None


def read_path(raw: bytes | None, name: str) -> str:
    """As `read_text`. On Windows it may also be in the ANSI code page, as a C program's argv is."""
    try:
        return read_text(raw, name)
    except InvalidInputError:
        if sys.platform == "win32" and raw is not None:
            with suppress(UnicodeDecodeError):
                return raw.decode("mbcs")
        raise


def read_wide_text(address: int, name: str) -> str:
    """The caller's `wchar_t` string at `address`. Errors call it `name`."""
    try:
        text = ctypes.wstring_at(address)
    except ValueError:
        size = ctypes.sizeof(ctypes.c_wchar)
        raise InvalidInputError(f"{name} is not text in {size}-byte wide characters") from None
    return checked_text(text, name)


def write_text(address: int, size: int, text: bytes) -> None:
    """Copy `text` and a NUL to the caller's buffer of `size` bytes at `address`."""
    if size <= len(text):
        raise InvalidInputError(
            f"buf_size is {size}, but the text and its NUL take {len(text) + 1}"
        )
    ctypes.memmove(address, text + b"\0", len(text) + 1)


def read_messages(array: Any, count: int) -> list[StructMessage]:
    """From a pointer to either kind of message struct."""
    if count > MAX_MESSAGES:
        raise InvalidInputError(f"message_cnt is {count:,}; the limit is {MAX_MESSAGES:,}")
    return [_message(array[index], f"messages[{index}]") for index in range(count)]


def _message(struct: Any, where: str) -> StructMessage:
    role = read_text(struct.role, f"{where}.role")
    content = read_text(struct.content, f"{where}.content")
    count = struct.media_count if isinstance(struct, AILIALLMMultimodalChatMessage) else 0
    if count > content.count("<__"):  # an uninitialised count must not be walked
        raise InvalidInputError(
            f"{where} has {count:,} media entries but fewer <__media__> markers"
        )
    if count and not struct.media_data:
        raise InvalidInputError(f"{where}.media_data is NULL, but media_count is {count}")
    media = [_media(struct.media_data[i], f"{where}, media item {i}") for i in range(count)]
    return StructMessage(role, content, media)


def _media(struct: AILIALLMMediaData, where: str) -> StructMedia:
    kind = read_text(struct.media_type, f"{where}: media_type")
    if not struct.data:
        return StructMedia(kind, read_path(struct.file_path, f"{where}: file_path"))
    # A view, so that the size is checked before anything is copied.
    data = (ctypes.c_char * struct.data_size).from_address(ctypes.addressof(struct.data.contents))
    return StructMedia(kind, None, memoryview(data), struct.width, struct.height)
