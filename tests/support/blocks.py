"""Random quantized matrices, and the measure of error that all tests use."""

import gguf
import numpy as np
import torch

from ailia_kernels import FORMATS, Packed
from ailia_kernels.selfcheck import Operands


def random_packed(type, rows, columns, seed=0):
    """Any bytes are valid codes and scales; only the float16 fields need sane values."""
    format, rng = FORMATS[type], np.random.default_rng(seed)
    if not format.halves:
        return Operands(seed).stored(type, rows, columns)
    count = rows * columns // format.block_size
    blocks = rng.integers(0, 256, (count, format.block_bytes), dtype=np.uint8)
    for offset in format.halves:
        halves = rng.uniform(-0.01, 0.01, (count, 1)).astype(np.float16)
        blocks[:, offset : offset + 2] = halves.view(np.uint8)
    return Packed(torch.from_numpy(blocks).view(rows, -1), type, (rows, columns))


def gguf_values(weight):
    return torch.from_numpy(gguf.dequantize(weight.data.numpy(), weight.type))


def eight_bit(x):
    """What the kernel makes of its activations, so that the rest can be checked tightly."""
    groups = x.unflatten(-1, (-1, 32))
    peak = groups.abs().amax(-1, keepdim=True)
    codes = (groups * torch.tensor(127.0).div(peak.clamp(min=1e-30))).round()
    return (codes * peak / 127).flatten(-2)


def error(ours, truth):
    ours, truth = torch.as_tensor(ours).double(), torch.as_tensor(truth).double()
    assert ours.shape == truth.shape
    return float((ours - truth).norm() / truth.norm())
