"""Instructions in which each lane computes from its own registers, as the PTX ISA defines them.

Those marked `approx` or `full` are computed exactly here; a card's are a few last places off.
"""

import re

from .operands import bits_of, c_type, decoded, encoded

C = r"""
#define MIN(a, b) ((a) < (b) || (b) != (b) ? (a) : (b))  // of a number and a NaN, the number
#define MAX(a, b) ((a) > (b) || (b) != (b) ? (a) : (b))

INLINE u32 permuted_byte(u32 a, u32 b, u32 selector) {
    u32 byte = (selector & 4 ? b : a) >> 8 * (selector & 3) & 255;
    return selector & 8 ? (byte >> 7) * 255 : byte;
}
INLINE u32 truth_table(u32 a, u32 b, u32 c, u32 table) {
    u32 result = 0;
    _Pragma("GCC unroll 8") FOR(i, 8)
        result |= -(table >> i & 1) & (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c);
    return result;
}
#define BIT_FIELDS(t, n) \
    INLINE t extract_##t(t a, u32 start, u32 length) { \
        u32 first = MIN(start, n - 1), kept = MIN(length, n - first); \
        t field = (t)((u##n)(a >> first) << ((n - kept) & (n - 1))) >> ((n - kept) & (n - 1)); \
        return length == 0 || (start >= n && a >= 0) ? 0 : field; \
    }
BIT_FIELDS(u32, 32) BIT_FIELDS(s32, 32) BIT_FIELDS(u64, 64) BIT_FIELDS(s64, 64)
INLINE u32 inserted(u32 field, u32 into, u32 start, u32 length) {
    u32 mask = start > 31 ? 0 : (length > 31 ? ALL : (1u << length) - 1) << start;
    return into & ~mask | field << (start & 31) & mask;
}
INLINE u32 reversed(u32 a) {
    u32 result = 0;
    FOR(bit, 32) result |= (a >> bit & 1) << (31 - bit);
    return result;
}
"""

INTEGER = r"\.(?P<t>[su](?:16|32|64))"
BITS = r"\.(?P<t>b(?:16|32|64))"
LOGICAL = r"\.(?P<t>b(?:16|32|64)|pred)"
FLOAT = r"(?:\.ftz)?\.(?P<t>f64|(?:f32|f16|bf16)(?:x2)?)"
ANY = r"\.(?P<t>[subf](?:16|32|64)|pred)"
NEAREST, APPROXIMATE = r"(?:\.rn)?", r"\.(?:rn|approx|full)"

