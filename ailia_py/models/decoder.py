"""What all decoders share: the embedding, the head, and the meaning of a call."""

import math
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from gguf import TokenType
from torch import Tensor

from ailia_loaders.tokenizer import Tokenizer
from ailia_py.errors import BrokenFileError, InvalidInputError, UnsupportedError

from . import blocks
from .batch import Batch
from .chosen_adapters import ChosenAdapters
from .config import Config, Hyperparameters
from .devices import moved
from .layers import KernelModule, PackedEmbedding, PackedLinear, refuse_tracing
from .layout import Layout
from .mrope import batch_positions
from .renamed import keeps_old_keywords
from .stack import BlockStack
from .state import KeysAndValues, LayerState, RecurrentState
from .step import ForwardContext, Step
from .survey import walk
from .weights import Weights

__all__ = ["Decoder"]

_TOKEN_LISTS = ("tokenizer.ggml.tokens", "tokenizer.ggml.token_type", "tokenizer.ggml.scores")


def _without_rowless_markers(metadata: Mapping[str, Any], rows: int) -> Mapping[str, Any]:
    """Ollama lists Gemma 3's image placeholder after the last token that has an embedding.

    Text never needs such markers. Ordinary tokens stay, for the caller to refuse.
    """
    lists = {key: metadata[key] for key in _TOKEN_LISTS if isinstance(metadata.get(key), list)}
    tokens, types = (lists.get(key, [])[rows:] for key in _TOKEN_LISTS[:2])
    typed = len(types) == len(tokens) and TokenType.NORMAL not in types
    if not (typed or all(str(token).startswith("<") for token in tokens)):
        return metadata
    return {**metadata, **{key: each[:rows] for key, each in lists.items() if len(each) > rows}}


def _place_images(context: ForwardContext, ids: Tensor, has_media: bool) -> None:
    """Set the M-RoPE positions of a pass that has an image or follows one, unless its step has."""
    step, padding = context.step, context.padding
    if step is not None and step.positions is not None:
        return
    if step is not None and step.sequence is not None:
        sequence, start = step.sequence
        sequence.write(start, ids[0].tolist() if has_media else ())
        if sequence.has_images:
            context.positions = ids.new_tensor(sequence.read(start, ids.shape[1])).T[None]
    elif has_media and (ids < 0).any():
        if step is not None:
            raise InvalidInputError("a step that has an image needs `positions`, [tokens, 3]")
        real = torch.ones_like(ids, dtype=torch.bool) if padding is None else ~padding
        context.positions = batch_positions(ids, real)


