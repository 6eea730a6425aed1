"""What a decoder is told about the tokens of one forward pass."""

import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from ailia_kernels import LayerKV, Rotation, SlotMapping
from ailia_kernels.recurrence import StateRows
from ailia_py.errors import InvalidInputError

from .batch import Past
from .chosen_adapters import ChosenAdapters
from .config import LayerConfig
from .devices import moved
from .layout import Layout
from .mrope import SequencePositions
from .rotary import Rotary
from .state import RecurrentRows

__all__ = ["FIRST_CAPACITY", "ForwardContext", "Run", "Step"]

FIRST_CAPACITY = 4096  # positions of a new cache


@dataclass
class Step:
    """A flat run of tokens, from any number of sequences, and the cache that they extend."""

    cache: Mapping[int, LayerKV]  # by layer; must have room for every position
    places: SlotMapping
    wanted: Tensor | None = None  # the rows that need logits; None for all
    hidden: Tensor | None = None  # set by the model: those rows after the last norm
    n_ctx: int = 0  # the most positions that the cache will ever hold; 0 for the model's own
    # For the rotary, where they are not the cache's rows: [tokens], or [tokens, 3] with M-RoPE.
    positions: Tensor | None = None
    recurrent: RecurrentRows | None = None
    layout: Layout | None = None  # the model's `layout()` when the cache was made, to be checked
    # For M-RoPE without `positions`: its slot's, which the model extends, and its first row.
    sequence: tuple[SequencePositions, int] | None = None
    residual: Tensor | None = None  # set by a model with a drafting block: its last block's output
    adapters: ChosenAdapters | None = None  # where tokens choose their own

    @property
    def rotary_positions(self) -> Tensor:
        return self.places.positions if self.positions is None else self.positions

    def to(self, device: torch.device) -> "Step":
        """The same tokens, for the layers whose caches are on `device`."""
        names = "places", "positions", "recurrent", "adapters"
        return replace(self, **{name: moved(getattr(self, name), device) for name in names})


