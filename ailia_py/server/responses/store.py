"""The latest responses, and the conversations that led to them, in memory."""

import json
import threading
from collections import Counter, OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from ..errors import ApiError
from ..writer import Json, encode

__all__ = ["ResponseStore"]

MAX_RESPONSES = 1000
MAX_BYTES = 256 << 20

_ITEM_OVERHEAD = 200  # bytes, for a string's header and its place in two tables


class _Entry(NamedTuple):
    response: str  # as JSON, like each item
    items: tuple[str, ...]  # the input, and then the output
    output_ids: tuple[str, ...]

    @property
    def own_size(self) -> int:
        return len(self.response) + 8 * len(self.items) + _ITEM_OVERHEAD * len(self.output_ids)


class ResponseStore:
    """Forgets the least recently used beyond `max_responses` or `max_bytes`. Any thread may call.

    An item is held once however many conversations have it, as each turn repeats the last one's.
    """

    def __init__(self, max_responses: int = MAX_RESPONSES, max_bytes: int = MAX_BYTES) -> None:
        self.size = 0  # in bytes
        self._max_responses, self._max_bytes = max_responses, max_bytes
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._owners: dict[str, str] = {}  # from an output item's id to its response's
        self._items: dict[str, str] = {}  # each to the one copy of it
        self._uses: Counter[str] = Counter()
        self._lock = threading.Lock()

    def add(self, response: Json, input_items: Sequence[str]) -> None:
        """Keep `response`, which answered `input_items`, each as JSON."""
        output = response["output"]
        items, text = [*input_items, *map(encode, output)], encode(response)
        if len(text) + sum(map(len, items)) > self._max_bytes:
            return  # it would only drive out all others
        with self._lock:
            entry = _Entry(text, tuple(map(self._hold, items)), tuple(x["id"] for x in output))
            self._entries[response["id"]] = entry
            self._owners.update((item_id, response["id"]) for item_id in entry.output_ids)
            self.size += entry.own_size
            while len(self._entries) > self._max_responses or self.size > self._max_bytes:
                self._drop(next(iter(self._entries)))

    def response(self, response_id: str) -> str:
        """As JSON."""
        with self._lock:
            return self._use(response_id).response

    def delete(self, response_id: str) -> None:
        with self._lock:
            self._use(response_id)
            self._drop(response_id)

    def conversation(self, response_id: str) -> list[Json]:
        """All items up to the end of that response."""
        with self._lock:
            if response_id not in self._entries:
                where, code = "previous_response_id", "previous_response_not_found"
                raise ApiError(_missing(f"{where} {response_id!r:.80}"), where, code=code)
            items = self._use(response_id).items
        return list(map(json.loads, items))

    def item(self, item_id: str, where: str) -> Json:
        """An item of some response's output, to which the request's field `where` refers."""
        with self._lock:
            if item_id not in self._owners:
                raise ApiError(_missing(f"{where} {item_id!r:.80}"), where, status=404)
            entry = self._use(self._owners[item_id])
        return json.loads(entry.items[entry.output_ids.index(item_id) - len(entry.output_ids)])

    def _use(self, response_id: str) -> _Entry:
        if response_id not in self._entries:
            raise ApiError(_missing(f"the response {response_id!r:.80}"), status=404)
        self._entries.move_to_end(response_id)
        return self._entries[response_id]

    def _hold(self, item: str) -> str:
        if item not in self._items:
            self._items[item] = item
            self.size += len(item) + _ITEM_OVERHEAD
        self._uses[item] += 1
        return self._items[item]

    def _drop(self, response_id: str) -> None:
        entry = self._entries.pop(response_id)
        self.size -= entry.own_size
        for item_id in entry.output_ids:
            del self._owners[item_id]
        for item in entry.items:
            self._uses[item] -= 1
            if not self._uses[item]:
                del self._uses[item], self._items[item]
                self.size -= len(item) + _ITEM_OVERHEAD


def _missing(what: str) -> str:
    return (
        f"{what} was not found. The server keeps only its latest responses, and none over a "
        "restart; a client that sets store to false sends the whole conversation instead"
    )
