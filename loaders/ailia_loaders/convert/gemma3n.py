"""`gemma3n`: the language model, from a text-only or a multimodal checkpoint."""

import math
from collections.abc import Iterator
from statistics import NormalDist

import gguf
import torch

from ailia_loaders.convert.checkpoint import Checkpoint, Conversion, rename, require_setting
from ailia_loaders.convert.decoder import decoder_metadata, rope_settings
from ailia_loaders.convert.gemma4 import one_or_each
from ailia_loaders.convert.writer import TensorSource
from ailia_loaders.errors import BrokenFileError, UnsupportedError

__all__ = ["describe"]


def describe(checkpoint: Checkpoint) -> Conversion:
    config = checkpoint.config.get_text_config()
    require_setting(config, "altup_active_idx", 0)
    require_setting(config, "altup_correct_scale", True)
    require_setting(config, "altup_num_inputs", 4)
    require_setting(config, "attention_bias", False)
    require_setting(config, "hidden_activation", "gelu_pytorch_tanh")
    sliding_rope = config.rope_parameters["sliding_attention"]
    if sliding_rope["rope_type"] != "default":
        raise UnsupportedError("cannot convert gemma3n with rotary scaling in its sliding layers")
    settings = rope_settings(config.rope_parameters["full_attention"]) | {
        "activation_sparsity_scale": list(map(_quantile, config.activation_sparsity_pattern)),
        "altup.active_idx": config.altup_active_idx,
        "altup.num_inputs": config.altup_num_inputs,
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "attention.sliding_window": config.sliding_window,
        "attention.sliding_window_pattern": [t == "sliding_attention" for t in config.layer_types],
        "embedding_length_per_layer_input": config.hidden_size_per_layer_input,
        "feed_forward_length": one_or_each(config.intermediate_size),
        # Zero is no cap. Left out, the key would default to 30.
        "final_logit_softcapping": float(config.final_logit_softcapping or 0),
        "rope.freq_base_swa": float(sliding_rope["rope_theta"]),
    }

    found, depth = checkpoint.decoder_tensors(), config.num_hidden_layers
    for name in ("model.altup_projections", "model.altup_unembed_projections"):
        matrices = [found.pop(f"{name}.{i}.weight") for i in range(config.altup_num_inputs - 1)]
        found[f"{name}.weight"] = _stacked(matrices)
    tensors = rename(found, gguf.MODEL_ARCH.GEMMA3N, depth)
    table = "per_layer_token_embd.weight"
    tensors[table] = _with_rows(tensors[table], config.vocab_size)
    # llama.cpp demands these of the layers that share a cache too, and never reads them.
    keys = (config.num_key_value_heads * config.head_dim, config.hidden_size)
    for layer in range(depth):
        for name, shape in (("k", keys), ("v", keys), ("k_norm", (config.head_dim,))):
            tensors.setdefault(f"blk.{layer}.attn_{name}.weight", _zeros(shape))
    return decoder_metadata(checkpoint, "gemma3n", settings), tensors


def _quantile(sparsity: float) -> float:
    if not 0 <= sparsity < 1:
        raise BrokenFileError(
            f"activation_sparsity_pattern in config.json has {sparsity}, not a share below 1"
        )
    return NormalDist().inv_cdf(sparsity) if sparsity else -math.inf


def _stacked(matrices: list[TensorSource]) -> TensorSource:
    def pieces() -> Iterator[torch.Tensor]:
        for matrix in matrices:
            yield from matrix.pieces()

    return TensorSource((len(matrices), *matrices[0].shape), pieces)


def _with_rows(table: TensorSource, count: int) -> TensorSource:
    """llama.cpp wants a row for each token. transformers gives row 0 to those that have none."""
    if (missing := count - table.shape[0]) < 0:
        raise UnsupportedError("cannot convert a vocab_size_per_layer_input above vocab_size")

    def pieces() -> Iterator[torch.Tensor]:
        yield from table.pieces()
        if missing:
            yield next(iter(table.pieces()))[:1].repeat(missing, 1)

    return TensorSource((count, table.shape[1]), pieces)


def _zeros(shape: tuple[int, ...]) -> TensorSource:
    return TensorSource(shape, lambda: [torch.zeros(shape)])
