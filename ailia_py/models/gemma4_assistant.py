"""Gemma 4's MTP assistant: a small model that drafts tokens from the target's own cache."""

import torch
from torch import Tensor, nn

from ailia_loaders.gguf.file import GGUFFile
from ailia_py.errors import InvalidInputError, UnsupportedError

from .blocks import logits, project
from .config import Hyperparameters
from .decoder import Decoder
from .gemma4 import Gemma4Block, read_layers, read_rotaries
from .step import Run, Step
from .survey import survey
from .weights import Weights

__all__ = ["Gemma4Assistant"]

_ARCHITECTURE = "gemma4-assistant"


class Gemma4Assistant(nn.Module):
    """Raises `InvalidInputError` unless the file is an assistant that fits the target."""

    def __init__(self, file: GGUFFile, target: Decoder) -> None:
        super().__init__()
        keys = _checked_keys(file, target)
        caches = {bool(layer.scoring.window): i for i, layer in target.config.cached_layers.items()}
        self.config = config = keys.config(read_layers(keys, caches, owners=0))
        if config.vocabulary != target.config.vocabulary:
            raise _mismatch(file, "vocabulary size", config.vocabulary, target.config.vocabulary)
        for layer in config.layers:
            cached = target.config.layers[layer.cache_layer]
            ours, theirs = ((each.key_heads, each.head_size) for each in (layer, cached))
            if ours != theirs:
                raise _mismatch(file, "count and size of key heads", ours, theirs)

        weights = Weights(file, target.weight_mode, target.device)
        width, outer = config.width, target.config.width
        self.pre_projection = weights.linear("nextn.pre_projection", (width, 2 * outer))
        self.blk = nn.ModuleList(
            Gemma4Block(config, layer, weights.at(f"blk.{i}"), owns_cache=False, input_width=0)
            for i, layer in enumerate(config.layers)
        )
        self.rotary, self.rotary_swa = read_rotaries(keys, weights)
        self.output_norm = weights.rms_norm("output_norm", config.eps, width)
        self.output = weights.linear("token_embd", (config.vocabulary, width))
        self.post_projection = weights.linear("nextn.post_projection", (outer, width))

    def forward(self, embeddings: Tensor, hidden: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        """Logits, and the hidden state for the next draft.

        Both inputs are the target's, [1, tokens, its width]: its embedding of the newest token,
        and its last hidden state at the position before. The step's cache is only read.
        """
        run = Run(survey(self).fusable, step.places.positions[None], step)
        [x] = project(run, torch.cat([embeddings, hidden], -1), [self.pre_projection])
        for block, layer in zip(self.blk, self.config.layers, strict=True):
            x = block(x, run, self.rotary_swa if layer.scoring.window else self.rotary, None)
        x = self.output_norm(x)
        return logits(run, x, self.output, cap=0), project(run, x, [self.post_projection])[0]


def _mismatch(file: GGUFFile, what: str, ours: object, theirs: object) -> InvalidInputError:
    return InvalidInputError(
        f"{file.path.name} assists another model: its {what} is {ours}, the model's {theirs}"
    )


def _checked_keys(file: GGUFFile, target: Decoder) -> Hyperparameters:
    architecture = str(file.require("general.architecture"))
    if architecture in ("gemma4_assistant", "gemma4_mtp"):
        raise UnsupportedError(
            f"{file.path.name} is in a fork's format ({architecture}); use a {_ARCHITECTURE} file"
        )
    if architecture != _ARCHITECTURE:
        raise InvalidInputError(f"{file.path.name} is {architecture!r:.60}, not {_ARCHITECTURE}")
    if target.config.architecture != "gemma4":
        raise _mismatch(file, "architecture", "gemma4", target.config.architecture)
    keys = Hyperparameters(file)
    if (width := keys.count("embedding_length_out")) != target.config.width:
        raise _mismatch(file, "width", width, target.config.width)
    if (
        file.metadata.get("tokenizer.ggml.tokens", target.tokenizer.tokens)
        != target.tokenizer.tokens
    ):
        raise InvalidInputError(f"{file.path.name} assists a model with another vocabulary")
    return keys
