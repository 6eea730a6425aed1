"""Adapters to and from files: llama.cpp's GGUF, and PEFT's folder."""

import math
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ailia_py.errors import BrokenFileError, InvalidInputError, StateError, UnsupportedError
from ailia_py.models import Decoder
from ailia_py.models.adapted import Adapter, Factors, sides

from . import adapter_gguf, adapter_peft
from .factor_pairs import Pairs
from .lora import adaptable_layers, attach_factors, attached_adapter

__all__ = ["adapter_files", "load_lora", "read_lora", "save_lora", "write_lora"]


def load_lora(
    model: nn.Module, path: str | os.PathLike[str], scale: float = 1.0, trainable: bool = False
) -> list[nn.Parameter]:
    """Attach the GGUF adapter or PEFT folder at `path`, and return its parameters.

    `scale` multiplies the adapter's own, and leaves a retrained matrix as it is. `trainable` lets
    gradients reach the parameters. If anything is wrong, the model stays as it was.
    `model` is a decoder, or the model from `to_transformers`.
    """
    adapter = read_lora(model, path, scale)
    if trainable:  # an optimizer's small steps would vanish in 16 bits
        wide = {id(each): each.float() for each in adapter.values() if isinstance(each, Tensor)}
        adapter = {name: wide.get(id(each), each) for name, each in adapter.items()}
    parameters = attach_factors(_decoder_of(model), adapter)
    for parameter in parameters:
        parameter.requires_grad_(trainable)
    return parameters


def read_lora(model: nn.Module, path: str | os.PathLike[str], scale: float = 1.0) -> Adapter:
    """The adapter at `path`, checked against `model` but not attached. See `load_lora`."""
    if not math.isfinite(scale):
        raise InvalidInputError(f"an adapter's scale must be finite, not {scale}")
    model, files = _decoder_of(model), adapter_files(path)
    if len(files) == 1:
        stored, retrained = adapter_gguf.read(model, *files), dict[str, Tensor]()
    else:
        stored, retrained = adapter_peft.read_with_matrices(model, *files)
    layers = adaptable_layers(model)
    adapter: Adapter = dict(retrained)
    for name, (a, b, own_scale) in stored.items():
        if not (math.isfinite(own_scale) and a.isfinite().all() and b.isfinite().all()):
            raise BrokenFileError(f"{path}: the adapter of {name} holds NaN or infinity")
        if (layer := layers.get(name)) is None:
            # Trainers often wrap layers that text never reaches, such as a vision tower's.
            if not (a.any() and b.any()):
                continue
            problem = f"it changes {name}, a layer that {model.path.name} lacks"
        elif (a.shape[1], len(b)) != (ours := sides(layer)):
            problem = (
                f"its {name} is {a.shape[1]} -> {len(b)}, "
                f"and that of {model.path.name} is {ours[0]} -> {ours[1]}"
            )
        elif name in retrained:  # a layer takes one change, and these two add up to a matrix
            left, right = (b, a) if name == "output" else (a.T, b.T)
            adapter[name] = torch.addmm(
                retrained[name].float(), left, right, alpha=own_scale * scale
            )
            continue
        else:
            adapter[name] = Factors(a, b, own_scale * scale)
            continue
        raise InvalidInputError(f"{path} is an adapter for another model: {problem}")
    if not adapter:
        raise InvalidInputError(f"{path} adapts no layer of {model.path.name}")
    return adapter


def save_lora(model: nn.Module, path: str | os.PathLike[str], prefix: str = "model") -> None:
    """Write the attached adapters: for llama.cpp if `path` ends in .gguf, else as a PEFT folder.

    `model` is a decoder, the model from `to_transformers`, or a `PeftModel` around that.
    For PEFT, `prefix` is the decoder's name inside the transformers model.
    """
    decoder = _decoder_of(model)
    adapter = attached_adapter(decoder)
    if any(type(each).__module__.startswith("peft.") for each in decoder.modules()):
        if adapter:
            raise StateError("one file cannot hold both PEFT's adapter and that of attach_lora")
        adapter = _active_peft_adapter(model, decoder)
    write_lora(decoder, adapter, path, prefix)


def _decoder_of(model: nn.Module) -> Decoder:
    decoder = model if isinstance(model, Decoder) else getattr(model, "decoder", None)
    if not isinstance(decoder, Decoder):
        raise InvalidInputError("only a decoder's adapters have a file format; use state_dict()")
    return decoder


def _active_peft_adapter(model: Any, decoder: Decoder) -> Adapter:
    """By way of PEFT's own files, so that whatever is more than LoRA is refused in one place."""
    if not hasattr(model, "get_base_model"):
        raise InvalidInputError("this adapter is PEFT's, so pass what get_peft_model returned")
    if len(active := model.active_adapters) != 1:
        raise StateError(f"{len(active)} adapters are active; choose one with set_adapter")
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder, selected_adapters=active, save_embedding_layers=False)
        return read_lora(decoder, next(Path(folder).rglob(adapter_peft.CONFIG)))


def write_lora(
    model: Decoder,
    adapter: Mapping[str, Factors | Tensor],
    path: str | os.PathLike[str],
    prefix: str = "model",
) -> None:
    """As `save_lora`, for an `adapter` of `model` that need not be attached."""
    if not adapter:
        raise StateError("the model has no adapter to save; call attach_lora first")
    factors = {name: each for name, each in adapter.items() if isinstance(each, Factors)}
    retrained = {name: each for name, each in adapter.items() if isinstance(each, Tensor)}
    # Both formats scale by one alpha over each layer's rank. Any other scale goes into b.
    alphas = (round(abs(each.scale) * len(each.a), 4) for each in factors.values())
    alpha = next(alphas, 0.0) or 1.0
    pairs: Pairs = {
        name: (a, b * (scale * len(a) / alpha)) for name, (a, b, scale) in factors.items()
    }
    for name in adapter:
        if not all(each.isfinite().all() for each in pairs.get(name) or [retrained[name]]):
            raise InvalidInputError(f"the adapter of {name} holds NaN or infinity")
    path = Path(path).expanduser()
    if path.suffix.lower() != ".gguf":
        adapter_peft.write(model, path, pairs, alpha, prefix, retrained)
    elif retrained:
        raise UnsupportedError(
            f"a GGUF adapter cannot hold the retrained {' and '.join(retrained)}; "
            "save a PEFT folder, or merge it with save_model"
        )
    else:
        adapter_gguf.write(model, path, pairs, alpha)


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
