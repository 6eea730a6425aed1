"""The arguments of a transformers call, checked and put in a decoder's terms."""

from typing import NamedTuple

import torch
from torch import Tensor
from transformers import Cache

from ailia_kernels.torch_internals import is_transformed
from ailia_py.errors import InvalidInputError, UnsupportedError
from ailia_py.models import Decoder
from ailia_py.models.mrope import batch_positions

from .cache import AiliaCache

__all__ = ["Call", "checked_call", "image_positions"]


class Call(NamedTuple):
    ids: Tensor  # [batch, tokens]; zeros where only embeddings were given
    embeddings: Tensor | None
    real: Tensor  # bool [batch, cached tokens + tokens], on the CPU: false at padding
    positions: Tensor | None  # None where they only count the real tokens
    sequences: Tensor | None  # where several are packed into a row


def checked_call(
    model: Decoder,
    ids: Tensor | None,
    embeddings: Tensor | None,
    mask: Tensor | None,
    positions: Tensor | None,
    cached: int,
) -> Call:
    """`cached` counts the columns that the cache holds already."""
    ids = _checked_ids(model, ids, embeddings)
    shape = len(ids), cached + ids.shape[1]
    if mask is None:
        real = torch.ones(shape, dtype=torch.bool)
    elif not isinstance(mask, Tensor) or mask.shape != shape:
        given = list(mask.shape) if isinstance(mask, Tensor) else f"a {type(mask).__name__}"
        raise InvalidInputError(
            f"attention_mask must be {list(shape)}, for {cached} cached tokens and "
            f"{ids.shape[1]} new ones, not {given}"
        )
    elif not torch.equal(real := mask.cpu().bool(), mask.cpu() == 1):
        raise InvalidInputError("attention_mask must hold only 1, and 0 at padding")
    if embeddings is not None:
        embeddings = embeddings.to(model.device, model.dtype)
    if positions is None:
        return Call(ids, embeddings, real, None, None)

    if positions.ndim == 3 and len(positions) == 3 and model.config.rope_sections:
        if positions.shape[1:] == ids.shape:
            return Call(ids, embeddings, real, positions.movedim(0, -1), None)
    elif positions.shape in (ids.shape, (1, ids.shape[1])):
        own, counted = positions.cpu().expand(ids.shape), real.cumsum(1)[:, cached:] - 1
        if ((own == counted) | ~real[:, cached:]).all():
            return Call(ids, embeddings, real, None, None)
        restarts = own.diff(dim=1, prepend=own[:, :1] - 1) <= 0
        is_packed = mask is None and bool(restarts.any())
        return Call(ids, embeddings, real, own, restarts.cumsum(1) if is_packed else None)
    raise InvalidInputError(f"position_ids must be {list(ids.shape)}, not {list(positions.shape)}")


def _checked_ids(model: Decoder, ids: Tensor | None, embeddings: Tensor | None) -> Tensor:
    if embeddings is not None:
        if embeddings.ndim != 3 or (ids is not None and ids.shape != embeddings.shape[:2]):
            raise InvalidInputError(
                "inputs_embeds must be [batch, tokens, width], with a row for each of any "
                f"input_ids, not {list(embeddings.shape)}"
            )
        if ids is None and hasattr(model, "per_layer_token_embd"):
            raise InvalidInputError(
                "this model looks up each token again in every layer, so pass input_ids beside "
                "inputs_embeds"
            )
        ids = embeddings.new_zeros(embeddings.shape[:2], dtype=torch.long) if ids is None else ids
    if ids is None:
        raise InvalidInputError("pass input_ids, inputs_embeds or both")
    if not isinstance(ids, Tensor):
        raise InvalidInputError(
            f"input_ids must be a tensor, not a {type(ids).__name__}; tokenize with "
            'return_tensors="pt", and pass the result as **inputs'
        )
    if ids.ndim != 2 or not ids.numel() or ids.is_floating_point():
        raise InvalidInputError(
            f"input_ids must be integers [batch, tokens], not {ids.dtype} {list(ids.shape)}"
        )
    lowest, highest = (0, 0) if is_transformed(ids) else map(int, ids.aminmax())  # vmap hides them
    if highest >= model.config.vocabulary or (lowest < 0 and embeddings is None):
        raise InvalidInputError(
            f"input_ids must be from 0 to {model.config.vocabulary - 1}, or negative where "
            f"inputs_embeds holds media, not {lowest if lowest < 0 else highest}"
        )
    return ids.to(model.device, torch.long)


def image_positions(call: Call, cache: Cache | None) -> Tensor | None:
    """With M-RoPE, the positions of a call that has an image or follows one, else its own."""
    earlier = cache.ids if isinstance(cache, AiliaCache) else None
    ids = call.ids if earlier is None else torch.cat([earlier, call.ids], 1)
    if (call.positions is not None and call.positions.ndim == 3) or not (ids < 0).any():
        return call.positions
    if call.positions is not None or not isinstance(cache, AiliaCache | None):
        raise UnsupportedError(
            "this model places an image's tokens by row and column; leave out position_ids and "
            "a cache of your own, or give position_ids [3, batch, tokens]"
        )
    return batch_positions(ids, call.real.to(ids.device))[:, -call.ids.shape[1] :]
