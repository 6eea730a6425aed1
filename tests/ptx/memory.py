"""Loads, stores, atomics and cp.async. `global_memory` and `shared_memory` check each access."""

import re

from .operands import bits_of, c_type, decoded, encoded

# Caching and ordering, which change no value while one thread runs at a time.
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
    hints, opcode = set(opcode.split(".")), _HINTS.sub("", opcode)
    if re.fullmatch(_NOTHING, opcode):
        return ";"
    if match := re.fullmatch(r"ld\.param\.([subf]\d+)", opcode):
        [result], [parameter, _] = operands
        return f"LANES {result.set(decoded(parameter.own, match[1].replace('f', 'b')))}"
    if match := re.fullmatch(f"ld{_ACCESS}", opcode):
        return _ordered(_load(*match.groups(), *operands[:2]), hints, operands[1])
    if match := re.fullmatch(f"st{_ACCESS}", opcode):
        return _ordered(_store(*match.groups(), *operands[:2]), hints, operands[0])
    if match := re.fullmatch(rf"(atom|red)\.global\.({'|'.join(_ATOMICS)})\.([subf]\d+)", opcode):
        results, place, *sources = operands if match[1] == "atom" else ((), *operands)
        return _ordered(
            _atomic(_ATOMICS[match[2]], match[3], results, place, sources), hints, place
        )
    if opcode == "cp.async.shared.global" and "L2::cache_hint" not in hints:
        return _copy(*operands)
    if opcode == "cp.async.commit_group":
        return _COMMIT
    if opcode == "cp.async.wait_group":
        return f"await_copies(warp, mask, {operands[0][0].lanes}[0]);"
    if opcode == "cp.async.wait_all":
        return f"{_COMMIT} await_copies(warp, mask, 0);"
    return None


def _ordered(access, hints, place):
    """Only a scope of the whole card orders one block after another."""
    orders = [x for x in ("acquire", "release") if hints & {x, "acq_rel"} and "cta" not in hints]
    return "".join(f"ACTIVE_LANES {order}(warp, {address(place)});" for order in orders) + access


def _each_lane(body):
    return f"Range none = {{0}}, *range = &none; ACTIVE_LANES {{ {body} }}"


def _load(space, type, results, place):
    lines = [f"{c_type(type.replace('f', 'b'))} values[{len(results)}];"]
    if space == "shared":
        lines += [f"load_shared(warp, lane, {address(place)}, values, sizeof values);"]
    else:
        lines += [f"range = locate(warp, lane, {address(place)}, sizeof values, range);"]
        lines += [f"load_global(warp, lane, {address(place)}, values, sizeof values, range);"]
    lines += [f"{result.own} = values[{i}];" for i, result in enumerate(results)]
    return _each_lane(" ".join(lines))


def _store(space, type, place, sources):
    values = f"u{bits_of(type)} values[] = {{{', '.join(source.own for source in sources)}}};"
    if space == "global":
        return _each_lane(f"""
            {values} range = locate(warp, lane, {address(place)}, sizeof values, range);
            store_global(warp, lane, {address(place)}, values, sizeof values, range);""")
    return f"""
        u32 to[32];
        LANES to[lane] = {address(place)};
        mask = heard(mask, to);
        ACTIVE_LANES {{ {values} store_shared(warp, lane, to[lane], values, sizeof values); }}"""


def _atomic(expression, type, results, place, sources):
    lines = [f"u{bits_of(type)} *cell = (void *){address(place)};"]
    lines += ["range = locate(warp, lane, (u64)cell, sizeof *cell, range); u64 old = *cell;"]
    for name, value in zip("abc", ["old", *(source.own for (source,) in sources)], strict=False):
        lines += [f"{c_type(type)} {name} = {decoded(value, type)};"]
    if type == "f32":  # only sums, which flush subnormals
        expression = "flushed(flushed(a) + flushed(b))"
    lines += [f"*cell = {encoded(expression, type)};", *(f"{x.own} = old;" for x in results)]
    return _each_lane(" ".join(lines))


def _copy(target, source, size, taken=None):
    """Zeros stand in for the bytes beyond those that are taken from the source."""
    return _each_lane(f"""
        u32 to = {address(target)}, size = {size[0].own}, taken = {(taken or size)[0].own};
        u64 from = {address(source)};
        u8 bytes[16] = {{0}};
        if (taken > size) FAIL(lane, "cp.async takes %u bytes of %u", taken, size);
        if (taken) {{
            if (from & (size - 1)) FAIL(lane, "misaligned: %u bytes at %#lx", size, from);
            locate(warp, lane, from + taken - 1, 1, range = locate(warp, lane, from, 1, range));
            load_global(warp, lane, from, bytes, taken, range);
        }}
        if (size == 16) start_copy(warp, lane, to, bytes, 16);  // a constant size is faster
        else start_copy(warp, lane, to, bytes, size);""")
