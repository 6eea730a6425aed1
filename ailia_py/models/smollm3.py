"""The `smollm3` architecture: Llama with no rotary in each fourth layer."""

from dataclasses import replace

from torch import Tensor

from .config import Config, Hyperparameters
from .llama import Llama, read_layers
from .step import ForwardContext
from .weights import Weights

__all__ = ["SmolLm3"]

_PERIOD = 4  # no key of the file says so


class SmolLm3(Llama):
    @staticmethod
    def read_config(hparams: Hyperparameters) -> Config:
        layers = enumerate(read_layers(hparams), 1)
        return hparams.config([replace(layer, has_rope=n % _PERIOD > 0) for n, layer in layers])

    def build(self, hparams: Hyperparameters, weights: Weights) -> None:
        super().build(hparams, weights)
        self.no_rotary = self.rotary.still()

    def transform(self, context: ForwardContext, ids: Tensor, x: Tensor) -> Tensor:
        for index, block, layer in self.placed_blocks(context):
            rotary = self.no_rotary if layer and not layer.has_rope else self.rotary
            x = context.call_block(index, block, x, rotary)
        return x
