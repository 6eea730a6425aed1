"""A small vector language. Running a kernel's Python function writes its LLVM IR.

Operators on a `Value` emit instructions, and broadcast scalars over vectors. Python's own loops
and `if`s unroll and specialize; `Builder.loop` and `Builder.when` make those that run later.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, TypeAlias

import torch
from llvmlite import ir

LANES = 16
PREFETCH_BYTES = 8192  # how far ahead of a stream of weights to ask for it

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()
ADDRESS = ir.PointerType()
_STORED_AS = {
    torch.uint8: I8,
    torch.int16: I16,
    torch.int32: I32,
    torch.int64: I64,
    torch.float16: I16,
    torch.bfloat16: I16,
    torch.float32: F32,
}

Number: TypeAlias = "Value | int | float"


def vector(element: ir.Type, lanes: int | None) -> ir.Type:
    """The LLVM type of `lanes` elements, or of a scalar if that is None."""
    return element if lanes is None else ir.VectorType(element, lanes)


def _operator(integer: str, real: str = "", swapped: bool = False) -> Callable[..., "Value"]:
    def emit(self: "Value", other: Number) -> "Value":
        a, b = self.k.alike(other, self) if swapped else self.k.alike(self, other)
        if self.element == F32:
            return Value(self.k, getattr(self.k.ir, real)(a.ir, b.ir, flags=["contract"]))
        return Value(self.k, getattr(self.k.ir, integer)(a.ir, b.ir))

    return emit


def _comparison(symbol: str) -> Callable[..., "Value"]:
    def emit(self: "Value", other: Number) -> "Value":
        a, b = self.k.alike(self, other)
        compare = self.k.ir.fcmp_ordered if self.element == F32 else self.k.ir.icmp_signed
        return Value(self.k, compare(symbol, a.ir, b.ir))

    return emit


class Value:
    """A scalar or a vector, of signed integers or float32."""

    def __init__(self, k: "Builder", value: ir.Value) -> None:
        self.k, self.ir = k, value
        self.lanes: int | None = getattr(value.type, "count", None)
        self.element: ir.Type = value.type.element if self.lanes else value.type

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", swapped=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", swapped=True)
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")  # of sizes, never negative
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("ashr")
    shift_in_zeros = _operator("lshr")
    __lt__, __gt__ = _comparison("<"), _comparison(">")

    def __neg__(self) -> "Value":
        return self * -1

    def where(self, chosen: Number, otherwise: Number) -> "Value":
        """Select: `chosen` in the lanes where this comparison holds, `otherwise` in the rest."""
        a, b = self.k.alike(chosen, otherwise)
        return Value(self.k, self.k.ir.select(self.ir, a.ir, b.ir))

    def maximum(self, other: Number) -> "Value":
        return (self < other).where(other, self)

    def minimum(self, other: Number) -> "Value":
        return (self > other).where(other, self)

    def convert(self, instruction: str, element: ir.Type) -> "Value":
        """Cast each lane to `element`, with an LLVM `instruction` such as "zext"."""
        emit = getattr(self.k.ir, instruction)
        return Value(self.k, emit(self.ir, vector(element, self.lanes)))

    def view(self, element: ir.Type, lanes: int | None = None) -> "Value":
        """Bitcast to `lanes` of `element`; by default, as many lanes as now."""
        return Value(self.k, self.k.ir.bitcast(self.ir, vector(element, lanes or self.lanes)))

    def pick(self, lanes: Sequence[int], second: "Value | None" = None) -> "Value":
        """Shuffle: these `lanes` of this vector, numbered on into `second`."""
        order = ir.Constant(vector(I32, len(lanes)), list(lanes))
        return Value(self.k, self.k.ir.shuffle_vector(self.ir, (second or self).ir, order))

    def splat(self, lanes: int = LANES) -> "Value":
        """Broadcast this scalar to a vector of `lanes`."""
        empty = ir.Constant(vector(self.element, lanes), ir.Undefined)
        return Value(self.k, self.k.ir.insert_element(empty, self.ir, I32(0))).pick([0] * lanes)

    def reduce(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """A horizontal reduction to a scalar, which joins halves with `combine`."""
        value = self
        while half := (value.lanes or 0) // 2:
            value = combine(value.pick(range(half)), value.pick(range(half, 2 * half)))
        return Value(self.k, self.k.ir.extract_element(value.ir, I32(0)))

    def sum(self) -> "Value":
        return self.reduce(Value.__add__)

    def apply(self, intrinsic: str) -> "Value":
        """One of LLVM's functions of a float, such as `sqrt`."""
        suffix = f"v{self.lanes}f32" if self.lanes else "f32"
        return self.k.call(f"llvm.{intrinsic}.{suffix}", self.ir.type, self)

    def pinned(self) -> "Value":
        """The same register, which LLVM must compute before the next one that is pinned."""
        signature = ir.FunctionType(self.ir.type, [self.ir.type])
        same = "=w,0" if self.k.isa.is_neon else "=v,0"
        return Value(self.k, self.k.ir.asm(signature, "", same, [self.ir], side_effect=True))

    def float(self) -> "Value":
        return self.convert("sitofp", F32)


