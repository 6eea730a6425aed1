"""The `gemma2` architecture: norms after each branch, sliding layers, and capped scores."""

from dataclasses import replace

from torch import Tensor

from ailia_kernels import Scoring

from .blocks import add_norm
from .config import Config, Hyperparameters, LayerConfig
from .llama import Llama, LlamaBlock, read_layers
from .renamed import keeps_old_keywords
from .rotary import Rotary
from .step import ForwardContext
from .weights import Weights

__all__ = ["GEMMA_DEFAULTS", "Gemma2", "Gemma2Block", "ignore_towers", "read_sliding_layers"]

# Of Gemma 3 and 4. Ollama's files may leave them out.
GEMMA_DEFAULTS = {"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6}


def ignore_towers(hparams: Hyperparameters, weights: Weights) -> None:
    """Ollama keeps them in the model's file. They are read when it is opened as a projector."""
    hparams.ignore("vision.*", "audio.*", "mm.*")
    weights.ignore("v.*", "a.*", "mm.*")


@keeps_old_keywords
class Gemma2Block(LlamaBlock):
    def __init__(self, config: Config, layer: LayerConfig, weights: Weights) -> None:
        super().__init__(config, layer, weights)
        self.post_attention_norm = weights.rms_norm("post_attention_norm", config.eps, config.width)
        self.post_ffw_norm = weights.rms_norm("post_ffw_norm", config.eps, config.width)

    def forward(self, x: Tensor, context: ForwardContext, rotary: Rotary) -> Tensor:
        x = add_norm(context, x, self.attend(x, context, rotary), self.post_attention_norm)
        return add_norm(context, x, self.feed_forward(x, context, "gelu"), self.post_ffw_norm)


@keeps_old_keywords
def read_sliding_layers(
    hparams: Hyperparameters, window: int, period: int, depth_of_27b: int, cap: float = 0.0
) -> list[LayerConfig]:
    """Unless the file has a pattern of its own, the last layer of each period is global."""
    key = "attention.sliding_window_pattern"
    if isinstance(hparams.get(key, period), list):
        sliding = hparams.per_layer(key, least=0)
    else:
        period = hparams.count(key, period)
        sliding = [(i + 1) % period for i in range(hparams.depth)]
    layers = read_layers(hparams)
    # GGUF has no key for the scale. Only the 27B's differs, and its depth gives it away.
    divisor = (
        hparams.width / layers[0].heads if hparams.depth == depth_of_27b else layers[0].head_size
    )
    return [
        replace(layer, scoring=Scoring(divisor**-0.5, window if slides else 0, cap))
        for layer, slides in zip(layers, sliding, strict=True)
    ]


@keeps_old_keywords
class Gemma2(Llama):
    block_type = Gemma2Block
    interleaved = False

    @staticmethod
    def read_config(hparams: Hyperparameters) -> Config:
        # The first files lack these three keys.
        window = hparams.count("attention.sliding_window", 4096)
        cap = hparams.real("attn_logit_softcapping", 50.0)
        logit_cap = hparams.real("final_logit_softcapping", 30.0)
        layers = read_sliding_layers(hparams, window, period=2, depth_of_27b=46, cap=cap)
        return hparams.config(layers, logit_cap)

    def build(self, hparams: Hyperparameters, weights: Weights) -> None:
        super().build(hparams, weights)
        self.embedding_scale = self.config.width**0.5
        hparams.accept("rope.freq_base_swa", hparams.real("rope.freq_base", 10000.0))
