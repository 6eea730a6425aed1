"""The `gemma3` architecture: Gemma 2 with head norms, and a rotary for the sliding layers."""

from dataclasses import replace

from torch import Tensor

from .blocks import add_norm
from .config import Config, Hyperparameters, LayerConfig
from .gemma2 import GEMMA_DEFAULTS, Gemma2, Gemma2Block, ignore_towers, read_sliding_layers
from .renamed import keeps_old_keywords
from .rotary import Rotary, rotary_from
from .step import ForwardContext
from .weights import Weights

__all__ = ["Gemma3"]


@keeps_old_keywords
class Gemma3Block(Gemma2Block):
    def __init__(self, config: Config, layer: LayerConfig, weights: Weights) -> None:
        super().__init__(config, layer, weights)
        self.attn_q_norm = weights.rms_norm("attn_q_norm", config.eps, layer.head_size)
        self.attn_k_norm = weights.rms_norm("attn_k_norm", config.eps, layer.head_size)

    def forward(self, x: Tensor, context: ForwardContext, rotary: Rotary) -> Tensor:
        mixed = self.attend(x, context, rotary, self.attn_q_norm, self.attn_k_norm)
        x = add_norm(context, x, mixed, self.post_attention_norm)
        return add_norm(context, x, self.feed_forward(x, context, "gelu"), self.post_ffw_norm)


def _omits_rope_scaling(hparams: Hyperparameters) -> bool:
    """Ollama's files of the 4B, 12B and 27B do. In any other file, no factor means none."""
    own_keys = "rope.global.freq_base", "rope.local.freq_base", "mm.tokens_per_image"
    from_ollama = any(key in hparams for key in (*own_keys, "vision.block_count")) or not all(
        key in hparams for key in GEMMA_DEFAULTS
    )
    # The first of them give a shorter context, so the depth counts too.
    large = hparams.count("context_length") >= 131_072 or hparams.depth in (34, 48, 62)
    return from_ollama and large


def _logit_cap(hparams: Hyperparameters) -> float:
    """Ollama's first converter, known by its name for the base, wrote Gemma 2's 30 for no cap."""
    cap = hparams.real("final_logit_softcapping", 0.0)
    return 0.0 if cap == 30 and "rope.global.freq_base" in hparams else cap


@keeps_old_keywords
class Gemma3(Gemma2):
    block_type = Gemma3Block

    @staticmethod
    def read_config(hparams: Hyperparameters) -> Config:
        hparams.defaults |= GEMMA_DEFAULTS
        if _omits_rope_scaling(hparams):
            hparams.defaults["rope.scaling.factor"] = 8.0
        window = hparams.count("attention.sliding_window", 0)
        layers = [
            replace(layer, sees_whole_images=True)
            for layer in read_sliding_layers(hparams, window, period=6, depth_of_27b=62)
        ]
        config = hparams.config(layers, _logit_cap(hparams))
        return replace(config, image_opener="<start_of_image>")

    def build(self, hparams: Hyperparameters, weights: Weights) -> None:
        super().build(hparams, weights)
        ignore_towers(hparams, weights)
        self.rotary_swa = rotary_from(hparams, weights, self.config.layers[0].head_size, local=True)

    def transform(self, context: ForwardContext, ids: Tensor, x: Tensor) -> Tensor:
        for index, block, layer in self.placed_blocks(context):
            rotary = self.rotary_swa if layer and layer.scoring.window else self.rotary
            x = context.call_block(index, block, x, rotary)
        return x