Index: TypeAlias = Value | int


class Pointer:
    """Memory of one element type. 16-bit floats are read and written as float32."""

    def __init__(self, k: "Builder", address: ir.Value, dtype: torch.dtype) -> None:
        self.k, self.ir, self.dtype = k, address, dtype

    def __add__(self, offset: Index) -> "Pointer":
        index = offset.ir if isinstance(offset, Value) else I64(offset)
        address = self.k.ir.gep(self.ir, [index], source_etype=_STORED_AS[self.dtype])
        return Pointer(self.k, address, self.dtype)

    def view(self, dtype: torch.dtype) -> "Pointer":
        return Pointer(self.k, self.ir, dtype)

    def load(self, offset: Index = 0, lanes: int | None = LANES) -> Value:
        """`lanes` elements from element `offset` on, or one scalar if `lanes` is None."""
        stored = vector(_STORED_AS[self.dtype], lanes)
        value = Value(self.k, self.k.ir.load((self + offset).ir, align=1, typ=stored))
        if self.dtype == torch.bfloat16:
            return (value.convert("zext", I32) << 16).view(F32)
        return self.k.isa.widen_half(value) if self.dtype == torch.float16 else value

    def gather(self, indices: Value) -> Value:
        """The int32 element at each of `indices`, a vector or a scalar."""
        if not (lanes := indices.lanes):
            return self[indices]
        if not self.k.isa.native_gather:
            return self._gather_by_lane(indices)
        addresses = self + indices
        addresses.ir.type = vector(ADDRESS, lanes)  # llvmlite expects one address
        every_lane = self.k.constant(1, ir.IntType(1), lanes)
        operands = addresses, self.k.constant(4, I32), every_lane, self.k.constant(0, I32, lanes)
        name = f"llvm.masked.gather.v{lanes}i32.v{lanes}p0"
        return self.k.call(name, vector(I32, lanes), *operands)

    def _gather_by_lane(self, indices: Value) -> Value:
        """The indices pass through memory: LLVM's own way, to extract each one, is slower."""
        k, lanes = self.k, indices.lanes or 0
        found = k.constant(0, I32, lanes).ir
        stored = k.scratch(LANES).view(torch.int32)
        stored.store(0, indices)
        k.ir.asm(ir.FunctionType(ir.VoidType(), [ADDRESS]), "", "r,~{memory}", [stored.ir], True)
        for lane in range(lanes):
            found = k.ir.insert_element(
                found, self[stored[lane].convert("zext", I64)].ir, I32(lane)
            )
        return Value(k, found)

    def store(self, offset: Index, value: Value) -> None:
        value = self.k.isa.narrow_half(value) if self.dtype == torch.float16 else value
        self.k.ir.store(value.ir, (self + offset).ir, align=1)

    def __getitem__(self, offset: Index) -> Value:
        return self.load(offset, None)

    __setitem__ = store

    def prefetch(self, offset: Index) -> None:
        """Into the second-level cache, which can have more lines on their way than the first."""
        read, keep, data = (Value(self.k, I32(flag)) for flag in (0, 2, 1))
        self.k.call("llvm.prefetch.p0", ir.VoidType(), self + offset, read, keep, data)


class Lazy(Sequence[Value]):
    """`make(item)` for each of `items`, emitted where it is used: together they would spill."""

    def __init__(self, make: Callable[[Any], Value], items: Sequence[Any]) -> None:
        self._make, self._items = make, items

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: Any) -> Any:
        chosen = self._items[index]
        return Lazy(self._make, chosen) if isinstance(index, slice) else self._make(chosen)


class Vectors(Lazy):
    """`count` vectors in memory."""

    def __init__(self, start: Pointer, count: int, lanes: int = LANES) -> None:
        super().__init__(lambda place: start.load(place * lanes, lanes), range(count))


class Variable:
    """A register that a loop updates."""

    def __init__(self, initial: Value) -> None:
        self._k, self._type = initial.k, initial.ir.type
        self._slot = initial.k.allocate(self._type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self._k, self._k.ir.load(self._slot, typ=self._type))

    @value.setter
    def value(self, value: Value) -> None:
        self._k.ir.store(value.ir, self._slot)

    def memory(self, dtype: torch.dtype) -> Pointer:
        """For reaching some of its lanes. With constant offsets, it still stays in registers."""
        return Pointer(self._k, self._slot, dtype)


class _VolatileLoad(ir.LoadInstr):
    def descr(self, buf: list[str]) -> None:
        super().descr(buf)
        buf[-1] = buf[-1].replace("load", "load volatile", 1)


