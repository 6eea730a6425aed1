"""Loads, stores, atomics and cp.async, with checks of bounds, alignment and races.

Each byte of shared memory has a stamp of who last wrote it and when, and another of who has read
it. Two threads race if one of them writes, and no barrier that both passed lies between them.
"""

import re

from .operands import bits_of, c_type, decoded, encoded

C = r"""
APART Range range_of(Warp *warp, int lane, u64 address, u32 size) {
    const Range *ranges = warp->block->ranges;
    int low = 0, high = warp->block->range_count;
    while (low < high) {
        int middle = (low + high) / 2;
        if (ranges[middle].start <= address) low = middle + 1; else high = middle;
    }
    if (!low) FAIL(lane, "out of bounds: %#lx is before every tensor", address);
    Range range = ranges[low - 1];
    if (address >= range.stop || address + size > range.stop)
        FAIL(lane, "out of bounds: %u bytes at byte %lu of a tensor of %lu", size,
             address - range.start, range.stop - range.start);
    return range;
}

// `last` saves the search, since lanes mostly use one tensor.
INLINE void *global(Warp *warp, int lane, u64 address, u32 size, u32 alignment, Range *last) {
    if (address % alignment) FAIL(lane, "misaligned: %u bytes at %#lx", alignment, address);
    if (address < last->start || address >= last->stop || address + size > last->stop)
        *last = range_of(warp, lane, address, size);
    return (void *)address;
}

// A stamp is the clock, then six bits each of warp and lane, which may say SEVERAL.
#define SEVERAL 63
#define IN_FLIGHT ALL

INLINE u32 stamp(Warp *warp, int lane) {
    return warp->block->clock << 12 | warp->index << 6 | lane;
}

// Whether no barrier has come since a stamp, if it is another warp's; and if it is any thread's.
INLINE u32 other_warp(Warp *warp, u32 earlier) {
    return (earlier >> 12 >= warp->block->synced) & ((earlier >> 6 & 63) != warp->index);
}
INLINE u32 unordered(Warp *warp, u32 earlier, u32 mine) {
    u32 other_lane = ((earlier & 63) != (mine & 63)) | ((mine & 63) == SEVERAL);
    u32 since = MAX(warp->synced, warp->block->synced);
    return other_warp(warp, earlier) | other_lane & (earlier >> 12 >= since);
}

INLINE u32 joined(Warp *warp, u32 earlier, u32 mine) {
    u32 several = other_warp(warp, earlier) ? SEVERAL << 6 | SEVERAL : SEVERAL;
    return unordered(warp, earlier, mine) ? mine | several : mine;
}

INLINE u8 *shared(Warp *warp, int lane, u32 address, u32 size) {
    u32 bytes = warp->block->shared_bytes;
    if (address % size) FAIL(lane, "misaligned: %u bytes at shared byte %u", size, address);
    if ((u64)address + size > bytes)
        FAIL(lane, "out of bounds: %u bytes at shared byte %u of %u", size, address, bytes);
    return warp->block->shared + address;
}

APART void race(Warp *warp, int lane, u32 at, u32 size, char *how) {
    FOR(i, size) if (warp->block->written[at + i] == IN_FLIGHT)
        FAIL(lane, "race: shared byte %u is used before its cp.async was waited for", at + i);
    FAIL(lane, "race: shared byte %u is %s, with no barrier between", at, how);
}

INLINE void load_shared(Warp *warp, int lane, u32 address, void *to, u32 size) {
    memcpy(to, shared(warp, lane, address, size), size);
    u32 *written = warp->block->written + address, *read = warp->block->read + address;
    u32 mine = stamp(warp, lane), races = 0;
    _Pragma("GCC ivdep") FOR(i, size)
        races |= unordered(warp, written[i], mine), read[i] = joined(warp, read[i], mine);
    if (races) race(warp, lane, address, size, "read after another thread wrote it");
}

// Of the lanes that store to one address in one instruction, one is heard: here the lowest.
INLINE u32 heard(u32 mask, const u32 *addresses) {
    for (int first = 0; first < 31; first++) if (mask >> first & 1) {
        u32 same = 0;
        LANES same |= (u32)(addresses[lane] == addresses[first]) << lane;
        mask &= ~same | 1u << first;
    }
    return mask;
}

// Triton lets all who hold a copy of a value store it. In any order, the result is the same.
INLINE void store_shared(Warp *warp, int lane, u32 address, const void *from, u32 size) {
    u8 *bytes = shared(warp, lane, address, size);
    u32 *written = warp->block->written + address, *read = warp->block->read + address;
    u32 mine = stamp(warp, lane), after_read = 0, after_write = 0;
    FOR(i, size) after_read |= unordered(warp, read[i], mine);
    FOR(i, size) after_write |= unordered(warp, written[i], mine);
    if (after_read) race(warp, lane, address, size, "written after another thread read it");
    if (after_write && memcmp(bytes, from, size))
        race(warp, lane, address, size, "given different values by two threads");
    FOR(i, size) written[i] = joined(warp, written[i], mine);
    memcpy(bytes, from, size);
}

// The bytes arrive at once, but nobody may use them until their thread has waited.
INLINE void start_copy(Warp *warp, int lane, u32 address, const void *from, u32 size) {
    if (warp->copy_count == MOST_COPIES) FAIL(lane, "too many copies in flight for the executor");
    store_shared(warp, lane, address, from, size);
    FOR(i, size) warp->block->written[address + i] = IN_FLIGHT;
    warp->copies[warp->copy_count++] = (Copy){address, size, lane, warp->groups[lane]};
}

INLINE void await_copies(Warp *warp, u32 mask, u32 pending_groups) {
    u32 kept = 0;
    FOR(c, warp->copy_count) {
        Copy copy = warp->copies[c];
        if (mask >> copy.lane & 1 && copy.group + pending_groups < warp->groups[copy.lane])
            FOR(i, copy.size) warp->block->written[copy.address + i] = stamp(warp, copy.lane);
        else
            warp->copies[kept++] = copy;
    }
    warp->copy_count = kept;
}
"""

