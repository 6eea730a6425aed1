"""What each C function does, once `boundary` has checked and converted its arguments."""

import json
from ctypes import Array, addressof, c_char, create_string_buffer
from functools import cache
from typing import Any, TypeAlias

from ailia_py.compat import machine
from ailia_py.compat.capi.handles import Handle, new_handle
from ailia_py.compat.capi.memory import read_messages, write_text
from ailia_py.errors import InvalidInputError

Pointer: TypeAlias = Any  # a ctypes pointer that is not NULL


def GetBackendCount(count: Pointer) -> None:
    count[0] = machine.backend_count()


def GetBackendName(name: Pointer, index: int) -> None:
    name[0] = addressof(_kept_for_good(machine.backend_name(index)))


def GetBackendDeviceName(name: Pointer, index: int) -> None:
    name[0] = addressof(_kept_for_good(machine.device_name(index)))


def GetQNNModelName(name: Pointer) -> None:
    name[0] = addressof(_kept_for_good(machine.qnn_model_name()))


def Create(llm: Pointer) -> None:
    llm[0] = new_handle()


def SetBackend(llm: Handle, index: int) -> None:
    llm.set_backend(index)


def SetNumThreads(llm: Handle, count: int) -> None:
    llm.set_threads(count)


def SetQNNGraphSwitching(llm: Handle, enabled: int) -> None:
    if enabled > 1:
        raise InvalidInputError(f"enabled must be 0 or 1, not {enabled}")
    llm.set_qnn_graph_switching(bool(enabled))


def OpenModelFile(llm: Handle, path: str, n_ctx: int) -> None:
    llm.open_model(path, n_ctx)


def OpenMtpModelFile(llm: Handle, path: str, n_draft: int) -> None:
    llm.open_assistant(path, n_draft)


def OpenMultimodalProjectorFile(llm: Handle, path: str) -> None:
    llm.open_projector(path)


def GetMultimodalCapabilities(llm: Handle, vision: Pointer, audio: Pointer) -> None:
    vision[0], audio[0] = llm.capabilities


def GetContextSize(llm: Handle, size: Pointer) -> None:
    size[0] = llm.context_size()


def SetSamplingParams(llm: Handle, top_k: int, top_p: float, temp: float, seed: int) -> None:
    llm.set_sampling(top_k, top_p, temp, seed)


def SetThinking(llm: Handle, enable: int) -> None:
    llm.set_thinking(bool(enable))


def SetTools(llm: Handle, tools: str | None) -> None:
    llm.set_tools(tools)


def SetPrompt(llm: Handle, messages: Pointer, count: int) -> None:
    llm.set_prompt(read_messages(messages, count))


SetMultimodalPrompt = SetPrompt


def SetPromptJson(llm: Handle, history: str) -> None:
    llm.set_prompt_json(history)


def Generate(llm: Handle, done: Pointer) -> None:
    done[0] = llm.generate()


def GetDeltaTextSize(llm: Handle, size: Pointer) -> None:
    size[0] = len(llm.delta()) + 1


def GetDeltaText(llm: Handle, buffer: int, size: int) -> None:
    write_text(buffer, size, llm.delta())


def GetResponseJsonSize(llm: Handle, size: Pointer) -> None:
    size[0] = len(_response(llm)) + 1


def GetResponseJson(llm: Handle, buffer: int, size: int) -> None:
    write_text(buffer, size, _response(llm))


def GetTokenCount(llm: Handle, count: Pointer, text: str) -> None:
    count[0] = llm.token_count(text)


def GetPromptTokenCount(llm: Handle, count: Pointer) -> None:
    count[0] = llm.prompt_token_count()


def GetGeneratedTokenCount(llm: Handle, count: Pointer) -> None:
    count[0] = llm.generated_token_count()


def _response(llm: Handle) -> bytes:
    return json.dumps(llm.response(), ensure_ascii=False).encode()


@cache
def _kept_for_good(text: str) -> Array[c_char]:
    return create_string_buffer(text.encode())
