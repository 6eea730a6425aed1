"""The pages of keys and values: their layout, and their memory."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ailia_kernels import PAGE_TOKENS, LayerPages
from ailia_kernels.operands import row_length
from ailia_py.models.state import KeysAndValues, LayerState

__all__ = ["Page", "PageGroup", "page_groups", "pages_for"]


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(eq=False, slots=True)
class Page:
    data: Tensor
    distance: int  # from page zero, in elements: what a block table holds
    readers: int = 0  # running sequences
    priority: int = -1  # see `EvictionQueue`; this lowest one, behind a sliding window


class PageGroup:
    """The layers of one window on one device. A page holds all: they need it for equally long."""

    def __init__(
        self, layers: Mapping[int, KeysAndValues], dtype: torch.dtype, device: torch.device
    ) -> None:
        self.window, self.device = next(iter(layers.values())).window, device
        self._layers = layers
        self._sizes = [
            2 * each.key_heads * PAGE_TOKENS * row_length(dtype, each.head_size)
            for each in layers.values()
        ]
        self._zero = torch.zeros(sum(self._sizes), dtype=dtype, device=device)
        self.page_bytes = self._zero.nbytes
        self.allocated = {0: self._zero}  # by distance

    def views(self, block_table: Tensor) -> dict[int, LayerPages]:
        views = {}
        for (index, layer), part in zip(
            self._layers.items(), self._zero.split(self._sizes), strict=True
        ):
            keys, values = part.view(2, 1, layer.key_heads, PAGE_TOKENS, -1)
            views[index] = LayerPages(keys, values, block_table, self.allocated)
        return views

    def allocate(self) -> Page:
        data = torch.empty_like(self._zero)
        distance = (data.data_ptr() - self._zero.data_ptr()) // data.itemsize
        self.allocated[distance] = data
        return Page(data, distance)

    def free(self, page: Page) -> None:
        self.allocated.pop(page.distance, None)  # meta tensors are all at one address

    def first_page(self, position: int) -> int:
        """The oldest that the token at this position reads."""
        return max(0, position - self.window + 1) // PAGE_TOKENS if self.window else 0

    def most_pages(self, tokens: int) -> int:
        """That a sequence of this length needs at one time."""
        return min(pages_for(tokens), pages_for((self.window or tokens) - 1) + 1)


def page_groups(
    states: Mapping[int, LayerState], dtype: torch.dtype, devices: Mapping[int, torch.device]
) -> list[PageGroup]:
    groups: dict[tuple[int, torch.device], dict[int, KeysAndValues]] = {}
    for index, state in states.items():
        if isinstance(state, KeysAndValues):
            groups.setdefault((state.window, devices[index]), {})[index] = state
    return [PageGroup(layers, dtype, device) for (_, device), layers in groups.items()]
