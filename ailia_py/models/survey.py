"""The one check that decides whether fast paths may run: they must never change what is seen."""

import warnings
import weakref
from collections.abc import Iterable
from functools import cached_property
from itertools import chain, filterfalse, repeat
from operator import attrgetter, contains, is_, itemgetter
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from ailia_kernels import torch_internals as internals

from .adapted import LoRALinear
from .config import LayerConfig
from .layers import MappedEmbedding
from .layout import Layout
from .lazy_list import LazyList

__all__ = ["Fusion", "Survey", "Watcher", "is_foreign", "survey", "traced_fusion", "walk"]

_STOCK = {nn.Embedding, nn.Identity, nn.Linear, nn.ModuleList}
_ADAPTERS = "ailia_py.", "peft."  # which the user knows to be there


class Survey(NamedTuple):
    """What an engine must know before it reuses a cache or replays a step."""

    # Someone watches, or edits, what passes between the modules. An exact model always runs as if
    # someone did, so that a hook changes nothing.
    hooked: bool
    fusable: bool  # no hook, no foreign module, no dropout, and no gradient wanted
    versions: list[int]  # of every module, weight and buffer
    trained: list[torch.Tensor]

    @property
    def fingerprint(self) -> list[int]:
        """Changes when a module or a weight does."""
        if not self.trained:
            return self.versions
        # Fused optimizers write without counting a version, so these are known by their values.
        with torch.no_grad():
            norms = internals.norms(self.trained).float()
        return self.versions + norms.view(torch.int32).tolist()


class Fusion(NamedTuple):
    """What a forward pass must know before it hands a module's weight to a kernel."""

    hooked: bool
    allowed: bool  # no hook, no dropout, and no gradient wanted for a weight
    foreign: frozenset[int]  # the `id` of each module that is foreign or holds one that is
    layout: Layout
    devices: tuple[torch.device | None, ...] = ()  # of each block; None if it has no weights


def is_foreign(module: nn.Module) -> bool:
    """Whether a kernel, given this module's weight, might compute something else than it does."""
    return type(module) not in _STOCK and not type(module).__module__.startswith(__package__)


def survey(model: nn.Module) -> Survey:
    """Walks all of `model`'s modules. To ask again and again, keep a `Watcher`."""
    return Watcher(model).survey()


def traced_fusion(blocks: nn.ModuleList) -> Fusion:
    """Nothing fused, in steps that `torch.compile` can follow, as it cannot a `Watcher`'s."""
    found = [next((m for m in each.modules() if _has_layer(m)), each) for each in blocks]
    layout = tuple(cast(LayerConfig, each.layer) if _has_layer(each) else None for each in found)
    weights = [next(each.parameters(), None) for each in found]
    devices = tuple(None if weight is None else weight.device for weight in weights)
    return Fusion(True, False, frozenset(), layout, devices)


def _has_layer(module: nn.Module) -> bool:
    return isinstance(getattr(module, "layer", None), LayerConfig)


