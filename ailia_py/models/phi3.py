"""The `phi3` architecture: Phi-3, Phi-3.5 and Phi-4, with fused projections and LongRoPE."""

from torch import Tensor, nn

from ailia_py.errors import ContextFullError

from .blocks import add_norm, attention, project
from .config import Config, Hyperparameters, LayerConfig
from .decoder import Decoder
from .hook_points import add_hook_points, hook_points
from .llama import read_layers
from .renamed import keeps_old_keywords
from .rotary import Rotary, rotary_from
from .step import ForwardContext
from .weights import Weights

__all__ = ["Phi3"]


@keeps_old_keywords
class Phi3Block(nn.Module):
    def __init__(self, config: Config, layer: LayerConfig, weights: Weights) -> None:
        super().__init__()
        self.layer = layer
        width, eps = config.width, config.eps
        queries, keys = layer.heads * layer.head_size, layer.key_heads * layer.head_size
        self.qkv_widths = [queries, keys, keys]
        self.attn_norm = weights.rms_norm("attn_norm", eps, width)
        self.attn_qkv = weights.linear("attn_qkv", (sum(self.qkv_widths), width))
        add_hook_points(self)
        self.attn_output = weights.linear("attn_output", (width, queries))
        self.ffn_norm = weights.rms_norm("ffn_norm", eps, width)
        self.ffn_up = weights.linear("ffn_up", (2 * layer.mlp_width, width))  # gate rows first
        self.ffn_down = weights.linear("ffn_down", (width, layer.mlp_width))

    def forward(self, x: Tensor, context: ForwardContext, rotary: Rotary) -> Tensor:
        [qkv] = project(context, x, [self.attn_qkv], self.attn_norm)
        heads = qkv.split(self.qkv_widths, -1)
        mixed = attention(context, self.layer, rotary, heads, hook_points(self))
        x = add_norm(context, x, project(context, mixed, [self.attn_output])[0])
        gates, values = project(context, x, [self.ffn_up], self.ffn_norm)[0].chunk(2, -1)
        [mlp] = project(context, nn.functional.silu(gates) * values, [self.ffn_down])
        return add_norm(context, x, mlp)


@keeps_old_keywords
class Phi3(Decoder):
    @staticmethod
    def read_config(hparams: Hyperparameters) -> Config:
        return hparams.config(read_layers(hparams))

    def build(self, hparams: Hyperparameters, weights: Weights) -> None:
        self.blk = nn.ModuleList(
            Phi3Block(self.config, layer, weights.at(f"blk.{index}"))
            for index, layer in enumerate(self.config.layers)
        )
        size = self.config.layers[0].head_size
        self.rotary = rotary_from(hparams, weights, size, divisors="rope_factors_short")
        self.rotary_long = rotary_from(hparams, weights, size, divisors="rope_factors_long")
        self.short_context = hparams.count(
            "rope.scaling.original_context_length", self.config.context_length
        )

    def transform(self, context: ForwardContext, ids: Tensor, x: Tensor) -> Tensor:
        # Cached keys are already turned, so a cache keeps to the rotary that its size calls for.
        longest, past = x.shape[1], context.past
        if context.step is not None:
            longest = context.step.n_ctx or self.config.context_length
        elif context.sequences is not None:
            longest = int(context.positions.max()) + 1
        elif past is not None:
            longest = max(past.n_ctx, past.columns + longest)
            if past.columns and max(past.n_ctx, past.columns) <= self.short_context < longest:
                raise ContextFullError(
                    f"past {self.short_context:,} tokens this model has another rotary, which its "
                    "cached keys lack; start again without the cache"
                )
        rotary = self.rotary_long if longest > self.short_context else self.rotary
        for index, block, _ in self.placed_blocks(context):
            x = context.call_block(index, block, x, rotary)
        return x
