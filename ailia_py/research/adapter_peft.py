"""PEFT's adapter folder: settings in JSON, and factors under transformers' module names."""

import json
import math
import re
import tempfile
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from ailia_loaders.convert.checkpoint import open_weights, read_json
from ailia_loaders.convert.qwen35 import value_head_order
from ailia_py.errors import BrokenFileError, FileAccessError, UnsupportedError
from ailia_py.models import Decoder
from ailia_py.models.rotary import Rotary
from ailia_py.models.state import DeltaNetSizes

from .factor_pairs import Pairs, pair_up
from .frozen_copies import check_frozen_copy
from .lora import Factors, linear_layers

__all__ = ["CONFIG", "WEIGHTS", "read", "write"]

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_ROOT = "base_model.model."
# Before version 5, transformers had a linear layer in each expert, and its own names for Mixtral.
_OLD_EXPERT = re.compile(r"layers\.(\d+)\.mlp\.experts\.(\d+)\.(\w+)")
_OLD_ROLES = {"gate_proj": "gate", "up_proj": "up", "down_proj": "down"}
_OLD_ROLES |= {"w1": "gate", "w3": "up", "w2": "down"}
_ROUTER = "mlp.gate"  # no linear layer in transformers, so PEFT targets its weight
_SUFFIXES = (".lora_A.weight", ".lora_B.weight")
# Where text-only and multimodal models keep their decoder, before and since transformers 4.52.
_DECODER = re.compile(r"\A(model\.|language_model\.|text_model\.)*")
_IN_BLOCK = {
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
}
_BY_ARCHITECTURE = {
    "gemma3n": {
        "altup_correct_coef": "altup.correction_coefs",
        "altup_predict_coef": "altup.prediction_coefs",
        "altup_router": "altup.modality_router",
        "laurel_l": "laurel.linear_left",
        "laurel_r": "laurel.linear_right",
    },
    "gemma4": {"ffn_gate_inp": "router.proj"},
    "lfm2": {
        "attn_output": "self_attn.out_proj",
        "ffn_gate": "feed_forward.w1",
        "ffn_up": "feed_forward.w3",
        "ffn_down": "feed_forward.w2",
        "shortconv.in_proj": "conv.in_proj",
        "shortconv.out_proj": "conv.out_proj",
    },
    "phi3": {"ffn_up": "mlp.gate_up_proj"},
}
_DELTA_NET = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_out": "linear_attn.out_proj",
}
_OUTSIDE_BLOCKS = {"output": "lm_head", "per_layer_model_proj": "per_layer_model_projection"}
_LISTS = {"altup_proj": "altup_projections", "altup_unembd_proj": "altup_unembed_projections"}
_FROZEN_COPY = ".base_layer.weight"  # PEFT stores one beside an adapted head, and loads it again
# Settings that we apply, that the tensors repeat, or that only training reads. With any other
# switched on, the adapter may be more than `scale * b @ a` on the unchanged model.
_PLAIN = {
    *("alpha_pattern", "lora_alpha", "use_rslora"),
    *("r", "rank_pattern", "target_modules", "exclude_modules", "ensure_weight_tying"),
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
    config = read_json(config_path)
    for key, value in config.items():
        if not _is_plain(key, value):
            raise UnsupportedError(
                f"{config_path} sets {key[:60]} to {value!r:.60}; only plain LoRA and rsLoRA work"
            )
    with open_weights(weights_path) as file:
        tensors = {name: file.get_tensor(name) for name in list(file.keys())}
    copies = {name: tensors.pop(name) for name in list(tensors) if name.endswith(_FROZEN_COPY)}
    pairs = pair_up(weights_path, tensors, _SUFFIXES)
    ours = {theirs: name for name, theirs in _transformers_names(model).items()}

    def our_name(key: str) -> str:
        module = key.removeprefix(_ROOT)
        inner = _DECODER.sub("", module).replace(".block_sparse_moe.", ".mlp.")
        if (old := _OLD_EXPERT.fullmatch(inner)) and old[3] in _OLD_ROLES:
            return f"blk.{old[1]}.experts.{old[2]}.ffn_{_OLD_ROLES[old[3]]}"
        return ours.get(inner, module)

    for key, weight in copies.items():
        name = our_name(key.removesuffix(_FROZEN_COPY))
        for dimension in range(2) if weight.ndim == 2 else ():
            weight = _reorder_value_heads(model, name, weight, dimension, to_gguf=True)
        weight = _reorder(model, name, weight, to_gguf=True) if weight.ndim == 2 else weight
        check_frozen_copy(model, name, weight, f"{weights_path}: {key}")
    factors = {}
    for key, (a, b) in pairs.items():
        module, name = key.removeprefix(_ROOT), our_name(key)
        divisor = math.sqrt(len(a)) if config.get("use_rslora") else len(a)
        scale = _alpha(config_path, config, module) / divisor
        factors[name] = Factors(*_reordered(model, name, a, b, to_gguf=True), scale)
    return factors


def write(model: Decoder, folder: Path, pairs: Pairs, alpha: float, prefix: str) -> None:
    theirs, tensors, ranks = _transformers_names(model), {}, {}
    for name, (a, b) in pairs.items():
        if name not in theirs:
            raise UnsupportedError(f"transformers has no linear layer that stands for {name}")
        module = theirs[name] if name == "output" else f"{prefix}.{theirs[name]}"
        ranks[module + ".weight" * module.endswith(_ROUTER)] = len(a)
        for suffix, factor in zip(_SUFFIXES, _reordered(model, name, a, b), strict=True):
            tensors[_ROOT + module + suffix] = factor.contiguous()
    rank = max(ranks.values())
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "rank_pattern": {module: each for module, each in ranks.items() if each != rank},
        "target_modules": [target for target in ranks if not target.endswith(".weight")],
    }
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