# The opcode; the types of the result and of a, b, c and d; the result. `t` is the opcode's type,
# `n` its bits, and `w` the type that is twice as wide.
EXPRESSIONS = [
    ("mov" + ANY, "t t", "a"),
    (r"cvta(\.to)?\.global\.(?P<t>u64)", "t t", "a"),
    ("selp" + ANY, "t t t pred", "c ? a : b"),
    ("add" + INTEGER, "t t t", "a + b"),
    ("sub" + INTEGER, "t t t", "a - b"),
    (r"mul\.lo" + INTEGER, "t t t", "a * b"),
    (r"mad\.lo" + INTEGER, "t t t t", "a * b + c"),
    (r"mul\.hi" + INTEGER, "t t t", "({w})a * b >> {n}"),
    (r"mad\.hi" + INTEGER, "t t t t", "(({w})a * b >> {n}) + c"),
    (r"mul\.wide" + INTEGER, "w t t", "({w})a * b"),
    (r"mad\.wide" + INTEGER, "w t t w", "({w})a * b + c"),
    # A card does not trap on these, and lanes that take no part hold anything.
    ("div" + INTEGER, "t t t", "b == 0 ? -1 : b < 0 && b == -1 ? -a : a / b"),
    ("rem" + INTEGER, "t t t", "b == 0 ? -1 : b < 0 && b == -1 ? 0 : a % b"),
    ("neg" + INTEGER, "t t", "-a"),
    ("abs" + INTEGER, "t t", "a < 0 ? -a : a"),
    ("min" + INTEGER, "t t t", "MIN(a, b)"),
    ("max" + INTEGER, "t t t", "MAX(a, b)"),
    ("and" + LOGICAL, "t t t", "a & b"),
    ("or" + LOGICAL, "t t t", "a | b"),
    ("xor" + LOGICAL, "t t t", "a ^ b"),
    ("not" + LOGICAL, "t t", "~a"),
    (r"lop3\.(?P<t>b32)", "t t t t t", "truth_table(a, b, c, d)"),
    ("shl" + BITS, "t t u32", "b < {n} ? a << b : 0"),
    (r"shr\.(?P<t>[ub](?:16|32|64))", "t t u32", "b < {n} ? a >> b : 0"),
    (r"shr\.(?P<t>s(?:16|32|64))", "t t u32", "a >> MIN(b, {n} - 1)"),
    (r"shf\.l\.wrap\.(?P<t>b32)", "t t t t", "((u64)b << 32 | a) << (c & 31) >> 32"),
    (r"shf\.r\.wrap\.(?P<t>b32)", "t t t t", "((u64)b << 32 | a) >> (c & 31)"),
    (r"shf\.l\.clamp\.(?P<t>b32)", "t t t t", "((u64)b << 32 | a) << MIN(c, 32) >> 32"),
    (r"shf\.r\.clamp\.(?P<t>b32)", "t t t t", "((u64)b << 32 | a) >> MIN(c, 32)"),
    (r"bfe\.(?P<t>[su](?:32|64))", "t t u8 u8", "extract_{t}(a, b, c)"),
    (r"bfi\.(?P<t>b32)", "t t t u8 u8", "inserted(a, b, c, d)"),
    (r"brev\.(?P<t>b32)", "t t", "reversed(a)"),
    ("popc" + BITS, "u32 t", "__builtin_popcountll(a)"),
    ("clz" + BITS, "u32 t", "a ? __builtin_clzll(a) - (64 - {n}) : {n}"),
    (
        r"prmt\.(?P<t>b32)",
        "t t t t",
        " | ".join(f"permuted_byte(a, b, c >> {4 * i}) << {8 * i}" for i in range(4)),
    ),
    (
        r"dp4a\.(?P<x>[su])32\.(?P<y>[su])32",
        "u32 u32 u32 u32",
        " + ".join(f"({{x}}8)(a >> {8 * i}) * ({{y}}8)(b >> {8 * i})" for i in range(4)) + " + c",
    ),
    (
        r"dp2a\.lo\.(?P<x>[su])32\.(?P<y>[su])32",
        "u32 u32 u32 u32",
        "({x}16)a * ({y}8)b + ({x}16)(a >> 16) * ({y}8)(b >> 8) + c",
    ),
    (
        r"dp2a\.hi\.(?P<x>[su])32\.(?P<y>[su])32",
        "u32 u32 u32 u32",
        "({x}16)a * ({y}8)(b >> 16) + ({x}16)(a >> 16) * ({y}8)(b >> 24) + c",
    ),
    ("add" + NEAREST + FLOAT, "t t t", "a + b"),
    ("sub" + NEAREST + FLOAT, "t t t", "a - b"),
    ("mul" + NEAREST + FLOAT, "t t t", "a * b"),
    (r"fma\.rn" + FLOAT, "t t t t", "fma{f}(a, b, c)"),
    ("div" + APPROXIMATE + FLOAT, "t t t", "a / b"),
    ("rcp" + APPROXIMATE + FLOAT, "t t", "1 / a"),
    ("sqrt" + APPROXIMATE + FLOAT, "t t", "sqrt{f}(a)"),
    (r"rsqrt\.approx" + FLOAT, "t t", "1 / sqrt{f}(a)"),
    (r"ex2\.approx" + FLOAT, "t t", "exp2f(a)"),
    (r"lg2\.approx" + FLOAT, "t t", "log2f(a)"),
    (r"(?P<x>sin|cos|tanh)\.approx" + FLOAT, "t t", "{x}f(a)"),
    ("neg" + FLOAT, "t t", "-a"),
    ("abs" + FLOAT, "t t", "fabs{f}(a)"),
    ("copysign" + FLOAT, "t t t", "copysign{f}(b, a)"),
    ("min" + FLOAT, "t t t", "MIN(a, b)"),
    ("max" + FLOAT, "t t t", "MAX(a, b)"),
    ("min" + FLOAT, "t t t t", "MIN(MIN(a, b), c)"),
    ("max" + FLOAT, "t t t t", "MAX(MAX(a, b), c)"),
    (r"min\.NaN" + FLOAT, "t t t", "a < b || a != a ? a : b"),
    (r"max\.NaN" + FLOAT, "t t t", "a > b || a != a ? a : b"),
    (r"cvt\.rna\.tf32\.f32", "u32 u32", "(a + 0x1000) & ~0x1fff"),
    (r"cvt\.rn\.(?P<x>b?f16)x2\.f32", "u32 f32 f32", "(u32)to_{x}(a) << 16 | to_{x}(b)"),
]

