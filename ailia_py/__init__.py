"""The ailia LLM runtime in pure Python: GGUF models as PyTorch modules.

Each name is imported when it is first used, so that `ailia-py --help` does not wait for PyTorch.

PYTEST_DONT_REWRITE, or pytest warns when a package that brings a plugin is already imported.
"""

import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from ailia_loaders.moved import keep_old_paths

from .compat import status
from .importing import importing_torch

if TYPE_CHECKING:
    from .compat.capi.structs import AILIALLMChatMessage as AILIALLMChatMessage
    from .compat.capi.structs import AILIALLMMediaData as AILIALLMMediaData
    from .compat.capi.structs import AILIALLMMultimodalChatMessage as AILIALLMMultimodalChatMessage
    from .compat.drop_in import install_drop_in as install_drop_in
    from .compat.llm import AiliaLLM as AiliaLLM
    from .compat.status import AiliaLLMError as AiliaLLMError
    from .engine import Engine as Engine
    from .engine import KVCache as KVCache
    from .engine import Sampling as Sampling
    from .errors import AiliaError as AiliaError
    from .models import load_model as load_model
    from .projectors import load_projector as load_projector
    from .research import Training as Training
    from .research import attach_lora as attach_lora
    from .research import detach_lora as detach_lora
    from .research import generate as generate
    from .research import gradient_checkpointing as gradient_checkpointing
    from .research import label_chats as label_chats
    from .research import load_lora as load_lora
    from .research import merge_lora as merge_lora
    from .research import prepare_inputs as prepare_inputs
    from .research import read_lora as read_lora
    from .research import record as record
    from .research import save_lora as save_lora
    from .research import save_model as save_model
    from .research import score as score
    from .research import to_transformers as to_transformers
    from .research import train as train
    from .tools.loop import CallId as CallId
    from .tools.loop import ToolLoopError as ToolLoopError
    from .tools.loop import ToolRequest as ToolRequest
    from .tools.loop import run_tools as run_tools

_EXPORTS = {
    "compat.capi.structs": [
        "AILIALLMChatMessage",
        "AILIALLMMediaData",
        "AILIALLMMultimodalChatMessage",
    ],
    "compat.drop_in": ["install_drop_in"],
    "engine": ["Engine", "KVCache", "Sampling"],
    "errors": ["AiliaError"],
    "compat.llm": ["AiliaLLM"],
    "models": ["load_model"],
    "projectors": ["load_projector"],
    "research": [
        "Training",
        "attach_lora",
        "detach_lora",
        "generate",
        "gradient_checkpointing",
        "label_chats",
        "load_lora",
        "merge_lora",
        "prepare_inputs",
        "read_lora",
        "record",
        "save_lora",
        "save_model",
        "score",
        "to_transformers",
        "train",
    ],
    "tools.loop": ["CallId", "ToolLoopError", "ToolRequest", "run_tools"],
    "compat.status": [
        "AiliaLLMError",
        *(f"AILIA_LLM_STATUS_{each.name}" for each in status.Status),
    ],
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names}

__all__ = sorted(_MODULE_OF)

# On x86, GCC's OpenMP spins for milliseconds at each barrier, even if the thread that it waits for
# needs that very core. It reads this setting once, when PyTorch loads it.
_ON_X86_LINUX = sys.platform == "linux" and os.uname().machine == "x86_64"
if _ON_X86_LINUX and "torch" not in sys.modules and "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")

keep_old_paths(
    __name__,
    {
        "backends": "compat.backends",
        "capi": "compat.capi",
        "chat.budget": "chat.templates.budget",
        "chat.call_reader": "chat.formats.call_reader",
        "chat.constraint": "chat.grammar.constraint",
        "chat.grammars": "chat.grammar.grammars",
        "chat.lark": "chat.grammar.lark",
        "chat.renderer": "chat.templates.renderer",
        "chat.reply": "chat.formats.reply",
        "chat.schema": "chat.grammar.schema",
        "chat.schema_keywords": "chat.grammar.schema_keywords",
        "chat.schema_view": "chat.grammar.schema_view",
        "chat.shield": "chat.templates.shield",
        "chat.structs": "compat.message_structs",
        "chat.template": "chat.templates.template",
        "drop_in": "compat.drop_in",
        "llm": "compat.llm",
        "session": "compat.session",
        "status": "compat.status",
        "tool_functions": "tools.functions",
        "tool_loop": "tools.loop",
    },
)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with importing_torch():
        return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
