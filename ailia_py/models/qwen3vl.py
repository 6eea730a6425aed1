"""`qwen3vl` and `qwen3vlmoe`: Qwen 3 with M-RoPE, whose first blocks take more of each image."""

from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor

from ailia_py.errors import InvalidInputError

from .chosen_adapters import ChosenAdapters
from .config import Config, Hyperparameters
from .mrope import MRotary, read_sections
from .qwen3 import Qwen3
from .qwen3moe import Qwen3Moe
from .step import ForwardContext
from .weights import Weights

__all__ = ["Qwen3VL", "Qwen3VLMoe"]


def _with_images(hparams: Hyperparameters, config: Config) -> Config:
    if (deepstack := hparams.count("n_deepstack_layers", 0)) > hparams.depth:
        raise hparams.broken("n_deepstack_layers", f"{deepstack}, of {hparams.depth} blocks")
    layers = tuple(
        replace(layer, input_index=index) if index < deepstack else layer
        for index, layer in enumerate(config.layers)
    )
    return replace(config, layers=layers, rope_sections=read_sections(hparams), deepstack=deepstack)


class Qwen3VL(Qwen3):
    """An embedding is the first block's input, then what is added after each DeepStack block."""

    @staticmethod
    def read_config(hparams: Hyperparameters) -> Config:
        return _with_images(hparams, Qwen3.read_config(hparams))

    def build(self, hparams: Hyperparameters, weights: Weights) -> None:
        super().build(hparams, weights)
        self.rotary = MRotary(self.rotary, self.config.rope_sections)

    def embed(
        self, ids: Tensor, media: Tensor | None = None, adapters: ChosenAdapters | None = None
    ) -> Tensor:
        width, added = self.config.width, self.config.deepstack * self.config.width
        if media is not None and media.shape[-1] != width + added:
            raise InvalidInputError(f"media must be {width + added} wide, not {media.shape[-1]}")
        x = F.pad(
            super().embed(ids if media is None else ids.clamp(min=0), None, adapters), (0, added)
        )
        return x if media is None else x.masked_scatter((ids < 0).unsqueeze(-1), media.to(x))

    def transform(self, context: ForwardContext, ids: Tensor, x: Tensor) -> Tensor:
        width, whole = self.config.width, (1 + self.config.deepstack) * self.config.width
        if x.shape[-1] not in (width, whole):
            raise InvalidInputError(
                f"embeddings must be {whole} wide, or {width} without DeepStack, not {x.shape[-1]}"
            )
        x, *features = x.split(width, -1)
        x = x.contiguous()
        for index, block, layer in self.placed_blocks(context):
            x = context.call_block(index, block, x, self.rotary)
            if features and layer is not None and layer.input_index is not None:
                x = x + features[layer.input_index].to(x.device)
        return x


class Qwen3VLMoe(Qwen3VL):
    @staticmethod
    def read_config(hparams: Hyperparameters) -> Config:
        return _with_images(hparams, Qwen3Moe.read_config(hparams))