class Reloaded:
    """A value on the stack. Each use is a load, which LLVM may not turn into a register's copy."""

    def __init__(self, value: Value) -> None:
        self._k, self._type = value.k, value.ir.type
        self._slot = value.k.allocate(self._type)
        is_constant = isinstance(value.ir, ir.Constant)
        with self._k.ir.goto_entry_block() if is_constant else nullcontext():
            self._k.ir.store(value.ir, self._slot)

    def load(self) -> Value:
        load = _VolatileLoad(self._k.ir.block, self._slot, typ=self._type)
        self._k.ir._insert(load)  # llvmlite has no volatile loads of its own
        return Value(self._k, load)


class Builder:
    """Writes `void kernel(int64 *arguments, int64 task, int64 tasks)`."""

    def __init__(self, isa: Any) -> None:
        self.isa = isa
        self.module = ir.Module()
        signature = ir.FunctionType(ir.VoidType(), [ADDRESS, I64, I64])
        function = ir.Function(self.module, signature, "kernel")
        self.ir = ir.IRBuilder(function.append_basic_block())
        self.arguments = Pointer(self, function.args[0], torch.int64)
        self.task, self.tasks = (Value(self, argument) for argument in function.args[1:])
        self._reloaded: dict[tuple[int, ...], Reloaded] = {}

    def constant(self, number: float, element: ir.Type, lanes: int | None = None) -> Value:
        number = float(number) if element == F32 else number
        return Value(
            self, ir.Constant(vector(element, lanes), [number] * lanes if lanes else number)
        )

    def zeros(self, element: ir.Type = F32) -> Value:
        return self.constant(0, element, LANES)

    def reloaded(self, numbers: Sequence[int]) -> Value:
        """A constant vector of int32, loaded anew at each use and opaque to LLVM."""
        if (key := tuple(numbers)) not in self._reloaded:
            constant = ir.Constant(vector(I32, len(key)), list(key))
            self._reloaded[key] = Reloaded(Value(self, constant))
        return self._reloaded[key].load()

    def table(self, name: str, entries: Sequence[int]) -> Pointer:
        """Constant int32 `entries`, kept with the code once for each `name`."""
        if name not in self.module.globals:
            array = ir.Constant(ir.ArrayType(I32, len(entries)), list(entries))
            table = ir.GlobalVariable(self.module, array.type, name)
            table.initializer, table.global_constant, table.linkage = array, True, "private"
            table.type = ADDRESS
        return Pointer(self, self.module.globals[name], torch.int32)

    def lane_numbers(self, lanes: int) -> Value:
        return Value(self, ir.Constant(vector(F32, lanes), [float(lane) for lane in range(lanes)]))

    def alike(self, *numbers: Number) -> list[Value]:
        """Broadcast the numbers to values of one type: that of the widest among them."""
        widest = max((n for n in numbers if isinstance(n, Value)), key=lambda n: n.lanes or 0)
        values = [
            n if isinstance(n, Value) else self.constant(n, widest.element, widest.lanes)
            for n in numbers
        ]
        return [v.splat(widest.lanes) if widest.lanes and not v.lanes else v for v in values]

    def call(self, name: str, result: ir.Type, *arguments: Value | Pointer) -> Value:
        """Call the function or LLVM intrinsic `name`, which returns a `result`."""
        operands = [argument.ir for argument in arguments]
        signature = ir.FunctionType(result, [operand.type for operand in operands])
        function = self.module.globals.get(name) or ir.Function(self.module, signature, name)
        return Value(self, self.ir.call(function, operands))

    def forget_loads(self) -> None:
        """A compiler barrier: LLVM reads memory again, instead of spilling what it has read."""
        self.ir.fence("seq_cst", "singlethread")

    def allocate(self, type: ir.Type) -> ir.Value:
        with self.ir.goto_entry_block():
            slot = self.ir.alloca(type)
        slot.type, slot.align = ADDRESS, 64
        return slot

    def scratch(self, count: int) -> Pointer:
        """Floats on the stack."""
        return Pointer(self, self.allocate(ir.ArrayType(F32, count)), torch.float32)

    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        """A `while` loop, written as `for _ in k.repeat(...)`."""
        test, body, end = (self.ir.append_basic_block() for _ in range(3))
        self.ir.branch(test)
        self.ir.position_at_end(test)
        self.ir.cbranch(condition().ir, body, end)
        self.ir.position_at_end(body)
        yield
        self.ir.branch(test)
        self.ir.position_at_end(end)

    def loop(self, start: Index, stop: Index, step: int = 1) -> Iterator[Value]:
        """A `range` loop that runs in the kernel, written as `for i in k.loop(...)`."""
        index = Variable(start if isinstance(start, Value) else self.constant(start, I64))
        for _ in self.repeat(lambda: index.value < stop):
            yield index.value
            index.value += step

    def share(self, count: Index) -> tuple[Value, Value]:
        """This task's part of `range(count)`."""
        return self.task * count // self.tasks, (self.task + 1) * count // self.tasks

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        """An `if` that runs in the kernel, written as `with k.when(...)`."""
        with self.ir.if_then(condition.ir):
            yield
