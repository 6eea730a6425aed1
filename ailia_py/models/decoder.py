"""What all decoders share: the embedding, the head, and the meaning of a call."""

import torch
from torch import Tensor, nn

from ailia_loaders.tokenizer import Tokenizer
from ailia_py.errors import BrokenFileError, InvalidInputError

from . import blocks
from .config import Config, Hyperparameters
from .state import KeysAndValues, LayerState
from .step import Run, Step
from .survey import survey
from .weights import Weights

__all__ = ["Decoder"]


class Decoder(nn.Module):
    """A language model. Its attributes carry the names of the GGUF's tensors."""

    blk: nn.ModuleList
    embedding_scale = 1.0
    output_norm_tensor = "output_norm"  # what the file calls the last norm
    replayable = True  # false where a step reads values on the host, which no capture repeats

    def __init__(self, keys: Hyperparameters, weights: Weights) -> None:
        super().__init__()
        self.config = config = self.read_config(keys)
        self.path, self.weight_mode = weights.file.path, weights.mode
        self.tokenizer = Tokenizer(weights.file.metadata)
        if len(self.tokenizer) != config.vocabulary:
            raise BrokenFileError(
                f"{self.path.name} has {len(self.tokenizer)} tokens, "
                f"but embeddings for {config.vocabulary}"
            )
        table = (config.vocabulary, config.width)
        self.token_embd = weights.embedding("token_embd", table)
        self.build(keys, weights)
        self.output_norm = weights.rms_norm(self.output_norm_tensor, config.eps, config.width)
        tied = "output.weight" not in weights
        self.output = (
            weights.tied_linear(self.token_embd) if tied else weights.linear("output", table)
        )

    @staticmethod
    def read_config(keys: Hyperparameters) -> Config:
        """The sizes, from the header alone."""
        raise NotImplementedError

    def build(self, keys: Hyperparameters, weights: Weights) -> None:
        """Load `blk` and whatever else stands between the embedding and the last norm."""
        raise NotImplementedError

    def transform(self, run: Run, ids: Tensor, x: Tensor) -> Tensor:
        """The residual stream after the last block."""
        raise NotImplementedError

    @property
    def device(self) -> torch.device:
        return next(self.output_norm.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        """The type of activations."""
        return next(self.output_norm.parameters()).dtype

    def layer_states(self) -> dict[int, LayerState]:
        """What each block keeps for a sequence, by its index in `blk`. Some keep nothing."""
        return self.config.layer_states()

    def embed(self, ids: Tensor, media: Tensor | None = None) -> Tensor:
        """The first block's input. The rows of `media` go, in order, where `ids` is -1."""
        x = self.token_embd(ids if media is None else ids.clamp(min=0)).to(self.dtype)
        x = x if self.embedding_scale == 1 else x * self.embedding_scale
        return x if media is None else x.masked_scatter((ids < 0).unsqueeze(-1), media.to(x))

    def forward(
        self,
        ids: Tensor,
        step: Step | None = None,
        *,
        embeddings: Tensor | None = None,
        attention_mask: Tensor | None = None,
    ) -> Tensor:
        """Float32 logits [batch, tokens, vocabulary] of ids [batch, tokens].

        With a `step`, the batch is 1, the cache is extended, and only the wanted rows come back.
        Without one the pass is differentiable, and `attention_mask` is 0 at padding.
        `embeddings` replace `embed(ids)`; ids are then -1 at media.
        """
        if ids.ndim != 2 or not ids.numel() or (step is not None and len(ids) != 1):
            batch = "batch" if step is None else "1"
            raise InvalidInputError(f"ids must be [{batch}, tokens], not {list(ids.shape)}")
        ids = ids.to(self.device)
        x = self.embed(ids) if embeddings is None else embeddings
        run = self._start(x, step, attention_mask)
        if embeddings is not None and self.config.image_opener:
            run.find_images(ids, self.tokenizer.token_id(self.config.image_opener))
        [x] = run.drop_unwanted(self.transform(run, ids, x))
        if not x.numel():
            return x.new_empty(1, 0, self.config.vocabulary, dtype=torch.float32)
        x = self.output_norm(x)
        logits = blocks.logits(run, x, self.output, self.config.logit_cap)
        if run.wanted is not None:
            x, logits = x[:, run.wanted], logits[:, run.wanted]
        if step is not None:
            step.hidden = x[0]
        return logits

    def _start(self, x: Tensor, step: Step | None, attention_mask: Tensor | None) -> Run:
        found = survey(self)
        fused = found.fusable and not (x.requires_grad and torch.is_grad_enabled())
        if step is not None:
            self._check_step(step, x)
            positions = (step.places.positions if step.positions is None else step.positions)[None]
            return Run(fused, positions, step, wanted=step.wanted, droppable=not found.hooked)
        if attention_mask is None:
            return Run(fused, torch.arange(x.shape[1], device=x.device)[None])
        if attention_mask.shape != x.shape[:2]:
            raise InvalidInputError(f"attention_mask must be {list(x.shape[:2])}, as the ids are")
        real = attention_mask.to(x.device, torch.bool)
        return Run(fused, (real.cumsum(1) - 1).clamp(min=0), padding=~real)

    def _check_step(self, step: Step, x: Tensor) -> None:
        """Kernels write wherever a step points them."""
        if x.shape[:2] != (1, count := len(step.places.positions)):
            raise InvalidInputError(f"the step is for [1, {count}] tokens, not {list(x.shape[:2])}")
        for index, state in self.layer_states().items():
            if isinstance(state, KeysAndValues):
                fits = index in step.cache and step.cache[index].keys.shape[1::2] == state[:2]
            elif step.recurrent is None:
                raise InvalidInputError(
                    "this model has recurrent layers, so a step needs `recurrent`; "
                    "KVCache.step makes one that has it"
                )
            else:
                states = step.recurrent.states
                fits = index in states and states[index].shape[1:] == state.shape
            if not fits:
                raise InvalidInputError("the step's cache was made for another model")
