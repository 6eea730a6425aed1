"""The `mistral3` architecture: Llama whose attention sharpens past the original context."""

from torch import Tensor

from .blocks import add_norm, attention, project
from .config import Hyperparameters
from .hook_points import hook_points
from .llama import Llama, LlamaBlock
from .rotary import Rotary, yarn_gain
from .step import ForwardContext
from .weights import Weights

__all__ = ["Mistral3"]


class Mistral3Block(LlamaBlock):
    def forward(
        self, x: Tensor, context: ForwardContext, rotary: Rotary, query_scale: Tensor | None = None
    ) -> Tensor:
        """`query_scale` is [batch, tokens, 1]."""
        qkv = project(context, x, [self.attn_q, self.attn_k, self.attn_v], self.attn_norm)
        if query_scale is not None:
            qkv[0] = qkv[0] * query_scale
        mixed = attention(context, self.layer, rotary, qkv, hook_points(self))
        x = add_norm(context, x, project(context, mixed, [self.attn_output])[0])
        return add_norm(context, x, self.feed_forward(x, context, "silu"))


class Mistral3(Llama):
    block_type = Mistral3Block

    def build(self, hparams: Hyperparameters, weights: Weights) -> None:
        super().build(hparams, weights)
        self.temperature_scale = hparams.real("attention.temperature_scale", 0.0, most=100)
        self.original_context = hparams.count(
            "rope.scaling.original_context_length", self.config.context_length
        )
        # transformers' `mscale_all_dim`. The published 1 cancels YaRN's gain.
        multiplier = hparams.real("rope.scaling.yarn_log_multiplier", 0.0, most=100)
        if hparams.get("rope.scaling.type", "linear") == "yarn":
            self.rotary.gain /= yarn_gain(hparams.real("rope.scaling.factor", 0.0), multiplier)

    def transform(self, context: ForwardContext, ids: Tensor, x: Tensor) -> Tensor:
        query_scale = None
        if self.temperature_scale:
            contexts = context.positions.unsqueeze(-1) // self.original_context
            query_scale = (1 + self.temperature_scale * contexts.log1p()).to(x.dtype)
        for index, block, _ in self.placed_blocks(context):
            x = context.call_block(index, block, x, self.rotary, query_scale)
        return x
