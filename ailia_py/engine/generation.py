"""One sequence as the scheduler sees it: its tokens, its sampler and its limits."""

from bisect import bisect_left
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from ailia_py.chat import MEDIA_ID, Constraint, Prompt
from ailia_py.chat.grammar.preview import Preview
from ailia_py.errors import AiliaError

from .logprobs import Logprobs, logprobs_of
from .media import Encoded
from .sampling import Distribution, Sampler, Shortlist, drawn

__all__ = ["Draft", "Finish", "Generation", "Logprobs"]

Finish: TypeAlias = Literal["stop", "length", "context", "cancelled", "error"]


class Draft(NamedTuple):
    """A token to verify, and the `distribution` that it was drawn from, unless it is a guess."""

    token: int
    distribution: Distribution | None = None


class Generation:
    """`Engine.submit` makes one, and each `Engine.step` may add to `tokens` or set `finish`."""

    def __init__(
        self,
        prompt: Prompt,
        media: Sequence[Encoded],
        sampler: Sampler,
        constraint: Constraint | None,
        stop_ids: Collection[int],
        max_tokens: int | None,
        n_ctx: int,
        top_logprobs: int | None,
        score_prompt: int = 0,
    ) -> None:
        self.prompt = prompt
        self.tokens: list[int] = []  # without the stop token
        self.logprobs: list[Logprobs] = []  # one for each token, if asked for
        self.stop_logprobs: tuple[int, Logprobs] | None = None  # the stop token, and the same
        self.prompt_logprobs: list[Logprobs] = []  # for the tokens that are scored
        self._first_scored = max(1, score_prompt)
        self._to_score = len(prompt.ids) - 1 if score_prompt else 0
        self.finish: Finish | None = "length" if max_tokens == 0 == self._to_score else None
        self.error: AiliaError | None = None
        self.cached_tokens = 0  # of the prompt, that were found in the cache
        self.drafted = self.accepted = 0

        self.sampler = sampler
        self.adapter_number = 0  # see `NamedAdapters`
        self.hidden: Tensor | None = None  # at the position before the newest token
        # The whole sequence, where a negative number stands for one media item's content.
        self.sequence = list(prompt.ids)
        self._media = list(zip((each.positions for each in prompt.media), media, strict=True))
        for positions, encoded in self._media:
            for position in positions:
                # With M-RoPE, equal embeddings in another grid must not be taken for a prefix.
                self.sequence[position] = encoded.key + min(prompt.ids[position] - MEDIA_ID, 0)
        sampler.accept_prompt(self.sequence)
        self.is_plain = sampler.is_plain and constraint is None  # the highest logits decide alone
        self._constraint, self.stop_ids, self._top_logprobs = constraint, stop_ids, top_logprobs
        self._max_tokens, room = max_tokens, n_ctx - len(self.sequence)
        self.room = room if max_tokens is None else min(room, max_tokens)  # for more tokens
        self.needs_preparing = not self.is_plain or top_logprobs is not None
        self._proposed_from: Tensor | None = None  # the logits, if they are to be reported

    @property
    def keys(self) -> list[int]:
        """The released name of `sequence`."""
        return self.sequence

    @property
    def unscored(self) -> range:
        """The positions in the prompt whose logits are still to be given to `score`."""
        return range(self._first_scored - 1 + len(self.prompt_logprobs), self._to_score)

    def score(self, logits: Tensor) -> None:
        """Record how likely the prompt's next tokens were, from the first `unscored` rows."""
        start = self.unscored.start + 1
        with self._failing_alone():
            tokens = self.sequence[start : start + len(logits)]
            self.prompt_logprobs += logprobs_of(logits, tokens, self._top_logprobs or 0)
        if self._max_tokens == 0 and not self.unscored:
            self.end("length")

    def end(self, finish: Finish, error: AiliaError | None = None) -> None:
        """Give it this `finish`, and an `error` for its reader, unless it has already ended."""
        if self.finish is None:
            self.error = error  # first: a reader on another thread looks once it sees `finish`
            self.finish = finish

    def inputs(self, start: int, stop: int) -> tuple[list[int], Tensor | None]:
        """A stretch of the sequence as ids, and the embeddings of the media in it."""
        if not self._media:
            return self.sequence[start:stop], None
        pieces = [
            encoded.embeddings[bisect_left(positions, start) : bisect_left(positions, stop)]
            for positions, encoded in self._media
        ]
        ids = [max(key, -1) for key in self.sequence[start:stop]]
        return ids, torch.cat(pieces) if any(map(len, pieces)) else None

    def preview(self) -> Preview | None:
        """`Constraint.preview`. A caller's own constraint need only have `allowed` and `accept`."""
        return self._constraint.preview() if isinstance(self._constraint, Constraint) else None

    def advance(
        self, logits: Tensor, drafts: Sequence[Draft] = (), shortlists: Sequence[Shortlist] = ()
    ) -> int:
        """Commit a token for each row of logits, until one differs from its draft.

        Returns how many drafts were kept. The rows' `shortlists` spare a GPU its many launches.
        """
        kept = 0
        with self._failing_alone():
            for row, draft in zip(logits, [*drafts, None], strict=True):
                if shortlists and self.is_plain:
                    target = self.sampler.among(shortlists[kept])
                else:
                    target = self._distribution(row)
                if draft is None or draft.distribution is None:
                    token = self.sampler.draw(target)
                else:
                    token = self.sampler.verify(target, draft.distribution, draft.token)
                self._commit(token, row)
                if self.finish or draft is None or token != draft.token:
                    break
                kept += 1
        self.drafted += len(drafts)
        self.accepted += kept
        return kept

    def propose(self, logits: Tensor) -> Tensor:
        """Half of `advance`, for one row: the token [1], still on the device. `settle` follows."""
        return self.sampler.pick(self.sampler.distribution(logits, self.prepare(logits[None], 0)))

    def prepare(self, logits: Tensor, row: int) -> Tensor | None:
        """Before a token is drawn from that row of `logits`: its mask. `settle` follows."""
        if self._top_logprobs is not None:
            self._proposed_from = logits[row].clone()
        if self._constraint is not None:
            with self._failing_alone():
                return self._constraint.allowed()
        return None

    def settle(self, token: int) -> None:
        """Commit the proposed token, now that it has been read."""
        if self.finish is None:
            try:  # `_failing_alone` would double the cost of a token
                self._commit(drawn(token), self._proposed_from)
            except AiliaError as error:
                self.end("error", error)

    @contextmanager
    def _failing_alone(self) -> Iterator[None]:
        """One reply's failure must not end the others in its batch."""
        try:
            yield
        except AiliaError as error:
            self.end("error", error)

    def _distribution(self, logits: Tensor) -> Distribution:
        allowed = None if self._constraint is None else self._constraint.allowed()
        return self.sampler.distribution(logits, allowed)

    def _commit(self, token: int, logits: Tensor | None) -> None:
        scores = []
        if self._top_logprobs is not None and logits is not None:
            scores = logprobs_of(logits[None], [token], self._top_logprobs)
        if token in self.stop_ids:
            self.stop_logprobs = (token, scores[0]) if scores else None
            self.end("stop")
            return
        if self._constraint is not None:
            self._constraint.accept(token)
        self.logprobs += scores
        self.sampler.accept(token)
        self.sequence.append(token)
        self.tokens.append(token)
        self.room -= 1
        if self.room <= 0:
            self.end("length" if len(self.tokens) == self._max_tokens else "context")
