"""The `qwen3` architecture: each query and key head is normalized."""

from torch import Tensor

from .blocks import add_norm
from .config import Config, LayerConfig
from .llama import Llama, LlamaBlock
from .renamed import keeps_old_keywords
from .rotary import Rotary
from .step import ForwardContext
from .weights import Weights

__all__ = ["Qwen3"]


@keeps_old_keywords
class Qwen3Block(LlamaBlock):
    def __init__(self, config: Config, layer: LayerConfig, weights: Weights) -> None:
        super().__init__(config, layer, weights)
        self.attn_q_norm = weights.rms_norm("attn_q_norm", config.eps, layer.head_size)
        self.attn_k_norm = weights.rms_norm("attn_k_norm", config.eps, layer.head_size)

    def forward(self, x: Tensor, context: ForwardContext, rotary: Rotary) -> Tensor:
        x = add_norm(
            context, x, self.attend(x, context, rotary, self.attn_q_norm, self.attn_k_norm)
        )
        return add_norm(context, x, self.feed_forward(x, context, "silu"))


class Qwen3(Llama):
    block_type = Qwen3Block
    interleaved = False
