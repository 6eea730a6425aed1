"""The `gemma4` architecture."""

from dataclasses import replace
from functools import partial
from typing import cast

from torch import Tensor, nn

from ailia_kernels import Scoring

from .blocks import (
    add_norm,
    attention,
    gate_values,
    gated_mlp,
    gated_project,
    project,
    project_and_add,
    rotate_and_store,
)
from .config import Config, Hyperparameters, LayerConfig
from .decoder import Decoder
from .experts import check_scores, mix_experts, read_expert_counts, read_experts, route
from .gemma2 import GEMMA_DEFAULTS, ignore_towers
from .hook_points import add_hook_points, hook_points
from .layers import RMSNorm
from .renamed import keeps_old_keywords
from .rotary import Rotary, rotary_from
from .step import ForwardContext, Step
from .weights import Weights

__all__ = ["Gemma4"]

_OLLAMA_SCALES = "ffn_gate_inp.per_expert_scale"


@keeps_old_keywords
class Gemma4Block(nn.Module):
    scales_output = True  # Gemma 3n's blocks do not

    def __init__(
        self,
        config: Config,
        layer: LayerConfig,
        weights: Weights,
        owns_cache: bool,
        input_width: int,
    ) -> None:
        super().__init__()
        self.layer = layer
        width, eps, size = config.width, config.eps, layer.head_size
        queries, keys = layer.heads * size, layer.key_heads * size
        self.attn_norm = weights.rms_norm("attn_norm", eps, width)
        # Only the larger models' global layers may take their values from the keys.
        needs_values = bool(layer.scoring.window or input_width)
        rows = {"attn_q": queries, "attn_k": keys, "attn_v": keys}
        if "attn_qkv.weight" in weights and not (owns_cache and needs_values):
            stored = weights.info("attn_qkv.weight").shape[:1]
            if stored == (queries + keys,):
                del rows["attn_v"]
            elif stored == (queries,) and not owns_cache:
                rows = {"attn_q": queries}
        weights = weights.unfused("attn_qkv", width, **rows)
        if not owns_cache:  # some files carry these for the sharing layers too
            weights.ignore("attn_k.*", "attn_k_norm.*", "attn_v.*")
        self.attn_q = weights.linear("attn_q", (queries, width))
        self.attn_q_norm = weights.rms_norm("attn_q_norm", eps, size)
        self.attn_k = weights.linear("attn_k", (keys, width)) if owns_cache else None
        self.attn_k_norm = weights.rms_norm("attn_k_norm", eps, size) if owns_cache else None
        has_values = owns_cache and (needs_values or "attn_v.weight" in weights)
        self.attn_v = weights.linear("attn_v", (keys, width)) if has_values else None
        self.attn_v_norm = RMSNorm(None, eps) if owns_cache else None
        add_hook_points(self, has_keys=owns_cache)
        self.attn_output = weights.linear("attn_output", (width, queries))
        self.post_attention_norm = weights.rms_norm("post_attention_norm", eps, width)
        self.ffn_norm = weights.rms_norm("ffn_norm", eps, width)
        self.ffn_gate = weights.linear("ffn_gate", (layer.mlp_width, width))
        self.ffn_up = weights.linear("ffn_up", (layer.mlp_width, width))
        self.ffn_down = weights.linear("ffn_down", (width, layer.mlp_width))
        self.post_ffw_norm = weights.rms_norm("post_ffw_norm", eps, width)
        if input_width:
            self.inp_gate = weights.linear("inp_gate", (input_width, width))
            self.proj = weights.linear("proj", (width, input_width))
            self.post_norm = weights.rms_norm("post_norm", eps, width)
        if self.scales_output:
            self.layer_output_scale = weights.parameter("layer_output_scale.weight", (1,))

    def forward(
        self, x: Tensor, context: ForwardContext, rotary: Rotary, layer_input: Tensor | None
    ) -> Tensor:
        mixed = self.attend(x, context, rotary, self.attn_norm)
        x = project_and_add(context, x, mixed, self.attn_output, self.post_attention_norm)
        if layer_input is None:
            return self.add_feed_forward(x, context, self.layer_output_scale)
        x = self.add_feed_forward(x, context)
        gated = gate_values(context, x, self.inp_gate, layer_input, "gelu")
        scale = self.layer_output_scale
        return project_and_add(context, x, gated, self.proj, self.post_norm, scale)

    def attend(
        self, x: Tensor, context: ForwardContext, rotary: Rotary, norm: nn.Module | None = None
    ) -> Tensor:
        """The input of `attn_output`."""
        linears = [each for each in (self.attn_q, self.attn_k, self.attn_v) if each is not None]
        qkv = project(context, x, linears, norm)
        if len(qkv) == 2:
            qkv.append(qkv[1])
        norms = self.attn_q_norm, self.attn_k_norm, self.attn_v_norm
        return attention(context, self.layer, rotary, qkv, hook_points(self), norms)

    def write_cache(self, x: Tensor, context: ForwardContext, step: Step, rotary: Rotary) -> None:
        """Only the keys and values, for rows whose output nobody needs."""
        linears = [each for each in (self.attn_k, self.attn_v) if each is not None]
        own = project(context, x, linears, self.attn_norm)
        norms = self.attn_k_norm, self.attn_k_norm, self.attn_v_norm
        layer = context.placed(self.layer)
        # The keys also stand in for the queries, which are thrown away.
        rotate_and_store(step, layer, context.rotation(rotary), [own[0], own[0], own[-1]], norms)

    def feed_forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        return gated_mlp(
            context, x, self.ffn_norm, self.ffn_gate, self.ffn_up, self.ffn_down, "gelu"
        )

    def add_feed_forward(
        self, x: Tensor, context: ForwardContext, scale: Tensor | None = None
    ) -> Tensor:
        """The norm joins `ffn_down`'s launch, unless another `feed_forward` has replaced ours."""
        if getattr(self.feed_forward, "__func__", None) is not Gemma4Block.feed_forward:
            return add_norm(context, x, self.feed_forward(x, context), self.post_ffw_norm, scale)
        hidden = gated_project(context, x, self.ffn_norm, self.ffn_gate, self.ffn_up, "gelu")
        return project_and_add(context, x, hidden, self.ffn_down, self.post_ffw_norm, scale)


