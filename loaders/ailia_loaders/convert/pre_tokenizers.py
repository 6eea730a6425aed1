"""Recognises how a tokenizer.json splits text. A GGUF stores only a name for it."""

import json
from typing import Any

from ailia_loaders.errors import UnsupportedError

__all__ = ["adds_space_prefix", "name_pre_tokenizer", "steps"]


def _split(pattern: str, inverted: bool = False) -> list[dict[str, Any]]:
    behavior = {"behavior": "Removed" if inverted else "Isolated", "invert": inverted}
    split = {"type": "Split", "pattern": {"Regex": pattern}} | behavior
    return [split, _BYTES | {"use_regex": False}]


_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORDS = _CONTRACTION + r"|[^\r\n\p{L}\p{N}]?\p{L}+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_CASED = f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"
_CASED_WORDS = "|".join(_CASED)
_GPT4 = _WORDS + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_GPT4O_WORDS = "|".join(f"{word}{_CONTRACTION}?" for word in _CASED)
_GPT4O = _GPT4O_WORDS + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES
_MARKED_WORDS = _CONTRACTION + "|" + _LEAD + r"[\p{L}\p{M}]+"
_QWEN35 = _MARKED_WORDS + r"|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + _SPACES

# llama.cpp's name for each exact sequence of normalizers and pre-tokenizers.
_BYTE_LEVEL: dict[str, list[dict[str, Any]]] = {
    "gpt-2": [_BYTES],
    "smollm": [{"type": "Digits", "individual_digits": True}, _BYTES],
    "llama-bpe": _split(_GPT4),
    "dbrx": _split(_GPT4, inverted=True),  # Phi-4
    "gpt-4o": _split(_GPT4O, inverted=True),  # Phi-4-mini
    "minicpm5": [
        _split(r"\p{N}{1,3}")[0],
        *_split(_WORDS + r"|\p{N}+| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES),
    ],
    "qwen2": [{"type": "NFC"}, *_split(_WORDS + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES)],
    "qwen35": [{"type": "NFC"}, *_split(_QWEN35)],
    "tekken": _split(_CASED_WORDS + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES),
}

# The same splits, written another way.
_ALSO = {"gpt-4o": _split(_GPT4O)}  # gpt-oss

_PREFIX = {"type": "Prepend", "prepend": "▁"}
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
# Gemma splits at spaces once none is left.
_IDLE_SPLIT = {
    "type": "Split",
    "pattern": {"String": " "},
    "behavior": "MergedWithPrevious",
    "invert": False,
}


def steps(definition: dict[str, Any]) -> list[dict[str, Any]]:
    """The normalizers, then the pre-tokenizers, less the settings that cannot change an id."""
    return _flatten(definition["normalizer"]) + _flatten(definition["pre_tokenizer"])


def name_pre_tokenizer(found: list[dict[str, Any]]) -> str:
    for name, known in _BYTE_LEVEL.items():
        if found in (known, _ALSO.get(name)):
            return name
    raise UnsupportedError(
        f"tokenizer.json has an unknown pre-tokenizer, {json.dumps(found, ensure_ascii=False)}; "
        f"the supported ones are {', '.join(_BYTE_LEVEL)} and SentencePiece's"
    )


def adds_space_prefix(found: list[dict[str, Any]]) -> bool:
    """For a SentencePiece vocabulary, whether text gets a leading space."""
    match found:
        case [{"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme}]:
            return scheme != "never"
        case _ if found in ([_MARK_SPACES], [_MARK_SPACES, _IDLE_SPLIT], [_PREFIX, _MARK_SPACES]):
            return _PREFIX in found
    raise UnsupportedError(
        "tokenizer.json prepares text in a way that a SentencePiece GGUF cannot express: "
        + json.dumps(found, ensure_ascii=False)
    )


def _flatten(step: dict[str, Any] | None) -> list[dict[str, Any]]:
    if step is None:
        return []
    if step["type"] != "Sequence":
        return [{key: value for key, value in step.items() if key != "trim_offsets"}]
    children = step.get("normalizers") or step.get("pretokenizers") or []
    return [leaf for child in children for leaf in _flatten(child)]
