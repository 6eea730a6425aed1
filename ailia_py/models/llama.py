"""The `llama` architecture: Llama, Mistral, Mixtral, SmolLM and their kin."""

from dataclasses import replace

from torch import Tensor, nn

from ailia_kernels import Activation, Scoring
from ailia_py.errors import UnsupportedError

from .blocks import add_norm, attention, gated_mlp, project
from .config import Config, Hyperparameters, LayerConfig
from .decoder import Decoder
from .experts import read_expert_counts, read_experts, routed_mlp
from .hook_points import add_hook_points, hook_points
from .renamed import keeps_old_keywords
from .rotary import Rotary, rotary_from
from .step import ForwardContext
from .weights import Weights

__all__ = ["Llama", "LlamaBlock", "read_expert_layers", "read_layers"]


@keeps_old_keywords
class LlamaBlock(nn.Module):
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
        add_hook_points(self)
        self.attn_output = weights.linear("attn_output", (width, queries))
        self.ffn_norm = weights.rms_norm("ffn_norm", eps, width)
        if layer.experts:
            self.ffn_gate_inp = weights.linear("ffn_gate_inp", (layer.experts, width))
            self.experts = read_experts(weights, layer.experts, layer.mlp_width, width, "silu")
            return
        self.ffn_gate = weights.linear("ffn_gate", (layer.mlp_width, width))
        self.ffn_up = weights.linear("ffn_up", (layer.mlp_width, width))
        self.ffn_down = weights.linear("ffn_down", (width, layer.mlp_width))

    def forward(self, x: Tensor, context: ForwardContext, rotary: Rotary) -> Tensor:
        x = add_norm(context, x, self.attend(x, context, rotary))
        return add_norm(context, x, self.feed_forward(x, context, "silu"))

    def attend(
        self,
        x: Tensor,
        context: ForwardContext,
        rotary: Rotary,
        query_norm: nn.Module | None = None,
        key_norm: nn.Module | None = None,
    ) -> Tensor:
        qkv = project(context, x, [self.attn_q, self.attn_k, self.attn_v], self.attn_norm)
        norms = query_norm, key_norm, None
        mixed = attention(context, self.layer, rotary, qkv, hook_points(self), norms)
        return project(context, mixed, [self.attn_output])[0]

    def feed_forward(self, x: Tensor, context: ForwardContext, activation: Activation) -> Tensor:
        if used := self.layer.experts_used:
            return routed_mlp(context, self.ffn_norm(x), self.ffn_gate_inp, self.experts, used)
        linears = self.ffn_gate, self.ffn_up, self.ffn_down
        return gated_mlp(context, x, self.ffn_norm, *linears, activation)


@keeps_old_keywords
def read_layers(hparams: Hyperparameters, least_key_heads: int = 1) -> list[LayerConfig]:
    """Layers that each write a cache, and all have the file's window if it names one.

    With `least_key_heads` 0, a layer may have none, and the caller says what it does instead.
    """
    if hparams.count("expert_count", 0):
        raise UnsupportedError(f"{hparams.architecture} models with experts are not supported")
    return _read_layers(hparams, "feed_forward_length", least_key_heads)


def read_expert_layers(
    hparams: Hyperparameters, width_key: str = "expert_feed_forward_length"
) -> list[LayerConfig]:
    """As `read_layers`, with routed experts of the width under `width_key` in place of each MLP."""
    count, used = read_expert_counts(hparams)
    hparams.ignore("feed_forward_length")  # converters write one, though no layer is dense
    hparams.accept("expert_shared_feed_forward_length", 0)
    layers = _read_layers(hparams, width_key)
    return [replace(layer, experts=count, experts_used=used) for layer in layers]


def _read_layers(
    hparams: Hyperparameters, width_key: str, least_key_heads: int = 1
) -> list[LayerConfig]:
    heads = hparams.per_layer("attention.head_count")
    key_heads = hparams.per_layer("attention.head_count_kv", heads, least_key_heads)
    mlp_widths = hparams.per_layer(width_key)
    size = hparams.count("attention.key_length", max(1, hparams.width // heads[0]))
    hparams.accept("attention.value_length", size)
    scoring = Scoring(size**-0.5, hparams.count("attention.sliding_window", 0))
    return [
        LayerConfig(heads[i], key_heads[i], size, mlp_widths[i], scoring, i)
        for i in range(hparams.depth)
    ]


@keeps_old_keywords
class Llama(Decoder):
    block_type: type[LlamaBlock] = LlamaBlock
    interleaved = True  # the converter permutes queries and keys so that neighbours turn together

    @staticmethod
    def read_config(hparams: Hyperparameters) -> Config:
        if hparams.architecture == "llama" and hparams.count("expert_count", 0):  # Mixtral
            return hparams.config(read_expert_layers(hparams, "feed_forward_length"))
        return hparams.config(read_layers(hparams))

    def build(self, hparams: Hyperparameters, weights: Weights) -> None:
        self.blk = nn.ModuleList(
            self.block_type(self.config, layer, weights.at(f"blk.{index}"))
            for index, layer in enumerate(self.config.layers)
        )
        size = self.config.layers[0].head_size
        self.rotary = rotary_from(hparams, weights, size, interleaved=self.interleaved)

    def transform(self, context: ForwardContext, ids: Tensor, x: Tensor) -> Tensor:
        for index, block, _ in self.placed_blocks(context):
            x = context.call_block(index, block, x, self.rotary)
        return x
