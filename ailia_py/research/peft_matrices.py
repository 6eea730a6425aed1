"""What a PEFT folder holds beside factors: retrained matrices, frozen copies and single tokens."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ailia_py.errors import BrokenFileError, UnsupportedError
from ailia_py.models import Decoder
from ailia_py.models.adapted import VOCABULARY_LAYERS, Factors, matrix_shape

from .frozen_copies import changed_rows, stored_rows
from .lora import adaptable_layers
from .peft_names import LayerNames

__all__ = ["take_matrices", "take_trained_tokens"]

# The module, and which of its wrapper's matrices this is.
_MATRIX = re.compile(
    r"(.+?)(?:\.token_adapter)?(?:\.(base_layer|original_module|modules_to_save)(?:\.default)?)?"
    r"\.weight"
)
_TRAINED_TOKENS = ".token_adapter.trainable_tokens_delta"
_ROWS_COMPARED = 256  # to tell whether a head is the table again


def take_matrices(
    model: Decoder,
    names: LayerNames,
    config: Mapping[str, Any],
    tensors: dict[str, Tensor],
    path: Path,
) -> dict[str, Tensor]:
    """Remove the whole matrices from `tensors`, and return those that replace the model's.

    One of `modules_to_save` belongs to its layer alone. Any other PEFT writes into the model's own
    weight, so it reaches both of two tied layers. Mostly it is that weight unchanged, and dropped.
    """
    layers, saved = adaptable_layers(model), config.get("modules_to_save") or []
    if not (isinstance(saved, list) and all(isinstance(each, str) for each in saved)):
        raise BrokenFileError(f"{path.parent}: modules_to_save is not a list of names")
    own, shared = dict[str, Tensor](), dict[str, Tensor]()
    for key in list(tensors):
        if not (found := _MATRIX.fullmatch(key)):
            continue
        module, wrapper = found.groups()
        name, where = names.ours(module), f"{path}: {key}"
        is_copy = wrapper in ("base_layer", "original_module")
        if not (is_copy or name in VOCABULARY_LAYERS):
            continue  # a factor, or something for the caller to refuse
        matrix = tensors.pop(key)
        if matrix.dtype == torch.uint8:  # packed bytes, which no optimizer changes
            continue
        _check_matrix(model, name, layers.get(name), matrix, where)
        if wrapper == "modules_to_save" or (not is_copy and module.endswith(tuple(saved))):
            own[name] = matrix
        elif rows := changed_rows(model, name, layers[name], names.in_gguf_order(module, matrix)):
            if name not in VOCABULARY_LAYERS:
                raise UnsupportedError(
                    f"{where} differs from {name} of {model.path.name} in {rows:,} rows, so it was "
                    "retrained or is another model's; merge the adapter with PEFT, and convert that"
                )
            shared[name] = matrix
    if (own or shared) and _were_tied(model):
        if config.get("ensure_weight_tying") and "token_embd" in own:
            own.setdefault("output", own["token_embd"])
        if shared:
            shared = dict.fromkeys(VOCABULARY_LAYERS, next(iter(shared.values()))) | shared
    matrices = shared | own
    if len(matrices) == 2 and torch.equal(*matrices.values()):  # then it is held once
        matrices["output"] = matrices["token_embd"]
    return matrices


def take_trained_tokens(
    model: Decoder,
    names: LayerNames,
    config: Mapping[str, Any],
    tensors: dict[str, Tensor],
    retrained: Mapping[str, Tensor],
    path: Path,
) -> dict[str, Factors]:
    """Remove the rows of `trainable_token_indices` from `tensors`, and return them as factors."""
    layers, trained = adaptable_layers(model), dict[str, tuple[Tensor, Tensor]]()
    for key in [key for key in tensors if key.endswith(_TRAINED_TOKENS)]:
        module, rows = key.removesuffix(_TRAINED_TOKENS), tensors.pop(key).float()
        if (name := names.ours(module)) not in VOCABULARY_LAYERS:
            raise UnsupportedError(f"{path}: {key} is neither the embedding's nor the head's")
        ids = config.get("trainable_token_indices")
        if isinstance(ids, dict):
            ids = next((each for target, each in ids.items() if module.endswith(target)), None)
        tokens, width = matrix_shape(layers[name])
        if not (isinstance(ids, list) and all(type(i) is int and 0 <= i < tokens for i in ids)):
            raise UnsupportedError(
                f"{path.parent}: trainable_token_indices is {ids!r:.60}, not a list of "
                f"tokens among the {tokens:,} of {model.path.name}"
            )
        if not ids or rows.shape != (len(set(ids)), width) or len(ids) != len(rows):
            raise BrokenFileError(f"{path}: {key} does not have a row for each of its tokens")
        trained[name] = torch.tensor(ids), rows
    if "token_embd" in trained and _were_tied(model):
        trained.setdefault("output", trained["token_embd"])
    factors = {}
    for name, (ids, rows) in trained.items():
        before = retrained[name][ids] if name in retrained else stored_rows(layers[name], ids)
        change, places = rows - before, F.one_hot(ids, model.config.vocabulary).float()
        factors[name] = (
            Factors(change, places.T, 1) if name == "output" else Factors(places, change.T, 1)
        )
    return factors


def _check_matrix(
    model: Decoder, name: str, layer: torch.nn.Module | None, matrix: Tensor, where: str
) -> None:
    shape = None if layer is None else matrix_shape(layer)
    if shape and name in VOCABULARY_LAYERS and matrix.ndim == 2 and len(matrix) != shape[0]:
        raise UnsupportedError(
            f"{where} has {len(matrix):,} tokens, and {model.path.name} has {shape[0]:,}; an "
            "adapter cannot change the vocabulary, so merge it with PEFT, and convert that"
        )
    if matrix.shape != shape or not matrix.is_floating_point():
        raise UnsupportedError(f"{where} fits no linear layer or embedding of {model.path.name}")
    if not matrix.isfinite().all():
        raise BrokenFileError(f"{where} holds NaN or infinity")


def _were_tied(model: Decoder) -> bool:
    """In the checkpoint, that is. Some converters write the table a second time, as the head."""
    layers = adaptable_layers(model)
    ids = torch.arange(min(_ROWS_COMPARED, model.config.vocabulary))
    head = stored_rows(layers["output"], ids)
    gap = (head - stored_rows(layers["token_embd"], ids)).norm()
    return bool(gap < 0.5 * head.norm())  # 2 bits round by 0.3; untied matrices differ by 1 or more
