"""A model as it now stands in Python, adapters merged, to a GGUF file."""

import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from ailia_kernels import Packed, ops, reference
from ailia_kernels.torch_internals import child_table
from ailia_loaders.convert import TensorSource, check_type, choose_types, write_gguf
from ailia_loaders.convert.requantizing import typed_metadata
from ailia_loaders.gguf.file import GGUFFile, TensorInfo
from ailia_py.errors import InvalidInputError, StateError, UnsupportedError
from ailia_py.models import Decoder, load_model
from ailia_py.models.adapted import Adapted, LoRAEmbedding, LoRALinear
from ailia_py.models.fused import held_apart, split_rows
from ailia_py.models.layers import PackedEmbedding, PackedLinear, StoredLinear, stored_weight
from ailia_py.models.lazy_list import LazyList
from ailia_py.models.survey import is_foreign
from ailia_py.models.weights import as_stored

from .adapters import adapter_files, load_lora
from .lora import linear_layers

__all__ = ["merge_lora", "save_model"]

# A change smaller than a 4-bit step would round back to the very codes that it started from.
_CHANGED_TYPE = "Q8_0"
_ELEMENTS_AT_ONCE, _BYTES_AT_ONCE = 1 << 23, 32 << 20
_RENAMED = {
    "ffn_gate_inp.scale": "ffn_gate_inp_norm.weight",
    "ffn_down_exps.scale": "expert_scales",
    "ffn_gate_inp.per_expert_scale": "expert_scales",
    "token_embd_norm.weight": "output_norm.weight",
}
_EXPERTS = re.compile(r"(blk\.\d+)\.ffn_(\w+)_exps\.(weight|bias)")


