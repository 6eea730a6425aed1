"""Packed weights and the hot operations. Knows no model and no file."""

from . import ops, reference
from .formats import FORMATS
from .operands import Activation, LayerCache, Norm, Packed, Places, Rotation, Scoring, Weight
from .ops import fast_bfloat16

__all__ = [
    "FORMATS",
    "Activation",
    "LayerCache",
    "Norm",
    "Packed",
    "Places",
    "Rotation",
    "Scoring",
    "Weight",
    "fast_bfloat16",
    "ops",
    "reference",
]
