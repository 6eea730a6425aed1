"""`ailia_llm` with nothing added: what fails on the vendor's binding 1.5.1 fails here too.

Like that binding, it is a client of the C functions, so `ctypes` converts each argument: integers
wrap to 32 bits, floats round to single precision, and a string ends at its first NUL.
"""

import codecs
import json
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from ctypes import byref, c_char_p, c_uint, c_void_p, create_string_buffer
from typing import Any

from ailia_py.compat import capi as dll
from ailia_py.compat.capi.structs import (
    AILIALLMChatMessage,
    AILIALLMMediaData,
    AILIALLMMultimodalChatMessage,
)
from ailia_py.compat.llm import check_range
from ailia_py.compat.status import (
    AILIA_LLM_STATUS_CONTEXT_FULL,
    AILIA_LLM_STATUS_OTHER_ERROR,
    AILIA_LLM_STATUS_PARSE_ERROR,
    AILIA_LLM_STATUS_SUCCESS,
)

__all__ = [
    "AILIA_LLM_STATUS_CONTEXT_FULL",
    "AILIA_LLM_STATUS_OTHER_ERROR",
    "AILIA_LLM_STATUS_PARSE_ERROR",
    "AILIA_LLM_STATUS_SUCCESS",
    "AILIALLMChatMessage",
    "AILIALLMMediaData",
    "AILIALLMMultimodalChatMessage",
    "AiliaLLM",
    "AiliaLLMError",
    "dll",
]

History = Sequence[Mapping[str, Any]]


class AiliaLLMError(RuntimeError):
    """A call failed with the status `code`."""

    def __init__(self, message: str, code: int) -> None:
        super().__init__(f"{message} code:{code}")
        self.code = code


