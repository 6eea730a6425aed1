"""Packed weights and the hot operations. Knows no model and no file.

PYTEST_DONT_REWRITE, or pytest warns when a package that brings a plugin is already imported.
"""

from . import ops, reference
from .formats import FORMATS
from .operands import (
    PAGE_TOKENS,
    Activation,
    ExpertStacks,
    LayerCache,
    LayerKV,
    LayerPages,
    Norm,
    Packed,
    Places,
    Rotation,
    Routing,
    Scoring,
    SlotMapping,
    Stack,
    Weight,
)
from .ops import fast_bfloat16

__all__ = [
    "FORMATS",
    "PAGE_TOKENS",
    "Activation",
    "ExpertStacks",
    "LayerCache",
    "LayerKV",
    "LayerPages",
    "Norm",
    "Packed",
    "Places",
    "Rotation",
    "Routing",
    "Scoring",
    "SlotMapping",
    "Stack",
    "Weight",
    "fast_bfloat16",
    "ops",
    "reference",
]
