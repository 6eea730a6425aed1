"""The prefix cache: a tree of every sequence's tokens, with the state computed from them."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch

from ailia_kernels import PAGE_TOKENS

from .eviction import EvictionQueue
from .pages import Page, PageGroup, pages_for
from .recurrent import SequenceState

__all__ = ["Block", "Prefix", "PrefixTree"]


@dataclass(eq=False, slots=True)
class Block:
    """Up to a page's worth of tokens, which follow those of its parent."""

    parent: "Block | None"
    pages: dict[PageGroup, Page] = field(default_factory=dict)  # a sliding group's may be gone
    tokens: list[int] = field(default_factory=list)  # those whose rows others may reuse
    children: list["Block"] = field(default_factory=list)
    # Recurrent states, by the few tokens that follow this block: any of its children may use one.
    checkpoints: dict[tuple[int, ...], SequenceState] = field(default_factory=dict)
    users: int = 0  # running sequences
    priority: int = 0


class Prefix(NamedTuple):
    """What a new sequence can start from."""

    blocks: list[Block]
    length: int
    state: SequenceState | None  # of the recurrent layers
    shared: int  # tokens in common with an earlier sequence; more than `length` if state is lost
    adapter: int = 0  # the number of the one that its state was computed with


class PrefixTree:
    """Owns all pages and checkpoints, and keeps them within `budget` bytes."""

    def __init__(self, groups: Sequence[PageGroup], budget: int, recurrent: bool) -> None:
        self.groups, self.budget, self._recurrent = groups, budget, recurrent
        # One for each adapter's number, so that no sequence finds state that another computed.
        self.roots: dict[int, Block] = defaultdict(lambda: Block(None))
        self.root = self.roots[0]
        self.used = self.pinned = 0  # bytes: in all, and those that running sequences read
        self.queue = EvictionQueue()

    def find(self, tokens: list[int], cut: Callable[[int], int], adapter: int = 0) -> Prefix:
        """The longest start of `tokens` with all its state. `cut` lowers a length to a fit one."""
        root = self.roots[adapter]
        best, matches = Prefix([], 0, None, 0), list(self._matches(root, tokens))
        for shared, block in sorted(matches, key=lambda match: -match[0]):
            if shared <= best.length:
                continue
            path = []
            while block.parent:
                path.append(block)
                block = block.parent
            path.reverse()
            for length, state in self._starts(root, path, tokens, cut(shared)):
                if length > best.length and length == cut(length) and self._whole(path, length):
                    best = Prefix(path[: pages_for(length)], length, state, 0)
        return best._replace(shared=max(shared for shared, _ in matches), adapter=adapter)

    def _matches(self, root: Block, tokens: list[int]) -> Iterator[tuple[int, Block]]:
        """How far each branch follows the tokens, and its last block that does.

        There can be several: tokens that were computed twice have twin blocks.
        """
        pending = [(0, root)]
        for start, block in pending:
            ahead = tokens[start : start + PAGE_TOKENS]
            most, found = 0, [block]
            for child in reversed(block.children):
                # There may be thousands, and one token shows that most are no better.
                at = min(most, PAGE_TOKENS - 1)
                if child.tokens[at : at + 1] == ahead[at : at + 1]:
                    length = _shared_length(child.tokens, ahead)
                    if length > most:
                        most, found = length, [child]
                    elif length == PAGE_TOKENS:
                        found.append(child)
            if most == PAGE_TOKENS:
                pending += [(start + most, child) for child in found]
            else:
                yield start + most, found[0]

    def _whole(self, path: list[Block], length: int) -> bool:
        """Whether all the pages that the next token reads are there."""
        return all(
            group in block.pages
            for group in self.groups
            for block in path[group.first_page(length) : pages_for(length)]
        )

    def _starts(
        self, root: Block, path: list[Block], tokens: list[int], most: int
    ) -> Iterator[tuple[int, SequenceState | None]]:
        """Lengths to try, the longest first, each with its recurrent state."""
        if not self._recurrent:
            yield most, None
        for index in range(most // PAGE_TOKENS, -1, -1):
            start, saved = (
                index * PAGE_TOKENS,
                (path[index - 1] if index else root).checkpoints,
            )
            for tail in sorted(saved, key=len, reverse=True):
                if (stop := start + len(tail)) <= most and tuple(tokens[start:stop]) == tail:
                    yield stop, saved[tail]
            if not self._recurrent:
                yield start, None

    def grow(self, parent: Block) -> Block | None:
        """A new block with fresh pages, or None if running sequences leave no room for one."""
        block = Block(parent)
        if not self._make_room(sum(group.page_bytes for group in self.groups)):
            return None
        if parent.children:
            self._reprice(parent.children[-1])
        parent.children.append(block)
        for group in self.groups:
            while group not in block.pages:
                try:
                    block.pages[group] = group.allocate()
                    self.used += group.page_bytes
                except torch.OutOfMemoryError:  # someone else took what was free
                    if not self.queue.evict_one():
                        self._remove(block)
                        return None
        return block

    def use(self, block: Block) -> None:
        block.users += 1
        self.queue.withdraw(block)

    def leave(self, block: Block, priority: int) -> None:
        block.users -= 1
        kept = self._substitute(block) or block
        kept.priority = max(kept.priority, priority)
        self._offer_if_leaf(kept)
        if kept is not block or not block.tokens:
            self._remove(block)

    def pin(self, block: Block, group: PageGroup) -> Page:
        page = block.pages[group]
        self.pinned += 0 if page.readers else group.page_bytes
        page.readers += 1
        self.queue.withdraw((block, group))
        return page

    def unpin(self, block: Block, group: PageGroup, priority: int) -> None:
        page = block.pages[group]
        page.readers -= 1
        page.priority = max(page.priority, priority)
        if not page.readers:
            self.pinned -= group.page_bytes
            if group.window:  # the others go with their block
                self.queue.offer((block, group), page.priority, partial(self._free, block, group))

    def save(
        self, block: Block, tail: tuple[int, ...], state: SequenceState, priority: int
    ) -> None:
        """Keep a copy of the recurrent state after a block in use and `tail`, if there is room."""
        if tail not in block.checkpoints:
            if not self._make_room(state.nbytes):
                return
            block.checkpoints[tail] = state.clone()
            self.used += state.nbytes
        self.queue.offer((block, tail), priority, partial(self._forget, block, tail))

    def discard(self) -> None:
        """Free everything now, in use or not. Blocks form cycles, which Python collects late."""
        blocks, self.queue = list(self.roots.values()), EvictionQueue()
        for block in blocks:
            blocks += block.children
            for held in (block.children, block.pages, block.checkpoints):
                held.clear()
        for group in self.groups:
            group.allocated.clear()

    def _substitute(self, block: Block) -> Block | None:
        """A sibling that makes an idle leaf needless, as when a request is repeated."""
        if block.parent is None or block.users or block.children or block.checkpoints:
            return None
        for other in block.parent.children:
            starts_alike = other is not block and other.tokens[: len(block.tokens)] == block.tokens
            if block.tokens and starts_alike and other.pages.keys() >= block.pages.keys():
                return other
        return None

    def _reprice(self, branch: Block) -> None:
        """Once a sibling keeps its ancestors, a branch is worth only its own tokens."""
        chain = [branch]
        while len(chain[-1].children) == 1:
            chain += chain[-1].children
        if not branch.users and not chain[-1].children:
            priority = self.queue.priority(sum(len(block.tokens) for block in chain))
            for block in chain:
                block.priority = min(block.priority, priority)
            self._offer_if_leaf(chain[-1])

    def _make_room(self, size: int) -> bool:
        if self.pinned + size > self.budget:
            return False
        while self.used + size > self.budget and self.queue.evict_one():
            pass
        return True

    def _offer_if_leaf(self, block: Block) -> None:
        if block.parent and not block.users and not block.children:
            self.queue.offer(block, block.priority, partial(self._remove, block))

    def _remove(self, block: Block) -> None:
        self.queue.withdraw(block)
        for group in list(block.pages):
            self._free(block, group)
        for tail in list(block.checkpoints):
            self._forget(block, tail)
        if block.parent:
            block.parent.children.remove(block)
            self._offer_if_leaf(block.parent)

    def _free(self, block: Block, group: PageGroup) -> None:
        self.queue.withdraw((block, group))
        group.free(block.pages.pop(group))
        self.used -= group.page_bytes

    def _forget(self, block: Block, tail: tuple[int, ...]) -> None:
        self.queue.withdraw((block, tail))
        self.used -= block.checkpoints.pop(tail).nbytes


def _shared_length(first: list[int], second: list[int]) -> int:
    if first == second:
        return len(first)
    pairs = enumerate(zip(first, second, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(first), len(second)))
