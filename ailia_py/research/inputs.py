"""What a decoder is given for a prompt, as tensors that gradients can reach."""

from collections.abc import Collection, Mapping, Sequence, Set
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias, TypeGuard

import numpy as np
import torch
from torch import Tensor

from ailia_py.chat import Message, PlacedMedia, Prompt, messages_from_json, parse_tools
from ailia_py.engine import Engine
from ailia_py.errors import InvalidInputError
from ailia_py.models import Decoder
from ailia_py.projectors import Projector

__all__ = ["Inputs", "MediaSpan", "PromptSource", "build_prompt", "ids_of", "prepare_inputs"]

# Text or ids to continue, or messages: `Message`s, or dictionaries in ailia's or OpenAI's form.
PromptSource: TypeAlias = str | Tensor | Sequence[Any]


class MediaSpan(NamedTuple):
    kind: str  # "image" or "audio"
    positions: list[int]  # of its embeddings in the prompt; markers may stand between tiles
    pieces: list[Tensor]  # what its encoder took: each tile's pixels, or each piece of waveform


class Inputs(NamedTuple):
    """For `model(inputs.ids, embeddings=inputs.embeddings)`."""

    ids: Tensor  # [1, tokens], negative at media
    embeddings: Tensor  # [1, tokens, width]
    media: list[MediaSpan]


def prepare_inputs(
    model: Decoder,
    prompt: PromptSource,
    projector: Projector | None = None,
    *,
    tools: Sequence[Any] = (),
    thinking: bool = False,
    requires_grad: bool = False,
) -> Inputs:
    """What `generate` would feed `model`.

    `prompt` is a list of messages, a text or token ids. `projector` encodes the messages' media;
    `tools` and `thinking` go to the chat template.
    With `requires_grad`, a backward pass fills `.grad` of the embeddings and of each media piece.
    """
    built = build_prompt(Engine(model, projector), prompt, tools, thinking)
    ids = torch.tensor([built.ids], device=model.device)
    encoded = [_encode(projector, each, requires_grad) for each in built.media] if projector else []
    embeddings = model.embed(ids, torch.cat([rows for rows, _ in encoded]) if encoded else None)
    if requires_grad:
        embeddings.requires_grad_().retain_grad()
    return Inputs(ids, embeddings, [span for _, span in encoded])


def ids_of(source: object) -> list[int] | None:
    """One sequence's tokens, from a list, an array or a tensor. None if it is something else."""
    if isinstance(source, np.ndarray) and source.dtype.kind in "iuf" and source.size:
        source = torch.tensor(source.tolist())
    if isinstance(source, Tensor):
        row = source.squeeze(0) if source.ndim == 2 else source
        if row.ndim != 1 or row.is_floating_point():
            raise InvalidInputError(
                f"ids must be integers shaped [tokens] or [1, tokens], not {source.dtype} "
                f"{list(source.shape)}; a batch is a list of those, without padding"
            )
        source = row.tolist()
    if not _is_list(source):
        return None
    ids = [x.item() if isinstance(x, Tensor) and not x.ndim else x for x in source]  # from argmax()
    return list(map(int, ids)) if all(isinstance(each, Integral) for each in ids) else None


def _is_list(source: object) -> TypeGuard[Collection[Any]]:
    """Bytes would pass for ids, and a set has no order."""
    return isinstance(source, Collection) and not isinstance(
        source, Mapping | Set | bytes | bytearray
    )


def build_prompt(
    engine: Engine, source: PromptSource, tools: Sequence[Any], thinking: bool
) -> Prompt:
    if (raw := source if isinstance(source, str) else ids_of(source)) is not None:
        if tools or thinking:
            raise InvalidInputError("tools and thinking need messages, not a text or ids")
        return engine.chat.raw_prompt(raw, add_bos=isinstance(raw, str))
    if not _is_list(source):
        raise InvalidInputError(
            f"a prompt is a text, ids or a list of messages, not a {type(source).__name__}"
        )
    messages: list[Any] = list(source)
    if not all(isinstance(each, Message) for each in messages):
        # An earlier reply's message may stand among dictionaries.
        entries = [m.to_json() if isinstance(m, Message) and not m.media else m for m in messages]
        messages = messages_from_json(entries, openai=True)
    return engine.prompt(messages, parse_tools(tools) if tools else (), thinking)


def _encode(projector: Projector, placed: PlacedMedia, tracked: bool) -> tuple[Tensor, MediaSpan]:
    span = MediaSpan(placed.media.kind, placed.positions, [])
    tower = projector.vision if span.kind == "image" else projector.audio

    def keep(_: object, arguments: tuple[Tensor]) -> Tensor:
        span.pieces.append(arguments[0].detach().requires_grad_(tracked))
        return span.pieces[-1]

    with tower.register_forward_pre_hook(keep, prepend=True):
        return projector.encode(placed.media), span
