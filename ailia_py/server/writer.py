"""What a protocol makes of a job: a whole response, or server-sent events."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from .choice import Delta
    from .errors import ApiError
    from .job import Job

__all__ = ["EVENT_STREAM", "JSON", "Answer", "Json", "Writer", "encode"]

Json = dict[str, Any]

JSON = "application/json"
EVENT_STREAM = "text/event-stream; charset=utf-8"


class Answer(NamedTuple):
    """A response that needs no job. A `body` that is a string is sent as it is."""

    body: Json | str
    ignored: Sequence[str] = ()  # of the request's fields
    media_type: str = JSON


class Writer(ABC):
    """Serves one job. Only one thread uses it at a time."""

    media_type = JSON  # of `response`

    @abstractmethod
    def response(self, job: Job) -> Any:
        """The whole response of a job that has succeeded: JSON, or text of the `media_type`."""

    @abstractmethod
    def events(self, job: Job, deltas: Sequence[Delta]) -> Iterable[Json]:
        """For the job's next `deltas`."""

    @abstractmethod
    def last_events(self, job: Job) -> Iterable[Json | str]:
        """What ends the stream of a job that has succeeded."""

    def error_events(self, error: ApiError) -> Iterable[Json]:
        """What ends a stream that has failed."""
        return [error.body()]

    def keep_alive(self, job: Job) -> Iterable[Json]:
        """Events that add nothing. With none, a comment is sent, which not all clients count."""
        return []

    def client_left(self) -> None:  # noqa: B027
        """Nothing more will be asked of this writer."""

    def reworded(self, error: ApiError) -> ApiError:
        """`error`, naming fields as this protocol's requests do."""
        return error

    def frame(self, events: Iterable[Json | str]) -> str:
        """`events` as they go over the wire."""
        return "".join(f"data: {encode(event)}\n\n" for event in events)


def encode(value: Json | str) -> str:
    """JSON in ASCII, because some clients also end a line at U+2028 or U+0085."""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
