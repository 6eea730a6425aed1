"""The quantization types that stay packed."""

from .description import Format
from .k_blocks import Q4_K, Q5_K, Q6_K
from .small_blocks import Q4_0, Q4_1, Q5_0, Q5_1, Q8_0

__all__ = ["FORMATS", "Format"]

FORMATS = {format.type: format for format in (Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q4_K, Q5_K, Q6_K)}