@keeps_old_keywords
class Gemma4ExpertBlock(Gemma4Block):
    """The 26B-A4B's block: routed experts beside the dense MLP."""

    def __init__(
        self,
        hparams: Hyperparameters,
        config: Config,
        layer: LayerConfig,
        weights: Weights,
        owns_cache: bool,
        input_width: int,
    ) -> None:
        super().__init__(config, layer, weights, owns_cache, input_width)
        width, eps = config.width, config.eps
        count, self.experts_used = read_expert_counts(hparams)
        hidden = hparams.count("expert_feed_forward_length")
        self.post_ffw_norm_1 = weights.rms_norm("post_ffw_norm_1", eps, width)
        self.ffn_gate_inp_norm = RMSNorm(weights.tensor("ffn_gate_inp.scale", shape=(width,)), eps)
        # These two have the names of a matrix's scale, but belong to the router.
        matrices = weights.without("ffn_gate_inp.scale", "ffn_down_exps.scale")
        self.ffn_gate_inp = matrices.linear("ffn_gate_inp", (count, width))
        self.pre_ffw_norm_2 = weights.rms_norm("pre_ffw_norm_2", eps, width)
        self.experts = read_experts(matrices, count, hidden, width, "gelu")
        scales = _OLLAMA_SCALES if _OLLAMA_SCALES in weights else "ffn_down_exps.scale"
        self.expert_scales = weights.parameter(scales, (count,))
        self.post_ffw_norm_2 = weights.rms_norm("post_ffw_norm_2", eps, width)

    def feed_forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        dense = self.post_ffw_norm_1(super().feed_forward(x, context))
        [scores] = project(context, x, [self.ffn_gate_inp], self.ffn_gate_inp_norm)
        check_scores(scores, self.experts)
        routing = route(context, scores, self.experts_used, x.shape[-1] ** -0.5, self.expert_scales)
        routed = mix_experts(context, self.pre_ffw_norm_2(x), self.experts, *routing)
        return add_norm(context, dense, routed, self.post_ffw_norm_2)


@keeps_old_keywords
def read_layers(
    hparams: Hyperparameters, cache_layers: dict[bool, int], owners: int
) -> list[LayerConfig]:
    """The first `owners` layers write a cache. The rest read the last one of their own kind.

    `cache_layers` are another model's to start with: its sliding one under True, else its global.
    """
    hparams.defaults |= GEMMA_DEFAULTS
    for suffix in ("", "_swa"):
        size = hparams.count(f"attention.key_length{suffix}", 0)
        hparams.accept(f"attention.value_length{suffix}", size)
    hparams.ignore("attention.sliding_window")  # where no layer slides
    heads = hparams.per_layer("attention.head_count")
    key_heads = hparams.per_layer("attention.head_count_kv")
    mlp_widths = hparams.per_layer("feed_forward_length")
    layers = []
    for i, sliding in enumerate(
        map(bool, hparams.per_layer("attention.sliding_window_pattern", least=0))
    ):
        if i < owners:
            cache_layers = cache_layers | {sliding: i}
        if sliding not in cache_layers:
            raise hparams.broken(
                "attention.shared_kv_layers", f"too large: layer {i} has no cache to read"
            )
        size = hparams.count("attention.key_length_swa" if sliding else "attention.key_length")
        scoring = Scoring(1.0, hparams.count("attention.sliding_window") if sliding else 0)
        sizes = heads[i], key_heads[i], size, mlp_widths[i]
        layers.append(LayerConfig(*sizes, scoring, cache_layers[sliding], shares_cache=i >= owners))
    return layers


