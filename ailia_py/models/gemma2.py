"""The `gemma2` architecture: norms after each branch, sliding layers, and capped scores."""

from dataclasses import replace

from torch import Tensor

from ailia_kernels import Scoring

from .blocks import add_norm
from .config import Config, Hyperparameters, LayerConfig
from .llama import Llama, LlamaBlock, read_layers
from .rotary import Rotary
from .step import Run
from .weights import Weights

__all__ = ["Gemma2", "Gemma2Block", "read_sliding_layers"]


class Gemma2Block(LlamaBlock):
    def __init__(self, config: Config, layer: LayerConfig, weights: Weights) -> None:
        super().__init__(config, layer, weights)
        self.post_attention_norm = weights.rms_norm("post_attention_norm", config.eps, config.width)
        self.post_ffw_norm = weights.rms_norm("post_ffw_norm", config.eps, config.width)

    def forward(self, x: Tensor, run: Run, rotary: Rotary) -> Tensor:
        x = add_norm(run, x, self.attend(x, run, rotary), self.post_attention_norm)
        return add_norm(run, x, self.feed_forward(x, run, "gelu"), self.post_ffw_norm)


def read_sliding_layers(
    keys: Hyperparameters, window: int, period: int, depth_of_27b: int, cap: float = 0.0
) -> list[LayerConfig]:
    """Unless the file has a pattern of its own, the last layer of each period is global."""
    key = "attention.sliding_window_pattern"
    if isinstance(keys.get(key, period), list):
        sliding = keys.per_layer(key, least=0)
    else:
        period = keys.count(key, period)
        sliding = [(i + 1) % period for i in range(keys.depth)]
    layers = read_layers(keys)
    # GGUF has no key for the scale. Only the 27B's differs, and its depth gives it away.
    divisor = keys.width / layers[0].heads if keys.depth == depth_of_27b else layers[0].head_size
    return [
        replace(layer, scoring=Scoring(divisor**-0.5, window if slides else 0, cap))
        for layer, slides in zip(layers, sliding, strict=True)
    ]


class Gemma2(Llama):
    block_type = Gemma2Block
    interleaved = False

    @staticmethod
    def read_config(keys: Hyperparameters) -> Config:
        # The first files lack these three keys.
        window = keys.count("attention.sliding_window", 4096)
        cap = keys.real("attn_logit_softcapping", 50.0)
        logit_cap = keys.real("final_logit_softcapping", 30.0)
        layers = read_sliding_layers(keys, window, period=2, depth_of_27b=46, cap=cap)
        return keys.config(layers, logit_cap)

    def build(self, keys: Hyperparameters, weights: Weights) -> None:
        super().build(keys, weights)
        self.embedding_scale = self.config.width**0.5
