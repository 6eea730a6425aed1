"""The tokenizer: cuts out added tokens, has the rest merged, and turns ids back into bytes."""

import copy
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import groupby
from typing import Any

from gguf import TokenType
from gguf.vocab import bytes_to_unicode

from ailia_loaders.errors import BrokenFileError, InvalidInputError, UnsupportedError
from ailia_loaders.tokenizer.merging import ListedMerges, Merger, ScoredMerges
from ailia_loaders.tokenizer.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer
from ailia_loaders.tokenizer.vocabulary import Vocabulary, read_list, read_value

__all__ = ["Tokenizer"]

Piece = str | int  # text that is still to be merged, or a finished token

_MODELS = ("gemma4", "gpt2", "llama")
_NAMED_TEMPLATE = "tokenizer.chat_template."
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")
_PHI3_KEEPS_SPACE_AFTER = ("<unk>", "<s>", "<|endoftext|>")


class Tokenizer:
    """Built from a GGUF file's metadata, of which it keeps only the list of tokens."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._model, pre = _identify(metadata)
        self._vocabulary = vocabulary = Vocabulary(metadata, self._model)
        self.tokens = vocabulary.tokens
        self.added_ids = vocabulary.control | vocabulary.user_defined
        self.bos_id, self.eos_id = vocabulary.bos_id, vocabulary.eos_id
        self.stop_ids, self.suppressed_ids = vocabulary.stop_ids, vocabulary.suppressed_ids
        self.chat_template: str | None = read_value(metadata, "tokenizer.chat_template", str, None)
        self.chat_templates: Mapping[str, str] = {  # the others, such as "tool_use"
            key.removeprefix(_NAMED_TEMPLATE): read_value(metadata, key, str, None)
            for key in metadata
            if key.startswith(_NAMED_TEMPLATE)
        }

        sentencepiece = self._model == "llama"
        add_bos = read_value(metadata, "tokenizer.ggml.add_bos_token", bool, not pre or pre.add_bos)
        # Some Gemma 4 files say no, and the model talks nonsense without it.
        self.add_bos: bool = self.bos_id is not None and (add_bos or self._model == "gemma4")
        self._space_prefix = sentencepiece and read_value(
            metadata, "tokenizer.ggml.add_space_prefix", bool, True
        )
        # Phi-3's markers swallow the white space after them. GGUF has no key for that.
        self._markers_strip = bool(re.search("(?i)phi-?3", str(metadata.get("general.name"))))

        merges: ListedMerges | ScoredMerges
        if not sentencepiece:
            merges = ListedMerges(vocabulary, read_list(metadata, "tokenizer.ggml.merges", {str}))
        elif "tokenizer.ggml.scores" in metadata:
            scores = read_list(metadata, "tokenizer.ggml.scores", {float, int}, len(self))
            merges = ScoredMerges(scores)
        else:
            merges = ScoredMerges([0.0] * len(self))
        self._merger = Merger(vocabulary, merges, pre)

    def __len__(self) -> int:
        return len(self.tokens)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Tokenizer":
        return copy.copy(self)  # the tables never change, so copies share them

    def token_id(self, text: str) -> int | None:
        """The id of the token that the vocabulary spells this way."""
        return self._vocabulary.ids.get(text)

    def encode(self, text: str, special: bool = True) -> list[int]:
        """Adds no BOS. Without `special`, control tokens stay text; user-defined ones match."""
        pattern = self._added_pattern if special else self._user_defined_pattern
        return self._encode_pieces(self._cut(_checked(text), pattern))

    def encode_segments(self, segments: Iterable[tuple[str, bool]]) -> list[int]:
        """Encodes (text, parse_special) runs as one text.

        No added token is matched inside a False run or across its edges.
        """
        runs = ((text, bool(special)) for text, special in segments if _checked(text))
        pieces: list[Piece] = []
        for special, group in groupby(runs, key=lambda run: run[1]):
            text = "".join(text for text, _ in group)
            pieces += self._cut(text, self._added_pattern) if special else [text]
        return self._encode_pieces(pieces)

    def token_bytes(self, id: int, special: bool = False) -> bytes:
        """What a token prints, which may be part of a character. Control tokens need `special`."""
        if not 0 <= id < len(self.tokens):
            raise InvalidInputError(f"token id {id} is outside the vocabulary of {len(self)}")
        text, kind = self.tokens[id], self._vocabulary.types.item(int(id))
        if kind in (TokenType.CONTROL, TokenType.UNKNOWN):
            return text.encode() if special else b""
        if kind == TokenType.USER_DEFINED and id not in self._vocabulary.blanks:
            return text.encode()
        if kind == TokenType.BYTE and (byte := _BYTE_TOKEN.fullmatch(text)):
            return bytes.fromhex(byte[1])
        if kind == TokenType.UNUSED:
            return b""
        if self._model == "gpt2":
            return b"".join([self._bytes_of_symbols.get(c) or c.encode() for c in text])
        return text.replace("▁", " ").encode()

    def decode(self, ids: Iterable[int], special: bool = False) -> str:
        """The inverse of `encode`, so it drops the space that SentencePiece puts before a text."""
        text = b"".join(self.token_bytes(int(i), special) for i in ids).decode(errors="replace")
        return text.removeprefix(" ") if self._space_prefix else text

    def _encode_pieces(self, pieces: Iterable[Piece]) -> list[int]:
        ready = list(self._prepare(pieces))
        texts = dict.fromkeys(piece for piece in ready if isinstance(piece, str))
        encode = self._merger.encoder_for("".join(texts))
        ids: list[int] = []
        for piece in ready:
            ids += encode(piece) if isinstance(piece, str) else [piece]
        return ids

    def _prepare(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        """Joins neighbouring texts, and spells them as the vocabulary does."""
        strip = False
        for is_text, group in groupby(pieces, key=lambda piece: isinstance(piece, str)):
            if not is_text:
                markers = list(map(int, group))
                yield from markers
                last = self.tokens[markers[-1]]
                strip = self._markers_strip and last not in _PHI3_KEEPS_SPACE_AFTER
                continue
            text = "".join(map(str, group))
            for piece in self._cut(
                text.lstrip(" \t\n\r\v\f") if strip else text, self._blank_pattern
            ):
                yield from self._respell(piece) if isinstance(piece, str) else [piece]

    def _respell(self, text: str) -> Iterator[Piece]:
        if self._model == "gpt2":
            yield text
        elif self._model == "llama":
            yield "▁" * self._space_prefix + text.replace(" ", "▁")
        else:  # Gemma 4 merges line by line, and takes a run of newlines whole if it can
            for run in re.findall("\n+|[^\n]+", text.replace(" ", "▁")):
                yield self._vocabulary.ids.get(run, run) if run[0] == "\n" else run

    def _cut(self, text: str, pattern: re.Pattern[str] | None) -> Iterator[Piece]:
        for index, part in enumerate(pattern.split(text) if pattern else [text]):
            if part:
                yield self._vocabulary.ids[part] if index % 2 else part

    def _pattern_of(self, ids: frozenset[int]) -> re.Pattern[str] | None:
        longest_first = sorted({self.tokens[i] for i in ids} - {""}, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first))})") if longest_first else None

    @cached_property
    def _added_pattern(self) -> re.Pattern[str] | None:
        return self._pattern_of(self.added_ids)

    @cached_property
    def _user_defined_pattern(self) -> re.Pattern[str] | None:
        return self._pattern_of(self._vocabulary.user_defined)

    @cached_property
    def _blank_pattern(self) -> re.Pattern[str] | None:
        return self._pattern_of(self._vocabulary.blanks)

    @cached_property
    def _bytes_of_symbols(self) -> dict[str, bytes]:
        return {symbol: bytes([byte]) for byte, symbol in bytes_to_unicode().items()}


def _identify(metadata: Mapping[str, Any]) -> tuple[str, PreTokenizer | None]:
    model = read_value(metadata, "tokenizer.ggml.model", str, None)
    if model is None:
        raise BrokenFileError("the file has no tokenizer: tokenizer.ggml.model is missing")
    if model not in _MODELS:
        raise UnsupportedError(f"unknown tokenizer {model!r}; supported: {', '.join(_MODELS)}")
    if model != "gpt2":
        return model, None
    name = read_value(metadata, "tokenizer.ggml.pre", str, None) or "default"
    if name == "gemma4":
        return name, None
    if name not in PRE_TOKENIZERS:
        supported = ", ".join(sorted(PRE_TOKENIZERS))
        raise UnsupportedError(f"unknown pre-tokenizer {name!r}; supported: {supported}")
    return model, PRE_TOKENIZERS[name]


def _checked(text: str) -> str:
    if not isinstance(text, str):
        raise InvalidInputError(f"text must be a str, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidInputError(
            f"the text is not valid Unicode: it has a lone surrogate, "
            f"U+{ord(text[error.start]):04X}, at character {error.start}"
        ) from None
    return text
