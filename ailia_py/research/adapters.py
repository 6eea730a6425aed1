"""Adapters to and from files: llama.cpp's GGUF, and PEFT's folder."""

import math
import os
from pathlib import Path

from torch import nn

from ailia_py.errors import BrokenFileError, InvalidInputError, StateError
from ailia_py.models import Decoder

from . import adapter_gguf, adapter_peft
from .factor_pairs import Pairs
from .lora import Factors, attach_factors, linear_layers, lora_layers

__all__ = ["adapter_files", "load_lora", "save_lora"]


def load_lora(
    model: Decoder, path: str | os.PathLike[str], scale: float = 1.0, trainable: bool = False
) -> list[nn.Parameter]:
    """Attach the GGUF adapter or PEFT folder at `path`, and return its parameters.

    `scale` multiplies the adapter's own, and `trainable` lets gradients reach it.
    If anything is wrong, the model stays as it was.
    """
    if not math.isfinite(scale):
        raise InvalidInputError(f"an adapter's scale must be finite, not {scale}")
    files = adapter_files(path)
    stored = (adapter_gguf if len(files) == 1 else adapter_peft).read(model, *files)
    layers, factors = linear_layers(model), {}
    for name, (a, b, own_scale) in stored.items():
        if not (math.isfinite(own_scale) and a.isfinite().all() and b.isfinite().all()):
            raise BrokenFileError(f"{path}: the adapter of {name} holds NaN or infinity")
        if (layer := layers.get(name)) is None:
            # Trainers often wrap layers that text never reaches, such as a vision tower's.
            if not b.any():
                continue
            problem = f"it changes {name}, a layer that {model.path.name} lacks"
        elif (len(b), a.shape[1]) != (layer.out_features, layer.in_features):
            problem = (
                f"its {name} is {a.shape[1]} -> {len(b)}, "
                f"and that of {model.path.name} is {layer.in_features} -> {layer.out_features}"
            )
        else:
            factors[name] = Factors(a, b, own_scale * scale)
            continue
        raise InvalidInputError(f"{path} is an adapter for another model: {problem}")
    if not factors:
        raise InvalidInputError(f"{path} adapts no layer of {model.path.name}")
    parameters = attach_factors(model, factors)
    for parameter in parameters:
        parameter.requires_grad_(trainable)
    return parameters


def save_lora(model: Decoder, path: str | os.PathLike[str], prefix: str = "model") -> None:
    """Write the attached adapters: for llama.cpp if `path` ends in .gguf, else as a PEFT folder.

    For PEFT, `prefix` is the decoder's name inside the transformers model.
    """
    if not isinstance(model, Decoder):
        raise InvalidInputError("only a decoder's adapters have a file format; use state_dict()")
    factors = {name: layer.factors for name, layer in lora_layers(model).items()}
    if not factors:
        raise StateError("the model has no adapter to save; call attach_lora first")
    # Both formats scale by one alpha over each layer's rank. Any other scale goes into b.
    first = next(iter(factors.values()))
    alpha = round(abs(first.scale) * len(first.a), 4) or 1.0
    pairs: Pairs = {}
    for name, (a, b, scale) in factors.items():
        pairs[name] = a, b * (scale * len(a) / alpha)
        if not all(factor.isfinite().all() for factor in pairs[name]):
            raise InvalidInputError(f"the adapter of {name} holds NaN or infinity")
    path = Path(path).expanduser()
    if path.suffix.lower() == ".gguf":
        adapter_gguf.write(model, path, pairs, alpha)
    else:
        adapter_peft.write(model, path, pairs, alpha, prefix)


def adapter_files(path: str | os.PathLike[str]) -> list[Path]:
    """The one file of a GGUF adapter, or PEFT's two, named by their folder or by either."""
    path = Path(path).expanduser()
    if os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises for an overlong name
        return [path / adapter_peft.CONFIG, path / adapter_peft.WEIGHTS]
    if path.suffix.lower() == ".safetensors":
        return [path.with_name(adapter_peft.CONFIG), path]
    if path.name == adapter_peft.CONFIG:
        return [path, path.with_name(adapter_peft.WEIGHTS)]
    return [path]
