"""Safetensors checkpoints to GGUF, with the keys and tensor names that llama.cpp expects."""

import os
from collections.abc import Callable
from pathlib import Path

import gguf

from ailia_loaders.convert import (
    experts,
    gemma,
    gemma3_projector,
    gemma3n,
    gemma4,
    gemma4_projector,
    gemma4_unified,
    gpt_oss,
    granite,
    idefics3,
    lfm2,
    llama,
    mistral3,
    phi3,
    qwen,
    qwen3vl,
    qwen35,
    smollm3,
)
from ailia_loaders.convert.checkpoint import Checkpoint, Conversion, read_json
from ailia_loaders.convert.file_types import FILE_TYPES, FileType, check_type, choose_types
from ailia_loaders.convert.imatrix import ImportanceMatrix, read_imatrix
from ailia_loaders.convert.requantizing import TensorTypes, override_types, requantize
from ailia_loaders.convert.weightless import WeightlessCheckpoint
from ailia_loaders.convert.writer import Plan, TensorSource, write_gguf
from ailia_loaders.errors import UnsupportedError

__all__ = [
    "FILE_TYPES",
    "VERSION",
    "ImportanceMatrix",
    "TensorSource",
    "check_model",
    "check_projector",
    "check_type",
    "choose_types",
    "convert",
    "convert_projector",
    "has_projector",
    "read_imatrix",
    "requantize",
    "write_gguf",
]

# Raise it when a converter writes something else than before: cached conversions are made again.
VERSION = 3

StrPath = str | os.PathLike[str]
Converter = Callable[[Checkpoint], Conversion]

# Both tables are keyed by the `model_type` of config.json.
MODELS: dict[str, Converter] = {
    "gemma2": gemma.describe_gemma2,
    "gemma3": gemma.describe_gemma3,
    "gemma3_text": gemma.describe_gemma3,
    "gemma3n": gemma3n.describe,
    "gemma3n_text": gemma3n.describe,
    "gemma4": gemma4.describe,
    "gemma4_text": gemma4.describe,
    "gemma4_unified": gemma4.describe,
    "gemma4_unified_text": gemma4.describe,
    "gpt_oss": gpt_oss.describe,
    "granite": granite.describe,
    "granitemoehybrid": granite.describe_dense_hybrid,
    "idefics3": llama.describe,
    "lfm2": lfm2.describe,
    "llama": llama.describe,
    "ministral3": mistral3.describe,
    "mistral": llama.describe,
    "mistral3": mistral3.describe,
    "mixtral": experts.describe_mixtral,
    "phi3": phi3.describe,
    "qwen2": qwen.describe,
    "qwen3": qwen.describe,
    "qwen3_5": qwen35.describe,
    "qwen3_5_moe": experts.describe_qwen35_moe,
    "qwen3_5_moe_text": experts.describe_qwen35_moe,
    "qwen3_5_text": qwen35.describe,
    "qwen3_moe": experts.describe_qwen3_moe,
    "qwen3_vl": qwen3vl.describe,
    "qwen3_vl_moe": experts.describe_qwen3_vl_moe,
    "smollm3": smollm3.describe,
    "smolvlm": llama.describe,
}
PROJECTORS: dict[str, Converter] = {
    "gemma3": gemma3_projector.describe,
    "gemma4": gemma4_projector.describe,
    "gemma4_unified": gemma4_unified.describe,
    "idefics3": idefics3.describe,
    "qwen3_5": qwen3vl.describe_projector,
    "qwen3_5_moe": qwen3vl.describe_projector,
    "qwen3_vl": qwen3vl.describe_projector,
    "qwen3_vl_moe": qwen3vl.describe_projector,
    "smolvlm": idefics3.describe,
}