@dataclass
class ForwardContext:
    """The state that the blocks of one forward pass share."""

    fused: bool  # whether the code that is running may skip its child modules
    positions: Tensor  # [batch, tokens], or [batch, tokens, 3] with M-RoPE
    step: Step | None = None
    padding: Tensor | None = None  # without a cache: bool [batch, tokens]
    wanted: Tensor | None = None  # the rows to keep, until the others are dropped
    droppable: bool = False  # whether they may be dropped before the logits
    ahead: Tensor | None = None  # [batch, tokens]: how much of its image follows each token
    keys_and_values: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    _rotations: dict[Rotary, Rotation] = field(default_factory=dict)
    hooked: bool = False
    may_fuse: bool = False  # whether those parts may be fused that hold nothing foreign
    foreign: frozenset[int] = frozenset()  # see `Fusion`
    layout: Layout = ()
    layers: Layout = ()  # the same, with their caches assigned
    index: int | None = None  # in `blk`, of the block that is running
    written: set[int] = field(default_factory=set)  # the caches that hold this pass's tokens
    devices: tuple[torch.device, ...] = ()  # of each block, unless all are with the embedding
    home: torch.device | None = None  # the embedding's and the rotaries', in what `on` returns
    exact: bool = False  # whether PyTorch must see every operation, as its transforms need
    past: Past | None = None  # without a step: the tokens before these
    past_padding: Tensor | None = None  # bool [batch, its columns], wherever there is `padding`
    sequences: Tensor | None = None  # see `Batch`
    _copies: dict[torch.device, "ForwardContext"] = field(default_factory=dict, init=False)

    @property
    def adapters(self) -> ChosenAdapters | None:
        return None if self.step is None else self.step.adapters

    def can_fuse(self, *operands: object) -> bool:
        """Whether code over these modules and tensors may hand their weights to kernels."""
        tracking = torch.is_grad_enabled()
        return (self.fused or self.may_fuse) and not any(
            id(each) in self.foreign or (tracking and getattr(each, "requires_grad", False))
            for each in operands
        )

    @contextmanager
    def computing(self, *operands: object, index: int | None = None) -> Iterator[None]:
        """Within `with`, `fused` suits these modules and tensors. `index` names a block."""
        before = self.fused, self.index
        self.fused, self.index = self.can_fuse(*operands), index
        try:
            yield
        finally:
            self.fused, self.index = before

    def call_block(self, index: int, block: nn.Module, x: Tensor, *others: object) -> Tensor:
        """`block(x, self, *others)`, as the block at that position of `blk`.

        Its inputs go to its device, and the result stays there, except for the last block's.
        """
        there = self
        if self.devices:
            there, x = self.enter(index, x)
            others = tuple(moved(each, x.device) for each in others)
        with there.computing(block, x, *others, index=index):
            x = block(x, there, *others)
        return x.to(self.positions.device) if index == len(self.devices) - 1 else x

    def enter(self, index: int, x: Tensor) -> tuple["ForwardContext", Tensor]:
        """This context and `x`, on the device of the block at that position."""
        if not self.devices:
            return self, x
        return self.on(self.devices[index]), x.to(self.devices[index])

    def on(self, device: torch.device) -> "ForwardContext":
        """This pass, with its tensors on `device`. They are copied once, and caches never."""
        if device == (here := self.positions.device):
            return self
        if (there := self._copies.get(device)) is None:
            names = "positions", "padding", "past_padding", "sequences", "ahead"
            tensors = {name: moved(getattr(self, name), device) for name in names}
            step = self.step and self.step.to(device)
            there = replace(self, **tensors, step=step, home=self.home or here, _rotations={})
            self._copies[device] = there
        there.fused, there.index = self.fused, self.index
        return there

    def cache_device(self, layer: LayerConfig) -> torch.device:
        """Where the keys and values are that a placed layer reads."""
        if self.step is None:
            return self.keys_and_values[layer.cache_layer][0].device
        return self.step.cache[layer.cache_layer].keys.device

    def placed(self, layer: LayerConfig) -> LayerConfig:
        """The running block's `layer`, with the `cache_layer` that its position gives it."""
        if self.index is None or layer is (placed := self.layers[self.index]):
            return layer
        if placed is None or replace(layer, cache_layer=placed.cache_layer) != placed:
            raise InvalidInputError(
                f"blk.{self.index} runs a block that is not the first among its submodules, nor "
                "like it; make the block a submodule, or give it its own position in blk"
            )
        return placed

    def claim_cache(self, layer: LayerConfig, writes: bool = True) -> LayerConfig:
        """`placed(layer)`, for a block that is about to write its cache, or only to read one."""
        layer, name = self.placed(layer), "a block" if self.index is None else f"blk.{self.index}"
        if writes:
            if self.step is not None and layer.cache_layer in self.written:
                problem = f"{name} would write one cache twice in a step"
                if not self.hooked:
                    raise InvalidInputError(f"{problem}; give each call its own position in blk")
                # A hook that reruns its block, and uses only that result, does no harm.
                warnings.warn(f"{problem}; later tokens see the last call", RuntimeWarning, 2)
            self.written.add(layer.cache_layer)
        elif self.index is not None and layer.cache_layer not in self.written:
            raise InvalidInputError(
                f"{name} reads the keys and values of blk.{layer.cache_layer}, which did not run"
            )
        return layer

    def rotation(self, rotary: Rotary) -> Rotation:
        """The angles at this pass's positions, computed once for all blocks."""
        if rotary not in self._rotations:
            if self.home is None:
                self._rotations[rotary] = rotary(self.positions)
            else:
                angles = rotary(self.positions.to(self.home))
                self._rotations[rotary] = moved(angles, self.positions.device)
        return self._rotations[rotary]

    def state_rows(self, layer: LayerConfig, shape: tuple[int, ...], start: int = 0) -> StateRows:
        """The part of a placed layer's recurrent states that begins at element `start` of each."""
        assert self.step is not None and self.step.recurrent is not None
        states, before, after = self.step.recurrent
        part = states[layer.cache_layer].flatten(1).narrow(1, start, math.prod(shape))
        return StateRows(part.unflatten(1, shape), self.step.places.slots, before, after)

    def keep(self, layer: LayerConfig, keys: Tensor, values: Tensor) -> None:
        """Without a step, hold a placed layer's keys and values, after those of the `past`."""
        own = keys.transpose(1, 2), values.transpose(1, 2)
        index = layer.cache_layer
        self.keys_and_values[index] = own if self.past is None else self.past.extend(*own, index)

    def past_state(self, layer: LayerConfig, shape: tuple[int, ...], start: int = 0) -> Tensor:
        """As `state_rows`, of the `past`: [batch, *shape]."""
        assert self.past is not None
        state = self.past.states[layer.cache_layer].to(self.positions.device)
        return state.narrow(1, start, math.prod(shape)).unflatten(1, shape)

    def replace_past_state(self, layer: LayerConfig, part: Tensor, start: int = 0) -> None:
        assert self.past is not None
        state, part = self.past.states[layer.cache_layer].to(part.device), part.flatten(1)
        end = start + part.shape[1]
        self.past.states[layer.cache_layer] = state.slice_scatter(part, 1, start, end)

    def drop_unwanted(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Narrow this pass, and tensors [..., tokens, width], to the rows that need logits.

        Allowed once no later layer writes the cache.
        """
        if self.step is None or self.wanted is None or not self.droppable:
            return tensors
        rows, self.wanted = self.wanted, None
        self.positions = self.positions[:, rows]
        places = SlotMapping(*(column[rows] for column in self.step.places))
        chosen = self.adapters and self.adapters._replace(numbers=self.adapters.numbers[rows])
        self.step = Step(self.step.cache, places, n_ctx=self.step.n_ctx, adapters=chosen)
        self.step.positions = self.positions[0]
        self.ahead = None if self.ahead is None else self.ahead[:, rows]
        self._rotations.clear()
        self._copies.clear()
        return tuple(tensor[..., rows.to(tensor.device), :] for tensor in tensors)

    def find_images(self, ids: Tensor, opener: int | None) -> None:
        """Set `ahead`. An image is a run of -1 that follows the opener; a sound has another."""
        if opener is None:
            return
        order, continues = torch.arange(ids.shape[1], device=ids.device), ids < 0
        if self.step is not None:
            continues &= self.step.places.slots == self.step.places.slots.roll(1)
        first = torch.where(continues, 0, order).cummax(1).values
        end = torch.where(continues, len(order), order).flip(1).cummin(1).values.flip(1)
        self.ahead = torch.where(continues & (ids.gather(1, first) == opener), end - order - 1, 0)

    def places(self, step: Step, layer: LayerConfig) -> SlotMapping:
        """With a cache, where each query stands and how far it sees."""
        if self.ahead is None or not layer.sees_whole_images:
            return step.places
        return step.places._replace(lengths=step.places.lengths + self.ahead[0])

    def visible(self, layer: LayerConfig) -> Tensor:
        """Without a step, the keys that each query sees: [batch, 1, queries, keys]."""
        first, padding = 0 if self.past is None else self.past.columns, self.padding
        keys = torch.arange(first + self.positions.shape[1], device=self.positions.device)
        order = keys[first:]
        if padding is not None and self.past_padding is not None:
            padding = torch.cat([self.past_padding, padding], 1)
        last = order + self.ahead if self.ahead is not None and layer.sees_whole_images else order
        visible = last.view(-1, len(order), 1) >= keys
        if window := layer.scoring.window:
            counted = keys[None] if padding is None else (~padding).cumsum(1)
            visible = visible & (counted[:, first:, None] - window < counted[:, None])
        if self.sequences is not None:
            visible = visible & (self.sequences[:, :, None] == self.sequences[:, None])
        if padding is not None:  # padding sees itself, so that no softmax is empty
            visible = visible & ~padding[:, None] | (order[:, None] == keys)
        if first:  # the past may have dropped what is behind the window
            visible = visible[..., -self.keys_and_values[layer.cache_layer][0].shape[2] :]
        return visible[:, None]


Run = ForwardContext  # its released name
