"""Layers that several encoders share."""

import math
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from ailia_kernels import fast_bfloat16, ops
from ailia_kernels.torch_internals import is_hooked
from ailia_py.errors import BrokenFileError, InvalidInputError
from ailia_py.models.hook_points import is_watched, pass_through
from ailia_py.models.layers import StoredLinear, is_untracked
from ailia_py.models.weights import Shape, Weights

__all__ = [
    "Attention",
    "Clamped",
    "check_pixels",
    "check_waveform",
    "convolution",
    "gelu_of",
    "layer_norm",
    "to_pixels",
]

_BOUNDS = ("input_min", "input_max", "output_min", "output_max")
_NO_LIMIT = (-math.inf, math.inf)
_SCORES_AT_ONCE = 1 << 21  # keeps attention's memory linear, and the scores in the cache


def to_pixels(image: Image.Image) -> Tensor:
    """Float32 [3, height, width] in [0, 1], which is what every vision tower takes."""
    return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255


def check_pixels(pixels: Tensor, step: int, largest: int) -> None:
    shaped = pixels.ndim in (3, 4) and pixels.shape[-3] == 3 and pixels.is_floating_point()
    if not shaped or any(side % step or not 0 < side <= largest for side in pixels.shape[-2:]):
        sides = f"multiples of {step} up to {largest}" if largest > step else f"of {step}"
        raise InvalidInputError(
            f"pixels must be floats shaped [3, height, width], or a batch of such, with sides "
            f"{sides}; these are {pixels.dtype} {list(pixels.shape)}"
        )


def check_waveform(waveform: Tensor) -> None:
    if waveform.ndim == 0 or waveform.numel() == 0 or not waveform.is_floating_point():
        raise InvalidInputError(
            "a waveform must be floats shaped [..., samples], and not empty; "
            f"this is {waveform.dtype} {list(waveform.shape)}"
        )


def convolution(w: Weights, name: str, shape: Shape, stride: int, padding: int = 0) -> nn.Conv2d:
    outputs, inputs, size, _ = shape
    weight = w.parameter(f"{name}.weight", shape)  # first, as it refuses an absurd shape
    layer = nn.Conv2d(inputs, outputs, size, stride, padding, bias=False, device="meta")
    layer.weight = weight
    if f"{name}.bias" in w:
        layer.bias = w.parameter(f"{name}.bias", (outputs,))
    return layer


def layer_norm(w: Weights, name: str, eps: float, width: int, bias: bool = True) -> nn.LayerNorm:
    weight = w.parameter(f"{name}.weight", (width,))
    layer = nn.LayerNorm(width, eps, bias=bias)
    layer.weight = weight
    if bias:
        layer.bias = w.parameter(f"{name}.bias", (width,))
    return layer


class Clamped(nn.Module):
    """Gemma 4's linear layer, with bounds on its input and output. A missing bound is no limit."""

    def __init__(self, w: Weights, name: str, shape: Shape) -> None:
        super().__init__()
        self.linear = w.linear(name, shape)
        on_cpu = replace(w.at(name), device=torch.device("cpu"))
        # Numbers, not tensors: clamping to them is several times faster.
        self.input_min, self.input_max, self.output_min, self.output_max = (
            on_cpu.tensor(bound, torch.float32, (1,)).item() if bound in on_cpu else default
            for bound, default in zip(_BOUNDS, 2 * _NO_LIMIT, strict=True)
        )
        if not (self.input_min <= self.input_max and self.output_min <= self.output_max):
            raise BrokenFileError(f"{w.file.path}: the bounds of {w.prefix}{name} hold no number")

    def forward(self, x: Tensor) -> Tensor:
        if (self.input_min, self.input_max) != _NO_LIMIT:
            x = x.clamp(self.input_min, self.input_max)
        y = self.linear(x)
        if (self.output_min, self.output_max) == _NO_LIMIT:
            return y
        if y.requires_grad or is_hooked(self.linear):
            return y.clamp(self.output_min, self.output_max)
        return y.clamp_(self.output_min, self.output_max)

    def get_extra_state(self) -> Tensor:
        return torch.tensor([getattr(self, bound) for bound in _BOUNDS])

    def set_extra_state(self, state: Tensor) -> None:
        self.input_min, self.input_max, self.output_min, self.output_max = state.tolist()

    def extra_repr(self) -> str:
        return ", ".join(f"{bound}={getattr(self, bound):.3g}" for bound in _BOUNDS)


def gelu_of(layer: nn.Module, x: Tensor) -> Tensor:
    """GELU, in its tanh form, of `layer(x)`. With packed weights, a kernel computes it in place."""
    y, linear = layer(x), layer.linear if isinstance(layer, Clamped) else layer
    if not (isinstance(linear, StoredLinear) and y.is_cpu and is_untracked(y)):
        return F.gelu(y, approximate="tanh")
    return ops.activate(y.clone() if is_hooked(layer) or is_hooked(linear) else y, "gelu")


class Attention(nn.Module):
    """Every patch attends to every patch. Hook `scores` or `weights` to see or replace them."""

    def __init__(self, w: Weights, scale: float) -> None:
        super().__init__()
        self.scale = scale
        self.allow_bfloat16 = w.mode == "packed"  # or 16-bit integers, where those are faster
        self.scores = nn.Identity()  # [..., heads, queries, keys]
        self.weights = nn.Identity()  # their softmax

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """[..., patches, heads, head size], three times, to [..., patches, width]."""
        q, k, v = (x.transpose(-3, -2) for x in (queries, keys, values))
        scores = getattr(self, "scores", None)  # not in an earlier release's pickle
        if is_watched(scores) or is_watched(self.weights):
            mixed = self.weights(pass_through(scores, q @ k.mT * self.scale).softmax(-1)) @ v
        else:
            q, k, v = (x.reshape(-1, *x.shape[-3:]) for x in (q, k, v))
            mixed = self._attend(q, k, v).view(*queries.shape[:-3], *q.shape[1:])
        return mixed.transpose(-3, -2).flatten(-2).to(values.dtype)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        is_plain = q.dtype == torch.float32 and is_untracked(q, k, v)
        if self.allow_bfloat16 and is_plain and ops.fast_int16(q.device):
            q, k, v = (x.transpose(1, 2) for x in (q, k, v))
            return ops.encoder_attention(q, k, v, self.scale).transpose(1, 2)
        if (self.allow_bfloat16 or q.dtype == torch.bfloat16) and fast_bfloat16(q.device):
            if q.is_cpu and not any(x.requires_grad for x in (q, k, v)):
                return _attend_by_head(q if self.scale == 1 else q * self.scale, k, v)
            q, k, v = q.bfloat16(), k.bfloat16(), v.bfloat16()
        return F.scaled_dot_product_attention(q, k, v, scale=self.scale)


def _attend_by_head(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Plain bfloat16 products. PyTorch's fused CPU kernel runs at float32 speed on AMD."""
    shape = q.shape
    q, k, v = (x.to(torch.bfloat16, memory_format=torch.contiguous_format) for x in (q, k, v))
    mixed = torch.empty(shape, dtype=torch.bfloat16)
    rows = math.ceil(shape[-2] / math.ceil(shape[-2] ** 2 / _SCORES_AT_ONCE))
    for queries, keys, values, output in zip(
        *(x.flatten(0, 1) for x in (q, k, v, mixed)), strict=True
    ):
        for block, result in zip(queries.split(rows), output.split(rows), strict=True):
            torch.mm((block @ keys.T).softmax(-1), values, out=result)
    return mixed
