"""Qwen 3.5's drafting block, as an MTP assistant. It keeps keys and values of its own."""

from dataclasses import replace
from typing import cast

import torch
from torch import Tensor, nn

from ailia_kernels import ops
from ailia_loaders.gguf.file import GGUFFile
from ailia_py.errors import InvalidInputError

from .blocks import project, rotate_and_store
from .decoder import Decoder
from .qwen35 import Qwen35, Qwen35Block
from .stack import BlockStack
from .state import LayerState, RecurrentState
from .step import ForwardContext, Step
from .weights import Weights

__all__ = ["Qwen35Assistant", "has_drafting_block"]


def has_drafting_block(model: Decoder, file: GGUFFile | None = None) -> bool:
    """Whether `file`, by default the model's own, has one after the model's last block."""
    name = f"blk.{len(model.config.layers)}.nextn.eh_proj.weight"
    return name in (file or GGUFFile(model.path)).tensors


class Qwen35Assistant(BlockStack):
    """From the target's own file, or from one that holds the drafting block alone.

    A token's row is made from its embedding and the target's hidden state at the token before, so
    it depends on no later token, and is shared and evicted with the target's own rows.
    """

    target: Qwen35
    shift: Tensor

    def __init__(self, file: GGUFFile, target: Qwen35) -> None:
        super().__init__()
        vars(self)["target"] = target  # not a submodule
        config, prefix = target.config, f"blk.{_drafting_index(file, target)}"
        width, eps = config.width, config.eps
        layer = replace(next(iter(config.cached_layers.values())), cache_layer=0)
        weights = Weights(file, target.weight_mode, target.device).at(prefix)
        self.enorm = weights.rms_norm("nextn.enorm", eps, width)
        self.hnorm = weights.rms_norm("nextn.hnorm", eps, width)
        self.eh_proj = weights.linear("nextn.eh_proj", (width, 2 * width))
        self.blk = nn.ModuleList([target.block_type(config, layer, weights)])
        self.shared_head_norm = weights.rms_norm("nextn.shared_head_norm", eps, width)
        # As a convolution's taps, these give each token the row before its own.
        taps = torch.eye(1, 2, device=target.device).repeat(width, 1)
        self.register_buffer("shift", taps, persistent=False)
        # The target's table and head serve, and the rest of the file is the target's affair.
        weights.ignore("nextn.embed_tokens.*", "nextn.shared_head_head.*")
        file.usage.tensors.update(n for n in file.tensors if not n.startswith(f"{prefix}."))
        file.usage.check(f"{prefix}.")

    def layer_states(self) -> list[LayerState]:
        """Its keys and values, and the target's hidden state at a sequence's last token."""
        [layer], width = self.layout(), self.target.config.width
        assert layer is not None
        return [layer.state(width), RecurrentState((1, width))]

    def forward(self, embeddings: Tensor, hidden: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        """Logits, and the hidden state for the next draft. `step` is on this module's cache.

        Both inputs are [1, tokens, width]: the embedding of the newest token, and the hidden
        state at the position before.
        """
        context = self.new_context(embeddings, step.rotary_positions[None], step)
        x = self._merged(context, embeddings, hidden)
        hidden = self.shared_head_norm(context.call_block(0, self.blk[0], x, self.target.rotary))
        return self.target.output(hidden).float(), hidden

    def follow(self, embeddings: Tensor, residual: Tensor, step: Step) -> None:
        """Cache the tokens that the target has just read, from its first and last activations.

        Only their keys and values are computed.
        """
        context = self.new_context(embeddings, step.rotary_positions[None], step)
        block, layer = cast(Qwen35Block, self.blk[0]), context.layers[0]
        assert layer is not None
        rows = context.state_rows(replace(layer, cache_layer=1), (1, residual.shape[-1]))
        hidden = ops.causal_conv(self.target.output_norm(residual)[0], self.shift, rows)[None]
        x = self._merged(context, embeddings, hidden)
        with context.computing(block):
            keys, values = project(context, x, [block.attn_k, block.attn_v], block.attn_norm)
        keys = block.attn_k_norm(keys.unflatten(-1, (-1, layer.head_size))).flatten(2)
        rotation = context.rotation(self.target.rotary)
        rotate_and_store(step, layer, rotation, [keys, keys, values], [None] * 3)  # no queries

    def _merged(self, context: ForwardContext, embeddings: Tensor, hidden: Tensor) -> Tensor:
        both = torch.cat([self.enorm(embeddings), self.hnorm(hidden)], -1)
        with context.computing(self.eh_proj):
            return project(context, both, [self.eh_proj])[0]


def _drafting_index(file: GGUFFile, target: Qwen35) -> int:
    """Of the first drafting block. Raises `InvalidInputError` unless it fits the target."""
    name, config = file.path.name, target.config
    if (architecture := file.require("general.architecture")) != config.architecture:
        raise InvalidInputError(f"{name} is {architecture!r:.60}, not {config.architecture}")
    if file.get(f"{architecture}.embedding_length") != config.width:
        raise InvalidInputError(f"{name} assists a model that is not {config.width} wide")
    if file.get("tokenizer.ggml.tokens", target.tokenizer.tokens) != target.tokenizer.tokens:
        raise InvalidInputError(f"{name} assists a model with another vocabulary")
    index = len(config.layers)
    if not (has_drafting_block(target, file) and config.cached_layers):
        raise InvalidInputError(
            f"{name} has no drafting block for a model of {index} layers; "
            "publishers often leave it out, or offer it in a file with MTP in its name"
        )
    return index
