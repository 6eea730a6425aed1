"""A client of any library that exports ailia's C functions. It imports none of our declarations.

Arguments are passed as to a `ctypes.CDLL` without `argtypes`.
"""

import ctypes
import functools
import json
import os
import shutil
import tempfile
from ctypes import POINTER, Structure, byref, c_char_p, c_float, c_ubyte, c_uint, c_void_p

import pytest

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
HELLO = [{"role": "user", "content": "Greet me in Japanese, in one short sentence."}]
ASK_TIME = [{"role": "user", "content": "What time is it in Tokyo? Use the tool."}]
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


class ChatMessage(Structure):
    _fields_ = (("role", c_char_p), ("content", c_char_p))


class MediaData(Structure):
    _fields_ = (
        *(("media_type", c_char_p), ("file_path", c_char_p), ("data", POINTER(c_ubyte))),
        *(("data_size", c_uint), ("width", c_uint), ("height", c_uint)),
    )


class MultimodalMessage(Structure):
    _fields_ = (*ChatMessage._fields_, ("media_data", POINTER(MediaData)), ("media_count", c_uint))


def media(kind="image", path=None, data=None, width=0, height=0):
    buffer = None if data is None else (c_ubyte * len(data)).from_buffer_copy(data)
    path = None if path is None else os.fsencode(path)
    return MediaData(kind.encode(), path, buffer, len(data or b""), width, height)


@functools.cache
def built_library():
    """The path of our shared library, built once, with its header beside it."""
    from ailia_py.compat.capi.library import build_library

    if not shutil.which("cc"):
        pytest.skip("building the C library needs a C compiler")
    built_library.folder = tempfile.TemporaryDirectory(prefix="ailia lib ")
    return build_library(built_library.folder.name)[0]


def load_library(name):
    """ "capi", "built", or the path of a shared library."""
    if name == "capi":
        from ailia_py.compat import capi

        return capi
    library = ctypes.CDLL(str(built_library() if name == "built" else name))
    library.ailiaLLMGetErrorDetail.restype = c_char_p
    library.ailiaLLMDestroy.restype = None
    return library


class Client:
    """`client.SetBackend(0)` is the status of `ailiaLLMSetBackend(handle, 0)`."""

    def __init__(self, library):
        self.library, self.handle = library, c_void_p()
        assert library.ailiaLLMCreate(byref(self.handle)) == SUCCESS

    def __getattr__(self, name):
        return functools.partial(getattr(self.library, f"ailiaLLM{name}"), self.handle)

    def ok(self, status):
        assert status == SUCCESS, self.GetErrorDetail()
        return self

    def open(self, path, n_ctx=2048):
        return self.OpenModelFileA(os.fsencode(path), n_ctx)

    def open_projector(self, path):
        return self.OpenMultimodalProjectorFileA(os.fsencode(path))

    def open_assistant(self, path, n_draft=3):
        return self.OpenMtpModelFileA(os.fsencode(path), n_draft)

    def sampling(self, top_k=40, top_p=0.9, temp=0.4, seed=1234):
        return self.SetSamplingParams(top_k, c_float(top_p), c_float(temp), seed)

    def tools(self, tools):
        return self.SetTools(json.dumps(tools).encode())

    def prompt(self, messages=HELLO):
        structs = [ChatMessage(m["role"].encode(), m["content"].encode()) for m in messages]
        return self.SetPrompt((ChatMessage * len(structs))(*structs), len(structs))

    def prompt_media(self, content, *entries):
        array = (MediaData * len(entries))(*entries)
        message = MultimodalMessage(b"user", content.encode(), array, len(entries))
        return self.SetMultimodalPrompt(byref(message), 1)

    def prompt_json(self, messages=HELLO):
        return self.SetPromptJson(json.dumps(messages, ensure_ascii=False).encode())

    def status(self, getter, *arguments):
        """Of a function whose first argument is a count to be written."""
        return getattr(self, getter)(byref(c_uint()), *arguments)

    def number(self, getter, *arguments):
        value = c_uint(0xDEAD)
        self.ok(getattr(self, getter)(byref(value), *arguments))
        return value.value

    def text(self, getter):
        size = self.number(f"{getter}Size")
        buffer = ctypes.create_string_buffer(b"\xff" * (size + 1), size + 1)
        self.ok(getattr(self, getter)(buffer, size))
        assert buffer.raw[-2:] == b"\0\xff", "the size counts the NUL, and nothing goes beyond it"
        return buffer.raw[:-2]

    def deltas(self, most=2000):
        """Those of the rest of the reply, or of its next `most` tokens."""
        found = []
        while len(found) < most and not self.number("Generate"):
            found.append(self.text("GetDeltaText"))
        return found

    def response(self):
        return json.loads(self.text("GetResponseJson"))
