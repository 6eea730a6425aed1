"""The operations on the CPU, as kernels compiled from Python on first use."""

from .encoders import activate, encoder_attention, encoder_linear, fast_int16
from .experts import mix_experts, route
from .graph import capture
from .heads import cached_attention, rotate_and_store
from .isa import fast_bfloat16
from .low_rank import add_low_rank
from .matmul import apply_gate, capped_project, gate_values, gated_project, project
from .recurrence import causal_conv, delta_rule
from .rows import add_norm, lookup, rms_norm, tile

__all__ = [
    "activate",
    "add_low_rank",
    "add_norm",
    "apply_gate",
    "cached_attention",
    "capped_project",
    "capture",
    "causal_conv",
    "delta_rule",
    "encoder_attention",
    "encoder_linear",
    "fast_bfloat16",
    "fast_int16",
    "gate_values",
    "gated_project",
    "lookup",
    "mix_experts",
    "project",
    "rms_norm",
    "rotate_and_store",
    "route",
    "tile",
]
