"""The ailia contract, as checks of any library that exports its functions."""

from ailia_py.testing.conformance import apps, generation, media, opening, tools_and_thinking
from ailia_py.testing.conformance.checks import Check, Kind

__all__ = ["CHECKS"]

CHECKS: dict[str, Check] = {
    each.name: each
    for kind in Kind
    for module in (opening, generation, tools_and_thinking, media, apps)
    for value in vars(module).values()
    for each in getattr(value, "checks", ())
    if each.kind is kind
}
