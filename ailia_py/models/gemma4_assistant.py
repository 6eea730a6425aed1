"""Gemma 4's MTP assistant: a small model that drafts tokens from the target's own cache."""

import torch
from torch import Tensor, nn

from ailia_loaders.gguf.file import GGUFFile
from ailia_py.errors import InvalidInputError, UnsupportedError

from .blocks import logits, project
from .config import Hyperparameters
from .decoder import Decoder
from .dry_run import DryRun
from .gemma4 import Gemma4Block, read_layers, read_rotaries
from .layout import Layout, assign_caches
from .stack import BlockStack
from .step import Step
from .weights import Weights

__all__ = ["Gemma4Assistant"]

_ARCHITECTURE = "gemma4-assistant"


class Gemma4Assistant(BlockStack):
    """Raises `InvalidInputError` unless the file is an assistant that fits the target."""

    def __init__(self, file: GGUFFile, target: Decoder) -> None:
        super().__init__()
        hparams = _checked_hparams(file, target)
        caches = {bool(layer.scoring.window): i for i, layer in target.config.cached_layers.items()}
        self.config = config = hparams.config(read_layers(hparams, caches, owners=0))
        if config.vocabulary != target.config.vocabulary:
            raise _mismatch(file, "vocabulary size", config.vocabulary, target.config.vocabulary)
        for layer in config.layers:
            cached = target.config.layers[layer.cache_layer]
            ours, theirs = ((each.key_heads, each.head_size) for each in (layer, cached))
            if ours != theirs:
                raise _mismatch(file, "count and size of key heads", ours, theirs)

        self._target_layout = target.layout  # as an attribute, the target would be a submodule
        self._check_step = target.check_step
        self._build(hparams, Weights(file, target.weight_mode, target.device))

    @classmethod
    def dry_run(cls, weights: DryRun) -> None:
        """Raise what loading the file would beside any target. Reads no weight."""
        self, hparams = cls.__new__(cls), Hyperparameters(weights.file)
        BlockStack.__init__(self)
        self.config = hparams.config(read_layers(hparams, {True: 0, False: 0}, owners=0))
        self._build(hparams, weights)

    def _build(self, hparams: Hyperparameters, weights: Weights) -> None:
        config = self.config
        width, outer = config.width, hparams.count("embedding_length_out")
        self.pre_projection = weights.linear("nextn.pre_projection", (width, 2 * outer))
        self.blk = nn.ModuleList(
            Gemma4Block(config, layer, weights.at(f"blk.{i}"), owns_cache=False, input_width=0)
            for i, layer in enumerate(config.layers)
        )
        self.rotary, self.rotary_swa = read_rotaries(hparams, weights)
        self.output_norm = weights.rms_norm("output_norm", config.eps, width)
        self.output = weights.linear("token_embd", (config.vocabulary, width))
        self.post_projection = weights.linear("nextn.post_projection", (outer, width))
        hparams.accept("embedding_length_per_layer_input", 0)
        hparams.accept("nextn_predict_layers", hparams.depth)
        # Every layer shares. A cap, or a shortlist of tokens, would change only what is drafted.
        hparams.ignore("attention.shared_kv_layers", "final_logit_softcapping")
        weights.ignore("masked_embd_*")
        hparams.check_all_used()

    def assign_caches(self, layout: Layout) -> Layout:
        return assign_caches(layout, earlier=self._target_layout())

    def forward(self, embeddings: Tensor, hidden: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        """Logits, and the hidden state for the next draft.

        Both inputs are the target's, [1, tokens, its width]: its embedding of the newest token,
        and its last hidden state at the position before. The step's cache is only read.
        """
        x = torch.cat([embeddings, hidden], -1)
        self._check_step(step, x, self._target_layout())
        context = self.new_context(x, step.rotary_positions[None], step)
        context.written.update(step.cache)
        with context.computing(self.pre_projection):
            [x] = project(context, x, [self.pre_projection])
        for index, block, layer in self.placed_blocks(context):
            rotary = self.rotary_swa if layer and layer.scoring.window else self.rotary
            x = context.call_block(index, block, x, rotary, None)
        x = self.output_norm(x)
        with context.computing(self.output, self.post_projection, x):
            [hidden] = project(context, x, [self.post_projection])
            return logits(context, x, self.output, cap=0), hidden


def _mismatch(file: GGUFFile, what: str, ours: object, theirs: object) -> InvalidInputError:
    return InvalidInputError(
        f"{file.path.name} assists another model: its {what} is {ours}, the model's {theirs}"
    )


def _checked_hparams(file: GGUFFile, target: Decoder) -> Hyperparameters:
    architecture = str(file.require("general.architecture"))
    if architecture in ("gemma4_assistant", "gemma4_mtp"):
        raise UnsupportedError(
            f"{file.path.name} is in a fork's format ({architecture}); use a {_ARCHITECTURE} file"
        )
    if architecture != _ARCHITECTURE and target.config.architecture != "gemma4":
        raise InvalidInputError(
            f"{file.path.name} cannot draft for a {target.config.architecture} model; "
            "only gemma4, qwen35 and qwen35moe models take an assistant"
        )
    if architecture != _ARCHITECTURE:
        raise InvalidInputError(f"{file.path.name} is {architecture!r:.60}, not {_ARCHITECTURE}")
    if target.config.architecture != "gemma4":
        raise _mismatch(file, "architecture", "gemma4", target.config.architecture)
    hparams = Hyperparameters(file)
    if (width := hparams.count("embedding_length_out")) != target.config.width:
        raise _mismatch(file, "width", width, target.config.width)
    if (
        file.metadata.get("tokenizer.ggml.tokens", target.tokenizer.tokens)
        != target.tokenizer.tokens
    ):
        raise InvalidInputError(f"{file.path.name} assists a model with another vocabulary")
    return hparams
