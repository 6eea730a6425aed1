"""The `qwen35moe` architecture: `qwen35` with routed experts, and a gated one that all share."""

from dataclasses import replace

from torch import Tensor

from .blocks import gated_mlp, project
from .config import Config, Hyperparameters
from .experts import read_experts, routed_mlp
from .llama import read_expert_layers
from .qwen35 import Qwen35, Qwen35Block, read_hybrid_config
from .step import ForwardContext
from .weights import Weights

__all__ = ["Qwen35Moe"]


class Qwen35MoeBlock(Qwen35Block):
    def build_mlp(self, config: Config, weights: Weights) -> None:
        width, layer, shared = config.width, self.layer, self.layer.shared_expert_width
        self.ffn_gate_inp = weights.linear("ffn_gate_inp", (layer.experts, width))
        self.experts = read_experts(weights, layer.experts, layer.mlp_width, width, "silu")
        # The file may hold its one row as a vector.
        self.ffn_gate_inp_shexp = weights.part(0, 1).linear("ffn_gate_inp_shexp", (1, width))
        self.ffn_gate_shexp = weights.linear("ffn_gate_shexp", (shared, width))
        self.ffn_up_shexp = weights.linear("ffn_up_shexp", (shared, width))
        self.ffn_down_shexp = weights.linear("ffn_down_shexp", (width, shared))

    def feed_forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        x = self.post_attention_norm(x)
        routed = routed_mlp(context, x, self.ffn_gate_inp, self.experts, self.layer.experts_used)
        linears = self.ffn_gate_shexp, self.ffn_up_shexp, self.ffn_down_shexp
        shared = gated_mlp(context, x, None, *linears, "silu")
        [gate] = project(context, x, [self.ffn_gate_inp_shexp])
        return routed.addcmul(shared, gate.sigmoid())


class Qwen35Moe(Qwen35):
    block_type = Qwen35MoeBlock

    @staticmethod
    def read_config(hparams: Hyperparameters) -> Config:
        shared = hparams.count("expert_shared_feed_forward_length")
        hparams.accept("expert_shared_count", 1)
        layers = [replace(each, shared_expert_width=shared) for each in read_expert_layers(hparams)]
        return read_hybrid_config(hparams, layers)
