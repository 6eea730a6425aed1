"""A decoder's sizes, read from GGUF metadata and checked."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ailia_kernels import Scoring
from ailia_loaders.gguf.file import GGUFFile
from ailia_py.errors import BrokenFileError

from .state import DeltaNetSizes, KeysAndValues, LayerState, RecurrentState

__all__ = ["Config", "Hyperparameters", "LayerConfig"]

# Older names of a key, and Ollama's.
_ALIASES = {
    "rope.freq_base": "rope.global.freq_base",
    "rope.freq_base_swa": "rope.local.freq_base",
    "rope.scaling.factor": "rope.scale_linear",
    "rope.scaling.yarn_beta_fast": "rope.scaling.beta_fast",
    "rope.scaling.yarn_beta_slow": "rope.scaling.beta_slow",
}
# Converters write these for any model. Where an architecture reads none, they change no logit.
_HARMLESS = (
    "attention.layer_norm_epsilon",  # beside the RMS norms' own
    "pooling_type",  # of embeddings
    "rope.dimension_sections",  # text has the same position on every axis
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "use_parallel_residual",  # wrongly true in Qwen 1.5's files
    "vocab_size",  # the embeddings' rows decide
)
# The value with which each of these does nothing.
_NEUTRAL = {
    "attention.causal": True,
    "attention.clamp_kqv": 0,
    "attention.max_alibi_bias": 0,
    "attn_logit_softcapping": 0,
    "embedding_scale": 1,
    "final_logit_softcapping": 0,
    "logit_scale": 1,
    "nextn_predict_layers": 0,
    "residual_scale": 1,
    "rope.scaling.extrapolation_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
    "rope.scaling.yarn_log_multiplier": 0,
    "tensor_data_layout": "Meta AI original pth",
}


@dataclass(frozen=True)
class LayerConfig:
    """One block's sizes. The block holds it as `layer`, and takes it along when it is moved."""

    heads: int
    key_heads: int
    head_size: int
    mlp_width: int
    scoring: Scoring
    cache_layer: int  # whose cache it uses in the file; in a pass, its position in `blk` decides
    sees_whole_images: bool = False  # an image's tokens also attend to its later ones
    conv_taps: int = 0  # of the convolution of a layer that has no key heads
    shares_cache: bool = False  # it reads an earlier layer's keys and values, and writes none
    input_index: int | None = None  # which per-layer input or DeepStack feature it was trained on
    delta_net: DeltaNetSizes | None = None  # which follows the convolution
    has_rope: bool = True  # false where queries and keys carry no position (NoPE)
    experts: int = 0  # that take the MLP's place, each of `mlp_width`
    experts_used: int = 0  # by one token
    shared_expert_width: int = 0  # of an MLP beside them, which every token uses

    def state(self, width: int) -> LayerState:
        """What it keeps for a sequence, in a model of this width, unless it shares a cache."""
        if self.delta_net:
            return self.delta_net.state(self.conv_taps)
        if self.conv_taps:
            return RecurrentState((self.conv_taps - 1, width))
        return KeysAndValues(self.key_heads, self.head_size, self.scoring.window)


@dataclass(frozen=True)
class Config:
    """The model as its file describes it. Editing `blk` does not change this."""

    architecture: str
    vocabulary: int
    width: int
    context_length: int
    eps: float
    layers: tuple[LayerConfig, ...]
    logit_cap: float = 0.0
    image_opener: str = ""  # the token before an image, where any layer sees images whole
    rope_sections: tuple[int, ...] = ()  # with M-RoPE, the pairs for time, row and column
    deepstack: int = 0  # how many of the first blocks are each followed by features of the images

    @property
    def cached_layers(self) -> dict[int, LayerConfig]:
        """The layers that write keys and values."""
        layers = enumerate(self.layers)
        return {i: layer for i, layer in layers if layer.cache_layer == i and layer.key_heads}

    def layer_states(
        self, layers: Sequence[LayerConfig | None] | None = None
    ) -> dict[int, LayerState]:
        """What each layer keeps for a sequence, by its index. Some keep nothing.

        The layers are the file's, unless others are given.
        """
        return {
            index: layer.state(self.width)
            for index, layer in enumerate(self.layers if layers is None else layers)
            if layer is not None and layer.cache_layer == index
        }

    @property
    def cached_values_per_token(self) -> int:
        return sum(2 * layer.key_heads * layer.head_size for layer in self.cached_layers.values())


