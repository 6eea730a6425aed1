"""The `lfm2` architecture: Qwen 3's blocks, among blocks that convolve in place of attending."""

from dataclasses import replace

from torch import Tensor, nn

from ailia_py.errors import UnsupportedError

from .blocks import add_norm, gated_mlp, project
from .config import Config, Hyperparameters, LayerConfig
from .convolution import CausalConv
from .llama import Llama, read_layers
from .qwen3 import Qwen3Block
from .rotary import Rotary, rotary_from
from .step import ForwardContext
from .weights import Weights

__all__ = ["Lfm2"]


class ShortConv(nn.Module):
    """A convolution with a gate on either side."""

    def __init__(self, width: int, taps: int, weights: Weights) -> None:
        super().__init__()
        bias = weights.parameter("conv.bias", (width,)) if "conv.bias" in weights else None
        self.in_proj = weights.linear("in_proj", (3 * width, width))
        self.conv = CausalConv(weights.parameter("conv.weight", (width, taps)), bias)
        self.out_proj = weights.linear("out_proj", (width, width))

    def forward(self, x: Tensor, context: ForwardContext, layer: LayerConfig) -> Tensor:
        input_gates, output_gates, values = project(context, x, [self.in_proj])[0].chunk(3, -1)
        mixed = output_gates * self.conv(input_gates * values, context, layer)
        return project(context, mixed, [self.out_proj])[0]


class Lfm2ConvBlock(nn.Module):
    def __init__(self, config: Config, layer: LayerConfig, weights: Weights) -> None:
        super().__init__()
        self.layer = layer
        width, eps = config.width, config.eps
        self.attn_norm = weights.rms_norm("attn_norm", eps, width)
        self.shortconv = ShortConv(width, layer.conv_taps, weights.at("shortconv"))
        self.ffn_norm = weights.rms_norm("ffn_norm", eps, width)
        self.ffn_gate = weights.linear("ffn_gate", (layer.mlp_width, width))
        self.ffn_up = weights.linear("ffn_up", (layer.mlp_width, width))
        self.ffn_down = weights.linear("ffn_down", (width, layer.mlp_width))

    def forward(self, x: Tensor, context: ForwardContext, rotary: Rotary) -> Tensor:
        x = add_norm(context, x, self.shortconv(self.attn_norm(x), context, self.layer))
        linears = self.ffn_gate, self.ffn_up, self.ffn_down
        return add_norm(context, x, gated_mlp(context, x, self.ffn_norm, *linears, "silu"))


class Lfm2(Llama):
    output_norm_tensor = "token_embd_norm"

    @staticmethod
    def read_config(hparams: Hyperparameters) -> Config:
        if not hparams.get("attention.causal", True) or hparams.count("embedding_length_out", 0):
            raise UnsupportedError("lfm2 models that give embeddings, not text, are not supported")
        if (taps := hparams.count("shortconv.l_cache")) < 2:
            raise hparams.broken("shortconv.l_cache", f"{taps}, and a convolution needs 2 or more")
        layers = read_layers(hparams, least_key_heads=0)
        return hparams.config(
            [layer if layer.key_heads else replace(layer, conv_taps=taps) for layer in layers]
        )

    def build(self, hparams: Hyperparameters, weights: Weights) -> None:
        self.blk = nn.ModuleList(
            (Lfm2ConvBlock if layer.conv_taps else Qwen3Block)(
                self.config, layer, weights.at(f"blk.{index}")
            )
            for index, layer in enumerate(self.config.layers)
        )
        self.rotary = rotary_from(hparams, weights, self.config.layers[0].head_size)
