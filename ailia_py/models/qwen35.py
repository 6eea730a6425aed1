"""The `qwen35` architecture: gated delta nets, with gated attention in every fourth block."""

from dataclasses import replace

from torch import Tensor, nn

from .blocks import add_norm, attention, gate_values, gated_mlp, project
from .config import Config, Hyperparameters, LayerConfig
from .convolution import CausalConv
from .decoder import Decoder
from .delta_net import Bias, delta_rule
from .hook_points import add_hook_points, hook_points
from .llama import read_layers
from .mrope import MRotary, read_sections
from .rotary import Rotary, rotary_from
from .state import DeltaNetSizes
from .step import ForwardContext
from .weights import Weights

__all__ = ["Qwen35", "Qwen35Block", "read_hybrid_config"]


class Qwen35Block(nn.Module):
    """Either kind of layer. For another MLP, override `build_mlp` and `feed_forward`."""

    def __init__(self, config: Config, layer: LayerConfig, weights: Weights) -> None:
        super().__init__()
        self.layer = layer
        self.attn_norm = weights.rms_norm("attn_norm", config.eps, config.width)
        if layer.delta_net:
            self._build_delta_net(config, layer.delta_net, weights)
        else:
            self._build_attention(config, weights)
        self.post_attention_norm = weights.rms_norm("post_attention_norm", config.eps, config.width)
        self.build_mlp(config, weights)

    def forward(self, x: Tensor, context: ForwardContext, rotary: Rotary) -> Tensor:
        mixed = self.recur(x, context) if self.layer.delta_net else self.attend(x, context, rotary)
        x = add_norm(context, x, mixed)
        return add_norm(context, x, self.feed_forward(x, context))

    def _build_delta_net(self, config: Config, sizes: DeltaNetSizes, weights: Weights) -> None:
        width, channels, heads = config.width, sizes.channels, sizes.value_heads
        values = heads * sizes.head_size
        weights = weights.unfused("attn_qkv_gate", width, attn_qkv=channels, attn_gate=values)
        weights = weights.unfused("ssm_beta_alpha", width, ssm_beta=heads, ssm_alpha=heads)
        self.attn_qkv = weights.linear("attn_qkv", (channels, width))
        self.attn_gate = weights.linear("attn_gate", (values, width))
        self.ssm_beta = weights.linear("ssm_beta", (heads, width))
        self.ssm_alpha = weights.linear("ssm_alpha", (heads, width))
        taps = weights.parameter("ssm_conv1d.weight", (channels, self.layer.conv_taps))
        self.ssm_conv1d = CausalConv(taps, silu=True)
        self.ssm_dt = Bias(weights.parameter("ssm_dt.bias", (heads,)))
        self.ssm_a = weights.parameter("ssm_a", (heads,))
        self.ssm_norm = weights.rms_norm("ssm_norm", config.eps, sizes.head_size)
        self.ssm_out = weights.linear("ssm_out", (width, values))

    def recur(self, x: Tensor, context: ForwardContext) -> Tensor:
        x = self.attn_norm(x)
        qkv, betas, alphas = project(context, x, [self.attn_qkv, self.ssm_beta, self.ssm_alpha])
        qkv = self.ssm_conv1d(qkv, context, self.layer)
        heads = delta_rule(context, self.layer, qkv, betas, alphas, self.ssm_a, self.ssm_dt)
        mixed = gate_values(context, x, self.attn_gate, self.ssm_norm(heads).flatten(2), "silu")
        return project(context, mixed, [self.ssm_out])[0]

    def _build_attention(self, config: Config, weights: Weights) -> None:
        width, size = config.width, self.layer.head_size
        queries, keys = self.layer.heads * size, self.layer.key_heads * size
        weights = weights.unfused("attn_qkv", width, attn_q=2 * queries, attn_k=keys, attn_v=keys)
        self.attn_q = weights.linear("attn_q", (2 * queries, width))  # each head's query, then gate
        self.attn_k = weights.linear("attn_k", (keys, width))
        self.attn_v = weights.linear("attn_v", (keys, width))
        self.attn_q_norm = weights.rms_norm("attn_q_norm", config.eps, size)
        self.attn_k_norm = weights.rms_norm("attn_k_norm", config.eps, size)
        add_hook_points(self)
        self.attn_output = weights.linear("attn_output", (width, queries))

    def attend(self, x: Tensor, context: ForwardContext, rotary: Rotary) -> Tensor:
        both, *cached = project(context, x, [self.attn_q, self.attn_k, self.attn_v], self.attn_norm)
        queries, gates = both.unflatten(-1, (-1, 2, self.layer.head_size)).unbind(-2)
        qkv, norms = [queries.flatten(2), *cached], (self.attn_q_norm, self.attn_k_norm, None)
        mixed = attention(context, self.layer, rotary, qkv, hook_points(self), norms)
        return project(context, mixed * gates.sigmoid().flatten(2), [self.attn_output])[0]

    def build_mlp(self, config: Config, weights: Weights) -> None:
        self.ffn_gate = weights.linear("ffn_gate", (self.layer.mlp_width, config.width))
        self.ffn_up = weights.linear("ffn_up", (self.layer.mlp_width, config.width))
        self.ffn_down = weights.linear("ffn_down", (config.width, self.layer.mlp_width))

    def feed_forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        """The MLP's branch. Despite its name, `post_attention_norm` is the norm before it."""
        linears = self.ffn_gate, self.ffn_up, self.ffn_down
        return gated_mlp(context, x, self.post_attention_norm, *linears, "silu")