# Caching and ordering, which change nothing while one thread runs at a time.
_HINTS = re.compile(
    r"\.(nc|ca|cg|cs|cv|lu|wb|wt|L[12]::\w+|weak|volatile|relaxed|acquire|release|acq_rel|sc"
    r"|cta|gpu|sys)(?=\.|$)|::cta"
)
_NOTHING = r"membar(\.gl)?|fence|prefetch\.global\.L[12]|createpolicy\.fractional\.b64"
_ACCESS = r"\.(global|shared)(?:\.v[248])?\.([subf](?:8|16|32|64))"
_ATOMICS = {"add": "a + b", "min": "MIN(a, b)", "max": "MAX(a, b)", "exch": "b"}
_ATOMICS |= {"and": "a & b", "or": "a | b", "xor": "a ^ b", "cas": "a == b ? c : a"}
_ATOMICS |= {"inc": "a >= b ? 0 : a + 1"}
_COMMIT = "ACTIVE_LANES warp->groups[lane]++;"


def address(operand):
    base, offset = operand
    return f"({base.own} + (s32){offset.own})"


def translate(opcode, operands):
    opcode = _HINTS.sub("", opcode)
    if re.fullmatch(_NOTHING, opcode):
        return ";"
    if match := re.fullmatch(r"ld\.param\.([subf]\d+)", opcode):
        [result], [parameter, _] = operands
        return f"LANES {result.set(decoded(parameter.own, match[1].replace('f', 'b')))}"
    if match := re.fullmatch(f"ld{_ACCESS}", opcode):
        return _load(*match.groups(), *operands[:2])
    if match := re.fullmatch(f"st{_ACCESS}", opcode):
        return _store(*match.groups(), *operands[:2])
    if match := re.fullmatch(rf"(atom|red)\.global\.({'|'.join(_ATOMICS)})\.([subf]\d+)", opcode):
        result = operands[0] if match[1] == "atom" else ()
        return _atomic(_ATOMICS[match[2]], match[3], result, *operands[bool(result) :])
    if opcode == "cp.async.shared.global":
        return _copy(*operands)
    if opcode == "cp.async.commit_group":
        return _COMMIT
    if opcode == "cp.async.wait_group":
        return f"await_copies(warp, mask, {operands[0][0].lanes}[0]);"
    if opcode == "cp.async.wait_all":
        return f"{_COMMIT} await_copies(warp, mask, 0);"
    return None


def _each_access(body):
    return f"Range last = {{0}}; ACTIVE_LANES {{ {body} }}"


def _global(place, size):
    return f"global(warp, lane, {address(place)}, {size}, {size}, &last)"


def _load(space, type, results, place):
    lines = [f"{c_type(type.replace('f', 'b'))} values[{len(results)}];"]
    if space == "shared":
        lines += [f"load_shared(warp, lane, {address(place)}, values, sizeof values);"]
    else:
        lines += [f"memcpy(values, {_global(place, 'sizeof values')}, sizeof values);"]
    lines += [f"{result.own} = values[{i}];" for i, result in enumerate(results)]
    return _each_access(" ".join(lines))


def _store(space, type, place, sources):
    values = f"u{bits_of(type)} values[] = {{{', '.join(source.own for source in sources)}}};"
    if space == "global":
        target = _global(place, "sizeof values")
        return _each_access(f"{values} memcpy({target}, values, sizeof values);")
    return f"""
        u32 to[32];
        LANES to[lane] = {address(place)};
        mask = heard(mask, to);
        ACTIVE_LANES {{ {values} store_shared(warp, lane, to[lane], values, sizeof values); }}"""


def _atomic(expression, type, results, place, *sources):
    bits = bits_of(type)
    lines = [f"u{bits} *cell = {_global(place, bits // 8)}, old = *cell;"]
    for name, value in zip("abc", ["old", *(source.own for (source,) in sources)], strict=False):
        lines += [f"{c_type(type)} {name} = {decoded(value, type)};"]
    if type == "f32":  # in global memory, these flush subnormals
        expression = "flushed(flushed(a) + flushed(b))"
    lines += [f"*cell = {encoded(expression, type)};", *(f"{x.own} = old;" for x in results)]
    return _each_access(" ".join(lines))


def _copy(target, source, size, taken=None, policy=None):
    """Zeros stand in for the bytes beyond those that are taken from the source."""
    return _each_access(f"""
        u32 size = {size[0].own}, taken = {(taken or size)[0].own};
        u8 bytes[16] = {{0}};
        if (taken > size) FAIL(lane, "cp.async takes %u bytes of %u", taken, size);
        if (taken) memcpy(bytes, global(warp, lane, {address(source)}, taken, size, &last), taken);
        u32 to = {address(target)};
        if (size == 16) start_copy(warp, lane, to, bytes, 16);  // a constant size is faster
        else start_copy(warp, lane, to, bytes, size);
    """)
