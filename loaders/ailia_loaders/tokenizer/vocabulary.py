"""The tokens of a GGUF file and their roles, read from its metadata and checked."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gguf import TokenType

from ailia_loaders.errors import BrokenFileError
from ailia_loaders.tokenizer.markers import looks_like_marker

__all__ = ["ADDED_TOKEN_OPTIONS", "Vocabulary", "read_list", "read_value"]

ADDED_TOKEN_OPTIONS = ("lstrip", "rstrip", "single_word")
_GEMMA4_STOPS = ("<eos>", "<turn|>", "<|tool_response>")
# Most files name one end token only, so like llama.cpp we know the others by their spelling.
_STOPS = (
    *_GEMMA4_STOPS,
    *("</s>", "<|endoftext|>", "<|end_of_text|>", "[EOS]", "<｜end▁of▁sentence｜>"),
    *("<|im_end|>", "<|ifm|im_end|>", "<|end|>", "<end_of_turn>", "<end_of_utterance>", "[e~["),
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<EOT>", "_<EOT>", "[EOT]"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>"),
    *("<|fim_pad|>", "<fim_pad>", "<fim-pad>", "<PAD>", "[PAD]", "<|file_sep|>"),
    *("<|fim_repo|>", "<fim-repo>", "<|repo_name|>", "<reponame>", "<REPO>"),
)
_STOP_ROLES = ("eot", "eom", "fim_pad", "fim_rep", "fim_sep")


def read_value(metadata: Mapping[str, Any], key: str, kind: type, default: Any) -> Any:
    value = metadata.get(key, default)
    if value is not default and not isinstance(value, kind):
        raise BrokenFileError(f"{key} holds a {type(value).__name__}, not a {kind.__name__}")
    return value


def read_list(metadata: Mapping[str, Any], key: str, kinds: set[type], length: int = 0) -> list:
    """A list of values of the given kinds, with at least `length` of them."""
    values = read_value(metadata, key, list, None)
    if values is None:
        raise BrokenFileError(f"the metadata key {key!r} is missing")
    if len(values) < length:
        raise BrokenFileError(f"{key} has {len(values)} values, where {length} are needed")
    if not set(map(type, values)) <= kinds:
        raise BrokenFileError(f"{key} holds values of the wrong type")
    return values


class Vocabulary:
    """Added tokens are cut out of a text before merging. There are three kinds:

    `control` tokens are matched on request and hidden in output; `user_defined` ones print, and
    are markers or words; `blanks` are user-defined runs of white space, which are ordinary text.
    """

    def __init__(self, metadata: Mapping[str, Any], model: str) -> None:
        self.tokens: list[str] = read_list(metadata, "tokenizer.ggml.tokens", {str}, length=1)
        size = len(self.tokens)
        self.ids = dict(zip(self.tokens, range(size), strict=True))
        self.types = np.full(size, TokenType.NORMAL, dtype=np.uint8)
        if "tokenizer.ggml.token_type" in metadata:
            types = read_list(metadata, "tokenizer.ggml.token_type", {int, TokenType}, size)
            self.types[:] = np.array(types[:size]).clip(0, 255)

        def role(name: str, sentencepiece_default: int = -1) -> int | None:
            default = sentencepiece_default if model == "llama" else -1
            token_id = read_value(metadata, f"tokenizer.ggml.{name}_token_id", int, default)
            return token_id if 0 <= token_id < size else None  # converters write -1 for "none"

        self.unknown_id, self.bos_id, self.eos_id = (
            role("unknown", 0),
            role("bos", 1),
            role("eos", 2),
        )

        self.padding_id = role("padding")

        def listed(name: str) -> frozenset[int]:
            key = f"tokenizer.{name}"
            ids = read_list(metadata, key, {int}) if key in metadata else []
            return frozenset(i for i in ids if 0 <= i < size)

        roles = (self.eos_id, *map(role, _STOP_ROLES))
        named = listed("ggml.eos_token_ids").union(i for i in roles if i is not None)
        template = read_value(metadata, "tokenizer.chat_template", str, "")
        spelled = [
            token
            for text in (_GEMMA4_STOPS if model == "gemma4" else _STOPS)
            if (token := self.ids.get(text)) is not None
            and (model == "gemma4" or token in named or self._is_no_word(text, template))
        ]
        self.types[spelled] = TokenType.CONTROL
        self.stop_ids = named.union(spelled)
        if "<|return|>" in self.ids and "<|call|>" in self.ids:  # Harmony: a reply goes on after it
            self.stop_ids -= {self.ids.get("<|end|>")}
        self.suppressed_ids = listed("ggml.suppress_tokens")  # never sampled
        # The options of transformers' added tokens. Only our converter writes these keys.
        self.lstrip, self.rstrip, self.single_word = (
            listed(f"added_tokens.{option}") for option in ADDED_TOKEN_OPTIONS
        )

        self.control = self.ids_of_type(TokenType.CONTROL) | self.ids_of_type(TokenType.UNKNOWN)
        user_defined = self.ids_of_type(TokenType.USER_DEFINED)
        self.blanks = frozenset(i for i in user_defined if not self.tokens[i].strip("▁ \t\r\n"))
        self.user_defined = user_defined - self.blanks

    def ids_of_type(self, token_type: TokenType) -> frozenset[int]:
        return frozenset(np.flatnonzero(self.types == token_type).tolist())

    def _is_no_word(self, end: str, template: str) -> bool:
        """One model's end token is another's word: to Gemma and Qwen, "</s>" is HTML."""
        bos = None if self.bos_id is None else self.tokens[self.bos_id]
        if (bos, end) in (("<s>", "</s>"), ("<bos>", "<eos>")):
            return True
        if (bos, end) == ("<bos>", "</s>"):
            return False
        control = self.types[self.ids[end]] == TokenType.CONTROL
        return control or looks_like_marker(end) or end in template
