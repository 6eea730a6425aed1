"""A small model that guesses a large one's tokens, with a cache of its own."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ailia_py.chat.grammar.preview import Preview
from ailia_py.errors import InvalidInputError
from ailia_py.models import Decoder

from ..cache import PagedCache
from ..cache.recurrent import SequenceState
from ..generation import Generation
from ..runner import MOST_REPLAYED_TOKENS, Chunk, Runner
from .proposer import CacheMaker, Decoding

__all__ = ["Answer", "Ask", "DraftModel"]

_FEW_TOKENS = 2  # of each reply in a pass, as after a step whose drafts were all kept


class Ask(NamedTuple):
    """For the token after a reply and its `guesses`, at which its grammar stands in `preview`."""

    reply: Decoding
    guesses: list[int]
    preview: Preview | None


class Answer(NamedTuple):
    token: int
    confidence: float  # the probability that the small model gave it


@dataclass
class _Followed:
    """A reply as the small model knows it. The cache has a start of `text`, then `guesses`."""

    generation: Generation
    text: list[int] = field(default_factory=list)  # the sequence, less what the model cannot read
    read: int = 0  # of the sequence
    shared: int = 0  # of the text: what it has offered to later replies, and will not take back
    guesses: list[int] = field(default_factory=list)
    state: SequenceState | None = None  # the recurrent state before the guesses


class DraftModel:
    """`model` guesses up to `n_draft` tokens a step for `target`. It reads no image or sound.

    Raises `InvalidInputError` unless the two have one vocabulary.
    """

    _runner: Runner
    _cache: PagedCache

    def __init__(self, model: Decoder, target: Decoder, n_draft: int) -> None:
        _check_vocabulary(model, target)
        self.model, self.n_draft = model, n_draft
        self._target_vocabulary, self._chunk = target.config.vocabulary, 1
        self._followed: dict[int, _Followed] = {}  # by slot

    @property
    def cache_budget(self) -> int:
        return self._cache.budget

    def share_budget(self, make: CacheMaker, chunk: int) -> PagedCache:
        """The target's cache. One budget is split so that both caches hold equally many tokens."""
        budget, both = _sizes(make(assistant=list(self.model.layer_states().values())))
        target = make(memory=budget * _sizes(make())[1] // both)
        n_ctx, slots = min(target.n_ctx, self.model.config.context_length), len(target.lengths)
        rest = max(1, budget - target.budget)
        self._cache = PagedCache(self.model, n_ctx, slots, rest, cache_type=target.cache_type)
        self._runner, self._chunk, self._followed = Runner(self.model, self._cache), chunk, {}
        return target

    def follow(self, replies: Sequence[Decoding]) -> None:
        """Read what these replies have gained, and let go of all others."""
        current = {each.slot: each.generation for each in replies}
        for slot, followed in list(self._followed.items()):
            self._read(slot, followed)
            if current.get(slot) is not followed.generation:
                self._close(slot)
        for slot, generation in current.items():
            if slot not in self._followed and slot < len(self._cache.lengths):
                self._open(slot, generation)

    def guess(self, asks: Sequence[Ask], may_replay: bool) -> list[Answer | None]:
        """None for a reply that it has no room for, or whose prompt it is still reading."""
        logits = self._catch_up([ask.reply.slot for ask in asks], may_replay)
        if chunks := [chunk for ask in asks if ask.guesses and (chunk := self._ahead(ask))]:
            logits = {slot: row.clone() for slot, row in logits.items()}  # a replay spoils them
        for ask in asks:
            if ask.guesses:
                logits.pop(ask.reply.slot, None)
        logits |= self._run(chunks, may_replay)
        if not (ready := [ask for ask in asks if ask.reply.slot in logits]):
            return [None] * len(asks)
        rows = torch.stack([self._adjusted(ask, logits[ask.reply.slot]) for ask in ready])
        confidences, tokens = rows.softmax(1).nan_to_num().max(1)
        answers = map(Answer, tokens.tolist(), confidences.tolist())
        return [next(answers) if ask.reply.slot in logits else None for ask in asks]

    def warm_up(self) -> None:
        few = _FEW_TOKENS * len(self._cache.lengths)
        self._runner.warm_up(self._chunk, self._chunk + few)
        self._runner.warm_up_verifying(range(1, few + 1))

    def clear(self) -> None:
        self._runner.forget_replays()
        for slot in list(self._followed):
            self._close(slot)
        self._cache.evict_all()

    def _open(self, slot: int, generation: Generation) -> None:
        self._read(slot, followed := _Followed(generation))
        prefix = self._cache.prefixes.find(followed.text[:-1], int)
        if followed.text and self._cache.open(slot, prefix, len(followed.text)):
            followed.shared, self._followed[slot] = prefix.length, followed

    def _close(self, slot: int) -> None:
        self._go_back(slot, self._followed[slot], 0)
        del self._followed[slot]
        self._cache.close(slot)

    def _read(self, slot: int, followed: _Followed) -> None:
        sequence, size = followed.generation.sequence, self.model.config.vocabulary
        new = [token for token in sequence[followed.read :] if 0 <= token < size]
        # The newest token always runs, for its logits.
        pairs = list(zip(followed.guesses, new[:-1], strict=False))
        right = next((i for i, (a, b) in enumerate(pairs) if a != b), len(pairs))
        self._go_back(slot, followed, right)
        followed.text += new
        followed.read = len(sequence)

    def _go_back(self, slot: int, followed: _Followed, kept: int) -> None:
        """Keep only so many guesses in the cache. A recurrent model keeps all or none."""
        if kept < len(followed.guesses):
            if followed.state is not None:
                self._cache.recurrent.restore(slot, len(followed.text), followed.state)
                kept = 0
            self._cache.lengths[slot] = len(followed.text) + kept
        followed.guesses, followed.state = [], None

    def _catch_up(self, slots: list[int], may_replay: bool) -> dict[int, Tensor]:
        """Run up to a chunk of the texts. Returns the logits of those whose end that reaches."""
        cache, chunks, budget = self._cache, [], self._chunk
        for slot in filter(self._followed.__contains__, slots):
            text, start = self._followed[slot].text, cache.lengths[slot]
            stop = min(len(text), start + max(budget, _FEW_TOKENS))
            # Only here may pages fall behind a window, so guesses get theirs now.
            ahead = min(stop + MOST_REPLAYED_TOKENS, cache.n_ctx)
            if start < stop and cache.extend(slot, ahead) >= stop:
                chunks.append(Chunk(slot, text[start:stop], 1))
                budget -= stop - start
        logits = self._run(chunks, may_replay)
        for chunk in chunks:
            followed = self._followed[chunk.slot]
            cache.share(chunk.slot, followed.shared, followed.text)
            followed.shared = cache.lengths[chunk.slot]
            if followed.shared < len(followed.text):
                del logits[chunk.slot]
        return logits

    def _ahead(self, ask: Ask) -> Chunk | None:
        """The chunk that runs the guesses which the cache lacks, if they can run."""
        cache, slot = self._cache, ask.reply.slot
        if (followed := self._followed.get(slot)) is None:
            return None
        stop = len(followed.text) + len(ask.guesses)
        if (
            cache.lengths[slot] < len(followed.text)
            or max(ask.guesses) >= self.model.config.vocabulary
            or cache.extend(slot, min(stop, cache.n_ctx), keep_all=True) < stop
        ):
            return None
        if cache.recurrent.layers and not followed.guesses:
            followed.state = cache.recurrent.read(slot, len(followed.text)).clone()
        ids, followed.guesses = ask.guesses[len(followed.guesses) :], ask.guesses
        return Chunk(slot, ids, 1)

    def _run(self, chunks: list[Chunk], may_replay: bool) -> dict[int, Tensor]:
        """The last logits of each chunk, by slot."""
        if not chunks:
            return {}
        if all(len(chunk.ids) <= _FEW_TOKENS for chunk in chunks):
            # The CPU replays only steps in which every row has logits.
            chunks = [chunk._replace(wanted=len(chunk.ids)) for chunk in chunks]
        logits, _ = self._runner.run(chunks, may_replay)
        parts = zip(chunks, logits.split([chunk.wanted for chunk in chunks]), strict=True)
        return {chunk.slot: rows[-1] for chunk, rows in parts}

    def _adjusted(self, ask: Ask, logits: Tensor) -> Tensor:
        """As the reply's sampler will see its own, but for penalties on the guesses."""
        logits = F.pad(logits, (0, self._target_vocabulary - len(logits)), value=-torch.inf)
        allowed = None if ask.preview is None else torch.from_numpy(ask.preview.allowed())
        return ask.reply.generation.sampler.adjusted(logits, allowed)


def _sizes(cache: PagedCache) -> tuple[int, int]:
    """Its budget, and what one full context takes of that."""
    return cache.budget, cache.needed(cache.n_ctx)


def _check_vocabulary(draft: Decoder, target: Decoder) -> None:
    """One may be padded with more unused tokens than the other, as Qwen's sizes are."""
    ours, theirs = draft.tokenizer, target.tokenizer
    problem = ""
    for token, (a, b) in enumerate(zip(ours.tokens, theirs.tokens, strict=False)):
        if a != b:
            problem = f"its token {token} is {a!r:.40}, the model's {b!r:.40}"
            break
    else:
        shorter, longer = sorted((ours, theirs), key=len)
        if any(longer.token_bytes(i, special=True) for i in range(len(shorter), len(longer))):
            problem = f"it has {len(ours):,} tokens, the model {len(theirs):,}"
    if problem:
        raise InvalidInputError(
            f"{draft.path.name} cannot draft for {target.path.name}, because their vocabularies "
            f"differ: {problem}; use a smaller model of the same family"
        )
