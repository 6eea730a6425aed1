"""The `gemma3n` architecture, for text: Gemma 4 E2B's layers, with AltUp, LAuReL and sparse MLPs.

AltUp keeps several residual streams, [streams, batch, tokens, width]. A block computes on the
first alone, and corrects its prediction of the others by how far that one's prediction was off.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn

from ailia_kernels import reference

from .blocks import add_norm, call_linear, gate_values, project, project_and_add
from .config import Config, Hyperparameters, LayerConfig
from .gemma4 import Gemma4, Gemma4Block, read_layers, read_rotaries
from .layers import plain_linear
from .rotary import Rotary
from .step import ForwardContext, Step
from .weights import Weights

__all__ = ["Gemma3n"]

_LEAST_RMS = 1e-5**0.5  # that a projected stream is taken to have when it is rescaled


class Gemma3nBlock(Gemma4Block):
    """Takes and gives all the streams."""

    scales_output = False

    def __init__(
        self,
        config: Config,
        layer: LayerConfig,
        weights: Weights,
        input_width: int,
        streams: int,
        gate_cutoff: float | None,
    ) -> None:
        super().__init__(config, layer, weights, not layer.shares_cache, input_width)
        width, eps = config.width, config.eps
        self.gate_cutoff = gate_cutoff  # in standard deviations above the mean; None if dense

        rank = weights.info("laurel_l.weight").shape[0]  # no key gives it
        self.laurel_l = weights.linear("laurel_l", (rank, width))
        self.laurel_r = weights.linear("laurel_r", (width, rank))
        self.laurel_post_norm = weights.rms_norm("laurel_post_norm", eps, width)

        self.altup_router_norm = weights.rms_norm("altup_router_norm", eps, width)
        self.altup_router = weights.linear("altup_router", (streams, width))
        # These are too small for a kernel, which would also round their inputs.
        self.altup_predict_coef = plain_linear(
            weights.tensor("altup_predict_coef.weight", shape=(streams**2, streams))
        )
        self.altup_correct_coef = plain_linear(
            weights.tensor("altup_correct_coef.weight", shape=(streams, streams))
        )
        self.altup_correct_scale = weights.parameter("altup_correct_scale.weight", (width,))

    def forward(
        self, x: Tensor, context: ForwardContext, rotary: Rotary, layer_input: Tensor | None
    ) -> Tensor:
        predicted = self.predict(x, context)
        normed = self.attn_norm(predicted[0])
        mixed = self.attend(normed, context, rotary)
        active = project_and_add(
            context, predicted[0], mixed, self.attn_output, self.post_attention_norm
        )
        active = (active + self.laurel(normed, context)) * 0.5**0.5
        active = add_norm(context, active, self.feed_forward(active, context), self.post_ffw_norm)
        x = self.correct(predicted, active, context)
        if layer_input is None:
            return x

        scaled = x[0] * self.altup_correct_scale
        gated = gate_values(context, scaled, self.inp_gate, layer_input, "gelu")
        [extra] = project(context, gated, [self.proj])
        return torch.cat([x[:1], x[1:] + self.post_norm(extra)])

    def write_cache(self, x: Tensor, context: ForwardContext, step: Step, rotary: Rotary) -> None:
        super().write_cache(self.predict(x, context)[0], context, step, rotary)

    def laurel(self, x: Tensor, context: ForwardContext) -> Tensor:
        """A low-rank branch beside attention."""
        [narrow] = project(context, x, [self.laurel_l])
        [wide] = project(context, narrow, [self.laurel_r])
        return add_norm(context, x, wide, self.laurel_post_norm)

    def feed_forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        if self.gate_cutoff is None:
            return super().feed_forward(x, context)
        gates, values = project(context, x, [self.ffn_gate, self.ffn_up], self.ffn_norm)
        centered = gates - gates.mean(-1, keepdim=True)
        gates = centered.add(_rms(centered), alpha=-self.gate_cutoff).relu()
        return project(context, reference.apply_gate(gates, values, "gelu"), [self.ffn_down])[0]

    def predict(self, streams: Tensor, context: ForwardContext) -> Tensor:
        """Each stream, plus a mix of them all that each token chooses."""
        mixes = call_linear(context, self.altup_predict_coef, self.route(streams[0], context))
        mixed = mixes.unflatten(-1, (len(streams), -1)) @ streams.movedim(0, -2)
        return streams + mixed.movedim(-2, 0)

    def correct(self, predicted: Tensor, active: Tensor, context: ForwardContext) -> Tensor:
        """The streams, now that the first is known to have become `active`."""
        gains = call_linear(context, self.altup_correct_coef, self.route(active, context)) + 1
        return predicted.addcmul(active - predicted[0], gains.movedim(-1, 0).unsqueeze(-1))

    def route(self, x: Tensor, context: ForwardContext) -> Tensor:
        [scores] = project(context, x, [self.altup_router], self.altup_router_norm)
        return (scores / x.shape[-1]).tanh()


def _rms(x: Tensor) -> Tensor:
    """Unlike a square root's, its gradient is finite for a row of zeros."""
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True) * x.shape[-1] ** -0.5