@keeps_old_keywords
class Decoder(BlockStack):
    """A language model. Its attributes carry the names of the GGUF's tensors."""

    embedding_scale = 1.0
    logit_scale = 1.0
    output_norm_tensor = "output_norm"  # what the file calls the last norm
    replayable = True  # false where a step reads values on the host, which no capture repeats
    _told_of_rounding = False

    def __init__(self, hparams: Hyperparameters, weights: Weights) -> None:
        super().__init__()
        self.config = config = self.read_config(hparams)
        self.path, self.weight_mode = weights.file.path, weights.mode
        self.file_sampling = {  # what its authors suggest, by llama.cpp's names
            key.removeprefix("general.sampling."): value
            for key, value in weights.file.metadata.items()
            if key.startswith("general.sampling.")
        }
        self.tokenizer = Tokenizer(
            _without_rowless_markers(weights.file.metadata, config.vocabulary)
        )
        if len(self.tokenizer) != config.vocabulary:
            raise BrokenFileError(
                f"{self.path.name} has {len(self.tokenizer)} tokens, "
                f"but embeddings for {config.vocabulary}"
            )
        table = (config.vocabulary, config.width)
        self.token_embd = weights.embedding("token_embd", table)
        self.build(hparams, weights)
        self.output_norm = weights.rms_norm(self.output_norm_tensor, config.eps, config.width)
        tied = "output.weight" not in weights
        self.output = (
            weights.tied_linear(self.token_embd) if tied else weights.linear("output", table)
        )
        hparams.check_all_used()
        if weights.exact:
            self._exact = True
            for module in walk(self):
                if isinstance(module, KernelModule):
                    module.exact = True

    @staticmethod
    def read_config(hparams: Hyperparameters) -> Config:
        """The sizes, from the header alone."""
        raise NotImplementedError

    def build(self, hparams: Hyperparameters, weights: Weights) -> None:
        """Load `blk` and whatever else stands between the embedding and the last norm.

        A key or a tensor that is neither read nor ignored by then makes the file unsupported.
        """
        raise NotImplementedError

    def transform(self, context: ForwardContext, ids: Tensor, x: Tensor) -> Tensor:
        """The residual stream after the last block, from `x`, the embeddings of `ids`."""
        raise NotImplementedError

    @property
    def device(self) -> torch.device:
        return next(self.output_norm.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        """The type of activations."""
        return next(self.output_norm.parameters()).dtype

    def num_parameters(self) -> int:
        """How many numbers its weights stand for. `numel()` of a packed one counts bytes."""
        counts = {id(each): each.numel() for each in self.parameters()}
        packed = (m for m in self.modules() if isinstance(m, PackedLinear | PackedEmbedding))
        sizes = {id(each.stored): math.prod(each.shape) for each in packed}
        return sum((counts | sizes).values())

    def layer_states(self) -> dict[int, LayerState]:
        """What each block keeps for a sequence, by its index in `blk`. Some keep nothing."""
        return self._states_of(self.layout())

    def embed(
        self, ids: Tensor, media: Tensor | None = None, adapters: ChosenAdapters | None = None
    ) -> Tensor:
        """The first block's input. The rows of `media` go, in order, where `ids` is negative.

        `adapters` are those of a step whose tokens choose their own.
        """
        table = self.token_embd if adapters is None else partial(adapters.look_up, self.token_embd)
        x = table(ids if media is None else ids.clamp(min=0)).to(self.dtype)
        x = x if self.embedding_scale == 1 else x * self.embedding_scale
        return x if media is None else x.masked_scatter((ids < 0).unsqueeze(-1), media.to(x))

    def embed_step(self, ids: Tensor, step: Step | None, media: Tensor | None = None) -> Tensor:
        """`embed`, with the adapters of `step`. A subclass's need not take any."""
        if step is not None and step.adapters is not None:
            return self.embed(ids, media, step.adapters)
        return self.embed(ids) if media is None else self.embed(ids, media)

    def forward(
        self,
        ids: Tensor,
        step: Step | None = None,
        *,
        embeddings: Tensor | None = None,
        attention_mask: Tensor | None = None,
        batch: Batch | None = None,
    ) -> Tensor:
        """Float32 logits [batch, tokens, vocabulary] of ids [batch, tokens].

        With a `step`, the batch is 1, the cache is extended, and only the wanted rows come back.
        Without one the pass is differentiable, and `attention_mask` is 0 at padding.
        `embeddings` replace `embed(ids)`; ids are then negative at media.
        `batch`, in place of a step, gives positions, packed sequences or earlier tokens.
        """
        if ids.ndim != 2 or not ids.numel() or (step is not None and len(ids) != 1):
            rows = "batch" if step is None else "1"
            raise InvalidInputError(f"ids must be [{rows}, tokens], not {list(ids.shape)}")
        if step is not None and batch is not None:
            raise InvalidInputError("a call takes a step or a batch, not both")
        batch = batch or Batch()
        if (
            torch.compiler.is_dynamo_compiling()
            and self.weight_mode == "packed"
            and not self._exact
        ):
            refuse_tracing()
        ids = ids.to(self.device)
        x = self.embed_step(ids, step) if embeddings is None else embeddings
        context = self._start(x, step, attention_mask, batch)
        if not (context.may_fuse or context.exact or self._told_of_rounding):
            self._tell_of_rounding()
        if embeddings is not None and self.config.image_opener:
            context.find_images(ids, self.tokenizer.token_id(self.config.image_opener))
        if self.config.rope_sections and batch.positions is None:
            _place_images(context, ids, embeddings is not None)
        [x] = context.drop_unwanted(self.transform(context, ids, x))
        if x.numel():
            x = batch.hidden = self.output_norm(x)
            x = x if batch.wanted is None else x[:, batch.wanted]
        if not x.numel():
            return ids.new_empty(len(ids), 0, self.config.vocabulary, dtype=torch.float32)
        with context.computing(self.output, x):
            logits = blocks.logits(context, x, self.output, self.config.logit_cap)
        logits = logits if self.logit_scale == 1 else logits * self.logit_scale
        if context.wanted is not None:
            x, logits = x[:, context.wanted], logits[:, context.wanted]
        if step is not None:
            step.hidden = x[0]
        return logits

    def check_step(self, step: Step, x: Tensor, layout: Layout) -> None:
        """Refuse a step that does not suit `x` and blocks of this layout: kernels trust it."""
        if x.shape[:2] != (1, count := len(step.places.positions)):
            raise InvalidInputError(f"the step is for [1, {count}] tokens, not {list(x.shape[:2])}")
        positions = step.rotary_positions
        if self.config.rope_sections and positions.shape[1:] == (3,):
            positions = positions[:, 0]
        columns = *step.places, positions, *(step.recurrent or ())[1:]
        if any(column.shape != (count,) for column in columns):
            raise InvalidInputError(f"a step's places, positions and rows must all be [{count}]")
        needed = self._states_of(layout)
        shapes = {i: s[:2] if isinstance(s, KeysAndValues) else s for i, s in needed.items()}
        given: dict[int, object] = {i: c.shape[1::2] for i, c in step.cache.items()}
        if step.recurrent is not None:
            given |= {
                i: RecurrentState(rows.shape[1:]) for i, rows in step.recurrent.states.items()
            }
        elif any(isinstance(state, RecurrentState) for state in needed.values()):
            raise InvalidInputError(
                "this model has recurrent layers, so a step needs `recurrent`; "
                "KVCache.step makes one that has it"
            )
        if given != shapes or step.layout not in (None, layout):
            raise InvalidInputError(
                "the step's cache was made for another model, or before its blocks were changed"
            )

    def _tell_of_rounding(self) -> None:
        self._told_of_rounding = True
        if self.weight_mode == "packed":
            warnings.warn(
                "a hook or a gradient is used on a model that rounds its activations, where even "
                "a hook that does nothing moves the logits; load it with exact=True",
                RuntimeWarning,
                stacklevel=2,
            )

    def _states_of(self, layout: Layout) -> dict[int, LayerState]:
        # A subclass's blocks need not hold a `layer`. They are then taken to be the file's.
        return self.config.layer_states(self.assign_caches(layout) if any(layout) else None)

    def _start(
        self, x: Tensor, step: Step | None, attention_mask: Tensor | None, batch: Batch
    ) -> ForwardContext:
        if step is not None:
            context = self.new_context(x, step.rotary_positions[None], step)
            self.check_step(step, x, context.layout)
            return context
        first = 0 if batch.past is None else batch.past.columns
        shape = len(x), first + x.shape[1]
        if attention_mask is None:
            real, positions = None, torch.arange(first, shape[1], device=x.device)[None]
        elif attention_mask.shape != shape:
            covered = "the cached tokens and the ids are" if first else "the ids are"
            raise InvalidInputError(f"attention_mask must be {list(shape)}, as {covered}")
        else:
            real = attention_mask.to(x.device, torch.bool)
            positions = (real.cumsum(1)[:, first:] - 1).clamp(min=0)
        positions = positions if batch.positions is None else batch.positions.to(x.device)
        context = self.new_context(x, positions, None)
        context.past, context.sequences = batch.past, moved(batch.sequences, x.device)
        if batch.past is not None and batch.past.requires_grad and torch.is_grad_enabled():
            context.fused = context.may_fuse = False
        if real is not None:
            context.past_padding, context.padding = ~real[:, :first], ~real[:, first:]
        if batch.sequences is not None and (
            batch.past is not None or any(each and each.conv_taps for each in context.layout)
        ):
            raise UnsupportedError(
                "sequences cannot be packed into one row with a cache, nor in a model with "
                "recurrent layers; pad them instead"
            )
        return context
