"""The `gemma4` architecture."""

from dataclasses import replace
from functools import partial
from typing import cast

from torch import Tensor, nn

from ailia_kernels import Scoring

from .blocks import add_norm, attention, gate_values, gated_mlp, project, rotate_and_store
from .config import Config, Hyperparameters, LayerConfig
from .decoder import Decoder
from .experts import mix_experts, read_experts
from .layers import RMSNorm
from .rotary import Rotary, rotary_from
from .step import Run, Step
from .weights import Weights

__all__ = ["Gemma4"]


class Gemma4Block(nn.Module):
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
        self.attn_q = weights.linear("attn_q", (queries, width))
        self.attn_q_norm = weights.rms_norm("attn_q_norm", eps, size)
        # Some files carry key and value tensors for the sharing layers. They are dead.
        self.attn_k = weights.linear("attn_k", (keys, width)) if owns_cache else None
        self.attn_k_norm = weights.rms_norm("attn_k_norm", eps, size) if owns_cache else None
        # Only the larger models' global layers may take their values from the keys.
        has_values = owns_cache and (
            layer.scoring.window or input_width or "attn_v.weight" in weights
        )
        self.attn_v = weights.linear("attn_v", (keys, width)) if has_values else None
        self.attn_v_norm = RMSNorm(None, eps) if owns_cache else None
        self.attn_weights = nn.Identity()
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
        self.layer_output_scale = weights.parameter("layer_output_scale.weight", (1,))

    def forward(self, x: Tensor, run: Run, rotary: Rotary, layer_input: Tensor | None) -> Tensor:
        linears = [each for each in (self.attn_q, self.attn_k, self.attn_v) if each is not None]
        qkv = project(run, x, linears, self.attn_norm)
        if len(qkv) == 2:
            qkv.append(qkv[1])
        norms = self.attn_q_norm, self.attn_k_norm, self.attn_v_norm
        mixed = attention(run, self.layer, rotary, qkv, self.attn_weights, norms)
        [mixed] = project(run, mixed, [self.attn_output])
        x = add_norm(run, x, mixed, self.post_attention_norm)

        mlp = self.feed_forward(x, run)
        if layer_input is None:
            return add_norm(run, x, mlp, self.post_ffw_norm, self.layer_output_scale)
        x = add_norm(run, x, mlp, self.post_ffw_norm)

        [extra] = project(run, gate_values(run, x, self.inp_gate, layer_input, "gelu"), [self.proj])
        return add_norm(run, x, extra, self.post_norm, self.layer_output_scale)

    def write_cache(self, x: Tensor, run: Run, step: Step, rotary: Rotary) -> None:
        """Only the keys and values, for rows whose output nobody needs."""
        linears = [each for each in (self.attn_k, self.attn_v) if each is not None]
        own = project(run, x, linears, self.attn_norm)
        norms = self.attn_k_norm, self.attn_k_norm, self.attn_v_norm
        # The keys also stand in for the queries, which are thrown away.
        rotate_and_store(step, self.layer, run.rotation(rotary), [own[0], own[0], own[-1]], norms)

    def feed_forward(self, x: Tensor, run: Run) -> Tensor:
        return gated_mlp(run, x, self.ffn_norm, self.ffn_gate, self.ffn_up, self.ffn_down, "gelu")


class Gemma4ExpertBlock(Gemma4Block):
    """The 26B-A4B's block: routed experts beside the dense MLP."""

    def __init__(
        self,
        keys: Hyperparameters,
        config: Config,
        layer: LayerConfig,
        weights: Weights,
        owns_cache: bool,
        input_width: int,
    ) -> None:
        super().__init__(config, layer, weights, owns_cache, input_width)
        width, eps = config.width, config.eps
        count, hidden = keys.count("expert_count"), keys.count("expert_feed_forward_length")
        self.experts_used = keys.count("expert_used_count")
        if self.experts_used > count:
            raise keys.broken("expert_used_count", f"{self.experts_used}, of {count} experts")
        self.post_ffw_norm_1 = weights.rms_norm("post_ffw_norm_1", eps, width)
        self.ffn_gate_inp_norm = RMSNorm(weights.tensor("ffn_gate_inp.scale", shape=(width,)), eps)
        self.ffn_gate_inp = weights.linear("ffn_gate_inp", (count, width))
        self.pre_ffw_norm_2 = weights.rms_norm("pre_ffw_norm_2", eps, width)
        self.experts = read_experts(weights, count, hidden, width, "gelu")
        self.expert_scales = weights.parameter("ffn_down_exps.scale", (count,))
        self.post_ffw_norm_2 = weights.rms_norm("post_ffw_norm_2", eps, width)

    def feed_forward(self, x: Tensor, run: Run) -> Tensor:
        dense = self.post_ffw_norm_1(super().feed_forward(x, run))
        [scores] = project(run, x, [self.ffn_gate_inp], self.ffn_gate_inp_norm)
        best, chosen = (scores.float() * x.shape[-1] ** -0.5).topk(self.experts_used)
        shares = best.softmax(-1) * self.expert_scales[chosen]
        routed = mix_experts(run, self.pre_ffw_norm_2(x), self.experts, chosen, shares)
        return add_norm(run, dense, routed, self.post_ffw_norm_2)