def convert(
    source_folder: StrPath,
    output: StrPath,
    type: str = "Q4_K_M",
    tensor_types: TensorTypes | None = None,
    imatrix: StrPath | ImportanceMatrix | None = None,
) -> None:
    """Writes the language model of the checkpoint in `source_folder` as the GGUF `output`.

    `type` is one of `FILE_TYPES`. `tensor_types` maps patterns of tensor names to other types.
    `imatrix` is an importance matrix or its file: the columns with large inputs get less error.
    """
    file_type = check_type(type)
    importance = None if imatrix is None else read_imatrix(imatrix)
    checkpoint = Checkpoint(Path(source_folder))
    metadata, tensors = _converter(MODELS, checkpoint, "model")(checkpoint)
    metadata |= {"general.type": "model", **_sampling_defaults(checkpoint)}
    plan = _plan(checkpoint, (metadata, tensors), file_type, tensor_types, imatrix is not None)
    write_gguf(output, *(plan if importance is None else importance.apply(plan)))


def convert_projector(source_folder: StrPath, output: StrPath, type: str = "F16") -> None:
    """Writes the image and audio encoders in `source_folder` as the GGUF `output`, in `type`."""
    file_type = check_type(type)
    checkpoint = Checkpoint(Path(source_folder))
    if not has_projector(source_folder):
        raise UnsupportedError(f"{source_folder} has no image or audio encoder, so no projector")
    metadata, tensors = _converter(PROJECTORS, checkpoint, "projector")(checkpoint)
    metadata |= {"general.architecture": "clip", "general.type": "mmproj"}
    write_gguf(output, *_plan(checkpoint, (metadata, tensors), file_type))


def has_projector(source_folder: StrPath) -> bool:
    """Whether the checkpoint has an image or audio encoder. Reads config.json alone."""
    config = read_json(Path(source_folder) / "config.json")
    return any(config.get(key) is not None for key in ("vision_config", "audio_config"))


def check_model(source_folder: StrPath) -> None:
    """Refuses what `convert` does not support. Reads the settings and the tokenizer, no weights."""
    _rehearse(MODELS, Path(source_folder), "model")


def check_projector(source_folder: StrPath) -> None:
    """Refuses what `convert_projector` does not support. Reads the settings, and no weights."""
    _rehearse(PROJECTORS, Path(source_folder), "projector")


def _rehearse(table: dict[str, Converter], folder: Path, what: str) -> None:
    checkpoint = WeightlessCheckpoint(folder)
    _converter(table, checkpoint, what)(checkpoint)


def _converter(table: dict[str, Converter], checkpoint: Checkpoint, what: str) -> Converter:
    if checkpoint.model_type not in table:
        raise UnsupportedError(
            f"cannot convert the {what} of architecture {checkpoint.model_type!r}; "
            f"the supported ones are {', '.join(table)}"
        )
    return table[checkpoint.model_type]


def _sampling_defaults(checkpoint: Checkpoint) -> dict[str, object]:
    settings = checkpoint.optional_json("generation_config.json")
    defaults: dict[str, object] = {}
    for name, key in (("top_p", "top_p"), ("min_p", "min_p"), ("temperature", "temp")):
        if isinstance(settings.get(name), int | float):
            defaults[f"general.sampling.{key}"] = float(settings[name])
    if isinstance(settings.get("top_k"), int):
        top_k = gguf.GGUFValue(settings["top_k"], gguf.GGUFValueType.INT32)
        defaults["general.sampling.top_k"] = top_k
    return defaults


def _plan(
    checkpoint: Checkpoint,
    conversion: Conversion,
    file_type: FileType,
    tensor_types: TensorTypes | None = None,
    weighted: bool = False,
) -> Plan:
    metadata, tensors = conversion
    general = {
        "general.name": checkpoint.name,
        "general.file_type": int(file_type.code),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
    }
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    packed = {name: tensor.packed_as for name, tensor in tensors.items() if tensor.packed_as}
    types = choose_types(shapes, file_type, weighted) | packed
    types |= override_types(shapes, tensor_types)
    return Plan(general | metadata, tensors, types, list(checkpoint.files()))