def _recurrent_layers(hparams: Hyperparameters) -> list[int]:
    """For each block of the file, whether it has a delta net."""
    interval = hparams.count("full_attention_interval", 4)
    periodic = [(index + 1) % interval for index in range(hparams.depth)]
    return hparams.per_layer("attention.recurrent_layers", periodic, least=0)


def read_hybrid_config(hparams: Hyperparameters, attending: list[LayerConfig]) -> Config:
    """From the file's layers, read as if all had attention and none were for drafting."""
    keys = "group_count", "time_step_rank", "state_size"
    sizes = DeltaNetSizes(*(hparams.count(f"ssm.{key}") for key in keys))
    if sizes.value_heads % sizes.key_heads:
        raise hparams.broken("ssm.group_count", f"no divisor of {sizes.value_heads} value heads")
    hparams.accept("ssm.inner_size", sizes.value_heads * sizes.head_size)
    if (taps := hparams.count("ssm.conv_kernel")) < 2:
        raise hparams.broken("ssm.conv_kernel", f"{taps}, and a convolution needs 2 or more")
    if (drafting := hparams.count("nextn_predict_layers", 0)) >= hparams.depth:
        raise hparams.broken("nextn_predict_layers", f"{drafting}, of {hparams.depth} blocks")
    layers = [
        replace(layer, key_heads=0, conv_taps=taps, delta_net=sizes) if recurs else layer
        for layer, recurs in zip(attending, _recurrent_layers(hparams), strict=True)
    ]
    config = hparams.config(layers[: hparams.depth - drafting])
    return replace(config, rope_sections=read_sections(hparams))


class Qwen35(Decoder):
    block_type: type[Qwen35Block] = Qwen35Block

    @staticmethod
    def read_config(hparams: Hyperparameters) -> Config:
        return read_hybrid_config(hparams, read_layers(hparams))

    def build(self, hparams: Hyperparameters, weights: Weights) -> None:
        self.blk = nn.ModuleList(
            self.block_type(self.config, layer, weights.at(f"blk.{index}"))
            for index, layer in enumerate(self.config.layers)
        )
        rotary = rotary_from(hparams, weights, self.config.layers[0].head_size)
        self.rotary = MRotary(rotary, self.config.rope_sections)
        # The drafting blocks come last, and are loaded only as an assistant.
        weights.ignore(*(f"blk.{index}.*" for index in range(len(self.blk), hparams.depth)))

    def transform(self, context: ForwardContext, ids: Tensor, x: Tensor) -> Tensor:
        for index, block, _ in self.placed_blocks(context):
            x = context.call_block(index, block, x, self.rotary)
        if context.step is not None:
            context.step.residual = x
        return x