class Hyperparameters:
    """The keys that start with the architecture's name. A missing or absurd one is an error.

    So is one that is left over: read each key, `accept` the value that is built in, or `ignore` it.
    """

    def __init__(self, file: GGUFFile) -> None:
        self.file = file
        self.architecture: str = file.require("general.architecture")
        self.defaults: dict[str, Any] = {}  # an architecture's own, ahead of a reader's default
        self.width = self.count("embedding_length")
        self.depth = self.count("block_count")
        if self.depth > len(file.tensors):
            raise self.broken("block_count", f"{self.depth}, more than the file has tensors")

    def broken(self, key: str, problem: str) -> BrokenFileError:
        return BrokenFileError(f"{self.file.path.name}: {self.architecture}.{key} is {problem}")

    def __contains__(self, key: str) -> bool:
        return f"{self.architecture}.{key}" in self.file.metadata

    def get(self, key: str, default: Any = None) -> Any:
        default, alias = self.defaults.get(key, default), _ALIASES.get(key, key)
        name = f"{self.architecture}.{alias if key not in self and alias in self else key}"
        value = self.file.require(name) if default is None else self.file.get(name, default)
        self.accept(alias, value)  # a file may have both, if they agree
        return value

    def accept(self, key: str, *values: Any) -> None:
        """Let the file have `key`, if it has one of the `values` that the code computes with."""
        self.file.usage.accept(f"{self.architecture}.{key}", *values)

    def ignore(self, *patterns: str) -> None:
        """Let the file have the keys that match these shell patterns, whatever their values."""
        self.file.usage.harmless_keys.update(f"{self.architecture}.{each}" for each in patterns)

    def check_all_used(self) -> None:
        """After loading, refuse a file that has a key or a tensor left over."""
        self.ignore(*_HARMLESS)
        for key, value in _NEUTRAL.items():
            self.accept(key, value)
        self.file.usage.check(f"{self.architecture}.")

    def count(self, key: str, default: int | None = None) -> int:
        """A positive integer; 0 too, where that is the default."""
        return self._counted(key, self.get(key, default), least=0 if default == 0 else 1)

    def real(self, key: str, default: float | None = None, most: float = 1e15) -> float:
        """Zero, or a positive number that float32 can multiply and divide by."""
        value = self.get(key, default)
        if not isinstance(value, int | float) or not (value == 0 or 1e-15 <= value <= most):
            raise self.broken(key, f"{value!r:.40}, not 0 or a number from 1e-15 to {most:g}")
        return float(value)

    def per_layer(self, key: str, default: Any = None, least: int = 1) -> list[int]:
        """A value that the file gives once, or for each layer."""
        value = self.get(key, default)
        values = value if isinstance(value, list) else [value] * self.depth
        if len(values) != self.depth:
            raise self.broken(key, f"a list of {len(values)}, for {self.depth} layers")
        return [self._counted(key, item, least) for item in values]

    def config(self, layers: list[LayerConfig], logit_cap: float = 0.0) -> Config:
        for layer in layers:
            if layer.key_heads and layer.heads % layer.key_heads:
                raise self.broken("attention.head_count_kv", f"no divisor of {layer.heads} heads")
        table = self.file.tensors.get("token_embd.weight")
        if table is None:
            raise BrokenFileError(f"{self.file.path.name} lacks the tensor token_embd.weight")
        if len(table.shape) != 2:
            raise BrokenFileError(f"{self.file.path.name}: token_embd.weight is not a matrix")
        if not self.count("expert_count", 0):
            self.ignore("expert_*")
        if len(scales := {layer.scoring.scale for layer in layers}) == 1:
            self.accept("attention.scale", *scales)
        self.accept("embedding_length_out", self.width)
        return Config(
            self.architecture,
            vocabulary=table.shape[0],
            width=self.width,
            context_length=self.count("context_length"),
            eps=self.real("attention.layer_norm_rms_epsilon", most=1),
            layers=tuple(layers),
            logit_cap=logit_cap,
        )

    def _counted(self, key: str, value: Any, least: int) -> int:
        if not isinstance(value, int) or not least <= value < 2**31:
            raise self.broken(key, f"{value!r:.40}, not a whole number of {least} or more")
        return int(value)
