"""PEFT's adapter folder: settings in JSON, and factors under transformers' module names."""

import json
import math
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from ailia_loaders.convert.checkpoint import open_weights, read_json
from ailia_py.errors import BrokenFileError, FileAccessError, UnsupportedError
from ailia_py.models import Decoder
from ailia_py.models.adapted import VOCABULARY_LAYERS, Factors

from .factor_pairs import Pairs, pair_up
from .peft_matrices import take_matrices, take_trained_tokens
from .peft_names import LayerNames

__all__ = ["CONFIG", "WEIGHTS", "read", "read_with_matrices", "write"]

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_ROOT = "base_model.model."
_ROUTER = "mlp.gate"  # no linear layer in transformers, so PEFT targets its weight
_SUFFIXES = (".lora_A.weight", ".lora_B.weight")
_EMBEDDING_SUFFIXES = (".lora_embedding_A", ".lora_embedding_B")
_NO_TARGETS = "dummy-target-modules"  # PEFT's own word; an empty list would mean its defaults
# Settings that we apply, that the tensors repeat, or that only training reads. With any other
# switched on, the adapter may be more than `scale * b @ a` on the unchanged model.
_PLAIN = {
    *("alpha_pattern", "lora_alpha", "use_rslora"),
    *("r", "rank_pattern", "target_modules", "exclude_modules", "ensure_weight_tying"),
    *("modules_to_save", "modules_to_tie", "target_modules_to_tie", "trainable_token_indices"),
    *("layers_pattern", "layers_to_transform", "fan_in_fan_out"),
    *("auto_mapping", "base_model_name_or_path", "peft_version", "revision", "task_type"),
    *("inference_mode", "lora_dropout", "runtime_config", "megatron_config", "megatron_core"),
    *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"),
    *("qalora_group_size", "velora_config", "merge_weights"),
}
_ALLOWED = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    # The other ways to start, such as PiSSA, also change the model under the adapter.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal", "mica", "nora"),
}


def _is_plain(key: str, value: object) -> bool:
    if key in _ALLOWED:
        return value in _ALLOWED[key]
    if key == "target_parameters" and isinstance(value, list):
        return all(f".{each}".endswith(".gate.weight") for each in value)
    # Trainers add notes, which PEFT skips. None of its variants is switched on by a string.
    is_note = isinstance(value, str) or key.startswith("unsloth_")
    return not value or is_note or key in _PLAIN


def read(model: Decoder, config_path: Path, weights_path: Path) -> dict[str, Factors]:
    """The factors by layer, of an adapter that has nothing else."""
    factors, retrained = read_with_matrices(model, config_path, weights_path)
    if retrained:
        raise UnsupportedError(f"{weights_path} retrains {min(retrained)}; use read_lora")
    return factors


def read_with_matrices(
    model: Decoder, config_path: Path, weights_path: Path
) -> tuple[dict[str, Factors], dict[str, Tensor]]:
    """The factors by layer, and the retrained matrices to which they apply."""
    config = read_json(config_path)
    for key, value in config.items():
        if not _is_plain(key, value):
            raise UnsupportedError(
                f"{config_path} sets {key[:60]} to {value!r:.60}; only plain LoRA and rsLoRA work"
            )
    with open_weights(weights_path) as file:
        # Copies: these tensors map the file, which Windows could then neither replace nor remove.
        keys = list(file.keys())
        tensors = {key.removeprefix(_ROOT): file.get_tensor(key).clone() for key in keys}
    names = LayerNames(model)
    retrained = take_matrices(model, names, config, tensors, weights_path)
    factors = take_trained_tokens(model, names, config, tensors, retrained, weights_path)
    tables = {key: tensors.pop(key) for key in list(tensors) if key.endswith(_EMBEDDING_SUFFIXES)}
    pairs = pair_up(weights_path, tensors, _SUFFIXES)
    for module, (a, b) in (pairs | pair_up(weights_path, tables, _EMBEDDING_SUFFIXES)).items():
        if (name := names.ours(module)) in factors:
            raise UnsupportedError(f"{weights_path} changes {name} in two ways at once")
        divisor = math.sqrt(len(a)) if config.get("use_rslora") else len(a)
        scale = _alpha(config_path, config, module) / divisor
        factors[name] = Factors(*names.reordered(module, a, b, to_gguf=True), scale)
    return factors, retrained


def write(
    model: Decoder,
    folder: Path,
    pairs: Pairs,
    alpha: float,
    prefix: str,
    retrained: Mapping[str, Tensor] | None = None,
) -> None:
    names, tensors, ranks, retrained = LayerNames(model), {}, {}, retrained or {}
    modules = {n: each if n == "output" else f"{prefix}.{each}" for n, each in names.theirs.items()}
    for name, (a, b) in pairs.items():
        if (module := modules.get(name)) is None:
            raise UnsupportedError(f"transformers has no linear layer that stands for {name}")
        ranks[module + ".weight" * module.endswith(_ROUTER)] = len(a)
        suffixes = _EMBEDDING_SUFFIXES if name.endswith("token_embd") else _SUFFIXES
        for suffix, factor in zip(suffixes, names.reordered(names.theirs[name], a, b), strict=True):
            tensors[_ROOT + module + suffix] = factor.contiguous()
    for name, matrix in retrained.items():
        if name not in VOCABULARY_LAYERS:
            raise UnsupportedError(f"only token_embd and output can be saved whole, not {name}")
        # A copy, since safetensors refuses tensors that share memory.
        tensors[f"{_ROOT}{modules[name]}.weight"] = matrix.contiguous().clone()
    rank = max(ranks.values(), default=1)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "rank_pattern": {module: each for module, each in ranks.items() if each != rank},
        "target_modules": [target for target in ranks if not target.endswith(".weight")],
    }
    if retrained:
        config["modules_to_save"] = [modules[name] for name in retrained]
        config["target_modules"] = config["target_modules"] if ranks else _NO_TARGETS
    if len(retrained) == 2 and torch.equal(*retrained.values()):
        config["ensure_weight_tying"] = True
    if routers := [target for target in ranks if target.endswith(".weight")]:
        config["target_parameters"] = routers
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # An earlier adapter there is replaced only once both new files are whole.
        with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as partial:
            safetensors.torch.save_file(tensors, Path(partial, WEIGHTS), {"format": "pt"})
            Path(partial, CONFIG).write_text(json.dumps(config, indent=2) + "\n")
            for name in (WEIGHTS, CONFIG):
                Path(partial, name).replace(folder / name)
    except (OSError, SafetensorError) as error:
        raise FileAccessError(f"cannot write an adapter to the folder {folder}: {error}") from error


def _alpha(path: Path, config: dict[str, Any], module: str) -> float:
    try:
        patterns = (config.get("alpha_pattern") or {}).items()
        names = (module, f"{module}.weight") if module.endswith(_ROUTER) else (module,)
        matching = (
            value for key, value in patterns for n in names if re.match(rf"(.*\.)?({key})$", n)
        )
        return float(next(matching, config.get("lora_alpha", 8)))  # 8 is PEFT's default
    except (AttributeError, OverflowError, TypeError, ValueError, re.error) as error:
        raise BrokenFileError(f"{path}: lora_alpha or alpha_pattern is invalid: {error}") from error
