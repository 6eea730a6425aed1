"""The keys that every decoder of Llama's shape has."""

from typing import Any

from ailia_loaders.convert.checkpoint import Checkpoint
from ailia_loaders.convert.vocabulary import read_vocabulary
from ailia_loaders.errors import UnsupportedError

__all__ = ["decoder_metadata", "head_size", "rope_settings"]

# What the readers of a GGUF assume of YaRN.
_YARN = {
    "beta_fast": 32,
    "beta_slow": 1,
    "truncate": True,
    "attention_factor": None,
    "mscale": None,
}


def head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def rope_settings(rope: dict[str, Any], *as_tensors: str) -> dict[str, Any]:
    """`as_tensors` are the kinds of scaling that the caller writes itself."""
    kind, kinds = rope["rope_type"], ("default", "linear", "yarn", *as_tensors)
    if kind not in kinds:
        raise UnsupportedError(
            f"cannot convert rotary scaling {kind!r}; the supported kinds are {', '.join(kinds)}"
        )
    settings: dict[str, Any] = {"rope.freq_base": float(rope["rope_theta"])}
    if kind in ("linear", "yarn"):
        settings |= {"rope.scaling.type": kind, "rope.scaling.factor": float(rope["factor"])}
    if kind == "yarn":
        for name, usual in _YARN.items():
            if rope.get(name) not in (None, usual):
                raise UnsupportedError(f"cannot convert yarn scaling with {name} = {rope[name]!r}")
        settings["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    return settings


def decoder_metadata(
    checkpoint: Checkpoint, architecture: str, settings: dict[str, Any], eps: float | None = None
) -> dict[str, Any]:
    """Sizes, the vocabulary, and the architecture's own `settings` but those that are None.

    `eps` is the norms' epsilon, for a configuration that does not call it `rms_norm_eps`.
    """
    config = checkpoint.config.get_text_config()
    sizes = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": getattr(config, "intermediate_size", None),
        "vocab_size": config.vocab_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head_size(config),
        "attention.value_length": head_size(config),
        "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps if eps is None else eps),
        "rope.dimension_count": head_size(config),
    }
    given = {key: value for key, value in (sizes | settings).items() if value is not None}
    metadata = {f"{architecture}.{key}": value for key, value in given.items()}
    return {"general.architecture": architecture} | metadata | read_vocabulary(checkpoint)
