"""A list of modules that exist only while someone has a use for them."""

import sys
from collections.abc import Iterator
from typing import Any, Self

import torch
from torch import nn

from ailia_kernels.torch_internals import DeferredList, child_table, is_transformed, tensor_tables

__all__ = ["LazyList"]


class LazyList(DeferredList):
    """Stands for `size` modules, which `make` builds over tensors that the list holds.

    It opens, by making them all, as soon as anything asks for one. A model's `Watcher` closes it
    again if none is changed or still referred to, as checking thousands at each step is slow.
    """

    size = 0  # of a list that was given its modules, and is an ordinary one
    _opened: list[object] | None = None  # a description of the modules as they were made
    _own_references = 0  # to them and to their tensors, when no one else had any

    def make(self, index: int) -> nn.Module:
        """A new module for this position."""
        raise NotImplementedError

    @property
    def is_closed(self) -> bool:
        return self.size > 0 and self._opened is None

    @property
    def is_open(self) -> bool:
        return self._opened is not None

    def is_as_made(self) -> bool:
        """Whether each module is what `make` gives: no hook, no other layer, weight or setting."""
        return self.size > 0 and (self._opened is None or self._opened == self._describe())

    def open(self) -> None:
        if self.is_closed:
            with torch.inference_mode(False):  # its tensors could neither be trained nor watched
                made = ((str(i), self.make(i).train(self.training)) for i in range(self.size))
                child_table(vars(self)).update(dict(made))
            self.note_as_made()
            self._own_references = self._references()

    def note_as_made(self) -> None:
        self._opened = self._describe()

    def close(self) -> None:
        """Drop the modules, unless that could be noticed."""
        if self._opened and self._references() <= self._own_references and self.is_as_made():
            child_table(vars(self)).clear()
            self._opened = None

    def __len__(self) -> int:
        return self.size if self.is_closed else super().__len__()

    def train(self, mode: bool = True) -> Self:
        if not self.is_closed:
            return super().train(mode)
        self.training = mode
        return self

    def _members(self) -> Iterator[nn.Module]:
        pending = list(child_table(vars(self)).values())
        while pending:
            if (module := pending.pop()) is not None:
                pending += child_table(vars(module)).values()
                yield module

    def _references(self) -> int:
        return sum(sys.getrefcount(each) for m in self._members() for each in (m, *_tensors(m)))

    def _describe(self) -> list[object]:
        """By value, so as to refer to no module or tensor."""
        found: list[object] = [*child_table(vars(self))]
        for module in self._members():
            state = vars(module) | {"training": None}
            found += type(module), *state, *map(_summary, state.values())
            for each in _tensors(module):
                address = None if is_transformed(each) else each.data_ptr()
                found += address, each.shape, each.stride(), each.dtype, each.requires_grad
        return found


def _tensors(module: nn.Module) -> list[Any]:
    return [x for table in tensor_tables(vars(module)) for x in table.values() if x is not None]


def _summary(value: object) -> object:
    if isinstance(value, dict | set):  # of hooks, children or parameters
        return tuple(value)
    return value if isinstance(value, int | str | tuple | None) else id(value)
