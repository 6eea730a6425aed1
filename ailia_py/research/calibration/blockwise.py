"""Runs a GGUF over a text one block at a time, and shows what each matrix is multiplied by.

Only the running block's weights are in memory, beside the residual stream of every token.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Generic, Protocol, TypeVar

import torch
from torch import Tensor, nn

from ailia_loaders.gguf.file import GGUFFile
from ailia_py.errors import UnsupportedError
from ailia_py.models import ARCHITECTURES, ForwardContext
from ailia_py.models.config import Hyperparameters
from ailia_py.models.dry_run import DryRun
from ailia_py.models.layers import KernelModule
from ailia_py.models.survey import walk
from ailia_py.models.weights import Shape, Weights
from ailia_py.research.evaluation import text_windows

__all__ = ["BlockwiseModel", "Matrix"]

Matrix = tuple[str, int]  # a tensor's name, and the expert's number if it is a stack


class Statistic(Protocol):
    def add(self, rows: Tensor) -> None:
        """Take in inputs [tokens, columns]."""


S = TypeVar("S", bound=Statistic)


@dataclass(frozen=True)
class _OneBlock(Weights):
    """Loads what lies between the blocks, and one of them. Tables stay in the mapped file."""

    block: str = ""
    matrices: dict[nn.Module, Matrix] = field(default_factory=dict)  # of the layers it has made

    def at(self, prefix: str) -> Weights:
        is_wanted = self.prefix or prefix == self.block or not prefix.startswith("blk.")
        return super().at(prefix) if is_wanted else DryRun.of(self.file).at(prefix)

    def linear(self, name: str, shape: Shape | None = None) -> nn.Module:
        if self.prefix + name == "output":  # only its inputs are wanted
            return DryRun.of(self.file).linear(name, shape)
        layer = super().linear(name, shape)
        self.matrices[layer] = self.info(f"{name}.weight").name, 0
        return layer

    def embedding(self, name: str, shape: Shape) -> nn.Module:
        return self.mapped_table(name, shape)

    def mapped_table(self, name: str, shape: Shape) -> nn.Module:  # type: ignore[override]
        return Weights.mapped_table(replace(self, device=torch.device("cpu")), name, shape)


@dataclass
class _Window(ForwardContext):
    """One window's pass. The model's `transform` only notes what each block is to be given."""

    stream: Tensor | None = None  # after the blocks that have run
    arguments: dict[int, tuple[object, ...]] = field(default_factory=dict)

    def call_block(self, index: int, block: nn.Module, x: Tensor, *others: object) -> Tensor:
        if self.stream is None:
            self.stream = x
        elif index and not (x is self.stream or torch.equal(x, self.stream)):  # DeepStack adds 0
            raise UnsupportedError("a model that computes between its blocks cannot be calibrated")
        self.arguments[index] = others
        return self.stream

    def run_block(self, index: int, block: nn.Module) -> None:
        assert self.stream is not None
        self.stream = super().call_block(index, block, self.stream, *self.arguments.pop(index))


class _Observer(Generic[S]):
    """Keeps one statistic for the matrices that read the same input, such as Q, K and V."""

    def __init__(self, new: Callable[[], S]) -> None:
        self.statistics: dict[Matrix, S] = {}
        self._new = new
        self._adding: set[nn.Module] = set()
        self._latest: tuple[Tensor, S] | None = None

    def see(self, matrix: Matrix, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        [x] = inputs
        if matrix not in self.statistics:
            if self._latest is None or self._latest[0] is not x:
                self._latest = x, self._new()
                self._adding.add(layer)
            self.statistics[matrix] = self._latest[1]
        if layer in self._adding:
            self.statistics[matrix].add(x.reshape(-1, x.shape[-1]))


class BlockwiseModel:
    """The model in `file`, computed in float32 on `device`."""

    def __init__(self, file: GGUFFile, device: torch.device) -> None:
        self.file, self.device = file, device
        architecture = ARCHITECTURES[file.require("general.architecture")]
        self._hparams = Hyperparameters(file)
        self.decoder = architecture(self._hparams, self._weights(""))
        self.head = "output.weight" if "output.weight" in file.tensors else "token_embd.weight"
        self.depth = len(self.decoder.blk)

    def windows(self, text: str, n_ctx: int, most: int | None, special: bool) -> Tensor:
        """The ids [windows, tokens] of `text`, as `text_windows` cuts it."""
        return text_windows([self.decoder], text, n_ctx, most, special)

    @torch.no_grad()
    def observe(
        self, ids: Tensor, new: Callable[[], S], advance: Callable[[], None]
    ) -> Iterator[dict[Matrix, S]]:
        """Runs `ids` [windows, tokens], and yields the statistics of each block, then the head's.

        `new` makes a statistic. A matrix that no token reached has none. `advance` is called as
        each window passes each block.
        """
        model, ids = self.decoder, ids.to(self.device)
        self._load("")
        positions = torch.arange(ids.shape[1], device=self.device)[None]
        windows = [_Window(False, positions) for _ in ids]
        for window, own in zip(windows, ids.split(1), strict=True):
            model.transform(window, own, model.embed(own))
        for index in range(self.depth):
            statistics = self._run_block(index, windows, new, advance)
            yield statistics
            statistics.clear()  # or they would live on beside the next block's
        head = new()
        for window, own in zip(windows, ids.split(1), strict=True):
            head.add(model.output_norm(model.transform(window, own, model.embed(own)))[0])
        yield {(self.head, 0): head}

    def _run_block(
        self, index: int, windows: list[_Window], new: Callable[[], S], advance: Callable[[], None]
    ) -> dict[Matrix, S]:
        observer = _Observer(new)
        shared = {each.cache_layer for each in windows[0].layers[index + 1 :] if each}
        with ExitStack() as hooks:  # left on, they would form a cycle that keeps the weights
            for layer, matrix in self._load(f"blk.{index}").items():
                hooks.enter_context(layer.register_forward_pre_hook(partial(observer.see, matrix)))
            for window in windows:
                window.run_block(index, self.decoder.blk[index])
                for unused in window.keys_and_values.keys() - shared:
                    del window.keys_and_values[unused]
                advance()
        self.decoder.blk[index] = nn.Identity()
        return observer.statistics

    def _weights(self, block: str) -> _OneBlock:
        return _OneBlock(self.file, "packed", self.device, exact=True, block=block)

    def _load(self, block: str) -> dict[nn.Module, Matrix]:
        """Gives the decoder this block in place of the last, and returns its linear layers."""
        weights = self._weights(block)
        self.decoder.build(self._hparams, weights)
        for module in walk(self.decoder):
            if isinstance(module, KernelModule):
                module.exact = True
        layers = {k: v for k, v in weights.matrices.items() if v[0].startswith("blk.")}
        experts = getattr(self.decoder.get_submodule(block), "experts", ())
        for number, expert in enumerate(experts):
            for role, layer in expert.named_children():
                name = f"{block}.{role}_exps.weight"
                name = name if name in self.file.tensors else f"{block}.ffn_gate_up_exps.weight"
                layers[layer] = name, number
        return layers