def _project_streams(
    context: ForwardContext, linears: nn.ModuleList, first: Tensor, others: Tensor
) -> Tensor:
    """`first`, then each of `others` through its layer, at the magnitude of `first`."""
    with context.computing(linears, first, others):
        rest = torch.stack(
            [project(context, others[i], [each])[0] for i, each in enumerate(linears)]
        )
    return torch.cat([first[None], rest * (_rms(first) / _rms(rest).clamp(min=_LEAST_RMS))])


def _read_stack(weights: Weights, name: str, count: int, width: int) -> nn.ModuleList:
    weights.info(f"{name}.weight", (count, width, width))
    return nn.ModuleList(weights.part(index, count).linear(name) for index in range(count))


def _read_gate_cutoffs(hparams: Hyperparameters) -> list[float | None]:
    """The file has the normal quantile of each layer's sparsity, so minus infinity for none."""
    key = "activation_sparsity_scale"
    cutoffs = hparams.get(key)
    if not isinstance(cutoffs, list) or len(cutoffs) != hparams.depth:
        raise hparams.broken(key, f"not a list of {hparams.depth} numbers")
    for each in cutoffs:
        if not isinstance(each, int | float) or not (abs(each) < 10 or each == -math.inf):
            raise hparams.broken(key, f"{each!r:.40} in a layer, not a normal quantile")
    return [None if each == -math.inf else float(each) for each in cutoffs]


class Gemma3n(Gemma4):
    @staticmethod
    def read_config(hparams: Hyperparameters) -> Config:
        # Ollama's names for two keys. All layers have heads of one size.
        hparams.defaults["attention.key_length"] = hparams.count("head_dim", 256)
        hparams.defaults["rope.freq_base_swa"] = hparams.real("rope.freq_base_local", 1e4)
        hparams.defaults["attention.key_length_swa"] = hparams.count("attention.key_length")
        shared = hparams.real(key := "attention.shared_kv_layers")  # a float in the first files
        if not shared.is_integer():
            raise hparams.broken(key, f"{shared:g}, not a whole number")
        layers = read_layers(hparams, {}, hparams.depth - int(shared))
        layers = [replace(layer, input_index=index) for index, layer in enumerate(layers)]
        return hparams.config(layers, hparams.real("final_logit_softcapping", 30.0))

    def build(self, hparams: Hyperparameters, weights: Weights) -> None:
        config = self.config
        hparams.accept("altup.active_idx", 0)
        hparams.accept("altup.correct_scale", True)
        hparams.ignore("altup.lr_multiplier")
        self.embedding_scale = config.width**0.5
        self.input_width = size = hparams.count("embedding_length_per_layer_input")
        # The table may end before the markers of media.
        self.tokens_with_inputs = weights.info("per_layer_token_embd.weight").shape[0]
        self.build_layer_inputs(weights, self.tokens_with_inputs)

        streams, cutoffs = hparams.count("altup.num_inputs"), _read_gate_cutoffs(hparams)
        self.altup_proj = _read_stack(weights, "altup_proj", streams - 1, config.width)
        self.blk = nn.ModuleList(
            Gemma3nBlock(config, layer, weights.at(f"blk.{i}"), size, streams, cutoffs[i])
            for i, layer in enumerate(config.layers)
        )
        self.altup_unembd_proj = _read_stack(
            weights, "altup_unembd_proj", streams - 1, config.width
        )
        self.rotary, self.rotary_swa = read_rotaries(hparams, weights)

    def transform(self, context: ForwardContext, ids: Tensor, x: Tensor) -> Tensor:
        inputs = self.layer_inputs(context, ids.masked_fill(ids >= self.tokens_with_inputs, 0), x)
        copies = x.expand(len(self.altup_proj), *x.shape)
        streams = _project_streams(context, self.altup_proj, x, copies)
        [streams] = context.drop_unwanted(self.run_blocks(context, streams, inputs))
        if not streams.numel():
            return streams[0]
        return _project_streams(context, self.altup_unembd_proj, streams[0], streams[1:]).mean(0)
