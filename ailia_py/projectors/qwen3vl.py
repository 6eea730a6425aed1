"""The vision encoder of Qwen3-VL and Qwen 3.5: a transformer over an image of any shape."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from ailia_loaders.gguf.file import GGUFFile
from ailia_loaders.media import ImageMedia
from ailia_py.errors import BrokenFileError, InvalidInputError
from ailia_py.models.layers import frozen
from ailia_py.models.mrope import grid_ids
from ailia_py.models.weights import Weights
from ailia_py.pauses import with_pauses

from .layers import Attention, check_pixels, convolution, gelu_of, layer_norm, to_pixels
from .settings import Settings

__all__ = ["Qwen3VLPreprocessor", "Qwen3VLTower", "deepstack_blocks"]

MIN_TOKENS, DEFAULT_MAX_TOKENS = 8, 4096  # llama.cpp's range
MAX_TOKENS = 16384  # that of the published processors
_MERGED = 2  # patches along one side of a token
_ROTARY_BASE = 10000.0


def deepstack_blocks(file: GGUFFile) -> list[int]:
    """The blocks whose output has a merger of its own."""
    settings = Settings(file, "vision")
    return settings.marked("is_deepstack_layers", settings.size("block_count"))


class Qwen3VLPreprocessor:
    """Keeps an image near its own size, rounding as transformers does."""

    def __init__(self, file: GGUFFile, image_tokens: int | None) -> None:
        settings = Settings(file, "vision")
        self.cell = _MERGED * settings.size("patch_size", most=256)
        if image_tokens is not None and image_tokens > MAX_TOKENS:
            raise InvalidInputError(
                f"image_tokens is {image_tokens}, but Qwen takes at most {MAX_TOKENS}"
            )
        area = self.cell**2
        stated = settings.size("image_max_pixels", DEFAULT_MAX_TOKENS * area, most=1 << 40)
        self.max_pixels = max(area, min(stated, DEFAULT_MAX_TOKENS * area))
        if image_tokens is not None:
            self.max_pixels = image_tokens * area
        self.min_pixels = min(settings.size("image_min_pixels", MIN_TOKENS * area), self.max_pixels)

    def layout(self, image: ImageMedia) -> list[str | int | list[int]]:
        columns, rows = self.grid(image.width, image.height)
        return ["<|vision_start|>", grid_ids(rows, columns), "<|vision_end|>"]

    def pieces(self, image: ImageMedia) -> Iterator[Tensor]:
        columns, rows = self.grid(image.width, image.height)
        size = (columns * self.cell, rows * self.cell)
        yield to_pixels(image.decode().resize(size, Image.Resampling.BICUBIC))

    def grid(self, width: int, height: int) -> tuple[int, int]:
        """Tokens across and down."""
        sides, cell, most = (width, height), self.cell, self.max_pixels // self.cell**2
        counts = [round(side / cell) for side in sides]
        if math.prod(counts) * cell**2 < self.min_pixels:
            growth = math.sqrt(self.min_pixels / (width * height))
            counts = [math.ceil(side * growth / cell) for side in sides]
        if math.prod(counts) > most:
            shrink = math.sqrt(width * height / self.max_pixels)
            counts = [math.floor(side / shrink / cell) for side in sides]
        # A sliver is one token thick, and must not make up for that in length.
        columns, rows = (min(max(count, 1), most) for count in counts)
        return columns, rows


def _rotation(rows: int, columns: int, head_size: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Cosines and signed sines [patches, 1, half, head size / 2]; the row's angles come first."""
    quarter = head_size // 4
    frequencies = _ROTARY_BASE ** (-torch.arange(quarter, device=like.device) / quarter)
    patch = torch.arange(rows * columns, device=like.device)
    places = torch.stack([patch // columns, patch % columns], -1)
    angles = (places[:, None, :, None] * frequencies).flatten(-2)
    cos, sin = angles.cos().to(like.dtype), angles.sin().to(like.dtype)
    return torch.stack([cos, cos], -2), torch.stack([-sin, sin], -2)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    x = x.unflatten(-1, (2, -1))
    return (x * cos).addcmul_(x.flip(-2), sin).flatten(-2)


def _join(x: Tensor, columns: int) -> Tensor:
    """[..., patches, width] to [..., tokens, 4 * width]: a token stacks a square of patches."""
    squares = torch.unflatten(x, -2, (-1, _MERGED, columns // _MERGED, _MERGED))
    return squares.transpose(-4, -3).flatten(-3).flatten(-3, -2)


class Block(nn.Module):
    def __init__(self, w: Weights, settings: Settings) -> None:
        super().__init__()
        self.heads, head_size = settings.heads(head_multiple=4)
        width, hidden = self.heads * head_size, settings.size("feed_forward_length")
        self.ln1 = layer_norm(w, "ln1", settings.epsilon(), width)
        self.attn_qkv = w.linear("attn_qkv", (3 * width, width))
        self.attention = Attention(w, scale=head_size**-0.5)
        self.attn_out = w.linear("attn_out", (width, width))
        self.ln2 = layer_norm(w, "ln2", settings.epsilon(), width)
        self.ffn_up = w.linear("ffn_up", (hidden, width))
        self.ffn_down = w.linear("ffn_down", (width, hidden))

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        q, k, v = self.attn_qkv(self.ln1(x)).unflatten(-1, (3, self.heads, -1)).unbind(-3)
        x = x + self.attn_out(self.attention(_rotate(q, cos, sin), _rotate(k, cos, sin), v))
        return x + self.ffn_down(gelu_of(self.ffn_up, self.ln2(x)))


class DeepStackMerger(nn.Module):
    def __init__(self, w: Weights, eps: float, joined: int, output: int) -> None:
        super().__init__()
        self.norm = layer_norm(w, "norm", eps, joined)
        self.fc1 = w.linear("fc1", (joined, joined))
        self.fc2 = w.linear("fc2", (output, joined))

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(F.gelu(self.fc1(self.norm(x))))


class Qwen3VLTower(nn.Module):
    """Pixels [..., 3, height, width] in [0, 1] to embeddings [..., tokens, width], row by row.

    Each DeepStack merger's result follows in the same row. The blocks see patches row by row too.
    """

    def __init__(self, w: Weights) -> None:
        super().__init__()
        settings, v = Settings(w.file, "vision"), w.at("v")
        settings.accept("spatial_merge_size", _MERGED)
        heads, self.head_size = settings.heads(head_multiple=4)
        width, eps, output = (
            heads * self.head_size,
            settings.epsilon(),
            settings.size("projection_dim"),
        )
        self.patch_size = patch = settings.size("patch_size")
        self.image_mean = settings.colour("image_mean")
        self.image_std = settings.colour("image_std", above=1e-4)

        shape = (width, 3, patch, patch)
        self.patch_embd = convolution(v, "patch_embd", shape, stride=patch)
        # The convolution spans two frames of a video, and a still image is both.
        frames = (v.tensor(f"patch_embd.weight{n}", torch.float32, shape) for n in ("", ".1"))
        self.patch_embd.weight = frozen(torch.add(*frames).to(w.dtype))
        positions = v.info("position_embd.weight").shape[0]
        if math.isqrt(positions) ** 2 != positions:
            raise BrokenFileError(
                f"{w.file.path}: v.position_embd's {positions} rows are no square"
            )
        self.position_embd = v.parameter("position_embd.weight", (positions, width))
        count, joined = settings.size("block_count"), width * _MERGED**2
        self.blk = nn.ModuleList(Block(v.at(f"blk.{i}"), settings) for i in range(count))
        self.deepstack = nn.ModuleDict(
            {
                str(index): DeepStackMerger(v.at(f"deepstack.{index}"), eps, joined, output)
                for index in deepstack_blocks(w.file)
            }
        )
        self.post_ln = layer_norm(v, "post_ln", eps, width)
        self.mm = nn.Sequential(
            w.linear("mm.0", (joined, joined)), nn.GELU(), w.linear("mm.2", (output, joined))
        )

    def forward(self, pixels: Tensor) -> Tensor:
        table, cell = self.position_embd, _MERGED * self.patch_size
        check_pixels(pixels, cell, cell * MAX_TOKENS)
        pixels = pixels.to(table.device)
        mean, std = pixels.new_tensor([self.image_mean, self.image_std])[..., None, None]
        x = self.patch_embd(((pixels - mean) / std).to(table.dtype))
        rows, columns = x.shape[-2:]
        square = table.T.unflatten(1, (math.isqrt(len(table)), -1))[None].float()
        places = F.interpolate(square, (rows, columns), mode="bilinear", align_corners=True)[0]
        x = (x + places.to(x.dtype)).flatten(-2).mT.contiguous()
        cos, sin = _rotation(rows, columns, self.head_size, like=x)
        features = []
        for index, block in enumerate(with_pauses(self.blk)):
            x = block(x, cos, sin)
            if str(index) in self.deepstack:
                features.append(self.deepstack[str(index)](_join(x, columns)))
        return torch.cat([self.mm(_join(self.post_ln(x), columns)), *features], -1)
