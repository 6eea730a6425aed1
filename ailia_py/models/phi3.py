"""The `phi3` architecture: Phi-3, Phi-3.5 and Phi-4, with fused projections and LongRoPE."""

from torch import Tensor, nn

from .blocks import add_norm, attention, project
from .config import Config, Hyperparameters, LayerConfig
from .decoder import Decoder
from .llama import read_layers
from .rotary import Rotary, rotary_from
from .step import Run
from .weights import Weights

__all__ = ["Phi3"]


class Phi3Block(nn.Module):
    def __init__(self, config: Config, layer: LayerConfig, weights: Weights) -> None:
        super().__init__()
        self.layer = layer
        width, eps = config.width, config.eps
        queries, keys = layer.heads * layer.head_size, layer.key_heads * layer.head_size
        self.qkv_widths = [queries, keys, keys]
        self.attn_norm = weights.rms_norm("attn_norm", eps, width)
        self.attn_qkv = weights.linear("attn_qkv", (sum(self.qkv_widths), width))
        self.attn_weights = nn.Identity()
        self.attn_output = weights.linear("attn_output", (width, queries))
        self.ffn_norm = weights.rms_norm("ffn_norm", eps, width)
        self.ffn_up = weights.linear("ffn_up", (2 * layer.mlp_width, width))  # gate rows first
        self.ffn_down = weights.linear("ffn_down", (width, layer.mlp_width))

    def forward(self, x: Tensor, run: Run, rotary: Rotary) -> Tensor:
        [qkv] = project(run, x, [self.attn_qkv], self.attn_norm)
        heads = qkv.split(self.qkv_widths, -1)
        mixed = attention(run, self.layer, rotary, heads, self.attn_weights)
        x = add_norm(run, x, project(run, mixed, [self.attn_output])[0])
        gates, values = project(run, x, [self.ffn_up], self.ffn_norm)[0].chunk(2, -1)
        [mlp] = project(run, nn.functional.silu(gates) * values, [self.ffn_down])
        return add_norm(run, x, mlp)


class Phi3(Decoder):
    @staticmethod
    def read_config(keys: Hyperparameters) -> Config:
        return keys.config(read_layers(keys))

    def build(self, keys: Hyperparameters, weights: Weights) -> None:
        self.blk = nn.ModuleList(
            Phi3Block(self.config, layer, weights.at(f"blk.{index}"))
            for index, layer in enumerate(self.config.layers)
        )
        size = self.config.layers[0].head_size
        self.rotary = rotary_from(keys, weights, size, divisors="rope_factors_short")
        self.rotary_long = rotary_from(keys, weights, size, divisors="rope_factors_long")
        self.short_context = keys.count(
            "rope.scaling.original_context_length", self.config.context_length
        )

    def transform(self, run: Run, ids: Tensor, x: Tensor) -> Tensor:
        # Cached keys are already turned, so a cache keeps to the rotary that its size calls for.
        longest = x.shape[1] if run.step is None else run.step.n_ctx or self.config.context_length
        rotary = self.rotary_long if longest > self.short_context else self.rotary
        for block in self.blk:
            x = block(x, run, rotary)
        return x
