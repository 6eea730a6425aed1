"""Fill-in-the-middle, for the code models that have tokens for it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ailia_py.errors import UnsupportedError

if TYPE_CHECKING:
    from ailia_loaders.tokenizer import Tokenizer

__all__ = ["infill_ids", "infill_stops"]

# What stands before the prefix, before the suffix, and before the middle that the model writes.
_MARKERS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    ("<PRE>", "<SUF>", "<MID>"),
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
)


def infill_ids(tokenizer: Tokenizer, prefix: str | Sequence[int], suffix: str) -> list[int]:
    """The prompt, without BOS, for what lies between two texts. Neither can spell a marker."""
    before, between, after = (tokenizer.token_id(marker) or 0 for marker in _markers(tokenizer))
    head = tokenizer.encode_segments([(prefix, False)]) if isinstance(prefix, str) else prefix
    return [before, *head, between, *tokenizer.encode_segments([(suffix, False)]), after]


def infill_stops(tokenizer: Tokenizer) -> list[str]:
    """Stop strings: with any of these, a model has finished the middle and begins a new file."""
    return [*_markers(tokenizer), "<|file_separator|>"]


def _markers(tokenizer: Tokenizer) -> tuple[str, str, str]:
    for markers in _MARKERS:
        if None not in map(tokenizer.token_id, markers):
            return markers
    raise UnsupportedError("suffix needs a model with fill-in-the-middle tokens; this one has none")
