"""llama.cpp's adapter file: two factors under each changed tensor's name, and one alpha."""

import re
from pathlib import Path

import torch
from gguf import GGMLQuantizationType
from torch import Tensor

from ailia_loaders.convert import TensorSource, write_gguf
from ailia_loaders.gguf.file import GGUFFile
from ailia_py.errors import BrokenFileError, InvalidInputError, UnsupportedError
from ailia_py.models import Decoder
from ailia_py.models.adapted import VOCABULARY_LAYERS, Factors
from ailia_py.models.fused import held_apart
from ailia_py.models.weights import Weights

from .factor_pairs import Pairs, pair_up
from .lora import linear_layers

__all__ = ["read", "read_pairs", "write"]

_SUFFIXES = (".weight.lora_a", ".weight.lora_b")


def read(model: Decoder, path: Path) -> dict[str, Factors]:
    file = GGUFFile(path)
    pairs, alpha = read_pairs(Weights(file, "float32", torch.device("cpu")))
    if (architecture := file.require("general.architecture")) != model.config.architecture:
        raise InvalidInputError(
            f"{path} is an adapter for another model: its architecture is {architecture!r:.60}, "
            f"and that of {model.path.name} is {model.config.architecture!r}"
        )
    pairs = _unfused(model, path, pairs)
    # llama.cpp reads an alpha of 0 as "no scaling".
    return {name: Factors(a, b, alpha / len(a) if alpha else 1) for name, (a, b) in pairs.items()}


def read_pairs(weights: Weights) -> tuple[Pairs, float]:
    """The factors and their alpha, with every check that needs no model."""
    file, path = weights.file, weights.file.path
    if file.metadata.get("general.type") != "adapter":
        raise BrokenFileError(f"{path} is a model, not an adapter")
    if (kind := file.require("adapter.type")) != "lora":
        raise UnsupportedError(f"{path} has the adapter type {kind!r:.60}; only lora is supported")
    if file.get("adapter.alora.invocation_tokens"):
        raise UnsupportedError(f"{path} is an activated LoRA (aLoRA), which is not supported")
    alpha = file.get("adapter.lora.alpha", 0.0)
    if not isinstance(alpha, int | float):
        raise BrokenFileError(f"{path}: adapter.lora.alpha is {alpha!r:.40}, not a number")
    tensors = {name: weights.tensor(name) for name in file.tensors}
    pairs = pair_up(path, {n: _flipped(n, each) for n, each in tensors.items()}, _SUFFIXES)
    # These say how to use the adapter. Keys of the architecture describe the model under it.
    file.usage.harmless_keys |= {"adapter.lora.task_name", "adapter.lora.prompt_prefix"}
    file.usage.check("adapter.")
    return pairs, alpha


def _flipped(name: str, factor: Tensor) -> Tensor:
    """The file has an embedding's first factor as a table, with a row for each token."""
    return factor.T if name.endswith("token_embd.weight.lora_a") and factor.ndim == 2 else factor


def _unfused(model: Decoder, path: Path, pairs: Pairs) -> Pairs:
    """A change to a stack, such as `attn_qkv`, is one to each layer that the model holds apart."""
    layers, pairs = linear_layers(model), dict(pairs)
    for name in [name for name in pairs if name not in layers]:
        parts = held_apart(name, layers)
        rows, (a, b) = [layers[part].out_features for part in parts], pairs[name]
        if parts and sum(rows) == len(b):  # or it is another model's, which the caller reports
            if twice := pairs.keys() & parts:
                raise BrokenFileError(f"{path} adapts both {name} and {min(twice)}")
            pairs |= {part: (a, each) for part, each in zip(parts, b.split(rows), strict=True)}
            del pairs[name]
    return pairs


def write(model: Decoder, path: Path, pairs: Pairs, alpha: float) -> None:
    # llama.cpp finds factors by the name of a tensor, and a tied head has the table's name.
    tied = "output.weight" not in GGUFFile(model.path).tensors
    for name in pairs:
        skipped = name.endswith(".altup_router")  # llama.cpp would load it, and not apply it
        known = re.fullmatch(r"token_embd|output|blk\.\d+\.(shortconv\.)?\w+", name)
        if (tied and name in VOCABULARY_LAYERS) or skipped or not known:
            why = ", which is tied" if name in VOCABULARY_LAYERS else ""
            raise UnsupportedError(
                f"a GGUF adapter cannot change this model's {name}{why}; "
                "save a PEFT folder, or merge it with save_model"
            )
    metadata = {
        "general.architecture": model.config.architecture,
        "general.type": "adapter",
        "adapter.type": "lora",
        "adapter.lora.alpha": float(alpha),
    }
    tensors = {
        name + suffix: TensorSource.of(_flipped(name + suffix, factor).contiguous())
        for name, pair in pairs.items()
        for suffix, factor in zip(_SUFFIXES, pair, strict=True)
    }
    types = dict.fromkeys(tensors, GGMLQuantizationType.F32)
    write_gguf(path, metadata, tensors, types, inputs=[model.path])
