"""Packed weights and the hot operations. Knows no model and no file.

PYTEST_DONT_REWRITE, or pytest warns when a package that brings a plugin is already imported.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import ops, reference
    from .formats import FORMATS
    from .operands import (
        PAGE_TOKENS,
        Activation,
        ExpertStacks,
        LayerCache,
        LayerKV,
        LayerPages,
        LowRank,
        LowRankTable,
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
    "LowRank",
    "LowRankTable",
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


def __getattr__(name: str) -> Any:
    """PyTorch takes seconds to import, and `cache_folder` does not need it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in ("ops", "reference"):
        return import_module(f"{__name__}.{name}")
    home = {"FORMATS": "formats", "fast_bfloat16": "ops"}.get(name, "operands")
    globals()[name] = value = getattr(import_module(f"{__name__}.{home}"), name)
    return value