def _transformers_names(model: Decoder) -> dict[str, str]:
    """For each linear layer, its name within transformers' decoder."""
    layers, names = linear_layers(model), dict(_OUTSIDE_BLOCKS)
    roles = _IN_BLOCK | _BY_ARCHITECTURE.get(model.config.architecture, {})
    roles |= _DELTA_NET if _delta_net(model) else {}
    for i in range(len(model.blk)):
        names |= {f"blk.{i}.{role}": f"layers.{i}.{theirs}" for role, theirs in roles.items()}
    for ours, theirs in _LISTS.items():
        names |= {f"{ours}.{i}": f"{theirs}.{i}" for i in range(len(getattr(model, ours, ())))}
    return {name: theirs for name, theirs in names.items() if name in layers}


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


def _reordered(
    model: Decoder, name: str, a: Tensor, b: Tensor, to_gguf: bool = False
) -> tuple[Tensor, Tensor]:
    """A layer's factors, with its inputs and outputs in the other format's order."""
    b = _reorder_value_heads(model, name, _reorder(model, name, b, to_gguf), 0, to_gguf)
    return _reorder_value_heads(model, name, a, 1, to_gguf), b


def _delta_net(model: Decoder) -> DeltaNetSizes | None:
    return next((layer.delta_net for layer in model.config.layers if layer.delta_net), None)


def _reorder_value_heads(
    model: Decoder, name: str, matrix: Tensor, dimension: int, to_gguf: bool
) -> Tensor:
    sizes = _delta_net(model)
    found = value_head_order(name.rpartition(".")[2], *sizes) if sizes else None
    if found is None or (found[0], len(found[1])) != (dimension, matrix.shape[dimension]):
        return matrix
    return matrix.index_select(dimension, found[1] if to_gguf else found[1].argsort())


def _reorder(model: Decoder, name: str, b: Tensor, to_gguf: bool = False) -> Tensor:
    """transformers turns row i of a head with row i + half; GGUF's llama, 2i with 2i + 1."""
    found = re.fullmatch(r"blk\.\d+\.attn_[qk]", name)
    if not (found and any(isinstance(m, Rotary) and m.interleaved for m in model.children())):
        return b
    half = model.config.layers[0].head_size // 2  # `blk` may be longer; all have one rotary
    if len(b) % (2 * half):
        return b  # another model's, which the caller reports
    return b.unflatten(0, (-1, 2, half) if to_gguf else (-1, half, 2)).transpose(1, 2).flatten(0, 2)
