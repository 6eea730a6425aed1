"""The text of `ailia_llm.h`."""

from ctypes import POINTER, Structure, c_char_p, c_ubyte, c_uint
from typing import Any

from ailia_py.compat.capi.signatures import SIGNATURES
from ailia_py.compat.capi.structs import (
    AILIALLMChatMessage,
    AILIALLMMediaData,
    AILIALLMMultimodalChatMessage,
)
from ailia_py.compat.status import Status

__all__ = ["header"]

_FIELD_TYPES: dict[Any, str] = {
    c_char_p: "const char *",
    c_uint: "unsigned int ",
    POINTER(c_ubyte): "const unsigned char *",
    POINTER(AILIALLMMediaData): "const AILIALLMMediaData *",
}
_HEADER = """\
/* The ailia LLM interface, as ailia-py implements it. Written by `ailia-py build-c-library`.
 * Strings are UTF-8 and end in NUL. Arguments may be freed once a call returns. */

#ifndef AILIA_PY_AILIA_LLM_H
#define AILIA_PY_AILIA_LLM_H

#include <wchar.h>

#ifndef AILIA_PY_EXPORT
#define AILIA_PY_EXPORT
#endif

#ifdef __cplusplus
extern "C" {{
#endif

{statuses}

struct AILIALLM;

{structs}

{functions}

#ifdef __cplusplus
}}
#endif

#endif
"""


def header() -> str:
    structs = AILIALLMChatMessage, AILIALLMMediaData, AILIALLMMultimodalChatMessage
    return _HEADER.format(
        statuses="\n".join(f"#define AILIA_LLM_STATUS_{s.name} ({s.value})" for s in Status),
        structs="\n\n".join(map(_typedef, structs)),
        functions="\n\n".join(
            f"/* {s.comment} */\nAILIA_PY_EXPORT {s.prototype};" for s in SIGNATURES
        ),
    )


def _typedef(struct: type[Structure]) -> str:
    fields = "".join(f"    {_FIELD_TYPES[field[1]]}{field[0]};\n" for field in struct._fields_)
    name = struct.__name__
    return f"/* {struct.__doc__} */\ntypedef struct _{name} {{\n{fields}}} {name};"
