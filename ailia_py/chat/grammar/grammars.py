"""A model's vocabulary as llguidance sees it, and the grammars compiled against it."""

from __future__ import annotations

import functools
import threading
from typing import TYPE_CHECKING

from ailia_py.chat.formats import ReplyFormat
from ailia_py.chat.grammar.lark import parser_limits
from ailia_py.errors import InvalidInputError

if TYPE_CHECKING:
    import numpy as np
    from llguidance import LLMatcher, LLTokenizer

    from ailia_loaders.tokenizer import Tokenizer

__all__ = ["Grammars"]

CACHED_GRAMMARS = 16
# Where the grammar dictates the text, the model still chooses the tokens that spell it. Forcing
# them would call back into the tokenizer at each step, which costs more than the mask.
_OPTIONS = '%llguidance {"no_forcing": true}\n'


class _Vocabulary:
    """What llguidance's `TokenizerWrapper` reads."""

    def __init__(self, tokenizer: Tokenizer, format: ReplyFormat) -> None:
        self._tokenizer = tokenizer
        self.bos_token_id = tokenizer.bos_id
        self.eos_token_id = min(tokenizer.stop_ids)
        self.tokens = [tokenizer.token_bytes(token) for token in range(len(tokenizer))]
        special = {token for token, data in enumerate(self.tokens) if not data}
        special |= tokenizer.stop_ids | tokenizer.marker_ids | set(format.marker_ids.values())
        self.special_token_ids = sorted(special)
        for token in special:
            self.tokens[token] = f"<[{token}]>".encode()

    def __call__(self, data: bytes) -> list[int]:
        return self._tokenizer.encode_segments([(data.decode(errors="ignore"), False)])


class Grammars:
    """Builds nothing until first asked: a large vocabulary takes seconds."""

    def __init__(self, tokenizer: Tokenizer, format: ReplyFormat) -> None:
        self.tokenizer, self.format = tokenizer, format
        self._lock = threading.Lock()
        self._compiled: dict[str, LLMatcher] = {}
        self.special_ids: frozenset[int] = frozenset()  # no text; known once there is a matcher
        self._holding: dict[bytes, list[tuple[int, bytes]]] = {}

    @functools.cached_property
    def _vocabulary(self) -> LLTokenizer:
        from llguidance import LLTokenizer, TokenizerWrapper

        vocabulary = _Vocabulary(self.tokenizer, self.format)
        self.special_ids = frozenset(vocabulary.special_token_ids)
        wrapper = TokenizerWrapper(vocabulary)
        return LLTokenizer(wrapper, eos_token=sorted(self.tokenizer.stop_ids))

    def matcher(self, grammar: str) -> LLMatcher:
        """A new matcher at the start of a Lark grammar."""
        from llguidance import LLMatcher

        with self._lock:
            if (matcher := self._compiled.pop(grammar, None)) is None:
                lark = LLMatcher.grammar_from_lark(_OPTIONS + grammar)
                matcher = LLMatcher(self._vocabulary, lark, log_level=0, limits=parser_limits())
                if matcher.is_error():
                    cause = matcher.get_error().splitlines()[0]
                    if "symbols.len()" in cause:
                        cause = "together they are too large for one grammar"
                    raise InvalidInputError(f"the schemas cannot be enforced: {cause}")
            self._compiled[grammar] = matcher
            if len(self._compiled) > CACHED_GRAMMARS:
                del self._compiled[next(iter(self._compiled))]
            return matcher.deep_copy()

    def mask(self, matcher: LLMatcher) -> np.ndarray:
        import numpy as np

        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        return np.unpackbits(bits, count=len(self.tokenizer), bitorder="little").view(np.bool_)

    def spell(self, data: bytes) -> list[int] | None:
        """Tokens that spell the bytes; None if they end inside a character."""
        text = data.decode(errors="ignore")
        return self._vocabulary.greedy_tokenize(text) if text.encode() == data else None

    def tokenize(self, data: bytes) -> list[int]:
        """The tokenizer's own tokens for the bytes, in the middle of a text; or else `spell`'s."""
        # After a line break, no tokenizer puts a space first.
        ids = self.tokenizer.encode_segments([("\n" + data.decode(errors="ignore"), False)])
        for start in range(min(3, len(ids))):
            if b"".join(map(self.tokenizer.token_bytes, ids[start:])) == data:
                return ids[start:]
        return self.spell(data) or []

    @functools.cached_property
    def rare_letters(self) -> list[int]:
        """Two tokens that are seldom both allowed, except in free text."""
        return [*(self.spell(b"q") or [])[:1], *(self.spell(b"z") or [])[:1]]

    def completions(self, marker: str, held: str) -> list[tuple[int, bytes]]:
        """The tokens that would complete a marker after `held`, each with what it adds beyond."""
        if marker in self.format.marker_ids:
            return [(self.format.marker_ids[marker], b"")]
        text, before = marker.encode(), held.encode()
        if text not in self._holding:
            every = map(self.tokenizer.token_bytes, range(len(self.tokenizer)))
            self._holding[text] = [(t, data) for t, data in enumerate(every) if text[-1:] in data]
        splits = ((token, (before + data).partition(text)) for token, data in self._holding[text])
        return [(token, beyond) for token, (_, found, beyond) in splits if found]
