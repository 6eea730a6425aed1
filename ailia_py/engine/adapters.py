"""The adapters among which an engine's replies choose, by name."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import count

import torch
from torch import Tensor, nn

from ailia_kernels import LowRank, LowRankTable
from ailia_py.errors import InvalidInputError, StateError, UnsupportedError
from ailia_py.models import Decoder
from ailia_py.models.adapted import (
    VOCABULARY_LAYERS,
    Embedding,
    Factors,
    Linear,
    RetrainedEmbedding,
    RetrainedLinear,
    matrix_shape,
    sides,
)
from ailia_py.models.chosen_adapters import ChosenAdapters
from ailia_py.models.layers import frozen
from ailia_py.models.survey import is_foreign

__all__ = ["NamedAdapters"]

_Layers = tuple[dict[nn.Module, LowRankTable], dict[nn.Module, dict[int, nn.Module]]]


@dataclass
class _Held:
    number: int  # from 1, by which a step and the prefix cache know it
    changes: dict[str, LowRank | nn.Parameter]  # by layer, on its device
    is_costly: bool  # see `ChosenAdapters.costly`


class NamedAdapters:
    """Holds them by their layers' names, so that they outlast a change of the model's modules."""

    def __init__(self, model: Decoder) -> None:
        self._model = model
        self._held: dict[str, _Held] = {}
        self._layers: _Layers | None = None

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self._held)

    def number(self, name: str | None) -> int:
        if name is None:
            return 0
        if not (isinstance(name, str) and name in self._held):
            known = f"it has {', '.join(self._held)}" if self._held else "call add_adapter first"
            raise InvalidInputError(f"the engine has no adapter named {name!r:.60}; {known}")
        return self._held[name].number

    def add(self, name: str, adapter: Mapping[str, Factors | Tensor]) -> None:
        if not (isinstance(name, str) and name):
            raise InvalidInputError(f"an adapter's name must be some text, not {name!r:.60}")
        if name in self._held:
            raise StateError(f"an adapter is already named {name!r}; call remove_adapter first")
        if not (isinstance(adapter, Mapping) and adapter):
            raise InvalidInputError("an adapter is what ailia_py.read_lora(model, path) returns")
        changes: dict[str, LowRank | nn.Parameter] = {}
        matrices: dict[int, nn.Parameter] = {}  # so that tied ones are held once
        is_costly = False
        for target, change in adapter.items():
            layer = self._layer(target, change)
            device = next(layer.parameters()).device
            if isinstance(change, Factors):
                scale = torch.tensor(float(change.scale))
                changes[target] = LowRank(change.a, change.b, scale).padded(device)
            else:
                if id(change) not in matrices:
                    matrices[id(change)] = frozen(change.detach().to(device, copy=True))
                changes[target] = matrices[id(change)]
            is_costly |= isinstance(change, Tensor) or isinstance(layer, Embedding)
        taken = {each.number for each in self._held.values()}
        self._held[name] = _Held(next(n for n in count(1) if n not in taken), changes, is_costly)
        self.forget_layers()

    def remove(self, name: str) -> None:
        del self._held[name]
        self.forget_layers()

    def forget_layers(self) -> None:
        """The next step looks them up again. Captured steps hold the tables, and must go too."""
        self._layers = None

    def costly(self, numbers: Iterable[int]) -> frozenset[int]:
        """Those of `numbers` whose work a step does only while one of its tokens needs it."""
        return frozenset(e.number for e in self._held.values() if e.is_costly).intersection(numbers)

    def chooser(self, costly: frozenset[int]) -> Callable[[Tensor], ChosenAdapters]:
        """Gives a step's adapters from its tokens' numbers. Call this outside any capture."""
        if self._layers is None:
            self._layers = self._find_layers()
        tables, retrained = self._layers
        return lambda numbers: ChosenAdapters(numbers, tables, retrained, costly)

    def _find_layers(self) -> _Layers:
        size = 1 + max(each.number for each in self._held.values())
        members: dict[nn.Module, list[LowRank | None]] = {}
        retrained: dict[nn.Module, dict[int, nn.Module]] = {}
        targets: dict[nn.Module, str] = {}
        for held in self._held.values():
            for target, change in held.changes.items():
                layer = self._layer(target, change)
                if (other := targets.setdefault(layer, target)) != target:
                    raise StateError(f"{other} and {target} are one module, which takes one change")
                if isinstance(change, LowRank):
                    if change.a.device != (device := next(layer.parameters()).device):
                        held.changes[target] = change = change.padded(device)
                    members.setdefault(layer, [None] * size)[held.number] = change
                else:
                    change.data = change.data.to(next(layer.parameters()).device)
                    retrained.setdefault(layer, {})[held.number] = (
                        RetrainedLinear(layer, change)
                        if isinstance(layer, Linear)
                        else RetrainedEmbedding(layer, change)
                    )
        return {layer: LowRankTable(each) for layer, each in members.items()}, retrained

    def _layer(self, target: str, change: Factors | LowRank | Tensor) -> Linear | Embedding:
        """The model's layer of this name, if `change` fits it and every step will apply it."""
        if ".experts." in target:
            raise UnsupportedError(
                f"a reply cannot choose an adapter of single experts, such as {target}; "
                "attach it with load_lora, or merge it"
            )
        layer: nn.Module | None = self._model
        for part in target.split("."):
            if layer is not None and is_foreign(layer):
                raise UnsupportedError(
                    f"{target} lies in the class {type(layer).__qualname__}, which might call it "
                    "without a reply's adapter; attach the adapter with load_lora"
                )
            layer = getattr(layer, part, None)
        if isinstance(layer, Linear | Embedding):
            if isinstance(change, Tensor):
                fits = target in VOCABULARY_LAYERS and change.shape == matrix_shape(layer)
            else:
                (inputs, outputs), rank = sides(layer), len(change.a)
                shapes = change.a.shape, change.b.shape
                fits = rank > 0 and shapes == ((rank, inputs), (outputs, rank))
            if fits:
                return layer
        raise InvalidInputError(f"the adapter's {target} fits no layer of {self._model.path.name}")
