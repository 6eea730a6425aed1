"""The packed types as Triton reads them, in the layout of `Packed` with `N` rows to a tile.

A unit is 32 consecutive weights of a row, and a word is four of their codes, a byte each. All
arguments broadcast, so each kernel chooses what its threads hold. `formats/` describes the same
bytes for the CPU, whose compiler unrolls a whole block; here a thread takes one unit of it.
"""

import triton
import triton.language as tl

NIBBLES = tl.constexpr(0x0F0F0F0F)


@triton.constexpr_function
def _block_bytes(name: str) -> int:
    small = {"Q4_0": 18, "Q4_1": 20, "Q5_0": 22, "Q5_1": 24, "Q8_0": 34}
    return (small | {"Q4_K": 144, "Q5_K": 176, "Q6_K": 210})[name]


@triton.constexpr_function
def _block_units(name: str) -> int:
    return 8 if name.endswith("K") else 1


@triton.constexpr_function
def _zero(name: str) -> int:
    return {"Q4_0": 8, "Q5_0": 16, "Q8_0": 128, "Q6_K": 32}.get(name, 0)


@triton.jit
def find_block(data, tile, unit, columns, TYPE: tl.constexpr, N: tl.constexpr):
    per_row = columns // (32 * _block_units(TYPE))
    block = tile.to(tl.int64) * per_row + unit // _block_units(TYPE)  # tables pass 2 GiB
    return data + block * (_block_bytes(TYPE) * N)


@triton.jit
def _word(block, lane, offset, N: tl.constexpr):
    if N == 1:  # the file's own blocks are aligned to two bytes only
        at = (block + offset).to(tl.pointer_type(tl.uint16))
        word = tl.load(at).to(tl.int32) | tl.load(at + 1).to(tl.int32) << 16
    else:
        word = tl.load((block + offset * N).to(tl.pointer_type(tl.int32)) + lane)
    return word


@triton.jit
def _half(block, lane, offset, N: tl.constexpr):
    return tl.load((block + offset * N).to(tl.pointer_type(tl.float16)) + lane).to(tl.float32)


@triton.jit
def read_codes(block, lane, unit, word, TYPE: tl.constexpr, N: tl.constexpr):
    """One of a unit's eight words."""
    if TYPE == "Q4_K":
        codes = _word(block, lane, 16 + (unit & 6) * 16 + 4 * word, N) >> (unit & 1) * 4 & NIBBLES
    elif TYPE == "Q5_K":
        low = _word(block, lane, 48 + (unit & 6) * 16 + 4 * word, N) >> (unit & 1) * 4
        high = _word(block, lane, 16 + 4 * word, N) >> (unit & 7)
        codes = low & NIBBLES | (high & 0x01010101) << 4
    elif TYPE == "Q6_K":
        low = _word(block, lane, (unit & 4) * 16 + (unit & 1) * 32 + 4 * word, N) >> (unit & 2) * 2
        high = _word(block, lane, 128 + (unit & 4) * 8 + 4 * word, N) >> (unit & 3) * 2
        codes = low & NIBBLES | (high & 0x03030303) << 4
    elif TYPE == "Q8_0":
        codes = _word(block, lane, 2 + 4 * word, N) ^ -0x7F7F7F80  # adds 128 to each signed byte
    else:  # these end in 16 bytes of nibbles, after the fifth bits if there are any
        low = _word(block, lane, _block_bytes(TYPE) - 16 + 4 * (word & 3), N)
        codes = low >> (word & 4) & NIBBLES
        if TYPE == "Q5_0" or TYPE == "Q5_1":
            fifth = _word(block, lane, _block_bytes(TYPE) - 20, N) >> 4 * word & 15
            codes |= fifth * 0x02040810 & 0x10101010  # four adjacent bits to bit 4 of each byte
    return codes


@triton.jit
def read_scales(block, lane, unit, side, TYPE: tl.constexpr, N: tl.constexpr):
    """Of a unit's first or second half: weight = scale * value - minimum."""
    minimum = 0.0
    if TYPE == "Q6_K":
        four = _word(block, lane, 192 + (unit & 6) * 2, N)
        signed = four << 24 - 8 * ((unit & 1) * 2 + side) >> 24
        scale = _half(block, lane, 208, N) * signed.to(tl.float32)
    elif TYPE == "Q4_K" or TYPE == "Q5_K":
        shift = (unit & 3) * 8
        scales = _word(block, lane, 4, N) >> shift
        minimums = _word(block, lane, 8, N) >> shift
        extra = _word(block, lane, 12, N) >> shift
        scales = tl.where((unit & 4) == 0, scales & 63, extra & 15 | scales >> 2 & 48)
        minimums = tl.where((unit & 4) == 0, minimums & 63, extra >> 4 & 15 | minimums >> 2 & 48)
        scale = _half(block, lane, 0, N) * scales.to(tl.float32)
        minimum = _half(block, lane, 2, N) * minimums.to(tl.float32)
    else:
        scale = _half(block, lane, 0, N)
        if TYPE == "Q4_1" or TYPE == "Q5_1":
            minimum = -_half(block, lane, 2, N)
    return scale, minimum


@triton.jit
def values(codes, TYPE: tl.constexpr):
    """A word's four codes, less the type's zero, as floats.

    Each byte is laid into the mantissa of a power of two, which is then subtracted: exact, and
    clear of the GPU's slow unit for converting integers.
    """
    EVEN: tl.constexpr = 2.0**23 + _zero(TYPE)
    ODD: tl.constexpr = 2.0**15 + _zero(TYPE)
    upper = codes >> 16
    return (
        (codes & 0xFF | 0x4B000000).to(tl.float32, bitcast=True) - EVEN,
        (codes & 0xFF00 | 0x47000000).to(tl.float32, bitcast=True) - ODD,
        (upper & 0xFF | 0x4B000000).to(tl.float32, bitcast=True) - EVEN,
        (upper & 0xFF00 | 0x47000000).to(tl.float32, bitcast=True) - ODD,
    )


@triton.jit
def read_weights(
    data, tile, lane, first, columns, UNITS: tl.constexpr, TYPE: tl.constexpr, N: tl.constexpr
):
    """Float32 [32 * UNITS, rows] from unit `first` on. Past a row's end, its last unit repeats."""
    word = tl.arange(0, 8)[:, None, None]
    unit = tl.minimum(first + tl.arange(0, UNITS), columns // 32 - 1)[None, :, None]
    block = find_block(data, tile[None, None, :], unit, columns, TYPE, N)
    lanes = lane[None, None, :]
    a, b, c, d = values(read_codes(block, lanes, unit, word, TYPE, N), TYPE)
    scale, minimum = read_scales(block, lanes, unit, word // 4, TYPE, N)
    even = tl.join(scale * a - minimum, scale * c - minimum)
    odd = tl.join(scale * b - minimum, scale * d - minimum)
    return tl.join(even, odd).permute(1, 0, 3, 4, 2).reshape(32 * UNITS, tile.shape[0])
