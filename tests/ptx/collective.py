"""Instructions in which the lanes of a warp work together: shuffles, votes and matrices."""

import re

from .memory import address
from .operands import bits_of, c_type, decoded, encoded

# The lane to read from, and whether it is in reach; `b` is the instruction's second source.
_SHUFFLES = {
    "up": ("lane - b", "from >= last"),
    "down": ("lane + b", "from <= last"),
    "bfly": ("lane ^ b", "from <= last"),
    "idx": ("lane & segment | b & ~segment", "from <= last"),
}
_VOTES = {"ballot.b32": "votes", "all.pred": "votes == ALL", "any.pred": "votes != 0"}
_REDUCTIONS = {"add": "a + b", "min": "MIN(a, b)", "max": "MAX(a, b)"}
_REDUCTIONS |= {"and": "a & b", "or": "a | b", "xor": "a ^ b"}
_MATRICES = r"(ld|st)matrix\.sync\.aligned\.m8n8\.x[124](\.trans)?\.shared(?:::cta)?\.b16"
_MMA = (
    r"mma\.sync\.aligned\.m(8|16)n8k(?:8|16|32)\.row\.col"
    r"(?:\.(f32)\.(f16|bf16|tf32)\.(\3)\.f32|(?:\.satfinite)?\.(s32)\.([su]8)\.([su]8)\.s32)"
)


def translate(opcode, operands):
    if opcode == "bar.warp.sync":
        return _whole(*operands) + "warp->synced = ++warp->block->clock;"
    if match := re.fullmatch(r"shfl\.sync\.(up|down|bfly|idx)\.b32", opcode):
        return _whole(operands[-1]) + _shuffle(*_SHUFFLES[match[1]], *operands[:-1])
    if (vote := opcode.removeprefix("vote.sync.")) in _VOTES:
        [result], [source], members = operands
        votes = f"u32 votes = 0; LANES votes |= ({source.own} & 1) << lane;"
        return f"{_whole(members)} {votes} LANES {result.own} = {_VOTES[vote]};"
    if match := re.fullmatch(rf"redux\.sync\.({'|'.join(_REDUCTIONS)})\.([sub]32)", opcode):
        return _whole(operands[-1]) + _reduction(_REDUCTIONS[match[1]], match[2], *operands[:-1])
    if match := re.fullmatch(_MATRICES, opcode):
        return (_load_matrices if match[1] == "ld" else _store_matrices)(match[2], *operands)
    if match := re.fullmatch(_MMA, opcode):
        rows, *types = filter(None, match.groups())
        return _multiply(int(rows) // 8, *types, *operands)
    return None


def _whole(members):
    return f'if ({members[0].lanes}[0] != ALL) FAIL(0, "the executor knows only whole warps");'


def _shuffle(source, reaches, results, a, b, c):
    value, *in_reach = results
    return f"""
        u32 values[32];
        memcpy(values, {a[0].lanes}, sizeof values);
        FOR(lane, 32) {{
            int b = {b[0].own} & 31, segment = {c[0].own} >> 8 & 31;
            int last = lane & segment | {c[0].own} & 31 & ~segment, from = {source};
            {value.own} = values[{reaches} ? from : lane];
            {"".join(f"{predicate.own} = {reaches};" for predicate in in_reach)}
        }}"""


def _reduction(expression, type, result, source):
    return f"""
        {c_type(type)} a = {source[0].lanes}[0];
        for (int lane = 1; lane < 32; lane++) {{
            {c_type(type)} b = {source[0].own};
            a = {expression};
        }}
        LANES {result[0].own} = a;"""


# In the order of its lanes, a register holds a matrix of 8 rows of 16 bytes. Lane 8m + r gives the
# address of row r of matrix m. The access is the whole warp's, so its stamp names no lane.


def _load_matrices(transposed, registers, place):
    copies = (
        f"FOR(r, 8) FOR(c, 8) ((u16 *){x.lanes})[8 * r + c] = rows[8 * {m} + c][r];"
        if transposed
        else f"memcpy({x.lanes}, rows[8 * {m}], 128);"
        for m, x in enumerate(registers)
    )
    return f"""
        u16 rows[32][8];
        FOR(lane, {8 * len(registers)})
            load_shared(warp, SEVERAL, {address(place)}, rows[lane], 16);
        {" ".join(copies)}"""


def _store_matrices(transposed, place, registers):
    element = "8 * c + r" if transposed else "8 * r + c"
    copies = (
        f"FOR(r, 8) FOR(c, 8) rows[8 * {m} + r][c] = ((u16 *){x.lanes})[{element}];"
        for m, x in enumerate(registers)
    )
    return f"""
        u16 rows[32][8];
        {" ".join(copies)}
        FOR(lane, {8 * len(registers)})
            store_shared(warp, lane, {address(place)}, rows[lane], 16);"""


def _multiply(halves, total, left, right, d, a, b, c):
    """D = A B + C. A register is 8 rows of A, or 8 columns of B, for 16 bytes along K.

    A's registers go down, then across. A lane has two adjacent columns in each 8 rows of C and D.
    """
    bits = bits_of(left)
    width = 128 // bits

    def unpacked(name, registers, type):
        return f"{total} {name}[{len(registers)}][8 * {width}];" + "".join(
            f"FOR(e, 8 * {width}) {name}[{i}][e] = {decoded(f'((u{bits} *){x.lanes})[e]', type)};"
            for i, x in enumerate(registers)
        )

    places = [f"sums[{i // 2}][2 * lane + {i % 2}]" for i in range(len(c))]
    reads = (f"{s} = {decoded(x.own, total)};" for s, x in zip(places, c, strict=True))
    writes = (f"{x.own} = {encoded(s, total)};" for s, x in zip(places, d, strict=True))
    return f"""
        {unpacked("A", a, left)} {unpacked("B", b, right)}
        typedef {total} Row __attribute__((vector_size(32), aligned(4)));
        {total} sums[{halves}][64];
        LANES {{ {" ".join(reads)} }}
        FOR(part, {len(b)}) FOR(k, {width}) {{
            Row across;
            FOR(n, 8) across[n] = B[part][{width} * n + k];
            _Pragma("GCC unroll 16") FOR(m, {8 * halves})
                ((Row *)sums)[m] += A[{halves} * part + m / 8][{width} * (m % 8) + k] * across;
        }}
        LANES {{ {" ".join(writes)} }}"""
