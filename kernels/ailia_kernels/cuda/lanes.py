"""Triton's tensors behind the operators that a description in `formats/` uses.

Triton compiles a kernel from its syntax tree, and a description is plain Python. So it runs as a
builtin does, while the kernel compiles, and its operators emit the instructions.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import triton.language as tl


def _method(name: str) -> Callable[..., Any]:
    """Looked up at each call, because the interpreter replaces Triton's functions as it runs."""
    return lambda tensor, *arguments, **options: getattr(tensor, name)(*arguments, **options)


@dataclass(frozen=True, eq=False)
class Lanes:
    """A Triton tensor, with the operators of `formats.description.Lanes`."""

    tensor: Any
    semantic: Any  # emits the operations; None in the interpreter
    has_ptx: bool
    shifted: tuple["Lanes", int] | None = None  # if this is those lanes >> that constant

    def apply(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> "Lanes":
        """Call one of Triton's builtins on this and the `arguments`."""
        operands = [each.tensor if isinstance(each, Lanes) else each for each in arguments]
        result = function(self.tensor, *operands, **options, _semantic=self.semantic)
        return Lanes(result, self.semantic, self.has_ptx)

    def __add__(self, other: Any) -> "Lanes":
        return self.apply(tl.add, other, sanitize_overflow=False)

    def __sub__(self, other: Any) -> "Lanes":
        return self.apply(tl.sub, other, sanitize_overflow=False)

    def __mul__(self, other: Any) -> "Lanes":
        return self.apply(tl.mul, other, sanitize_overflow=False)

    def __neg__(self) -> "Lanes":
        return self * -1

    def __lshift__(self, bits: Any) -> "Lanes":
        return self.apply(_method("__lshift__"), bits.value() if isinstance(bits, Index) else bits)

    def __rshift__(self, bits: Any) -> "Lanes":
        if isinstance(bits, Index):  # groups that differ by a constant share the first shift
            return self >> bits.variable() >> bits.constant
        result = self if bits == 0 else self.apply(_method("__rshift__"), bits)
        return replace(result, shifted=(self, bits)) if isinstance(bits, int) else result

    def __and__(self, mask: Any) -> "Lanes":
        if self.has_ptx and self.shifted and mask == 255 and self.shifted[1] % 8 == 0:
            word, bits = self.shifted  # one instruction, where the compiler would make two
            return word.ptx(f"prmt.b32 $0, $1, 0, {0x4440 + bits // 8};", "=r,r")
        return self.apply(_method("__and__"), mask)

    def __or__(self, other: Any) -> "Lanes":
        return self.apply(_method("__or__"), other)

    def __xor__(self, other: Any) -> "Lanes":
        return self.apply(_method("__xor__"), other)

    def __gt__(self, other: Any) -> "Lanes":
        return self.apply(_method("__gt__"), other)

    def where(self, chosen: Any, otherwise: Any) -> "Lanes":
        return self.apply(tl.where, chosen, otherwise)

    def maximum(self, other: Any) -> "Lanes":
        return self.apply(tl.maximum, other)

    def to(self, dtype: Any, bitcast: bool = False) -> "Lanes":
        return self.apply(tl.cast, dtype, bitcast=bitcast)

    def float(self) -> "Lanes":
        return self.to(tl.float32)

    def load(self) -> "Lanes":
        return self.apply(tl.load)

    def ptx(self, code: str, constraints: str, *others: Any) -> "Lanes":
        """An int32 from one instruction, whose operands are this and the `others`."""

        def emit(*operands: Any, _semantic: Any) -> Any:
            inline = partial(tl.inline_asm_elementwise, _semantic=_semantic)
            return inline(code, constraints, operands, tl.int32, is_pure=True, pack=1)

        return self.apply(emit, *others)


@dataclass(frozen=True)
class Product:
    """Floats that are yet to be multiplied. The first is the block's, which its groups share."""

    factors: tuple[Lanes, ...]
    constant: float = 1.0

    def __mul__(self, other: "Lanes | float") -> "Product":
        if isinstance(other, Lanes):
            return Product((*self.factors, other), self.constant)
        return Product(self.factors, self.constant * other)

    def __neg__(self) -> "Product":
        return self * -1.0

    def value(self) -> Lanes:
        """The constant goes with the first factor, so that it costs one instruction a block."""
        first, *rest = self.factors
        return reduce(Lanes.__mul__, rest, first * self.constant)


Term = tuple[int, Lanes, int]  # a factor, times a variable, which is in the range of a count


@dataclass(frozen=True)
class Index:
    """The number of a group or a word, as a constant plus terms that vary between threads.

    Arithmetic keeps the two apart, so that offsets and shifts stay constants wherever they can.
    """

    terms: tuple[Term, ...]
    constant: int = 0

    def variable(self) -> Lanes:
        return reduce(Lanes.__add__, [lanes * factor for factor, lanes, _ in self.terms])

    def value(self) -> Lanes:
        return self.variable() + self.constant

    def __add__(self, other: "Index | int") -> "Index":
        other = other if isinstance(other, Index) else Index((), other)
        return Index(self.terms + other.terms, self.constant + other.constant)

    def __mul__(self, by: int) -> "Index":
        terms = tuple((factor * by, lanes, count) for factor, lanes, count in self.terms)
        return Index(terms, self.constant * by)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: int) -> "Index":
        return self * -1 + other

    def __gt__(self, other: int) -> Lanes:
        return self.value() > other

    def __divmod__(self, by: int) -> tuple["Index | int", "Index | int"]:
        """`by` is a power of two."""
        high = [(factor // by, lanes, n) for factor, lanes, n in self.terms if factor % by == 0]
        low = Index(tuple(term for term in self.terms if term[0] % by), self.constant % by)
        largest = low.constant + sum(factor * (count - 1) for factor, _, count in low.terms)
        if largest >= by:
            value = low.value()
            high.append((1, value >> by.bit_length() - 1, largest // by + 1))
            low = Index(((1, value & by - 1, by),))
        quotient = Index(tuple(high), self.constant // by)
        return quotient if high else quotient.constant, low if low.terms else low.constant

    def __floordiv__(self, by: int) -> "Index | int":
        return divmod(self, by)[0]

    def __mod__(self, by: int) -> "Index | int":
        return divmod(self, by)[1]


def index_below(count: int, variable: Lanes) -> Index | int:
    """A `variable` that is known to be in `range(count)`."""
    return Index(((1, variable, count),)) if count > 1 else 0
