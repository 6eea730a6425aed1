"""Sets of characters, and the regular expressions that spell one of a set, raw or in JSON."""

import functools
from collections import defaultdict
from collections.abc import Iterable

__all__ = ["ANY", "Characters", "complement", "in_json", "raw", "union"]

Characters = tuple[tuple[int, int], ...]  # sorted ranges of code points, both ends included

ANY: Characters = ((0, 0xD7FF), (0xE000, 0x10FFFF))
_UNESCAPED: Characters = ((0x20, 0x21), (0x23, 0x5B), (0x5D, 0x10FFFF))
_SHORT_ESCAPES = dict(zip(b'"\\/\b\f\n\r\t', ['"', r"\\", r"\/", *"bfnrt"], strict=True))


def union(ranges: Iterable[tuple[int, int]]) -> Characters:
    joined: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if joined and low <= joined[-1][1] + 1:
            joined[-1] = (joined[-1][0], max(high, joined[-1][1]))
        else:
            joined.append((low, high))
    return tuple(joined)


def complement(characters: Characters) -> Characters:
    lows = [0, *(high + 1 for _, high in characters)]
    highs = [*(low - 1 for low, _ in characters), 0x10FFFF]
    return _within(zip(lows, highs, strict=True), ANY)


def raw(characters: Characters) -> str:
    """A class of the characters themselves."""
    ranges = (rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in _within(characters, ANY))
    return "[" + ("".join(ranges) or r"^\s\S") + "]"


@functools.lru_cache(4096)
def in_json(characters: Characters) -> str:
    """Every way to write one of the characters in a JSON string, surrogate pairs included."""
    characters = _within(characters, ANY)
    ways = [raw(_within(characters, _UNESCAPED))]
    ways += [rf"\\{x}" for code, x in _SHORT_ESCAPES.items() if _within(characters, [(code, code)])]
    if basic := _within(characters, [(0, 0xFFFF)]):
        ways.append(rf"\\u{_hex(basic)}")
    for highs, lows in _split(_within(characters, [(0x10000, 0x10FFFF)]), 0x400):
        high, low = _moved(highs, 0xD800 - 0x40), _moved(lows, 0xDC00)
        ways.append(rf"\\u{_hex(high)}\\u{_hex(low)}")
    return "|".join(ways)


def _within(ranges: Iterable[tuple[int, int]], bounds: Iterable[tuple[int, int]]) -> Characters:
    clipped = ((max(low, a), min(high, b)) for low, high in ranges for a, b in bounds)
    return tuple((low, high) for low, high in clipped if low <= high)


def _moved(ranges: Characters, by: int) -> Characters:
    return tuple((low + by, high + by) for low, high in ranges)


def _split(ranges: Characters, base: int) -> list[tuple[Characters, Characters]]:
    """The numbers as pairs of quotients by `base` and the remainders that go with them."""
    remainders = defaultdict(list)
    for low, high in ranges:
        for quotient in range(low // base, high // base + 1):
            start = quotient * base
            remainders[quotient].append((max(low - start, 0), min(high - start, base - 1)))
    quotients = defaultdict(list)
    for quotient, rest in remainders.items():
        quotients[tuple(rest)].append((quotient, quotient))
    return [(union(firsts), rest) for rest, firsts in quotients.items()]


def _hex(ranges: Characters, width: int = 4) -> str:
    if not width:
        return ""
    ways = []
    for firsts, rest in _split(ranges, 16 ** (width - 1)):
        digits = "".join(f"{x:x}" for low, high in firsts for x in range(low, high + 1))
        ways.append(f"[{digits}{digits.lstrip('0123456789').upper()}]{_hex(rest, width - 1)}")
    return ways[0] if len(ways) == 1 else f"(?:{'|'.join(ways)})"
