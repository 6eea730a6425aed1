"""The packed types as Triton reads them, in the layout of `Packed` with `N` rows to a tile.

A row is read in spans of 128 weights. A span has four groups of 32, and a group has eight words
of four codes, a byte each. All arguments broadcast, so each kernel chooses what its threads hold;
where the group is a constant, so are the shifts, and groups that share bytes share their loads.
`formats/` describes the same bytes for the CPU, whose compiler unrolls a whole block.
"""

import triton
import triton.language as tl

SPAN = tl.constexpr(128)
NIBBLES, SIXES = tl.constexpr(0x0F0F0F0F), tl.constexpr(0x3F3F3F3F)

# A masked code, read as a float32, is a subnormal number: the code times 2^-149. GPUs multiply
# those at full speed, which spares converting it. The other factor is first raised by LIFT, so
# that the product is a normal number, and the sum is raised by REST at the end.
LIFT, REST = tl.constexpr(2.0**80), tl.constexpr(2.0**69)


@triton.constexpr_function
def is_packed(name: str) -> bool:
    return name.startswith("Q")


@triton.constexpr_function
def _block_bytes(name: str) -> int:
    small = {"Q4_0": 18, "Q4_1": 20, "Q5_0": 22, "Q5_1": 24, "Q8_0": 34}
    floats = {"F32": 4, "F16": 2, "BF16": 2}
    return (small | floats | {"Q4_K": 144, "Q5_K": 176, "Q6_K": 210})[name]


@triton.constexpr_function
def _block_size(name: str) -> int:
    return 256 if name.endswith("K") else 32 if name.startswith("Q") else 1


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
    index = span // 2 if _block_size(TYPE) == 256 else 4 * span + group
    index = tl.minimum(index, columns // _block_size(TYPE) - 1)
    return data + tile * row_bytes(columns, TYPE) * N + index * (_block_bytes(TYPE) * N)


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
def _byte(word, index, PTX: tl.constexpr):
    if PTX:  # one instruction, where the compiler would make two
        byte = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, 0, $2;", "=r,r,r", [word, 0x4440 + index], tl.int32, True, 1
        )
    else:
        byte = word >> 8 * index & 0xFF
    return byte


@triton.jit
def read_codes(block, lane, span, group, word, TYPE: tl.constexpr, N: tl.constexpr):
    second = span & 1  # of the two in a block of 256
    if TYPE == "Q4_K" or TYPE == "Q5_K":
        at = _block_bytes(TYPE) - 128 + 64 * second + 4 * word
        codes = _word(block, lane, at + group // 2 * 32, N) >> group % 2 * 4 & NIBBLES
        if TYPE == "Q5_K":
            high = _word(block, lane, 16 + 4 * word, N) >> 4 * second
            codes |= high << 4 - group & 0x10101010
    elif TYPE == "Q6_K":
        low = _word(block, lane, 64 * second + 4 * word + group % 2 * 32, N) >> group // 2 * 4
        high = _word(block, lane, 128 + 32 * second + 4 * word, N) >> 2 * group
        codes = low & NIBBLES | high << 4 & 0x30303030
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
def read_scales(
    block, lane, span, group, side,
    TYPE: tl.constexpr, N: tl.constexpr, BY: tl.constexpr, PTX: tl.constexpr,
):  # fmt: skip
    """Of a group's first or second half: weight = scale / BY * code - minimum * REST."""
    second = span & 1
    if TYPE == "Q6_K":
        four = _word(block, lane, 192 + 8 * second + group // 2 * 4, N)
        signed = four << 24 - 8 * (group % 2 * 2 + side) >> 24
        unit = _half(block, lane, 208, N)
        scale, minimum = (
            unit * BY * signed.to(tl.float32),
            unit * (32 / REST) * signed.to(tl.float32),
        )
    elif TYPE == "Q4_K" or TYPE == "Q5_K":
        scales, minimums = _word(block, lane, 4, N), _word(block, lane, 8, N)
        extra, tops = _word(block, lane, 12, N), 0x30303030
        scales = tl.where(second == 0, scales & SIXES, extra & NIBBLES | scales >> 2 & tops)
        minimums = tl.where(
            second == 0, minimums & SIXES, extra >> 4 & NIBBLES | minimums >> 2 & tops
        )
        scale = _half(block, lane, 0, N) * BY * _byte(scales, group, PTX).to(tl.float32)
        minimum = _half(block, lane, 2, N) * (1 / REST) * _byte(minimums, group, PTX).to(tl.float32)
    else:
        unit = _half(block, lane, 0, N)
        scale = unit * BY
        if TYPE == "Q4_1" or TYPE == "Q5_1":
            minimum = _half(block, lane, 2, N) * (-1 / REST)
        else:
            minimum = unit * ((8 if TYPE == "Q4_0" else 16 if TYPE == "Q5_0" else 128) / REST)
    return scale, minimum


@triton.jit
def subnormal(codes, index, PTX: tl.constexpr):
    """One of a word's four codes, times 2^-149."""
    return _byte(codes, index, PTX).to(tl.float32, bitcast=True)


@triton.jit
def _join_four(a, b, c, d):
    """In this order, along two new last dimensions."""
    return tl.join(tl.join(a, c), tl.join(b, d))


@triton.jit
def read_span(
    data, tile, lane, span, columns,
    TYPE: tl.constexpr, N: tl.constexpr, PTX: tl.constexpr, DTYPE: tl.constexpr,
):  # fmt: skip
    """[rows, SPAN]: the weights, divided by REST."""
    word, lane, groups = tl.arange(0, 8)[None, :], lane[:, None], ()
    for group in tl.static_range(4):
        block = find_block(data, tile[:, None], span, group, columns, TYPE, N)
        codes = read_codes(block, lane, span, group, word, TYPE, N)
        scale, minimum = read_scales(block, lane, span, group, word // 4, TYPE, N, LIFT, PTX)
        weights = ()
        for byte in tl.static_range(4):
            weights += ((subnormal(codes, byte, PTX) * scale - minimum).to(DTYPE),)
        groups += (_join_four(*weights),)
    return _join_four(*groups).permute(0, 4, 5, 1, 2, 3).reshape(tile.shape[0], SPAN)