class Watcher:
    """Surveys one model before every step, and walks its modules again only if they changed.

    It does not keep the model alive, so a model may own one and still be freed at once.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = weakref.ref(model)
        self._tree: _Tree | None = None
        self._use = False, False  # whether it was hooked, and being trained, at the last look
        self._reported: set[type] = set()

    def survey(self) -> Survey:
        model, tree, hooked = self._look()
        hooked = hooked or getattr(model, "exact", False)
        self.check_files()
        trained, drops = tree.trained(), tree.drops_out()
        fusable = not (hooked or tree.foreign or drops or (trained and torch.is_grad_enabled()))
        addresses = map(Tensor.data_ptr, tree.weights)
        versions = [*tree.ids, hash(tree.layout()), drops, *addresses]
        versions += map(internals.version, tree.versioned)
        versions += map(_switches, tree.peft_layers)
        return Survey(hooked, fusable, versions, trained)

    def check_files(self) -> None:
        """Of the tables that were mapped at the last look: a replayed step reads them unasked."""
        for table in self._tree.mapped if self._tree else ():
            table.check_file()

    def fusion(self) -> Fusion:
        """Cheaper than `survey`. Warns of each class of foreign module, the first time."""
        model, tree, hooked = self._look()
        if new := tree.unknown_types - self._reported:
            self._reported |= new
            _warn_of(model, new)
        allowed = not (hooked or tree.drops_out() or (torch.is_grad_enabled() and tree.trained()))
        return Fusion(hooked, allowed, tree.foreign, tree.layout(), tree.block_devices())

    def layout(self) -> Layout:
        return self._look()[1].layout()

    def devices(self) -> set[torch.device]:
        return {weight.device for weight in self._look()[1].weights}

    def block_devices(self) -> tuple[torch.device | None, ...]:
        return self._look()[1].block_devices()

    def _look(self) -> tuple[nn.Module, "_Tree", bool]:
        """The model, its present tree, and whether anything in it is hooked."""
        if (model := self.model()) is None:
            raise ReferenceError("the model that was watched no longer exists")
        tree = self._tree
        if changed := tree is None or tree.differs_from(model):
            tree = _Tree(model)
        assert tree is not None
        hooked = tree.hooked()
        if tree.open_lists:
            # A training loop would open them again at each step, through `parameters()`.
            training = torch.is_grad_enabled() and bool(tree.trained())
            changed, self._use = changed or self._use != (hooked, training), (hooked, training)
            if changed and not training:
                open_lists, tree, self._tree = tree.open_lists, None, None  # they refer to all
                for each in open_lists:
                    each.close()
                tree = _Tree(model)
        self._tree = tree
        return model, tree, internals.is_hooked(model) or hooked


class _Tree:
    """The live tables of a model's modules, and what they held when it was walked.

    A GPU decodes a token in about the time of one walk, so the checks loop in C.
    """

    def __init__(self, model: nn.Module) -> None:
        modules = walk(model)
        states = list(map(vars, modules))
        self._descendants, self._states = modules[1:], states[1:]
        self._types = list(map(type, modules))
        self.mapped = [each for each in self._descendants if isinstance(each, MappedEmbedding)]
        self._adapters = [vars(m) for m in modules if isinstance(m, LoRALinear)]
        self.open_lists = [m for m in modules if isinstance(m, LazyList) and m.is_open]
        self._hooks = list(chain.from_iterable(map(internals.hook_tables, self._states)))
        self._hooks_registered = internals.hooks_registered()

        self._parents = list(filter(internals.child_table, self._states))
        self._child_tables = self._read_child_tables(model)
        tensor_tables = list(chain.from_iterable(map(internals.tensor_tables, states)))
        tables = [*map(internals.child_table, states), *tensor_tables]
        self._empty = list(filterfalse(None, tables))
        self._filled = [table.values() for table in tables if table]
        self._members = list(chain.from_iterable(self._filled))
        self.ids = list(map(id, [model, *self._members, *self._types]))
        self.weights = [w for table in tensor_tables for w in table.values() if w is not None]

        foreign = {
            t for t, m in dict(zip(self._types, modules, strict=True)).items() if is_foreign(m)
        }
        adapters = {kind for kind in foreign if kind.__module__.startswith(_ADAPTERS)}
        self.peft_layers = [m for m in modules if adapters and hasattr(type(m), "active_adapters")]
        expected = {id(part) for m in modules if type(m) in adapters for part in walk(m)}
        self.unknown_types = foreign & {type(m) for m in modules if id(m) not in expected}
        self.foreign = frozenset(
            id(m) for m in modules if foreign and not foreign.isdisjoint(map(type, walk(m)))
        )
        positions = internals.child_table(states[0]).get("blk")
        placed = [] if positions is None else list(_children(positions))
        self._blocks = list(map(_block_in, placed))
        self._first_weights = [
            _first_weight(each if block is None else block)
            for each, block in zip(placed, self._blocks, strict=True)
        ]

    @cached_property
    def versioned(self) -> list[Tensor]:
        return list(filterfalse(Tensor.is_inference, self.weights))

    def trained(self) -> list[Tensor]:
        return list(filter(attrgetter("requires_grad"), self.weights))

    def drops_out(self) -> bool:
        """Whether an adapter's dropout acts, which only its module does."""
        training = filter(itemgetter("training"), self._adapters)
        return any(map(itemgetter("dropout"), training))

    def layout(self) -> Layout:
        return tuple(None if block is None else vars(block)["layer"] for block in self._blocks)

    def block_devices(self) -> tuple[torch.device | None, ...]:
        return tuple(None if weight is None else weight.device for weight in self._first_weights)

    def hooked(self) -> bool:
        return any(self._hooks) or any(map(contains, self._states, repeat("forward")))

    def differs_from(self, model: nn.Module) -> bool:
        members = list(chain.from_iterable(self._filled))
        return (
            self._hooks_registered != internals.hooks_registered()  # perhaps into a new table
            or any(self._empty)
            or len(members) != len(self._members)
            or not all(map(is_, members, self._members))
            or not all(map(is_, self._read_child_tables(model), self._child_tables))
            or self._types != [type(model), *map(type, self._descendants)]
        )

    def _read_child_tables(self, model: nn.Module) -> list[object]:
        """Deleting from a `ModuleList` gives it a new one."""
        return list(map(internals.child_table, [vars(model), *self._parents]))


def _switches(layer: nn.Module) -> int:
    """PEFT picks, scales and disables adapters without touching a weight."""
    names = "active_adapters", "disable_adapters", "scaling"
    return hash(repr([getattr(layer, name, None) for name in names]))


def _children(module: nn.Module) -> Iterable[nn.Module]:
    return (each for each in internals.child_table(vars(module)).values() if each is not None)


def walk(root: nn.Module) -> list[nn.Module]:
    """Each module once, the root first. `modules()` is slower, and loads a projector's towers."""
    modules, seen = [root], {id(root)}
    for module in modules:
        for child in _children(module):
            if id(child) not in seen:
                seen.add(id(child))
                modules.append(child)
    return modules


def _block_in(module: nn.Module) -> nn.Module | None:
    """The module itself, or the block that it wraps."""
    return next(
        (m for m in module.modules() if isinstance(vars(m).get("layer"), LayerConfig)), None
    )


def _first_weight(module: nn.Module) -> Tensor | None:
    """In a block it is never an expert's, which may be elsewhere."""
    own = (w for table in internals.tensor_tables(vars(module)) for w in table.values())
    weights = chain(own, map(_first_weight, _children(module)))
    return next((weight for weight in weights if weight is not None), None)


def _warn_of(model: nn.Module, kinds: set[type]) -> None:
    first = {type(module): name for name, module in reversed(list(model.named_modules()))}
    for kind, name in first.items():
        if kind in kinds:
            cost = "the part of the model that holds it runs unfused, and " if name else ""
            warnings.warn(
                f"{name or 'the model'} is a {kind.__qualname__}, which the kernels do not know: "
                f"{cost}no step is replayed from a capture",
                RuntimeWarning,
                stacklevel=2,
            )
