"""The engine's KV cache: pages from one budget, shared between sequences with a common prefix."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from ailia_kernels import PAGE_TOKENS
from ailia_py.models import Decoder
from ailia_py.models.state import LayerState

from ..transfer import send
from .budget import budget_across
from .pages import PageGroup, page_groups, pages_for
from .prefixes import Block, Prefix, PrefixTree
from .recurrent import state_bytes
from .slots import CacheType, SlotCache, cache_dtype, devices_of, states_of

__all__ = ["PagedCache"]

_LONGEST = 1 << 24  # tokens that a block table can address, whatever context a file claims


@dataclass
class _Sequence:
    resumes: tuple[int, ...]  # lengths from which a later sequence may well start
    first_pages: dict[PageGroup, int]  # it has pinned the pages from these on
    blocks: list[Block] = field(default_factory=list)
    shared: int = 0  # tokens that its blocks offer to others


class PagedCache(SlotCache):
    """A slot is `open`ed on a prefix, `extend`ed before each step and `close`d at the end.

    `memory` is the budget in bytes; None follows the free memory of the model's devices.
    """

    def __init__(
        self,
        model: Decoder,
        n_ctx: int = 0,
        slots: int = 1,
        memory: int | None = None,
        assistant: Sequence[LayerState] = (),
        drafts: int = 0,
        cache_type: CacheType = "auto",
    ) -> None:
        states = states_of(model, assistant)
        devices = devices_of(model, states)
        self.groups = page_groups(states, cache_dtype(model, cache_type), devices)
        self._block_bytes = sum(group.page_bytes for group in self.groups)
        one_state = state_bytes(states, devices)
        state_size = one_state.total()
        columns = pages_for(min(n_ctx if n_ctx > 0 else model.config.context_length, _LONGEST))
        one_context = (columns + 1) * self._block_bytes + (8 + drafts) * state_size
        windows: dict[int, dict[torch.device, int]] = {}
        for group in self.groups:
            windows.setdefault(group.window, {})[group.device] = group.page_bytes
        kinds = [*windows.values(), one_state] if states else [{model.device: 1}]
        self.budget = budget_across(kinds, memory, one_context, slots)
        if state_size:  # the slots' rows take at most half of the budget
            rows = self.budget // (2 * state_size)
            drafts = min(drafts, max(0, rows - 2))
            slots = min(slots, max(1, rows // (2 + drafts)))
        super().__init__(model, n_ctx, slots, assistant, drafts, cache_type)

        # With each group's page zero.
        self._fixed = self._block_bytes + sum(rows.nbytes for rows in self.recurrent.rows)
        self.prefixes = PrefixTree(self.groups, self.budget - self._fixed, state_size > 0)
        # Not at exit, when a daemon thread's kernel may still be reading the pages.
        weakref.finalize(self, self.prefixes.discard).atexit = False
        self.capacity = columns * PAGE_TOKENS
        self._shape = len(self.groups), slots, columns
        self._block_tables = {  # the same on each device
            device: torch.zeros(self._shape, dtype=torch.long, device=device)
            for device in {group.device for group in self.groups}
        }
        self._unsent: dict[int, int] = {}  # changes to them, by flat index
        self.layers = {
            index: layer
            for number, group in enumerate(self.groups)
            for index, layer in group.views(self._block_tables[group.device][number]).items()
        }
        self._sequences: dict[int, _Sequence] = {}

    @property
    def used(self) -> int:
        """The bytes that it holds, finished sequences included."""
        return self._fixed + self.prefixes.used

    def needed(self, tokens: int) -> int:
        """The least budget for one sequence of this length."""
        return self._fixed + sum(
            group.most_pages(tokens) * group.page_bytes for group in self.groups
        )

    def has_room(self, prefix: Prefix, tokens: int) -> bool:
        """Whether a sequence can reach this length, while each running one takes another block."""
        whole = prefix.blocks[: prefix.length // PAGE_TOKENS]
        shared = sum(
            group.page_bytes
            for block in whole
            for group, page in block.pages.items()
            if page.readers and not group.window
        )
        taken = self.prefixes.pinned + len(self._sequences) * self._block_bytes
        return taken + self.needed(tokens) - shared <= self.budget

    def open(self, slot: int, prefix: Prefix, prompt_length: int) -> bool:
        """Start a slot from what `prefixes.find` just gave. False if there is no memory for it."""
        blocks, length = list(prefix.blocks), prefix.length
        first_pages = {group: group.first_page(length) for group in self.groups}
        self._sequences[slot] = sequence = _Sequence((length, prompt_length), first_pages)
        self.adapters[slot] = prefix.adapter
        if prefix.state is not None:
            self.recurrent.restore(slot, length, prefix.state)
        # A page that others write, or that has other tokens after ours, is copied.
        tail = length % PAGE_TOKENS
        source = (
            blocks.pop() if tail and (blocks[-1].users or len(blocks[-1].tokens) > tail) else None
        )
        for block in blocks:
            self._append(slot, block)
        if source is not None:
            tokens, pages = source.tokens[:tail], dict(source.pages)  # growing may evict them
            if not self._grow(slot):
                self.close(slot)
                return False
            sequence.blocks[-1].tokens = tokens
            for group, page in pages.items():
                sequence.blocks[-1].pages[group].data.copy_(page.data)
        self.lengths[slot] = sequence.shared = length
        self.save_state(slot)  # renews the checkpoint that it started from
        return True

    def extend(self, slot: int, length: int, keep_all: bool = False) -> int:
        """Find pages for a slot's rows up to `length`. Returns the length that there is room for.

        Unless `keep_all`, the pages that sliding windows have passed become the first to evict.
        """
        sequence = self._sequences[slot]
        if length <= len(sequence.blocks) * PAGE_TOKENS:
            return length
        for group in () if keep_all else self.groups:
            self._unpin(slot, group, group.first_page(self.lengths[slot]))
        while len(sequence.blocks) * PAGE_TOKENS < min(length, self.capacity) and self._grow(slot):
            pass
        return min(length, len(sequence.blocks) * PAGE_TOKENS)

    def share(self, slot: int, start: int, tokens: list[int]) -> None:
        """Offer the rows just computed, from `start` on, to later sequences. Not after a gap."""
        sequence, end = self._sequences[slot], self.lengths[slot]
        if sequence.shared == start:
            while start < end:
                index = start // PAGE_TOKENS
                stop = min(end, (index + 1) * PAGE_TOKENS)
                sequence.blocks[index].tokens += tokens[start:stop]
                start = stop
            sequence.shared = end

    def save_state(self, slot: int) -> None:
        """Keep the slot's recurrent state, so that a later sequence can start from here."""
        sequence, length = self._sequences[slot], self.lengths[slot]
        if self.recurrent.layers and 0 < length == sequence.shared:
            whole, tail = divmod(length, PAGE_TOKENS)
            self.prefixes.save(
                sequence.blocks[whole - 1] if whole else self._root(slot),
                tuple(sequence.blocks[whole].tokens) if tail else (),
                self.recurrent.read(slot, length),
                self.prefixes.queue.priority(length),
            )

    def close(self, slot: int) -> None:
        """Free the slot. What it has shared stays until the room is needed."""
        self.save_state(slot)
        sequence, length = self._sequences[slot], self.lengths[slot]
        sequence.resumes += (length,)
        for group in self.groups:
            self._unpin(slot, group, len(sequence.blocks))
        for block in reversed(sequence.blocks):
            self.prefixes.leave(block, self.prefixes.queue.priority(length))
        del self._sequences[slot]
        self.lengths[slot] = 0

    def evict_all(self) -> None:
        """Give back all that no open slot needs."""
        while self.prefixes.queue.evict_one():
            pass

    def reserve(self, length: int) -> None:
        super().reserve(length)
        if self._unsent:
            changes = np.array([list(self._unsent), list(self._unsent.values())], np.int64)
            for device, tables in self._block_tables.items():
                indices, distances = send(torch.from_numpy(changes), device).unbind()
                tables.view(-1).scatter_(0, indices, distances)
            self._unsent.clear()

    def _root(self, slot: int) -> Block:
        return self.prefixes.roots[self.adapters[slot]]

    def _grow(self, slot: int) -> bool:
        blocks = self._sequences[slot].blocks
        if block := self.prefixes.grow(blocks[-1] if blocks else self._root(slot)):
            self._append(slot, block)
        return block is not None

    def _append(self, slot: int, block: Block) -> None:
        sequence = self._sequences[slot]
        self.prefixes.use(block)
        for group, first in sequence.first_pages.items():
            if len(sequence.blocks) >= first:
                self._map(
                    group, slot, len(sequence.blocks), self.prefixes.pin(block, group).distance
                )
        sequence.blocks.append(block)

    def _unpin(self, slot: int, group: PageGroup, stop: int) -> None:
        sequence = self._sequences[slot]
        for index in range(sequence.first_pages[group], stop):
            # A page early, since a next turn often parts from the prompt just before its end.
            wanted = [
                n for n in sequence.resumes if group.first_page(n) - 1 <= index < pages_for(n)
            ]
            priority = self.prefixes.queue.priority(max(wanted)) if wanted else -1
            self.prefixes.unpin(sequence.blocks[index], group, priority)
            self._map(group, slot, index, 0)
            sequence.first_pages[group] = index + 1

    def _map(self, group: PageGroup, slot: int, index: int, distance: int) -> None:
        _, slots, columns = self._shape
        self._unsent[(self.groups.index(group) * slots + slot) * columns + index] = distance
