"""A reply as a row of blocks, each a thought, a text or a call, which open, grow and close."""

import secrets
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from ailia_py.chat import CallArguments, CallStart, Content, Event

from .choice import Delta, Scored
from .errors import ApiError
from .job import Job
from .translation import Places
from .writer import Json, Writer, encode

__all__ = ["Block", "BlockWriter"]


@dataclass
class Block:
    index: int
    first: Event  # a `Reasoning`, a `Content` or a `CallStart`
    pieces: list[str] = field(default_factory=list)
    scored: list[Scored] = field(default_factory=list)

    @property
    def text(self) -> str:
        """Of a call, its arguments."""
        return "".join(self.pieces)


class BlockWriter(Writer):
    """For a job with one choice. The whole response is what its stream has built.

    Events are named by their `type`, and errors by the fields in `places`.
    """

    def __init__(self, places: Places) -> None:
        self._places, self._key = places, secrets.token_hex(12)
        self._blocks: list[Block] = []
        self._begun = self._ended = False

    def response(self, job: Job) -> Json:
        if not self._ended:
            for events in (self.events(job, job.deltas), self.last_events(job)):
                for _ in events:
                    pass
        return self._whole(job)

    def events(self, job: Job, deltas: Sequence[Delta]) -> Iterator[Json]:
        for delta in deltas:
            for event in delta.events:
                yield from self._add(job, event, delta.scored)
            if delta.finish and self._blocks:
                self._blocks[-1].scored += delta.scored

    def last_events(self, job: Job) -> Iterator[Json]:
        if not self._blocks:  # many programs read the first block without looking
            yield from self._add(job, Content(""))
        self._ended = True
        yield from self._close(self._blocks[-1], job.choices[0].finish != "length")
        yield from self._end(job)

    def reworded(self, error: ApiError) -> ApiError:
        return self._places.reworded(error)

    def frame(self, events: Iterable[Json | str]) -> str:
        named = (event for event in events if isinstance(event, dict))
        return "".join(f"event: {event['type']}\ndata: {encode(event)}\n\n" for event in named)

    def _add(self, job: Job, event: Event, scored: Sequence[Scored] = ()) -> Iterator[Json]:
        yield from self._begin_once(job)
        blocks = self._blocks
        same_kind = blocks and type(event) is type(blocks[-1].first)
        if isinstance(event, CallStart) or not (same_kind or isinstance(event, CallArguments)):
            if blocks:
                yield from self._close(blocks[-1], True)
            blocks.append(Block(len(blocks), event))
            yield from self._open(blocks[-1])
        if not isinstance(event, CallStart) and event.text:
            blocks[-1].pieces.append(event.text)
            blocks[-1].scored += scored
            yield from self._grow(blocks[-1], event.text, scored)

    def _begin_once(self, job: Job) -> Iterator[Json]:
        if not self._begun:
            self._begun = True
            yield from self._begin(job)

    @abstractmethod
    def _begin(self, job: Job) -> Iterable[Json]: ...

    @abstractmethod
    def _open(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def _grow(self, block: Block, text: str, scored: Sequence[Scored]) -> Iterable[Json]: ...

    @abstractmethod
    def _close(self, block: Block, complete: bool) -> Iterable[Json]: ...

    @abstractmethod
    def _end(self, job: Job) -> Iterable[Json]: ...

    @abstractmethod
    def _whole(self, job: Job) -> Json: ...
