"""A module with a list of blocks that may be edited between calls."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ailia_kernels.torch_internals import is_transforming
from ailia_py.errors import UnsupportedError

from .config import LayerConfig
from .layout import Layout, assign_caches
from .step import ForwardContext, Step
from .survey import Watcher, traced_fusion

__all__ = ["BlockStack"]


class BlockStack(nn.Module):
    """What a decoder and an assistant share. A block's position in `blk` picks its cache."""

    blk: nn.ModuleList
    _exact = False

    @property
    def exact(self) -> bool:
        """Whether it was loaded with `exact=True`."""
        return self._exact

    @property
    def watcher(self) -> Watcher:
        watcher = vars(self).get("_watcher")
        if watcher is None or watcher.model() is not self:  # a replica gets its original's
            watcher = self._watcher = Watcher(self)
        return watcher

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_watcher": None}

    def layout(self) -> Layout:
        """The `layer` of each block in `blk` now. A cache suits only the layout that filled it."""
        return self.watcher.layout()

    @property
    def devices(self) -> set[torch.device]:
        """Those that hold any of its weights now."""
        return self.watcher.devices()

    def assign_caches(self, layout: Layout) -> Layout:
        """The layers of `layout`, each with the `cache_layer` that it uses in this model."""
        return assign_caches(layout)

    def new_context(self, x: Tensor, positions: Tensor, step: Step | None) -> ForwardContext:
        """For a pass over `x` [batch, tokens, width] at these rotary positions [batch, tokens]."""
        if (transforming := is_transforming()) and step is not None:
            raise UnsupportedError(
                "torch.func and forward-mode autodiff cannot follow a cache; call the model "
                "without a step"
            )
        compiling = torch.compiler.is_dynamo_compiling()
        exact = self._exact or transforming or compiling
        fusion = traced_fusion(self.blk) if compiling else self.watcher.fusion()
        hooked, allowed, foreign, layout, devices = fusion
        allowed = allowed and not (exact or (x.requires_grad and torch.is_grad_enabled()))
        home = x.device
        is_split = not set(devices) <= {None, home}
        return ForwardContext(
            allowed and not foreign,
            positions,
            step,
            wanted=None if step is None else step.wanted,
            droppable=not (hooked or exact),
            hooked=hooked,
            may_fuse=allowed,
            foreign=foreign,
            layout=layout,
            layers=self.assign_caches(layout),
            devices=tuple(each or home for each in devices) if is_split else (),
            exact=exact,
        )

    def placed_blocks(
        self, context: ForwardContext
    ) -> Iterator[tuple[int, nn.Module, LayerConfig | None]]:
        """Each position of `blk`, with its module and its layer, for `context.call_block`."""
        context.layers = context.layers or self.assign_caches(self.layout())  # one made by hand
        return zip(range(len(self.blk)), self.blk, context.layers, strict=True)
