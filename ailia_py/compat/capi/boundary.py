"""Where C meets Python: addresses and numbers come in, and a status goes out."""

import threading
from collections.abc import Callable
from ctypes import POINTER, c_uint, c_void_p, cast, string_at
from functools import partial
from typing import Any

from ailia_py.compat.capi import operations
from ailia_py.compat.capi.computing import hand_over
from ailia_py.compat.capi.handles import destroy, error_detail, find_handle, without_handle
from ailia_py.compat.capi.memory import read_path, read_text, read_wide_text
from ailia_py.compat.capi.signatures import HANDLE, Parameter, Signature
from ailia_py.compat.capi.structs import AILIALLMChatMessage, AILIALLMMultimodalChatMessage
from ailia_py.compat.scripting.call_log import NO_HANDLE
from ailia_py.compat.status import AiliaLLMError, Status, status_of
from ailia_py.errors import InvalidInputError

__all__ = ["entry_point"]

_POINTERS: dict[str, Any] = {
    "unsigned int *": POINTER(c_uint),
    "const char **": POINTER(c_void_p),
    "struct AILIALLM **": POINTER(c_void_p),
    "const AILIALLMChatMessage *": POINTER(AILIALLMChatMessage),
    "const AILIALLMMultimodalChatMessage *": POINTER(AILIALLMMultimodalChatMessage),
}
_PROMPTS = ("SetPrompt", "SetMultimodalPrompt")
_LASTING = ("Open", *_PROMPTS, "Generate")


def entry_point(signature: Signature) -> Callable[..., int | None]:
    """The function, taking each pointer as an address. It raises nothing."""
    if signature.operation == "GetErrorDetail":
        return error_detail
    run = destroy if signature.operation == "Destroy" else partial(_run, signature)
    # Listing the backends imports PyTorch, for which the caller's stack may be too small.
    only_reads = signature.operation.startswith("Get") and signature.parameters[0].type == HANDLE
    main_thread = threading.main_thread()

    def enter(*arguments: Any) -> int:
        status: int = Status.SUCCESS
        try:
            if only_reads or threading.get_ident() == main_thread.ident:
                run(*arguments)
            else:
                hand_over(partial(run, *arguments))
        except BaseException as error:
            status = error.code if isinstance(error, AiliaLLMError) else status_of(error)
        return int(status)

    return enter


def _run(signature: Signature, *arguments: Any) -> None:
    name, parameters = signature.operation, signature.parameters
    operation = getattr(operations, name)
    if name == "Generate" and arguments[1]:  # some clients read `done` before the status
        c_uint.from_address(arguments[1]).value = 0
    if parameters[0].type != HANDLE:
        with without_handle(), NO_HANDLE.announcing(name):
            operation(*map(_convert, parameters, arguments))
        return
    try:
        handle = find_handle(arguments[0])
    except InvalidInputError:
        with NO_HANDLE.recording(name):
            raise
    with handle.reporting(lasting := name.startswith(_LASTING)), handle.calls.announcing(name):
        if lasting:
            handle.details.clear()
        if name.startswith(_PROMPTS):  # so that a bad argument also leaves no prompt
            handle.drop_prompt()
        operation(handle, *map(_convert, parameters[1:], arguments[1:]))


def _convert(parameter: Parameter, argument: Any) -> Any:
    kind, name = parameter
    if not kind.endswith("*"):
        return argument
    if not argument:
        if name == "tools_json":
            return None
        raise InvalidInputError(f"{name} is NULL")
    if kind == "const char *":
        read = read_path if name.endswith("path") else read_text
        return read(string_at(argument), name)
    if kind == "const wchar_t *":
        return read_wide_text(argument, name)
    return argument if kind == "char *" else cast(argument, _POINTERS[kind])
