"""The `gemma4` architecture."""

from torch import Tensor, nn

from ailia_kernels import Scoring
from ailia_py.errors import UnsupportedError

from .blocks import add_norm, attention, gate_values, gated_mlp, project
from .config import Config, Hyperparameters, LayerConfig
from .decoder import Decoder
from .layers import RMSNorm
from .rotary import Rotary, rotary_from
from .step import Run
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

        mlp = gated_mlp(run, x, self.ffn_norm, self.ffn_gate, self.ffn_up, self.ffn_down, "gelu")
        if layer_input is None:
            return add_norm(run, x, mlp, self.post_ffw_norm, self.layer_output_scale)
        x = add_norm(run, x, mlp, self.post_ffw_norm)

        [extra] = project(run, gate_values(run, x, self.inp_gate, layer_input, "gelu"), [self.proj])
        return add_norm(run, x, extra, self.post_norm, self.layer_output_scale)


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
        if keys.count("expert_count", 0):
            raise UnsupportedError("gemma4 models with experts are not supported")
        owners = keys.depth - keys.count("attention.shared_kv_layers", 0)
        return keys.config(read_layers(keys, {}, owners), keys.real("final_logit_softcapping", 0.0))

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
        self.blk = nn.ModuleList(
            Gemma4Block(config, layer, weights.at(f"blk.{i}"), layer.cache_layer == i, size)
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
        for index, (block, layer) in enumerate(zip(self.blk, self.config.layers, strict=True)):
            if layer.cache_layer != index:
                x, inputs = run.drop_unwanted(x, inputs)
            if not x.numel():
                break
            rotary = self.rotary_swa if layer.scoring.window else self.rotary
            x = block(x, run, rotary, inputs[index] if self.input_width else None)
        return x
