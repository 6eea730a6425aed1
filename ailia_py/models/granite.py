"""The `granite` architecture: Llama with multipliers for embeddings, scores, branches, logits."""

from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from .config import Config, Hyperparameters
from .llama import Llama, LlamaBlock, read_layers
from .rotary import Rotary
from .step import ForwardContext
from .weights import Weights

__all__ = ["Granite"]


class GraniteBlock(LlamaBlock):
    residual_scale = 1.0

    def forward(self, x: Tensor, context: ForwardContext, rotary: Rotary) -> Tensor:
        x = torch.add(x, self.attend(x, context, rotary), alpha=self.residual_scale)
        return torch.add(x, self.feed_forward(x, context, "silu"), alpha=self.residual_scale)


class Granite(Llama):
    """As in llama.cpp, a multiplier of 0 means that there is none."""

    block_type = GraniteBlock

    @staticmethod
    def read_config(hparams: Hyperparameters) -> Config:
        hparams.ignore("ssm.*")  # the dense 4.0 files have these sizes, and no such layer
        layers = read_layers(hparams)
        if scale := hparams.real("attention.scale", 0.0):
            layers = [replace(each, scoring=each.scoring._replace(scale=scale)) for each in layers]
        return hparams.config(layers)

    def build(self, hparams: Hyperparameters, weights: Weights) -> None:
        super().build(hparams, weights)
        self.embedding_scale = hparams.real("embedding_scale", 0.0) or 1.0
        self.logit_scale = 1 / (hparams.real("logit_scale") or 1.0)  # the file's is a divisor
        for block in cast(list[GraniteBlock], self.blk):
            block.residual_scale = hparams.real("residual_scale", 0.0) or 1.0
        if not hparams.get("rope.scaling.finetuned", True):  # here, whether there is a rotary
            self.rotary = self.rotary.still()
