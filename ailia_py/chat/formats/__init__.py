"""The reply formats. A new one is a file here and a line in `FORMATS`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ailia_py.chat.formats.base import ReplyFormat, Turn
from ailia_py.chat.formats.gemma4 import Gemma4
from ailia_py.chat.formats.harmony import Harmony
from ailia_py.chat.formats.llama3 import Llama3
from ailia_py.chat.formats.mistral import MistralArgs, MistralList
from ailia_py.chat.formats.smollm3 import SmolLm3
from ailia_py.chat.formats.system_prompt import SystemPrompt
from ailia_py.chat.formats.tool_call_json import ToolCallJson
from ailia_py.chat.formats.tool_call_xml import ToolCallXml

if TYPE_CHECKING:
    from ailia_loaders.tokenizer import Tokenizer

__all__ = ["FORMATS", "ReplyFormat", "Turn", "pick_format"]

FORMATS: tuple[type[ReplyFormat], ...] = (
    Gemma4,
    Harmony,
    ToolCallXml,
    ToolCallJson,
    SmolLm3,
    Llama3,
    MistralArgs,
    MistralList,
    SystemPrompt,  # fits every template, so it stays last
)


def pick_format(template: str, tokenizer: Tokenizer) -> ReplyFormat:
    return next(kind for kind in FORMATS if kind.fits(template, tokenizer))(template, tokenizer)
