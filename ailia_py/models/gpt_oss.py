"""The `gpt-oss` architecture: attention with sinks, sliding in every other layer, and experts."""

from dataclasses import replace

from torch import Tensor, nn

from .blocks import add_norm, attention, project
from .config import Config, Hyperparameters, LayerConfig
from .experts import read_experts, routed_mlp
from .hook_points import add_hook_points, hook_points
from .llama import Llama, read_expert_layers
from .rotary import Rotary, rotary_from
from .step import ForwardContext
from .weights import Weights

__all__ = ["GptOss", "GptOssBlock", "Sinks"]


class Sinks(nn.Module):
    """A score for each head, which joins its softmax and has no value."""

    def __init__(self, weight: nn.Parameter) -> None:
        super().__init__()
        self.weight = weight

    def forward(self) -> Tensor:
        return self.weight


class GptOssBlock(nn.Module):
    def __init__(self, config: Config, layer: LayerConfig, weights: Weights) -> None:
        super().__init__()
        self.layer = layer
        width, eps = config.width, config.eps
        queries, keys = layer.heads * layer.head_size, layer.key_heads * layer.head_size
        self.attn_norm = weights.rms_norm("attn_norm", eps, width)
        weights = weights.unfused("attn_qkv", width, attn_q=queries, attn_k=keys, attn_v=keys)
        self.attn_q = weights.linear("attn_q", (queries, width))
        self.attn_k = weights.linear("attn_k", (keys, width))
        self.attn_v = weights.linear("attn_v", (keys, width))
        self.attn_sinks = Sinks(weights.parameter("attn_sinks.weight", (layer.heads,)))
        add_hook_points(self)
        self.attn_output = weights.linear("attn_output", (width, queries))
        self.post_attention_norm = weights.rms_norm("post_attention_norm", eps, width)
        self.ffn_gate_inp = weights.linear("ffn_gate_inp", (layer.experts, width))
        self.experts = read_experts(
            weights, layer.experts, layer.mlp_width, width, "clamped_swiglu"
        )

    def forward(self, x: Tensor, context: ForwardContext, rotary: Rotary) -> Tensor:
        qkv = project(context, x, [self.attn_q, self.attn_k, self.attn_v], self.attn_norm)
        sinks = self.attn_sinks()
        mixed = attention(context, self.layer, rotary, qkv, hook_points(self), sinks=sinks)
        x = add_norm(context, x, project(context, mixed, [self.attn_output])[0])
        normed, used = self.post_attention_norm(x), self.layer.experts_used
        return add_norm(
            context, x, routed_mlp(context, normed, self.ffn_gate_inp, self.experts, used)
        )


class GptOss(Llama):
    @staticmethod
    def read_config(hparams: Hyperparameters) -> Config:
        hparams.count("attention.sliding_window")  # which the layers take, and the file must have
        hparams.accept("attention.sliding_window_pattern", 2)
        layers = read_expert_layers(hparams)
        layers[1::2] = [replace(x, scoring=x.scoring._replace(window=0)) for x in layers[1::2]]
        return hparams.config(layers)

    def build(self, hparams: Hyperparameters, weights: Weights) -> None:
        self.blk = nn.ModuleList(
            GptOssBlock(self.config, layer, weights.at(f"blk.{index}"))
            for index, layer in enumerate(self.config.layers)
        )
        size = self.config.layers[0].head_size
        self.rotary = rotary_from(hparams, weights, size, rounds_ramp=False)
        hparams.accept("rope.freq_base_swa", hparams.real("rope.freq_base", 10000.0))
