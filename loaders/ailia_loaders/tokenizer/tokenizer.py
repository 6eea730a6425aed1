"""The tokenizer: cuts out added tokens, has the rest merged, and turns ids back into bytes."""

import copy
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import groupby
from typing import Any

import tokenizers
from gguf import TokenType
from gguf.vocab import bytes_to_unicode
from tokenizers import normalizers

from ailia_loaders.errors import BrokenFileError, InvalidInputError, UnsupportedError
from ailia_loaders.tokenizer.export import Spelling, exported
from ailia_loaders.tokenizer.markers import looks_like_marker, template_writes
from ailia_loaders.tokenizer.merging import ListedMerges, Merger, ScoredMerges
from ailia_loaders.tokenizer.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer
from ailia_loaders.tokenizer.vocabulary import Vocabulary, read_list, read_value

__all__ = ["Tokenizer"]

Piece = str | int  # text that is still to be merged, or a finished token

_MODELS = ("gemma4", "gpt2", "llama")
_NAMED_TEMPLATE = "tokenizer.chat_template."
_NORMALIZERS = (
    "tokenizer.ggml.normalizer.",
    "tokenizer.ggml.precompiled_charsmap",
    "tokenizer.ggml.remove_extra_whitespaces",
)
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

        self._nfc = pre is not None and pre.nfc
        sentencepiece = self._model == "llama"
        add_bos = read_value(metadata, "tokenizer.ggml.add_bos_token", bool, not pre or pre.add_bos)
        # Some Gemma 4 files say no, and the model talks nonsense without it.
        self.add_bos: bool = self.bos_id is not None and (add_bos or self._model == "gemma4")
        # No Gemma has the prefix, but Ollama's files do not say so.
        gemma = str(metadata.get("general.architecture")).startswith("gemma")
        self._space_prefix = sentencepiece and read_value(
            metadata, "tokenizer.ggml.add_space_prefix", bool, not gemma
        )
        # Phi-3's markers swallow the white space after them, and published files do not say so.
        self._phi3 = bool(re.search("(?i)phi-?3", str(metadata.get("general.name"))))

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

    @cached_property
    def marker_ids(self) -> frozenset[int]:
        """The added tokens that give a conversation its structure. The others are ordinary words.

        They are the control tokens, and the user-defined ones that begin or end a text, are spelled
        like markers, or are written by one of the file's templates.
        """
        user_defined = self._vocabulary.user_defined
        templates = [self.chat_template or "", *self.chat_templates.values()]
        return self._vocabulary.control.union(
            user_defined & {self.bos_id, *self.stop_ids},
            (token for token in user_defined if looks_like_marker(self.tokens[token])),
            *map(self.markers_written_by, templates),
        )

    def markers_written_by(self, template: str) -> frozenset[int]:
        """The user-defined tokens that the Jinja source `template` uses as markers."""
        user_defined = self._vocabulary.user_defined if template else ()
        return frozenset(i for i in user_defined if template_writes(template, self.tokens[i]))

    def normalize(self, text: str) -> str:
        """`text` as the model reads it: in NFC, if it was trained so."""
        return normalizers.NFC().normalize_str(text) if self._nfc and not text.isascii() else text

    def encode(self, text: str, special: bool = True) -> list[int]:
        """Adds no BOS. Without `special`, control tokens stay text; user-defined ones match."""
        pattern = self._marker_pattern if special else self._printed_marker_pattern
        return self._encode_pieces(self._cut_added(_checked(text), pattern))

    def encode_after(self, token: int, text: str) -> list[int]:
        """`encode` for a text that goes on after `token`: only a marker begins a new one."""
        pieces = self._cut_added(_checked(text), self._marker_pattern)
        return self._encode_pieces([token, *pieces])[1:]

    def encode_segments(self, segments: Iterable[tuple[str, bool]]) -> list[int]:
        """Encodes (text, parse_special) runs as one text.

        No added token is matched inside a False run or across its edges.
        """
        runs = ((text, bool(special)) for text, special in segments if _checked(text))
        pieces: list[Piece] = []
        for special, group in groupby(runs, key=lambda run: run[1]):
            text = "".join(text for text, _ in group)
            pieces += self._cut_added(text, self._marker_pattern) if special else [text]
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

    def to_tokenizers(self) -> tokenizers.Tokenizer:
        """One of the `tokenizers` library that gives the ids of `encode`."""
        spelling = Spelling(self._model, self._nfc, self._space_prefix)
        model = self._merger.whole_model()
        return exported(model, self._vocabulary, spelling, self.marker_ids, self._rstrip_ids)

    @property
    def padding_id(self) -> int | None:
        """The token that the file names for padding, unless text may hold it as a word."""
        token = getattr(self._vocabulary, "padding_id", None)  # an older pickle has none
        return token if token in self.marker_ids else None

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
        joined: list[Piece] = []
        for is_text, group in groupby(pieces, key=lambda piece: isinstance(piece, str)):
            run = list(group)
            joined += ["".join(map(str, run))] if is_text else run
        for before, text, after in zip([-1, *joined], joined, [*joined[1:], -1], strict=False):
            if not isinstance(text, str):
                yield text
                continue
            text = text.lstrip() if before in self._rstrip_ids else text
            text = text.rstrip() if after in self._vocabulary.lstrip else text
            # A marker begins a new text, and a word does not.
            prefix = self._space_prefix and (before == -1 or before in self.marker_ids)
            for piece in self._cut(self.normalize(text), self._blank_pattern):
                yield from self._respell(piece, prefix) if isinstance(piece, str) else [piece]

    def _respell(self, text: str, space_prefix: bool) -> Iterator[Piece]:
        if self._model == "gpt2":
            yield text
        elif self._model == "llama":
            yield "▁" * space_prefix + text.replace(" ", "▁")
        else:  # Gemma 4 merges line by line, and takes a run of newlines whole if it can
            for run in re.findall("\n+|[^\n]+", text.replace(" ", "▁")):
                yield self._vocabulary.ids.get(run, run) if run[0] == "\n" else run

    def _cut_added(self, text: str, markers: re.Pattern[str] | None) -> Iterator[Piece]:
        """Markers go first, as in transformers: no word overlaps one, and NFC makes none."""
        for piece in self._cut(text, markers):
            if isinstance(piece, str):
                yield from self._cut(self.normalize(piece), self._word_pattern)
            else:
                yield piece

    def _cut(self, text: str, pattern: re.Pattern[str] | None) -> Iterator[Piece]:
        for index, part in enumerate(pattern.split(text) if pattern else [text]):
            if part:
                yield self._vocabulary.ids[part] if index % 2 else part

    def _pattern_of(
        self, ids: frozenset[int], single_words: frozenset[int] = frozenset()
    ) -> re.Pattern[str] | None:
        longest_first = sorted({self.tokens[i] for i in ids} - {""}, key=len, reverse=True)
        alone = {self.tokens[i] for i in single_words}
        choices = [
            rf"(?<!\w){re.escape(text)}(?!\w)" if text in alone else re.escape(text)
            for text in longest_first
        ]
        return re.compile(f"({'|'.join(choices)})") if choices else None

    @cached_property
    def _word_ids(self) -> frozenset[int]:
        return self._vocabulary.user_defined - self.marker_ids

    @cached_property
    def _rstrip_ids(self) -> frozenset[int]:
        markers = self.marker_ids if self._phi3 else ()
        return self._vocabulary.rstrip.union(
            token for token in markers if self.tokens[token] not in _PHI3_KEEPS_SPACE_AFTER
        )

    @cached_property
    def _marker_pattern(self) -> re.Pattern[str] | None:
        return self._pattern_of(self.marker_ids)

    @cached_property
    def _printed_marker_pattern(self) -> re.Pattern[str] | None:
        return self._pattern_of(self._vocabulary.user_defined & self.marker_ids)

    @cached_property
    def _word_pattern(self) -> re.Pattern[str] | None:
        return self._pattern_of(self._word_ids, self._vocabulary.single_word)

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
    for key, value in metadata.items():
        if key.startswith(_NORMALIZERS) and value:
            raise UnsupportedError(
                f"the tokenizer normalizes text by {key}, which is not supported"
            )
    name = read_value(metadata, "tokenizer.ggml.pre", str, None) or "default"
    if name == "gemma4":  # whatever the model is called: Ollama says "llama"
        return name, None
    if model != "gpt2":
        return model, None
    if name == "default":
        name = _unnamed_pre_tokenizer(metadata)
    if name not in PRE_TOKENIZERS:
        supported = ", ".join(sorted(PRE_TOKENIZERS))
        raise UnsupportedError(f"unknown pre-tokenizer {name!r}; supported: {supported}")
    return model, PRE_TOKENIZERS[name]


def _unnamed_pre_tokenizer(metadata: Mapping[str, Any]) -> str:
    """Llama 3 and Qwen 1.5 are older than `tokenizer.ggml.pre`, and their first files lack it."""
    if metadata.get("general.architecture") == "qwen2":
        return "qwen2"
    tokens = read_value(metadata, "tokenizer.ggml.tokens", list, [])
    return "llama-bpe" if "<|begin_of_text|>" in tokens else "default"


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