class AiliaLLM:
    """The methods of `ailia_py.AiliaLLM` that the vendor's class has, taking only what it takes."""

    _instance: c_void_p | None = None  # the handle, under the name that programs reach for

    def __init__(self) -> None:
        self._instance = c_void_p()
        self._context_full = self._has_projector = False
        self._check(dll.ailiaLLMCreate(byref(self._instance)))

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_exiting():  # by then, modules may be gone
            self.close()

    def close(self) -> None:
        handle, self._instance, self._has_projector = self._instance, None, False
        if handle:
            dll.ailiaLLMDestroy(handle)

    @staticmethod
    def get_backend_list() -> list[dict[str, Any]]:
        return [
            {
                "backend_name": _ask("BackendName", c_char_p(), index).decode(),
                "device_name": _ask("BackendDeviceName", c_char_p(), index).decode(),
                "idx": index,
            }
            for index in range(_ask("BackendCount", c_uint()))
        ]

    @staticmethod
    def get_qnn_model_name() -> str:
        return _ask("QNNModelName", c_char_p()).decode()

    def set_backend(self, index: int) -> None:
        self._call("SetBackend", c_uint(index))

    def set_num_threads(self, n_threads: int) -> None:
        check_range("n_threads", n_threads, 0, 2**31 - 1)
        self._call("SetNumThreads", n_threads)

    def open(self, model_path: str, n_ctx: int = 0) -> None:
        self._has_projector = False  # even if the open fails
        self._call("OpenModelFileA", _utf8(model_path), c_uint(n_ctx))

    def open_mtp_model(self, model_path: str, n_draft: int) -> None:
        check_range("n_draft", n_draft, 1, 2**32 - 1)
        self._call("OpenMtpModelFileA", _utf8(model_path), n_draft)

    def open_multimodal_projector(self, mmproj_path: str) -> None:
        self._call("OpenMultimodalProjectorFileA", _utf8(mmproj_path))
        self._has_projector = True

    def get_multimodal_capabilities(self) -> dict[str, bool]:
        flags = {"vision": c_uint(), "audio": c_uint()}
        self._call("GetMultimodalCapabilities", *map(byref, flags.values()))
        return {kind: bool(flag) for kind, flag in flags.items()}

    def set_thinking(self, enable: object) -> None:
        self._call("SetThinking", bool(enable))

    def set_tools(self, tools: History | None) -> None:
        self._call("SetTools", _json(tools) if tools else None)

    def generate(
        self,
        prompts: History,
        top_k: int = 40,
        top_p: float = 0.9,
        temp: float = 0.4,
        dist: int = 1234,
    ) -> Iterator[str]:
        multimodal = any(map(_media, prompts))
        if multimodal and not self._has_projector:
            raise RuntimeError("media_data needs a projector: call open_multimodal_projector first")
        kind: Any = AILIALLMMultimodalChatMessage if multimodal else AILIALLMChatMessage
        structs = (kind * len(prompts))()
        for index, struct in enumerate(structs):
            _fill(struct, prompts[index])
        self._begin(top_k, top_p, temp, dist)
        setter = "SetMultimodalPrompt" if multimodal else "SetPrompt"
        yield from self._stream(setter, structs, len(structs))

    def generate_json(
        self,
        messages: History,
        top_k: int = 40,
        top_p: float = 0.9,
        temp: float = 0.4,
        dist: int = 1234,
    ) -> Iterator[str]:
        self._begin(top_k, top_p, temp, dist)
        yield from self._stream("SetPromptJson", _json(messages))

    def get_response_json(self) -> dict[str, Any]:
        return json.loads(self._text("GetResponseJson"))

    def context_full(self) -> bool:
        return self._context_full

    def token_count(self, text: str) -> int:
        return self._number("GetTokenCount", _utf8(text))

    def prompt_token_count(self) -> int:
        return self._number("GetPromptTokenCount")

    def generated_token_count(self) -> int:
        return self._number("GetGeneratedTokenCount")

    def get_error_detail(self) -> str:
        return dll.ailiaLLMGetErrorDetail(self._instance).decode(errors="replace")

    def _begin(self, *sampling: float) -> None:
        self._call("SetSamplingParams", *sampling)
        self._context_full = False

    def _stream(self, setter: str, *arguments: object) -> Iterator[str]:
        """It follows the handle's latest prompt, even one that another generator has set."""
        decoder = codecs.getincrementaldecoder("utf-8")("ignore")
        try:
            self._call(setter, *arguments)
            while not self._number("Generate"):
                yield decoder.decode(self._text("GetDeltaText"))
        except AiliaLLMError as error:
            if error.code != AILIA_LLM_STATUS_CONTEXT_FULL:
                raise
            self._context_full = True

    def _number(self, name: str, *arguments: object) -> int:
        self._call(name, byref(number := c_uint()), *arguments)
        return number.value

    def _text(self, name: str) -> bytes:
        buffer = create_string_buffer(self._number(f"{name}Size"))
        self._call(name, buffer, len(buffer))
        return buffer.raw[:-1]

    def _call(self, name: str, *arguments: object) -> None:
        self._check(getattr(dll, f"ailiaLLM{name}")(self._instance, *arguments))

    def _check(self, status: int) -> None:
        if status == AILIA_LLM_STATUS_SUCCESS:
            return
        detail = self.get_error_detail()
        if detail == "the call was interrupted":  # Ctrl-C cannot cross a C function
            raise KeyboardInterrupt
        raise AiliaLLMError(detail or "ailia LLM error", status)


def _ask(what: str, output: Any, *arguments: int) -> Any:
    """The answer of a getter that needs no handle."""
    if status := getattr(dll, f"ailiaLLMGet{what}")(byref(output), *arguments):
        raise AiliaLLMError(f"ailiaLLMGet{what} failed", status)
    return output.value


def _utf8(text: str) -> bytes:
    try:
        return text.encode("utf-8")
    except AttributeError as error:
        error.add_note("Strict mode: the vendor's binding takes only a str here.")
        raise


def _json(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode()


def _media(message: Mapping[str, Any]) -> Any:
    return "media_data" in message and message["media_data"]


def _fill(struct: Any, message: Mapping[str, Any]) -> None:
    struct.role = _utf8(message["role"])
    content = message["content"]
    is_value = message["role"] == "tool" and not isinstance(content, str)
    struct.content = _json(content) if is_value else _utf8(content)
    if media := _media(message):
        struct.media_count = len(media)
        struct.media_data = (AILIALLMMediaData * len(media))(*map(_media_struct, media))


def _media_struct(entry: Mapping[str, Any]) -> AILIALLMMediaData:
    """The vendor's binding documents the key `data`, and discards it."""
    return AILIALLMMediaData(
        media_type=_utf8(entry.get("media_type", "image")),
        file_path=_utf8(entry["file_path"]) if "file_path" in entry else None,
        width=entry.get("width", 0),
        height=entry.get("height", 0),
    )
