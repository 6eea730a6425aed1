"""A client of any library that exports ailia's C functions. It imports none of our declarations.

Arguments are passed as to a `ctypes.CDLL` without `argtypes`.
"""

import ctypes
import functools
import json
import os
from collections.abc import Callable, Sequence
from ctypes import POINTER, Structure, byref, c_char_p, c_float, c_ubyte, c_uint, c_void_p
from typing import Any, Self

from ailia_py.testing.conformance.checks import Mismatch, same

SUCCESS, INVALID_ARGUMENT, ERROR_FILE_API, BROKEN, MEMORY_INSUFFICIENT = 0, -1, -2, -4, -5
INVALID_STATE, CONTEXT_FULL, ERROR_BUFFER_API, PARSE_ERROR = -7, -8, -9, -10
UNIMPLEMENTED, OTHER_ERROR = -15, -128

FUNCTIONS = [
    f"ailiaLLM{name}"
    for name in """GetBackendCount GetBackendName GetBackendDeviceName GetQNNModelName Create
    Destroy SetBackend SetNumThreads SetQNNGraphSwitching OpenModelFileA OpenModelFileW
    OpenMtpModelFileA OpenMtpModelFileW OpenMultimodalProjectorFileA OpenMultimodalProjectorFileW
    GetMultimodalCapabilities GetContextSize SetSamplingParams SetThinking SetTools SetPrompt
    SetMultimodalPrompt SetPromptJson Generate GetDeltaTextSize GetDeltaText GetResponseJsonSize
    GetResponseJson GetTokenCount GetPromptTokenCount GetGeneratedTokenCount GetErrorDetail
    """.split()  # noqa: SIM905
]
HELLO: list[dict[str, Any]] = [
    {"role": "user", "content": "Greet me in Japanese, in one short sentence."}
]
ASK_TIME: list[dict[str, Any]] = [
    {"role": "user", "content": "What time is it in Tokyo? Use the tool."}
]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "get_time",
            "description": "The time in a city.",
            "parameters": {
                "type": "object",
                "properties": {"city": {"type": "string", "enum": ["Tokyo"]}},
                "required": ["city"],
            },
        },
    }
]

FilePath = str | os.PathLike[str]


class ChatMessage(Structure):
    _fields_ = (("role", c_char_p), ("content", c_char_p))


class MediaData(Structure):
    _fields_ = (
        *(("media_type", c_char_p), ("file_path", c_char_p), ("data", POINTER(c_ubyte))),
        *(("data_size", c_uint), ("width", c_uint), ("height", c_uint)),
    )


class MultimodalMessage(Structure):
    _fields_ = (*ChatMessage._fields_, ("media_data", POINTER(MediaData)), ("media_count", c_uint))


def media(
    kind: str = "image",
    path: FilePath | None = None,
    data: bytes | None = None,
    width: int = 0,
    height: int = 0,
) -> MediaData:
    buffer = None if data is None else (c_ubyte * len(data)).from_buffer_copy(data)
    name = None if path is None else os.fsencode(path)
    return MediaData(kind.encode(), name, buffer, len(data or b""), width, height)


def user(text: str) -> list[dict[str, Any]]:
    return [{"role": "user", "content": text}]


def open_library(path: FilePath) -> ctypes.CDLL:
    library = ctypes.CDLL(os.fspath(path))
    for name, result in ("ailiaLLMGetErrorDetail", c_char_p), ("ailiaLLMDestroy", None):
        if hasattr(library, name):  # versions before 1.5 have no error detail
            getattr(library, name).restype = result
    return library


class Client:
    """`client.SetBackend(0)` is the status of `ailiaLLMSetBackend(handle, 0)`."""

    def __init__(self, library: Any) -> None:
        self.library, self.handle = library, c_void_p()
        same(library.ailiaLLMCreate(byref(self.handle)), SUCCESS, about="Create")

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return functools.partial(getattr(self.library, f"ailiaLLM{name}"), self.handle)

    def ok(self, status: int) -> Self:
        if status != SUCCESS:
            detail = getattr(self, "GetErrorDetail", bytes)() or b""
            raise Mismatch(f"status {status}: {detail.decode(errors='replace')}")
        return self

    def open(self, path: FilePath, n_ctx: int | c_uint = 2048) -> int:
        return self.OpenModelFileA(os.fsencode(path), n_ctx)

    def open_projector(self, path: FilePath) -> int:
        return self.OpenMultimodalProjectorFileA(os.fsencode(path))

    def open_assistant(self, path: FilePath, n_draft: int | c_uint = 3) -> int:
        return self.OpenMtpModelFileA(os.fsencode(path), n_draft)

    def sampling(
        self,
        top_k: int | c_uint = 40,
        top_p: float = 0.9,
        temp: float = 0.4,
        seed: int | c_uint = 1234,
    ) -> int:
        return self.SetSamplingParams(top_k, c_float(top_p), c_float(temp), seed)

    def tools(self, tools: object) -> int:
        return self.SetTools(json.dumps(tools).encode())

    def prompt(self, messages: Sequence[dict[str, Any]] = HELLO) -> int:
        structs = [ChatMessage(m["role"].encode(), m["content"].encode()) for m in messages]
        return self.SetPrompt((ChatMessage * len(structs))(*structs), len(structs))

    def prompt_media(self, content: str, *entries: MediaData) -> int:
        array = (MediaData * len(entries))(*entries)
        message = MultimodalMessage(b"user", content.encode(), array, len(entries))
        return self.SetMultimodalPrompt(byref(message), 1)

    def prompt_json(self, messages: object = HELLO) -> int:
        return self.SetPromptJson(json.dumps(messages, ensure_ascii=False).encode())

    def status(self, getter: str, *arguments: object) -> int:
        """Of a function whose first argument is a count to be written."""
        return getattr(self, getter)(byref(c_uint()), *arguments)

    def number(self, getter: str, *arguments: object) -> int:
        value = c_uint(0xDEAD)
        self.ok(getattr(self, getter)(byref(value), *arguments))
        return value.value

    def text(self, getter: str) -> bytes:
        size = self.number(f"{getter}Size")
        buffer = ctypes.create_string_buffer(b"\xff" * (size + 1), size + 1)
        self.ok(getattr(self, getter)(buffer, size))
        same(buffer.raw[-2:], b"\0\xff", about="the NUL that the size counts, and the byte beyond")
        return buffer.raw[:-2]

    def deltas(self, most: int = 2000) -> list[bytes]:
        """Those of the rest of the reply, or of its next `most` tokens."""
        found: list[bytes] = []
        while len(found) < most and not self.number("Generate"):
            found.append(self.text("GetDeltaText"))
        return found

    def response(self) -> dict[str, Any]:
        return json.loads(self.text("GetResponseJson"))
