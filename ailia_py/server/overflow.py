"""A prompt that is too long, in the words on which agents shorten their history and try again."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ailia_py.errors import ContextFullError

if TYPE_CHECKING:
    from ailia_py.engine import Engine

__all__ = ["LengthCheck"]


class LengthCheck:
    """Raises `ContextFullError` for a prompt that `engine` could not answer even alone."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._longest_token = max(map(len, engine.model.tokenizer.tokens))

    def characters(self, count: int) -> None:
        """Spares tokenizing a text that the longest tokens could not fit into the context."""
        if (least := -(-count // self._longest_token)) > self._engine.n_ctx:
            self.tokens(least, f" The count is the least that {count:,} characters can take.")

    def tokens(self, count: int, note: str = "") -> None:
        if count <= (longest := self._engine.longest_prompt):
            return
        if (context := longest + 1) < self._engine.n_ctx:
            note += " The KV cache holds no more; raise --cache-memory."
        elif count == context:
            note += " The reply needs one of them."
        # Claude Code reads both numbers from the first sentence, so they have no separators.
        raise ContextFullError(
            f"prompt is too long: {count} tokens > {min(context, count - 1)} maximum. "
            f"This model's maximum context length is {context} tokens.{note}"
        )
