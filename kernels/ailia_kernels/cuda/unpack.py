"""The packed types as Triton reads them, in the layout of `Packed` with `N` rows to a tile.

A row is read in spans of 128 weights. A span has four groups of 32, and a group has eight words
of four codes, a byte each. All arguments broadcast, so each kernel chooses what its threads hold;
where the group is a constant, so are the shifts, and groups that share bytes share their loads.
What the bytes mean is described in `formats/`, which `descriptions.py` runs in a kernel.
"""

import triton
import triton.language as tl
from gguf import GGML_QUANT_SIZES

from ..formats import FORMATS
from . import descriptions
from .descriptions import unpack_group

SPAN = tl.constexpr(128)

# Triton copies the globals that a kernel reads, and compares them at each launch: these are plain.
_DESCRIPTIONS = tl.constexpr(descriptions.source_digest())
_SIZES = {type.name: sizes for type, sizes in GGML_QUANT_SIZES.items()}
_ZEROS = {type.name: format.zero for type, format in FORMATS.items()}
_BITS = {type.name: format.bits for type, format in FORMATS.items()}

# A masked code, read as a float32, is a subnormal number: the code times 2^-149. GPUs multiply
# those at full speed, which spares converting it. The other factor is first raised by LIFT, so
# that the product is a normal number, and the sum is raised by REST at the end.
LIFT, REST = tl.constexpr(2.0**80), tl.constexpr(2.0**69)


@triton.constexpr_function
def is_packed(name: str) -> bool:
    return name in _ZEROS


@triton.constexpr_function
def _block_size(name: str) -> int:
    return _SIZES[name][0]


@triton.constexpr_function
def _block_bytes(name: str) -> int:
    return _SIZES[name][1]


@triton.constexpr_function
def _zero(name: str) -> int:
    return _ZEROS[name]


@triton.constexpr_function
def code_bits(name: str) -> int:
    return _BITS[name]


@triton.jit
def row_bytes(columns, TYPE: tl.constexpr):
    return tl.cast(columns // _block_size(TYPE), tl.int64) * _block_bytes(TYPE)  # tables pass 2 GiB


@triton.jit
def elements(data, TYPE: tl.constexpr):
    """The bytes of a matrix that is not packed, as a pointer to its values."""
    if TYPE == "F32":
        typed = data.to(tl.pointer_type(tl.float32))
    elif TYPE == "F16":
        typed = data.to(tl.pointer_type(tl.float16))
    else:
        typed = data.to(tl.pointer_type(tl.bfloat16))
    return typed


@triton.jit
def find_block(data, tile, span, group, columns, TYPE: tl.constexpr, N: tl.constexpr):
    """Past a row's end, its last block."""
    SIZE: tl.constexpr = _block_size(TYPE)
    index = span // 2 if SIZE == 256 else SPAN // SIZE * span + group // (SIZE // 32)
    index = tl.minimum(index, columns // SIZE - 1)
    return data + tile * row_bytes(columns, TYPE) * N + index * (_block_bytes(TYPE) * N)


@triton.jit
def read_group(
    block, lane, grids, span, first_word,
    GROUP: tl.constexpr, STRIDE: tl.constexpr, TYPE: tl.constexpr, N: tl.constexpr,
    BY: tl.constexpr, PTX: tl.constexpr,
):  # fmt: skip
    """Tuples of codes, scales and minimums: weight = scale / BY * code - minimum * REST.

    The codes are every `STRIDE`th word of a span's `GROUP`, from a `first_word` below that. If they
    come under two scales, each has half of them. With no `BY`, the terms are those of `formats/`.
    """
    tl.static_assert(_DESCRIPTIONS != "")  # which puts it in the key of Triton's cache
    return unpack_group(
        block, lane, grids, span & 1, first_word, (TYPE, N, GROUP, STRIDE, BY, 1 / REST, PTX)
    )


@triton.jit
def _byte(word, index, ABOVE: tl.constexpr, PTX: tl.constexpr):
    """The float32 whose lowest byte is one of a word's four, and whose other bits are `ABOVE`."""
    if PTX:  # one instruction, where the compiler would make two
        byte = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,n,n", [word, ABOVE, 0x7650 + index], tl.int32, True, 1
        )
    else:
        byte = word >> 8 * index & 0xFF | ABOVE
    return byte.to(tl.float32, bitcast=True)


@triton.jit
def subnormal(codes, index, PTX: tl.constexpr):
    """One of a word's four codes, times 2^-149."""
    return _byte(codes, index, 0, PTX)


@triton.jit
def _join_four(a, b, c, d):
    """In this order, along two new last dimensions."""
    return tl.join(tl.join(a, c), tl.join(b, d))


@triton.jit
def read_span(
    data, grids, tile, lane, span, columns,
    TYPE: tl.constexpr, N: tl.constexpr, PTX: tl.constexpr, EXACT: tl.constexpr,
):  # fmt: skip
    """[rows, SPAN]: the weights in float32 if `EXACT`; else in bfloat16, and divided by REST."""
    # A thread has two words of each group, so it works out a scale once for eight weights.
    word, lane, groups = tl.arange(0, 4)[None, :], lane[:, None], ()
    BY: tl.constexpr = None if EXACT else LIFT
    for group in tl.static_range(4):
        block = find_block(data, tile[:, None], span, group, columns, TYPE, N)
        codes, scales, minimums = read_group(
            block, lane, grids, span, word, group, 4, TYPE, N, BY, PTX
        )
        halves = ()
        for half in tl.static_range(2):
            scale, minimum, weights = scales[half % len(scales)], minimums[half % len(scales)], ()
            for byte in tl.static_range(4):
                if EXACT:  # MXFP4's scales leave no room for LIFT. These bits are 2^23 + the code.
                    centred = _byte(codes[half], byte, 0x4B000000, PTX) - (2.0**23 + _zero(TYPE))
                    weight = centred * scale - minimum
                else:
                    weight = (subnormal(codes[half], byte, PTX) * scale - minimum).to(tl.bfloat16)
                weights += (weight,)
            halves += (_join_four(*weights),)
        groups += (tl.join(*halves),)
    return _join_four(*groups).permute(0, 5, 6, 4, 1, 2, 3).reshape(tile.shape[0], SPAN)