def read_layers(
    keys: Hyperparameters, cache_layers: dict[bool, int], owners: int
) -> list[LayerConfig]:
    """The first `owners` layers write a cache. The rest read the last one of their own kind."""
    heads = keys.per_layer("attention.head_count")
    key_heads = keys.per_layer("attention.head_count_kv")
    mlp_widths = keys.per_layer("feed_forward_length")
    layers = []
    for i, sliding in enumerate(
        map(bool, keys.per_layer("attention.sliding_window_pattern", least=0))
    ):
        if i < owners:
            cache_layers = cache_layers | {sliding: i}
        if sliding not in cache_layers:
            raise keys.broken(
                "attention.shared_kv_layers", f"too large: layer {i} has no cache to read"
            )
        size = keys.count("attention.key_length_swa" if sliding else "attention.key_length")
        scoring = Scoring(1.0, keys.count("attention.sliding_window") if sliding else 0)
        layers.append(
            LayerConfig(heads[i], key_heads[i], size, mlp_widths[i], scoring, cache_layers[sliding])
        )
    return layers


def read_rotaries(keys: Hyperparameters, weights: Weights) -> tuple[Rotary, Rotary]:
    """For the global layers, and for the sliding ones."""
    return (
        rotary_from(keys, weights, keys.count("attention.key_length")),
        rotary_from(keys, weights, keys.count("attention.key_length_swa"), local=True),
    )


class Gemma4(Decoder):
    @staticmethod
    def read_config(keys: Hyperparameters) -> Config:
        owners = keys.depth - keys.count("attention.shared_kv_layers", 0)
        # No key says so, but E2B and E4B, which have per-layer inputs, read images causally.
        whole_images = not keys.count("embedding_length_per_layer_input", 0)
        layers = [
            replace(layer, sees_whole_images=whole_images and layer.scoring.window > 0)
            for layer in read_layers(keys, {}, owners)
        ]
        config = keys.config(layers, keys.real("final_logit_softcapping", 0.0))
        return replace(config, image_opener="<|image>" if whole_images else "")

    def build(self, keys: Hyperparameters, weights: Weights) -> None:
        config = self.config
        self.embedding_scale = config.width**0.5
        self.input_width = size = keys.count("embedding_length_per_layer_input", 0)
        if size:
            total = size * keys.depth
            self.per_layer_token_embd = weights.mapped_table(
                "per_layer_token_embd", (config.vocabulary, total)
            )
            self.per_layer_model_proj = weights.linear(
                "per_layer_model_proj", (total, config.width)
            )
            self.per_layer_proj_norm = weights.rms_norm("per_layer_proj_norm", config.eps, size)
        has_experts = keys.count("expert_count", 0) > 0
        self.replayable = not has_experts
        block_type = partial(Gemma4ExpertBlock, keys) if has_experts else Gemma4Block
        self.blk = nn.ModuleList(
            block_type(config, layer, weights.at(f"blk.{i}"), layer.cache_layer == i, size)
            for i, layer in enumerate(config.layers)
        )
        self.rotary, self.rotary_swa = read_rotaries(keys, weights)

    def layer_inputs(self, run: Run, ids: Tensor, x: Tensor) -> Tensor:
        """What each layer gets besides the stream: [layers, batch, tokens, input width]."""
        shape = (len(self.config.layers), self.input_width)
        if not self.input_width:
            return x.new_empty(shape[0], *ids.shape, 0)
        looked_up = self.per_layer_token_embd(ids.clamp(min=0)).to(x.dtype)  # media takes row 0
        [projected] = project(run, x, [self.per_layer_model_proj])
        inputs = add_norm(
            run,
            (looked_up * self.input_width**0.5).unflatten(-1, shape),
            (projected / self.embedding_scale).unflatten(-1, shape),
            self.per_layer_proj_norm,
        )
        return (inputs * 0.5**0.5).permute(2, 0, 1, 3)

    def transform(self, run: Run, ids: Tensor, x: Tensor) -> Tensor:
        inputs = self.layer_inputs(run, ids, x)
        last_writer = max(self.config.cached_layers)
        for index, (block, layer) in enumerate(zip(self.blk, self.config.layers, strict=True)):
            rotary = self.rotary_swa if layer.scoring.window else self.rotary
            if index == last_writer and run.fused and run.step and run.wanted is not None:
                cast(Gemma4Block, block).write_cache(x, run, run.step, rotary)
                x, inputs = run.drop_unwanted(x, inputs)
            elif index > last_writer:
                x, inputs = run.drop_unwanted(x, inputs)
            if not x.numel():
                break
            x = block(x, run, rotary, inputs[index] if self.input_width else None)
        return x
