"""`granite`: the Granite models that have neither experts nor Mamba layers."""

from typing import Any

from ailia_loaders.convert.checkpoint import Checkpoint, Conversion, require_setting
from ailia_loaders.convert.decoder import decoder_metadata, rope_settings
from ailia_loaders.convert.llama import llama_layout
from ailia_loaders.convert.writer import TensorSource
from ailia_loaders.errors import UnsupportedError

__all__ = ["describe", "describe_dense_hybrid"]

_MULTIPLIERS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "logit_scale": "logits_scaling",
    "residual_scale": "residual_multiplier",
}


def describe(checkpoint: Checkpoint) -> Conversion:
    return _describe(checkpoint, checkpoint.decoder_tensors(), {})


def describe_dense_hybrid(checkpoint: Checkpoint) -> Conversion:
    """The dense 4.0 models are published as hybrids whose only MLP is the shared expert."""
    config = checkpoint.config
    require_setting(config, "num_local_experts", 0)
    if "linear_attention" in config.layer_types:
        raise UnsupportedError(f"cannot convert {config.model_type} with Mamba layers")
    tensors = checkpoint.decoder_tensors()
    for index in range(config.num_hidden_layers):
        shared, mlp = (f"model.layers.{index}.{name}" for name in ("shared_mlp", "mlp"))
        gate_and_up = tensors.pop(f"{shared}.input_linear.weight")
        tensors[f"{mlp}.gate_proj.weight"] = gate_and_up.map(lambda rows: rows.chunk(2)[0])
        tensors[f"{mlp}.up_proj.weight"] = gate_and_up.map(lambda rows: rows.chunk(2)[1])
        tensors[f"{mlp}.down_proj.weight"] = tensors.pop(f"{shared}.output_linear.weight")
    settings = {
        "feed_forward_length": config.shared_intermediate_size,
        "rope.scaling.finetuned": config.position_embedding_type == "rope",  # llama.cpp's switch
    }
    return _describe(checkpoint, tensors, settings)


def _describe(
    checkpoint: Checkpoint, tensors: dict[str, TensorSource], settings: dict[str, Any]
) -> Conversion:
    config = checkpoint.config
    settings = settings | rope_settings(config.rope_parameters)
    for key, name in _MULTIPLIERS.items():
        if (value := getattr(config, name)) is None or value <= 0:  # a GGUF's 0 means "none"
            raise UnsupportedError(f"cannot convert {config.model_type} with {name} = {value!r}")
        settings[key] = float(value)
    return decoder_metadata(checkpoint, "granite", settings), llama_layout(tensors, config)
