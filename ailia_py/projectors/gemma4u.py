"""Gemma 4 12B's embedders, which have no blocks: the decoder sees patches and samples directly."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ailia_loaders.media.audio import AudioMedia
from ailia_py.models.layers import RMSNorm
from ailia_py.models.weights import Weights

from .gemma4a import Gemma4AudioPreprocessor
from .gemma4v import token_side
from .layers import check_pixels, check_waveform, layer_norm
from .settings import Settings

__all__ = ["UnifiedAudioPreprocessor", "UnifiedAudioTower", "UnifiedVisionTower"]

_LAYER_NORM_EPS = 1e-5
_AUDIO_EPS = 1e-6
_FRAME = 640  # samples to a token


class UnifiedVisionTower(nn.Module):
    """Pixels [..., 3, height, width] in [0, 1] to embeddings [..., tokens, width], row by row."""

    def __init__(self, w: Weights) -> None:
        super().__init__()
        settings, v = Settings(w.file, "vision"), w.at("v")
        self.side, width = token_side(settings), settings.size("embedding_length")
        values = 3 * self.side**2
        self.patch_norm = nn.ModuleDict()
        for name, size in (("1", values), ("2", width), ("3", width)):
            self.patch_norm[name] = layer_norm(v, f"patch_norm.{name}", _LAYER_NORM_EPS, size)
        self.patch_embd = v.linear("patch_embd", (width, values))
        positions = v.info("position_embd.weight").shape[1:2]
        self.position_embd = v.parameter("position_embd.weight", (2, *positions, width))
        self.output_norm = RMSNorm(None, settings.epsilon())
        shape = (settings.size("projection_dim"), width)
        self.mm = nn.ModuleDict({"input_projection": w.linear("mm.input_projection", shape)})

    def forward(self, pixels: Tensor) -> Tensor:
        by_column, by_row = self.position_embd
        check_pixels(pixels, self.side, self.side * len(by_row))
        rows, columns = (size // self.side for size in pixels.shape[-2:])
        patches = F.unfold(pixels.to(by_row), self.side, stride=self.side).mT
        x = self.patch_norm["2"](self.patch_embd(self.patch_norm["1"](patches)))
        x = self.patch_norm["3"](x + (by_column[:columns] + by_row[:rows, None]).flatten(0, 1))
        return self.mm["input_projection"](self.output_norm(x))


class UnifiedAudioPreprocessor(Gemma4AudioPreprocessor):
    def layout(self, audio: AudioMedia) -> list[str | int]:
        return ["<|audio>", math.ceil(audio.samples / _FRAME), "<audio|>"]


class UnifiedAudioTower(nn.Module):
    """A waveform [..., samples] at 16 kHz to embeddings [..., tokens, width], 25 a second."""

    _placement: Tensor

    def __init__(self, w: Weights) -> None:
        super().__init__()
        self.output_norm = RMSNorm(None, _AUDIO_EPS)
        shape = (Settings(w.file, "audio").size("projection_dim"), _FRAME)
        self.mm = nn.ModuleDict({"input_projection": w.linear("mm.a.input_projection", shape)})
        # The one weight may be packed, so it cannot tell the type of activations.
        placement = torch.empty(0, dtype=w.dtype, device=w.device)
        self.register_buffer("_placement", placement, persistent=False)

    def forward(self, waveform: Tensor) -> Tensor:
        check_waveform(waveform)
        padded = F.pad(waveform.to(self._placement), (0, -waveform.shape[-1] % _FRAME))
        return self.mm["input_projection"](self.output_norm(padded.unflatten(-1, (-1, _FRAME))))
