"""The order in which the cache gives up what no running sequence needs."""

import heapq
from collections.abc import Callable, Hashable
from itertools import count

__all__ = ["EvictionQueue"]

_Entry = tuple[int, int, Hashable]  # a priority, the order of offering, and the item


class EvictionQueue:
    """GreedyDual: the lowest priority goes first, and new priorities start from the last to go.

    So a long conversation outlasts many short requests, but not for ever.
    """

    def __init__(self) -> None:
        self._floor, self._order = 0, count()
        self._offered: dict[Hashable, tuple[_Entry, Callable[[], None]]] = {}
        self._heap: list[_Entry] = []  # also holds withdrawn entries

    def priority(self, tokens: int) -> int:
        """For what was just used, and takes this many tokens to compute again."""
        return self._floor + tokens

    def offer(self, item: Hashable, priority: int, evict: Callable[[], None]) -> None:
        entry = priority, next(self._order), item
        self._offered[item] = entry, evict
        heapq.heappush(self._heap, entry)
        if len(self._heap) > 2 * len(self._offered):
            self._heap = sorted(entry for entry, _ in self._offered.values())

    def withdraw(self, item: Hashable) -> None:
        self._offered.pop(item, None)

    def evict_one(self) -> bool:
        while self._heap:
            priority, _, item = entry = heapq.heappop(self._heap)
            if item in self._offered and self._offered[item][0] is entry:
                self._floor = max(self._floor, priority)
                self._offered.pop(item)[1]()
                return True
        return False
