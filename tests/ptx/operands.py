"""Writes the C that reads and writes an instruction's operands, as values of PTX's types."""

import re
from typing import NamedTuple

C = r"""
#define BITS(name, to, from) \
    INLINE to name(from x) { union { from x; to y; } both = {x}; return both.y; }
BITS(from_f32, f32, u32) BITS(to_f32, u32, f32) BITS(from_f64, f64, u64) BITS(to_f64, u64, f64)

// The narrow floats are computed in float32, and rounded to the nearest even when written.
INLINE f32 from_bf16(u16 x) { return from_f32((u32)x << 16); }
INLINE u16 to_bf16(f32 x) {
    return x != x ? 0x7fff : (to_f32(x) + 0x7fff + (to_f32(x) >> 16 & 1)) >> 16;
}
INLINE f32 from_f16(u16 x) {
    u32 size = x & 0x7fff, bias = size >= 0x7c00 ? 255 - 31 : 127 - 15;
    u32 bits = size < 0x400 ? to_f32((s32)size * 0x1p-24f) : (size << 13) + (bias << 23);
    return from_f32(bits | (u32)(x >> 15) << 31);
}
INLINE u16 to_f16(f32 x) {
    u32 size = to_f32(x) & 0x7fffffff;
    u32 normal = (size - ((127 - 15) << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    u32 subnormal = to_f32(from_f32(size) + 0.5f) - to_f32(0.5f);  // 0.5's last place is 2^-24
    u32 bits = size < to_f32(0x1p-14f) ? subnormal : size >= to_f32(65520) ? 0x7c00 : normal;
    return x != x ? 0x7fff : bits | to_f32(x) >> 31 << 15;
}
INLINE f32 from_tf32(u32 x) { return from_f32(x & ~0x1fff); }
INLINE f32 flushed(f32 x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }
"""


def bits_of(type):
    return 32 if type == "pred" else int(re.search(r"\d+", type)[0])


def c_type(type):
    if "f" in type:
        return "f64" if type == "f64" else "f32"
    return "u32" if type == "pred" else type.replace("b", "u")


def decoded(bits, type):
    """A register may be wider than the type; its low bits count."""
    if type == "pred":
        return f"({bits} != 0)"
    return f"from_{type}({bits})" if "f" in type else f"({c_type(type)})({bits})"


def encoded(value, type):
    """Assigning this to a wider register extends a signed type by its sign, as PTX does."""
    if type == "pred":
        return f"(({value}) & 1)"
    return f"to_{type}({value})" if "f" in type else f"({c_type(type)})({value})"


class Operand(NamedTuple):
    """One of an instruction's registers, as the function that runs the instruction sees it."""

    index: int
    bits: int

    @property
    def lanes(self):
        return f"r{self.index}"

    @property
    def own(self):
        return f"{self.lanes}[lane]"

    def declaration(self):
        return f"u{self.bits} *{self.lanes} = (void *)(warp->registers + operands[{self.index}]);"

    def set(self, bits):
        """Only in the lanes that take part. As a selection, this can be vectorized."""
        return f"{{ u{self.bits} new = {bits}; {self.own} = TAKES_PART ? new : {self.own}; }}"
