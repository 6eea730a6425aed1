"""The one check that decides whether fast paths may run: they must never change what is seen."""

from itertools import chain, filterfalse, repeat
from operator import attrgetter, contains, is_, itemgetter
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as global_state
from torch.utils.hooks import RemovableHandle

__all__ = ["Survey", "Watcher", "is_foreign", "survey"]

_STOCK = {nn.Embedding, nn.Identity, nn.Linear, nn.ModuleList}
_HOOKS = itemgetter(
    "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
)
_MEMBERS = itemgetter("_modules", "_parameters", "_buffers")


class Survey(NamedTuple):
    hooked: bool  # someone watches, or edits, what passes between the modules
    fusable: bool  # no hook, no foreign module such as an adapter, and no gradient wanted
    versions: list[int]  # of every module, weight and buffer
    trained: list[torch.Tensor]

    @property
    def fingerprint(self) -> list[int]:
        """Changes when a module or a weight does."""
        if not self.trained:
            return self.versions
        # Fused optimizers write without counting a version, so these are known by their values.
        with torch.no_grad():
            norms = torch.stack(torch._foreach_norm(self.trained)).float()
        return self.versions + norms.view(torch.int32).tolist()


def is_foreign(module: nn.Module) -> bool:
    """Whether a kernel, given this module's weight, might compute something else than it does."""
    return type(module) not in _STOCK and not type(module).__module__.startswith(__package__)


def survey(model: nn.Module) -> Survey:
    return Watcher(model).read()


class Watcher:
    """Surveys one model before every step, and walks its modules again only if they changed.

    A GPU decodes a token in about the time of one walk, so the other checks loop in C.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._walk()

    def survey(self) -> Survey:
        if self._changed():
            self._walk()
        return self.read()

    def read(self) -> Survey:
        """The survey of the modules that the last walk found."""
        replaced = any(map(contains, self._states, repeat("forward")))
        hooked = replaced or any(self._hooks) or bool(global_state._has_any_global_hook())
        trained = list(filter(attrgetter("requires_grad"), self._weights))
        fusable = not (hooked or self._foreign or (trained and torch.is_grad_enabled()))
        addresses = map(Tensor.data_ptr, self._weights)
        versions = [*self._ids, *addresses, *map(attrgetter("_version"), self._counted)]
        return Survey(hooked, fusable, versions, trained)

    def _walk(self) -> None:
        """Reads the modules' own tables: `modules()` is slower, and loads a projector's towers."""
        self._modules = modules = [self.model]
        for module in modules:
            modules += [child for child in module._modules.values() if child is not None]
        self._ids, self._types = list(map(id, modules)), list(map(type, modules))
        self._foreign = any(map(is_foreign, dict(zip(self._types, modules, strict=True)).values()))
        self._states = list(map(vars, modules))
        self._hooks = list(chain.from_iterable(map(_HOOKS, self._states)))
        self._hooks_made = RemovableHandle.next_id
        tables = list(chain.from_iterable(map(_MEMBERS, self._states)))
        self._empty = list(filterfalse(None, tables))
        self._filled = [table.values() for table in tables if table]
        self._members = list(chain.from_iterable(self._filled))
        self._weights = [
            weight
            for module in modules
            for weight in (*module._parameters.values(), *module._buffers.values())
            if weight is not None
        ]
        self._counted = [weight for weight in self._weights if not weight.is_inference()]

    def _changed(self) -> bool:
        members = list(chain.from_iterable(self._filled))
        return (
            self._hooks_made != RemovableHandle.next_id  # perhaps into a table that was replaced
            or any(self._empty)
            or len(members) != len(self._members)
            or not all(map(is_, members, self._members))
            or self._types != list(map(type, self._modules))
        )