@keeps_old_keywords
def read_rotaries(hparams: Hyperparameters, weights: Weights) -> tuple[Rotary, Rotary]:
    """For the global layers, and for the sliding ones."""
    return (
        rotary_from(hparams, weights, hparams.count("attention.key_length")),
        rotary_from(hparams, weights, hparams.count("attention.key_length_swa"), local=True),
    )


@keeps_old_keywords
class Gemma4(Decoder):
    @staticmethod
    def read_config(hparams: Hyperparameters) -> Config:
        owners = hparams.depth - hparams.count("attention.shared_kv_layers", 0)
        has_inputs = hparams.count("embedding_length_per_layer_input", 0) > 0
        whole_images = not has_inputs  # no key says so, but E2B and E4B read images causally
        layers = [
            replace(
                layer,
                sees_whole_images=whole_images and layer.scoring.window > 0,
                input_index=index if has_inputs else None,
            )
            for index, layer in enumerate(read_layers(hparams, {}, owners))
        ]
        config = hparams.config(layers, hparams.real("final_logit_softcapping", 0.0))
        return replace(config, image_opener="<|image>" if whole_images else "")

    def build(self, hparams: Hyperparameters, weights: Weights) -> None:
        config = self.config
        self.embedding_scale = config.width**0.5
        self.input_width = size = hparams.count("embedding_length_per_layer_input", 0)
        if size:
            self.build_layer_inputs(weights, config.vocabulary)
        has_experts = hparams.count("expert_count", 0) > 0
        block_type = partial(Gemma4ExpertBlock, hparams) if has_experts else Gemma4Block
        self.blk = nn.ModuleList(
            block_type(config, layer, weights.at(f"blk.{i}"), not layer.shares_cache, size)
            for i, layer in enumerate(config.layers)
        )
        self.rotary, self.rotary_swa = read_rotaries(hparams, weights)
        ignore_towers(hparams, weights)

    def build_layer_inputs(self, weights: Weights, tokens: int) -> None:
        """Load what `layer_inputs` uses, with a table that has a row for so many `tokens`."""
        config, size = self.config, self.input_width
        total = size * len(config.layers)
        self.per_layer_token_embd = weights.mapped_table("per_layer_token_embd", (tokens, total))
        self.per_layer_model_proj = weights.linear("per_layer_model_proj", (total, config.width))
        self.per_layer_proj_norm = weights.rms_norm("per_layer_proj_norm", config.eps, size)

    def layer_inputs(self, context: ForwardContext, ids: Tensor, x: Tensor) -> Tensor:
        """What each layer gets besides the stream: [layers, batch, tokens, input width]."""
        shape = (len(self.config.layers), self.input_width)
        if not self.input_width:
            return x.new_empty(shape[0], *ids.shape, 0)
        table, ids, chosen = self.per_layer_token_embd, ids.clamp(min=0), context.adapters
        # Media takes row 0.
        looked_up = (table(ids) if chosen is None else chosen.look_up(table, ids)).to(x.dtype)
        projection, norm = self.per_layer_model_proj, self.per_layer_proj_norm
        with context.computing(projection, norm, x, looked_up):
            # Each of these is a prefill's largest, so none outlives its use.
            looked_up = (looked_up * self.input_width**0.5).unflatten(-1, shape)
            inputs = project(context, x, [projection])[0] / self.embedding_scale
            inputs = add_norm(context, looked_up, inputs.unflatten(-1, shape), norm)
        return (inputs * 0.5**0.5).permute(2, 0, 1, 3)

    def transform(self, context: ForwardContext, ids: Tensor, x: Tensor) -> Tensor:
        return self.run_blocks(context, x, self.layer_inputs(context, ids, x))

    def run_blocks(self, context: ForwardContext, x: Tensor, inputs: Tensor) -> Tensor:
        """Once the last cache is written, only the rows that need logits go on."""
        blocks = list(self.placed_blocks(context))
        last_writer = max(self.config.layer_states(context.layers), default=-1)
        for index, block, layer in blocks:
            rotary = self.rotary_swa if layer and layer.scoring.window else self.rotary
            narrows = index == last_writer and context.wanted is not None
            if narrows and context.step and context.can_fuse(block, rotary, x):
                there, x = context.enter(index, x)
                with there.computing(block, index=index):
                    cast(Gemma4Block, block).write_cache(x, there, cast(Step, there.step), rotary)
                x, inputs = context.drop_unwanted(x, inputs)
            elif index > last_writer:
                x, inputs = context.drop_unwanted(x, inputs)
            if not x.numel():
                break
            own = None if layer is None or layer.input_index is None else inputs[layer.input_index]
            x = context.call_block(index, block, x, rotary, own)
        return x
