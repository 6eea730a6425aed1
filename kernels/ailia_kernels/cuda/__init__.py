"""The operations on NVIDIA GPUs, as Triton kernels. None reads a tensor's values on the host."""

from .attention import cached_attention
from .graph import capture, captured_shape
from .heads import rotate_and_store
from .products import capped_project, gate_values, gated_project, project
from .rows import add_norm, lookup, rms_norm
from .sampling import sample

__all__ = [
    "add_norm",
    "cached_attention",
    "capped_project",
    "capture",
    "captured_shape",
    "gate_values",
    "gated_project",
    "lookup",
    "project",
    "rms_norm",
    "rotate_and_store",
    "sample",
]
