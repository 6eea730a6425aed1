"""Lark for numbers. A masked exponent would turn 1e-5 into 1, so each notation is allowed."""

import json
from decimal import Decimal

from ailia_py.chat.grammar.lark import json_rule, literal
from ailia_py.chat.grammar.schema_keywords import Schema

__all__ = ["constant_number", "number_rule"]

_INTEGER = "-?(0|[1-9][0-9]{0,79})"  # bounded, or a model could write nothing else
_UNBOUNDED = {
    "integer": f"/{_INTEGER}/",
    "number": rf"/{_INTEGER}(\.[0-9]{{1,80}})?([eE][-+]?[0-9]{{1,3}})?/",
}
_MANTISSA = r"[1-9](\.[0-9]{1,80})?"
_EXPONENTS = range(-307, 308)  # those of a float


def constant_number(value: float) -> str:
    exact = Decimal(json.dumps(value))
    plain = f"{exact:f}".removesuffix(".0")
    ways = [json.dumps(value), plain]
    if isinstance(value, float):
        ways += [f"{exact:f}", f"{exact.normalize():e}".replace("+", "")]
    return " | ".join(map(literal, dict.fromkeys(ways)))


def number_rule(node: Schema) -> str:
    """The alternatives for a reduced node of type number or integer."""
    if node.keys() == {"type"}:
        return _UNBOUNDED[node["type"]]
    ways = [json_rule(node)]  # llguidance writes a bounded number with no exponent
    if node["type"] == "number" and "multipleOf" not in node:
        ways += _scientific(node, 1) + _scientific(node, -1)
    return " | ".join(ways)


def _scientific(node: Schema, sign: int) -> list[str]:
    """The numbers of one sign within the bounds, as a mantissa from 1 to 10 and an exponent."""
    bounds = {key: Decimal(repr(value)) for key, value in node.items() if key != "type"}
    lower = [sign * value for key, value in bounds.items() if ("inimum" in key) == (sign > 0)]
    upper = [sign * value for key, value in bounds.items() if ("inimum" in key) != (sign > 0)]
    if upper and min(upper) <= 0:
        return []
    first = max(lower).adjusted() if lower and max(lower) > 0 else _EXPONENTS.start - 1
    last = min(upper).adjusted() if upper else _EXPONENTS.stop
    ways = []
    if whole := [x for x in _EXPONENTS if first < x < last]:
        ways.append(f"/{'-' * (sign < 0)}{_MANTISSA}/ {_exponent(whole)}")
    for exponent in sorted({first, last} & {*_EXPONENTS}):
        scaled = {key: float(value.scaleb(-exponent)) for key, value in bounds.items()}
        if mantissa := _in_decade(scaled, sign):
            ways.append(f"{json_rule(mantissa)} {_exponent([exponent])}")
    return ways


def _in_decade(bounds: dict[str, float], sign: int) -> Schema | None:
    """The tightest of these bounds and a mantissa's own; None if they leave no number."""
    lows = [(x, key != "minimum") for key, x in bounds.items() if "inimum" in key]
    highs = [(x, key == "maximum") for key, x in bounds.items() if "aximum" in key]
    low, open_low = max([*lows, (1, False) if sign > 0 else (-10, True)])
    high, closed_high = min([*highs, (10, False) if sign > 0 else (-1, True)])
    if low > high or (low == high and (open_low or not closed_high)):
        return None
    return {
        "type": "number",
        "exclusiveMinimum" if open_low else "minimum": low,
        "maximum" if closed_high else "exclusiveMaximum": high,
    }


def _exponent(values: list[int]) -> str:
    ways = []
    for sign, sizes in (
        ("-", [-x for x in values if x < 0]),
        (r"\+?", [x for x in values if x >= 0]),
    ):
        units: dict[int, str] = {}
        for size in sizes:
            units[size // 10] = units.get(size // 10, "") + str(size % 10)
        if units:
            ways.append(f"{sign}0?({'|'.join(f'{x or str()}[{y}]' for x, y in units.items())})")
    return f"/[eE]({'|'.join(ways)})/"