@dataclass(frozen=True)
class _Held:
    """One parameter of the model as a matrix, with the adapter that goes on top."""

    weight: Packed | Tensor
    adapter: LoRALinear | LoRAEmbedding | None = None
    scale: float = 1.0  # that the layer holds beside the weight

    def slices(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Row numbers, and those rows of the weight alone."""
        weight, (count, columns) = self.weight, self.weight.shape
        every = torch.arange(count, device=weight.data.device)
        for ids in every.split(_ELEMENTS_AT_ONCE // columns + 1):
            yield (
                ids,
                (ops.lookup(weight, ids) if isinstance(weight, Packed) else weight[ids]).cpu(),
            )

    def floats(self) -> Iterator[Tensor]:
        factors = None if self.adapter is None else self.adapter.factors
        if factors is not None and isinstance(self.adapter, LoRAEmbedding):
            factors = factors._replace(a=factors.b.T, b=factors.a.T)
        for ids, rows in self.slices():
            rows = rows if self.scale == 1 else rows.float() * self.scale
            if factors is not None:
                rows = rows.float().addmm(factors.b[ids.cpu()], factors.a, alpha=factors.scale)
            yield rows


def save_model(model: Decoder, path: str | os.PathLike[str], type: str | None = None) -> None:
    """Write `model` to `path`, with the metadata of the file that it was loaded from.

    Packed and unchanged tensors keep their bytes. Changed ones are written as in a file of `type`;
    by default in their own type if that is a float, and else as Q8_0.
    """
    _save(model, path, type, inputs=[])


def merge_lora(
    source: str | os.PathLike[str],
    adapter: str | os.PathLike[str],
    path: str | os.PathLike[str],
    type: str | None = None,
    scale: float = 1.0,
) -> None:
    """Write the model in `source` to `path`, with `scale` times `adapter` added to its weights.

    `source` is as for `load_model`, `adapter` as for `load_lora`, and `type` as for `save_model`.
    """
    check_type(type or _CHANGED_TYPE)
    model = load_model(source, "cpu")
    load_lora(model, adapter, scale)
    _save(model, path, type, adapter_files(adapter))


def _save(
    model: Decoder, path: str | os.PathLike[str], type: str | None, inputs: list[Path]
) -> None:
    if not isinstance(model, Decoder):
        raise InvalidInputError("only a decoder can be saved as a GGUF; use state_dict()")
    if any(each.__class__.__module__.startswith("peft.") for each in model.modules()):
        raise StateError("PEFT's adapter is on the model; call merge_and_unload() on it first")
    file_type = check_type(type or _CHANGED_TYPE)
    file = GGUFFile(model.path)
    stored = _as_held(model, file)
    if not _is_tied(model):
        stored.setdefault("output.weight", stored["token_embd.weight"])
    shapes = {name: info.shape for name, info in stored.items()}
    holders, types, tensors = _holders(model, stored), choose_types(shapes, file_type), {}
    folded = []
    for name, info in stored.items():
        parts, layer = holders[name], name.removesuffix(".weight")
        scale = None if holders.get(f"{layer}.scale", True) else stored[f"{layer}.scale"]
        scales = _scales(scale, len(parts))
        plain = all(part.adapter is None for part in parts)
        packed = [part.weight for part in parts if isinstance(part.weight, Packed)]
        alike = len({each.type for each in packed}) == 1 and [p.scale for p in parts] == scales
        if plain and len(packed) == len(parts) and alike:
            types[name] = packed[0].type
            tensors[name] = TensorSource(info.shape, partial(_packed_bytes, packed))
        elif plain and _equals(parts, scales, file, info):
            types[name] = info.type
            tensors[name] = TensorSource(info.shape, partial(_stored_bytes, file, info))
        else:
            if type is None and info.type in reference.FLOAT_TYPES:
                types[name] = info.type
            tensors[name] = TensorSource(info.shape, partial(_floats, parts))
            folded += [f"{layer}.scale"] if scale else []
    for name in folded:
        del tensors[name], types[name]
    write_gguf(Path(path).expanduser(), typed_metadata(file), tensors, types, file.paths + inputs)


def _as_held(model: Decoder, file: GGUFFile) -> dict[str, TensorInfo]:
    """The file's tensors, with a stack such as `attn_qkv` cut into the layers that it holds."""
    stored, layers = dict(file.tensors), linear_layers(model)
    for fused in (name.removesuffix(".weight") for name in file.tensors):
        if rows := {name: layers[name].out_features for name in held_apart(fused, layers)}:
            stored = {n: info for n, info in stored.items() if not n.startswith(f"{fused}.")}
            stored |= split_rows(file.tensors, fused, rows)
    return stored


def _scales(stored: TensorInfo | None, parts: int) -> list[float]:
    """The scale that the file has for each part of a tensor."""
    if stored is None:
        return [1.0] * parts
    values = ops.dequantize(as_stored(stored)).flatten().tolist()
    return [values[index * len(values) // parts] for index in range(parts)]


def _is_tied(model: Decoder) -> bool:
    table = stored_weight(model.token_embd)
    return table is not None and stored_weight(model.output) is table


def _holders(model: Decoder, stored: dict[str, TensorInfo]) -> dict[str, list[_Held]]:
    """For each tensor of the file, the parameters whose rows make it up.

    Those that the model never loaded, such as rotary divisors, have none.
    """
    if len(model.blk) != len(model.config.layers):
        raise UnsupportedError("a model whose number of blocks has changed cannot be saved")
    unplaced = _parameters(model)
    layers = zip(model.assign_caches(model.layout()), model.config.layers, strict=True)
    if moved := [index for index, (now, stored) in enumerate(layers) if now != stored]:
        raise UnsupportedError(
            f"blk.{moved[0]} is another kind of layer than {model.path.name} has there, "
            "or takes another per-layer input"
        )
    if "output.weight" not in stored:
        unplaced.pop("output.weight", None)
    modules = {name for name, _ in model.named_modules(remove_duplicate=False)}
    holders = {}
    for name, info in stored.items():
        names = _parameter_names(model, name)
        holders[name] = parts = [unplaced.pop(each) for each in names if each in unplaced]
        if not parts:
            layer, _, suffix = name.rpartition(".")
            is_matrix_scale = suffix in ("scale", "input_scale") and names[0] == name
            if layer in modules and not is_matrix_scale:
                raise UnsupportedError(f"the model no longer has {name}, which a GGUF must hold")
        elif sum(part.weight.shape[0] for part in parts) != math.prod(info.shape[:-1]) or any(
            part.weight.shape[1] != info.shape[-1] for part in parts
        ):
            raise StateError(f"{name} no longer has the shape {info.shape} of {model.path.name}")
    if unplaced:
        raise UnsupportedError(f"{model.path.name} has no place for {next(iter(unplaced))}")
    return holders


def _parameter_names(model: Decoder, tensor: str) -> list[str]:
    """What the model may call a tensor's parts."""
    if stack := _EXPERTS.fullmatch(tensor):
        block = getattr(model.blk, stack[1].removeprefix("blk."), None)  # no drafting block is held
        experts = getattr(block, "experts", ())
        roles = stack[2].split("_")  # gate and up may share a stack, and then take turns
        return [
            f"{stack[1]}.experts.{i}.ffn_{r}.{stack[3]}" for i in range(len(experts)) for r in roles
        ]
    name = tensor.removesuffix(".weight")
    if isinstance(layers := getattr(model, name, None), nn.ModuleList):  # stacked in the file
        return [f"{name}.{i}.weight" for i in range(len(layers))]
    for stored, held in _RENAMED.items():
        tensor = tensor.replace(stored, held)
    return [tensor, tensor.removesuffix(".weight")]


def _parameters(module: nn.Module, prefix: str = "") -> dict[str, _Held]:
    """Every parameter, named as if there were no adapters."""
    adapter = None
    if isinstance(module, LoRALinear | LoRAEmbedding):
        adapter, module = module, module.base
    if is_foreign(module):
        raise UnsupportedError(
            f"a GGUF cannot hold the {type(module).__name__} at {prefix.rstrip('.') or 'the top'}"
        )
    if isinstance(module, LazyList):
        module.open()
    found, own = {}, dict(module.named_parameters(recurse=False))
    scale = float(own.pop("scale", 1)) if isinstance(module, StoredLinear) else 1.0
    for name, parameter in own.items():
        if name == "weight" and isinstance(module, PackedLinear | PackedEmbedding):
            found[prefix + name] = _Held(module.packed, adapter, scale)
        else:
            matrix = parameter.detach().reshape(-1, *parameter.shape[-1:] or (1,))
            found[prefix + name] = (
                _Held(matrix, adapter, scale) if name == "weight" else _Held(matrix)
            )
    children = {} if isinstance(module, Adapted) else child_table(vars(module))  # not its `base`
    for name, child in children.items():
        found |= {} if child is None else _parameters(child, f"{prefix}{name}.")
    return found


def _packed_bytes(weights: list[Packed]) -> Iterator[Tensor]:
    for weight in weights:
        yield from (reference.file_rows(weight, ids) for ids in reference.row_slices(weight))


def _stored_bytes(file: GGUFFile, info: TensorInfo) -> Iterator[Tensor]:
    for piece in info.data.split(_BYTES_AT_ONCE):
        yield piece
        file.release(info.name)


def _floats(parts: list[_Held]) -> Iterator[Tensor]:
    for part in parts:
        yield from part.floats()


def _equals(parts: list[_Held], scales: list[float], file: GGUFFile, info: TensorInfo) -> bool:
    """Whether they hold what loading gave them, which may have been rounded to 16 bits."""
    original, start = as_stored(info), 0
    try:
        for part, scale in zip(parts, scales, strict=True):
            if part.scale not in (1, scale):
                return False
            for _, rows in part.slices():
                loaded = ops.lookup(original, torch.arange(start, start + len(rows))).to(rows.dtype)
                # An `nn.Linear` has the scale in its weight.
                if not torch.equal(rows, loaded if part.scale == scale else loaded * scale):
                    return False
                start += len(rows)
        return True
    finally:
        file.release(info.name)
