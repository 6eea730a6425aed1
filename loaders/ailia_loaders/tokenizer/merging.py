"""Byte-pair merging by the `tokenizers` library, on no more of the vocabulary than is needed.

Handing the library all of Gemma 4's merges takes seconds and over a hundred megabytes. But a merge
can apply only if its result occurs in the text, so a model made of the text's own substrings gives
the same ids, and is built in milliseconds.
"""

import marshal
from collections.abc import Callable, Iterable
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from gguf import TokenType
from tokenizers import Regex, pre_tokenizers

from ailia_loaders.startup_cache import cached_bytes
from ailia_loaders.tokenizer.pre_tokenizers import PreTokenizer
from ailia_loaders.tokenizer.vocabulary import Vocabulary

__all__ = ["ListedMerges", "Merger", "ScoredMerges"]

Pair = tuple[str, str]

# Costs, in units of one substring look-up. Small models are used until they have together cost as
# much as the whole one, which is then built and kept: at worst, twice the least work.
_WHOLE_MODEL_COST_PER_TOKEN = 16
_SMALL_MODEL_COST = 10_000
_CACHED_MERGES = 100_000  # fewer are indexed in a moment


class ListedMerges:
    """The file's own list, in rank order, kept as each merge's result and the place of its seam."""

    def __init__(self, vocabulary: Vocabulary, merges: list[str]) -> None:
        self._tokens = vocabulary.tokens
        index = partial(_index_merges, vocabulary, merges)
        if len(merges) < _CACHED_MERGES:
            table = index()
        else:  # the key is all that the table is made of, this code included; it is never read back
            key = marshal.dumps([Path(__file__).read_bytes(), [*self._tokens], [*merges]], 2)
            table = cached_bytes("merges", key, index)
        self._results, self._seams = np.frombuffer(table, np.int32).reshape(2, -1)

    def results_among(self, ids: list[int]) -> set[int]:
        return set(np.intersect1d(self._results, ids).tolist()) if ids else set()

    def among(self, ids: dict[str, int]) -> list[Pair]:
        """The merges that stay within these tokens, first rank first."""
        wanted = np.zeros(len(self._tokens), dtype=bool)
        wanted[list(ids.values())] = True
        ranks = np.flatnonzero(wanted[self._results])
        results = map(self._tokens.__getitem__, self._results[ranks].tolist())
        seams = self._seams[ranks].tolist()
        halves = (
            (ids.get(text[:seam], -1), ids.get(text[seam:], -1))
            for text, seam in zip(results, seams, strict=True)
        )
        # The vocabulary's own strings, not a million new ones.
        return [(self._tokens[a], self._tokens[b]) for a, b in halves if a >= 0 and b >= 0]


def _index_merges(vocabulary: Vocabulary, merges: list[str]) -> bytes:
    joined = map(str.replace, merges, repeat(" "), repeat(""))
    results = np.fromiter(map(vocabulary.ids.get, joined, repeat(-1)), np.int32, len(merges))
    seams = np.fromiter(map(str.find, merges, repeat(" ")), np.int32, len(merges))
    usable = (results >= 0) & (seams > 0)
    return results[usable].tobytes() + seams[usable].tobytes()


class ScoredMerges:
    """SentencePiece lists none: any two tokens that spell a third merge, best score first."""

    def __init__(self, scores: list[float]) -> None:
        self._scores = np.array(scores, dtype=np.float32)

    def among(self, ids: dict[str, int]) -> list[Pair]:
        # SentencePiece breaks ties leftmost first. They arise in runs of spaces, where a longer
        # left part is one that has been growing from the left.
        scores = self._scores[list(ids.values())].tolist()
        ranked = sorted(
            (-score, -seam, -len(text), text)
            for text, score in zip(ids, scores, strict=True)
            for seam in range(1, len(text))
            if text[:seam] in ids and text[seam:] in ids
        )
        return [(text[:-seam], text[-seam:]) for _, seam, _, text in ranked]


class Merger:
    """With a pre-tokenizer it merges bytes; without, characters, and falls back to byte tokens."""

    def __init__(
        self, vocabulary: Vocabulary, merges: ListedMerges | ScoredMerges, pre: PreTokenizer | None
    ) -> None:
        self._vocabulary, self._merges, self._pre = vocabulary, merges, pre
        self._lengths = sorted(set(map(len, vocabulary.tokens)) - {0})
        self._budget = _WHOLE_MODEL_COST_PER_TOKEN * len(vocabulary.tokens)
        # An added word that matches only when alone may also be a part of longer ones.
        words = [i for i in vocabulary.single_word if vocabulary.tokens[i].isalnum()]
        self._parts = merges.results_among(words) if isinstance(merges, ListedMerges) else set()
        self._whole: tokenizers.Tokenizer | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_whole": None}

    def encoder_for(self, text: str) -> Callable[[str], list[int]]:
        """A function that encodes any part of `text`."""
        model = self._whole or self._choose_model(text)
        return lambda part: model.encode(part).ids

    def whole_model(self) -> tokenizers.Tokenizer:
        """A new one that knows every token's id, though no text merges into a marker."""
        return self._build(self._vocabulary.tokens, listed=self._vocabulary.ids)

    def _choose_model(self, text: str) -> tokenizers.Tokenizer:
        n_symbols = len(text.encode()) if self._pre else len(text)
        self._budget -= _SMALL_MODEL_COST + n_symbols * len(self._lengths)
        if self._budget < 0:
            self._whole = self._build(self._vocabulary.tokens)
            return self._whole
        if self._pre:
            text = "".join(word for word, _ in _byte_level().pre_tokenize_str(text))
        substrings = (text[i : i + n] for n in self._lengths for i in range(len(text) - n + 1))
        return self._build(set(filter(self._vocabulary.ids.__contains__, substrings)))

    def _build(
        self, tokens: Iterable[str], listed: dict[str, int] | None = None
    ) -> tokenizers.Tokenizer:
        vocabulary = self._vocabulary
        ids = {text: vocabulary.ids[text] for text in tokens}
        # Text that spells a marker or a byte token must not merge its way into one.
        byte_ids = vocabulary.ids_of_type(TokenType.BYTE)
        for token_id in vocabulary.control | (vocabulary.user_defined - self._parts) | byte_ids:
            if len(vocabulary.tokens[token_id]) != 1:
                ids.pop(vocabulary.tokens[token_id], None)
        merges = self._merges.among(ids)
        ids |= listed or {}

        if self._pre:
            bpe = tokenizers.models.BPE(ids, merges, ignore_merges=self._pre.whole_words)
            model = tokenizers.Tokenizer(bpe)
            splits = [pre_tokenizers.Split(Regex(p), "isolated") for p in self._pre.patterns]
            model.pre_tokenizer = pre_tokenizers.Sequence([*splits, _byte_level()])
            return model

        fallbacks = [f"<0x{byte:02X}>" for byte in range(256)]
        options: dict[str, Any] = {"byte_fallback": True}
        if vocabulary.unknown_id is not None:
            options["unk_token"] = vocabulary.tokens[vocabulary.unknown_id]
            fallbacks.append(options["unk_token"])
        ids.update((text, vocabulary.ids[text]) for text in fallbacks if text in vocabulary.ids)
        return tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, **options))


def _byte_level() -> pre_tokenizers.ByteLevel:
    return pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
