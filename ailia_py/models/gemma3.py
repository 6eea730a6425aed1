"""The `gemma3` architecture: Gemma 2 with head norms, and a rotary for the sliding layers."""

from dataclasses import replace

from torch import Tensor

from .blocks import add_norm
from .config import Config, Hyperparameters, LayerConfig
from .gemma2 import Gemma2, Gemma2Block, read_sliding_layers
from .rotary import Rotary, rotary_from
from .step import Run
from .weights import Weights

__all__ = ["Gemma3"]


class Gemma3Block(Gemma2Block):
    def __init__(self, config: Config, layer: LayerConfig, weights: Weights) -> None:
        super().__init__(config, layer, weights)
        self.attn_q_norm = weights.rms_norm("attn_q_norm", config.eps, layer.head_size)
        self.attn_k_norm = weights.rms_norm("attn_k_norm", config.eps, layer.head_size)

    def forward(self, x: Tensor, run: Run, rotary: Rotary) -> Tensor:
        mixed = self.attend(x, run, rotary, self.attn_q_norm, self.attn_k_norm)
        x = add_norm(run, x, mixed, self.post_attention_norm)
        return add_norm(run, x, self.feed_forward(x, run, "gelu"), self.post_ffw_norm)


class Gemma3(Gemma2):
    block_type = Gemma3Block

    @staticmethod
    def read_config(keys: Hyperparameters) -> Config:
        window = keys.count("attention.sliding_window", 0)
        layers = [
            replace(layer, sees_whole_images=True)
            for layer in read_sliding_layers(keys, window, period=6, depth_of_27b=62)
        ]
        config = keys.config(layers, keys.real("final_logit_softcapping", 0.0))
        return replace(config, image_opener="<start_of_image>")

    def build(self, keys: Hyperparameters, weights: Weights) -> None:
        super().build(keys, weights)
        self.rotary_swa = rotary_from(keys, weights, self.config.layers[0].head_size, local=True)

    def transform(self, run: Run, ids: Tensor, x: Tensor) -> Tensor:
        for block, layer in zip(self.blk, self.config.layers, strict=True):
            x = block(x, run, self.rotary_swa if layer.scoring.window else self.rotary)
        return x
