"""Gemma 4's vision encoder: a transformer over the patches of an image of any shape."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from ailia_loaders.gguf.file import GGUFFile
from ailia_loaders.media import ImageMedia
from ailia_py.errors import InvalidInputError
from ailia_py.models.layers import RMSNorm, frozen
from ailia_py.models.weights import Weights
from ailia_py.pauses import with_pauses

from .layers import Attention, Clamped, check_pixels, convolution, gelu_of, to_pixels
from .settings import Settings

__all__ = ["Gemma4ImagePreprocessor", "Gemma4VisionTower", "token_side"]

MIN_TOKENS, MAX_TOKENS = 70, 1120  # the range that the model was trained on
_ROTARY_BASE = 100.0
_MOST_POOLED = 8  # no tensor's shape bounds it, and attention grows with its fourth power


def _pooled_patches(settings: Settings, most: int = 1 << 10) -> int:
    """Patches along one side of a token."""
    return settings.size("projector.scale_factor", default=3, most=most)


def token_side(settings: Settings) -> int:
    """In pixels."""
    return settings.size("patch_size") * _pooled_patches(settings)


class Gemma4ImagePreprocessor:
    """Keeps an image near its own size, like llama.cpp, or fills a budget, like transformers."""

    def __init__(self, file: GGUFFile, image_tokens: int | None) -> None:
        settings = Settings(file, "vision")
        self.cell = token_side(settings)
        settings.accept("image_mean", [0, 0, 0])
        settings.accept("image_std", [1, 1, 1])
        if image_tokens is not None and image_tokens > MAX_TOKENS:
            raise InvalidInputError(
                f"image_tokens is {image_tokens}, but Gemma 4 takes at most {MAX_TOKENS}"
            )
        self.budget = image_tokens

    def layout(self, image: ImageMedia) -> list[str | int]:
        return ["<|image>", math.prod(self.grid(image.width, image.height)), "<image|>"]

    def pieces(self, image: ImageMedia) -> Iterator[Tensor]:
        columns, rows = self.grid(image.width, image.height)
        size = (columns * self.cell, rows * self.cell)
        yield to_pixels(image.decode().resize(size, Image.Resampling.BICUBIC))

    def grid(self, width: int, height: int) -> tuple[int, int]:
        """Tokens across and down."""
        cell_area = self.cell**2
        if self.budget:
            scale = math.sqrt(self.budget * cell_area / (width * height))
            counts = np.floor(np.array([width, height]) * scale / self.cell)
        else:
            # In float32, so that a side on the edge rounds the way it does in llama.cpp.
            sides = np.array([width, height], np.float32)
            counts = np.floor(sides / self.cell + 0.5).clip(min=1)
            if counts.prod() > MAX_TOKENS:
                shrink = np.sqrt(sides.prod() / (MAX_TOKENS * cell_area))
                counts = np.floor(sides / shrink / self.cell)
            elif counts.prod() < MIN_TOKENS:
                counts = np.ceil(sides * np.sqrt(MIN_TOKENS * cell_area / sides.prod()) / self.cell)
        # A sliver is one token thick, and must not make up for that in length.
        columns, rows = counts.clip(1, self.budget or MAX_TOKENS)
        return int(columns), int(rows)


def _rotation(rows: int, columns: int, head_size: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Cosines and signed sines [patches, 1, axis, pair, head size / 4]; the column's axis first."""
    quarter = head_size // 4
    frequencies = _ROTARY_BASE ** (-torch.arange(quarter, device=like.device) / quarter)
    patch = torch.arange(rows * columns, device=like.device)
    angles = torch.stack([patch % columns, patch // columns], -1)[:, None, :, None] * frequencies
    cos, sin = angles.cos().to(like.dtype), angles.sin().to(like.dtype)
    return torch.stack([cos, cos], -2), torch.stack([-sin, sin], -2)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    x = x.unflatten(-1, (2, 2, -1))
    return (x * cos).addcmul_(x.flip(-2), sin).flatten(-3)


class Block(nn.Module):
    def __init__(self, w: Weights, settings: Settings) -> None:
        super().__init__()
        self.heads, head_size = settings.heads(head_multiple=4)
        width, hidden = self.heads * head_size, settings.size("feed_forward_length")
        eps = settings.epsilon()
        self.ln1 = w.rms_norm("ln1", eps, width)
        self.attn_q = Clamped(w, "attn_q", (width, width))
        self.attn_k = Clamped(w, "attn_k", (width, width))
        self.attn_v = Clamped(w, "attn_v", (width, width))
        self.attn_q_norm = w.rms_norm("attn_q_norm", eps, head_size)
        self.attn_k_norm = w.rms_norm("attn_k_norm", eps, head_size)
        self.attn_v_norm = RMSNorm(None, eps)
        self.attention = Attention(w, scale=1.0)
        self.attn_out = Clamped(w, "attn_out", (width, width))
        self.attn_post_norm = w.rms_norm("attn_post_norm", eps, width)
        self.ln2 = w.rms_norm("ln2", eps, width)
        self.ffn_gate = Clamped(w, "ffn_gate", (hidden, width))
        self.ffn_up = Clamped(w, "ffn_up", (hidden, width))
        self.ffn_down = Clamped(w, "ffn_down", (width, hidden))
        self.ffn_post_norm = w.rms_norm("ffn_post_norm", eps, width)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        u, heads = self.ln1(x), (self.heads, -1)
        q = _rotate(self.attn_q_norm(self.attn_q(u).unflatten(-1, heads)), cos, sin)
        k = _rotate(self.attn_k_norm(self.attn_k(u).unflatten(-1, heads)), cos, sin)
        v = self.attn_v_norm(self.attn_v(u).unflatten(-1, heads))
        x = x + self.attn_post_norm(self.attn_out(self.attention(q, k, v)))
        u = self.ln2(x)
        gated = gelu_of(self.ffn_gate, u).mul_(self.ffn_up(u))
        return x + self.ffn_post_norm(self.ffn_down(gated))


class Gemma4VisionTower(nn.Module):
    """Pixels [..., 3, height, width] in [0, 1] to embeddings [..., tokens, width], row by row."""

    def __init__(self, w: Weights) -> None:
        super().__init__()
        settings, v = Settings(w.file, "vision"), w.at("v")
        heads, self.head_size = settings.heads(head_multiple=4)
        width, patch = heads * self.head_size, settings.size("patch_size")
        self.patch_size, self.pooled = patch, _pooled_patches(settings, _MOST_POOLED)
        self.patch_embd = convolution(v, "patch_embd", (width, 3, patch, patch), stride=patch)
        positions = v.info("position_embd.weight").shape[1:2]
        self.position_embd = v.parameter("position_embd.weight", (2, *positions, width))
        count = settings.size("block_count")
        self.blk = nn.ModuleList(Block(v.at(f"blk.{i}"), settings) for i in range(count))
        # Only the larger models standardize. The bias cancels large values, so it stays float32.
        self.std_bias = self.std_scale = None
        if "std_bias" in v or "std_scale" in v:
            self.std_bias = frozen(v.tensor("std_bias", torch.float32, (width,)))
            self.std_scale = frozen(v.tensor("std_scale", torch.float32, (width,)))
        self.output_norm = RMSNorm(None, settings.epsilon())
        shape = (settings.size("projection_dim"), width)
        self.mm = nn.ModuleDict({"input_projection": w.linear("mm.input_projection", shape)})

    def forward(self, pixels: Tensor) -> Tensor:
        by_column, by_row = self.position_embd
        check_pixels(pixels, self.patch_size * self.pooled, self.patch_size * len(by_row))
        x = self.patch_embd((2 * pixels - 1).to(by_row)).movedim(-3, -1).contiguous()
        rows, columns, width = x.shape[-3:]
        x = (x + by_column[:columns] + by_row[:rows, None]).flatten(-3, -2)
        cos, sin = _rotation(rows, columns, self.head_size, like=x)
        for block in with_pauses(self.blk):
            x = block(x, cos, sin)
        squares = (rows // self.pooled, self.pooled, columns // self.pooled, self.pooled)
        x = x.float().unflatten(-2, squares).mean((-4, -2)).flatten(-3, -2) * math.sqrt(width)
        if self.std_bias is not None and self.std_scale is not None:
            x = (x - self.std_bias) * self.std_scale
        return self.mm["input_projection"](self.output_norm(x.to(by_row.dtype)))
