"""The quantization types that stay packed."""

from .codebooks import IQ4_NL, IQ4_XS, MXFP4, NVFP4
from .description import Format
from .grids import IQ1_M, IQ1_S, IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS
from .k_blocks import Q2_K, Q3_K, Q4_K, Q5_K, Q6_K
from .small_blocks import Q4_0, Q4_1, Q5_0, Q5_1, Q8_0

__all__ = ["FORMATS", "Format"]

FORMATS = {
    format.type: format
    for family in (
        (Q4_0, Q4_1, Q5_0, Q5_1, Q8_0),
        (Q2_K, Q3_K, Q4_K, Q5_K, Q6_K),
        (IQ4_NL, IQ4_XS, MXFP4, NVFP4),
        (IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S),
    )
    for format in family
}
