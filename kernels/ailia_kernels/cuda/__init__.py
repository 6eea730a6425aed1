"""The operations on GPUs, as Triton kernels. None reads a tensor's values on the host."""

from .attention import cached_attention, rotary_attention
from .experts import mix_experts, route
from .graph import capture, captured_shape, forbid_capture
from .heads import rotate_and_store
from .low_rank import add_low_rank
from .products import capped_project, gate_values, gated_project, project, project_and_add
from .recurrence import causal_conv, delta_rule
from .rows import add_norm, apply_gate, lookup, rms_norm
from .sampling import sample

__all__ = [
    "add_low_rank",
    "add_norm",
    "apply_gate",
    "cached_attention",
    "capped_project",
    "capture",
    "captured_shape",
    "causal_conv",
    "delta_rule",
    "forbid_capture",
    "gate_values",
    "gated_project",
    "lookup",
    "mix_experts",
    "project",
    "project_and_add",
    "rms_norm",
    "rotary_attention",
    "rotate_and_store",
    "route",
    "sample",
]