_ORDERED = {"eq": "a == b", "ne": "a < b || a > b", "lt": "a < b", "le": "a <= b"}
_ORDERED |= {"gt": "a > b", "ge": "a >= b"}
_COMPARISONS = _ORDERED | {f"{name}u": f"{c} || a != a || b != b" for name, c in _ORDERED.items()}
_COMPARISONS |= {"lo": "a < b", "ls": "a <= b", "hi": "a > b", "hs": "a >= b"}
_COMPARISONS |= {"num": "a == a && b == b", "nan": "a != a || b != b"}
_COMPARED = r"(?:\.ftz)?\.(?P<t>[subf](?:16|32|64)|bf16)"
for _name, _test in _COMPARISONS.items():
    EXPRESSIONS.append((rf"setp\.{_name}{_COMPARED}", "pred t t", _test))
    EXPRESSIONS += [
        (rf"setp\.{_name}\.{word}{_COMPARED}", "pred t t pred", f"({_test}) {operator} c")
        for word, operator in {"and": "&", "or": "|", "xor": "^"}.items()
    ]

_WIDER = {"s64": "__int128", "u64": "unsigned __int128"}
_TO_INTEGER = {"rni": "nearbyint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
_NUMBER = r"([su](?:8|16|32|64)|f16|bf16|f32|f64)"


def translate(opcode, operands):
    if all(len(operand) == 1 for operand in operands):
        registers = [register for (register,) in operands]
        found = _conversion(opcode) or _expression(opcode, len(registers))
        return found and _each_lane(registers, *found, flush=".ftz" in opcode)
    if re.fullmatch(r"mov\.b(16|32|64)", opcode):
        return _repacking(*operands, bits_of(opcode))
    return None


def _expression(opcode, count):
    stem = opcode.partition(".")[0]
    for pattern, types, expression in EXPRESSIONS:
        if (pattern.startswith((stem, "(")) and len(types.split()) == count) and (
            match := re.fullmatch(pattern, opcode)
        ):
            names = match.groupdict()
            if type := names.get("t"):
                wide = _WIDER.get(type, f"{type[0]}{2 * bits_of(type)}")
                names |= {"n": bits_of(type), "w": wide, "f": "" if type == "f64" else "f"}
            return [names.get(each, each) for each in types.split()], expression.format(**names)
    return None


def _conversion(opcode):
    pattern = rf"cvt(?:\.(rn|r[nzmp]i))?(?:\.ftz)?(\.sat)?\.{_NUMBER}\.{_NUMBER}"
    if not (match := re.fullmatch(pattern, opcode)):
        return None
    rounding, saturates, target, source = match.groups()
    value = f"{_TO_INTEGER[rounding]}(a)" if rounding in _TO_INTEGER else "a"
    if "f" in target and saturates:
        value = f"MIN(MAX({value}, 0), 1)"
    elif "f" not in target and (saturates or "f" in source):  # floats always saturate
        most = f"{'U' * (target[0] == 'u')}INT{bits_of(target)}_MAX"
        least = f"(-{most} - 1)" if target[0] == "s" else "0"
        exact = f"(long double){value}"  # it holds every integer, so the signs may differ
        value = f"a != a ? 0 : {exact} >= {most} ? {most} : {exact} <= {least} ? {least} : "
        value += f"({target}){exact}"
    return [target, source], value


def _each_lane(registers, types, expression, flush):
    """A type like f16x2 is two values side by side, each computed alone."""
    (result, *sources), parts = registers, []
    for half in range(2 if types[0].endswith("x2") else 1):
        made, *read = (type.removesuffix("x2") for type in types)
        shift, lines = half * bits_of(made), []
        for name, source, type in zip("abcd", sources, read, strict=False):
            value = decoded(f"({source.own} >> {shift})", type)
            lines.append(f"{c_type(type)} {name} = {_flushed(value, type, flush)};")
        value = encoded(_flushed(f"({expression})", made, flush), made)
        parts.append(f"{{ {' '.join(lines)} bits |= (u{result.bits}){value} << {shift}; }}")
    return f"LANES {{ u{result.bits} bits = 0; {' '.join(parts)} {result.set('bits')} }}"


def _flushed(value, type, flush):
    if flush and type == "f16":
        return f"(fabsf({value}) < 0x1p-14f ? 0 * {value} : {value})"
    return f"flushed({value})" if flush and type in ("f32", "bf16") else value


def _repacking(results, sources, bits):
    """`mov` joins narrow registers into a wide one, or splits one; the first is the lowest."""
    taken, given = bits // len(sources), bits // len(results)
    parts = (f"(u{bits})(u{taken}){x.own} << {taken * i}" for i, x in enumerate(sources))
    writes = (x.set(f"(u{given})(whole >> {given * i})") for i, x in enumerate(results))
    return f"LANES {{ u{bits} whole = {' | '.join(parts)}; {' '.join(writes)} }}"
