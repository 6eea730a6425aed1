"""Runs the CUDA backend on CPU tensors, in a process that has chosen Triton's interpreter."""

from functools import cache
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter

from ailia_kernels import cuda, ops, reference

_OPERATORS = {
    "add": np.add,
    "radd": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "rmul": np.multiply,
    "floordiv": lambda a, b: (a - np.fmod(a, b)) // b,  # as in C
    "mod": np.fmod,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
}


def _tensor(handle):
    return torch.from_numpy(np.ascontiguousarray(handle.data).view(np.int16)).view(torch.bfloat16)


def mend_interpreter(patch):
    """It holds bfloat16 as integers: it would multiply those, and truncate where a GPU rounds."""
    builder = interpreter.InterpreterBuilder
    cast, dot = builder.cast_impl, builder.create_dot

    def rounding_cast(self, source, target):
        if source.dtype.scalar == tl.bfloat16:
            source = interpreter.TensorHandle(_tensor(source).float().numpy(), tl.float32)
        if target.scalar != tl.bfloat16:
            return cast(self, source, target)
        rounded = torch.from_numpy(source.data.astype(np.float32)).bfloat16()
        return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def widening_dot(self, a, b, *rest):
        return dot(self, self.cast_impl(a, tl.float32), self.cast_impl(b, tl.float32), *rest)

    patch.setattr(builder, "cast_impl", rounding_cast)
    patch.setattr(builder, "create_dot", widening_dot)


def _remembered(function, key):
    """`function`, run once for each `key` of its arguments."""
    results = {}

    def look_up(*args, **kwargs):
        if (found := results.get(name := key(*args, **kwargs))) is None:
            found = results[name] = function(*args, **kwargs)
        return found

    return look_up


def _signature(operand):
    return operand.type.name if isinstance(operand, tl.tensor) else repr(operand)


def _shortcut(operator, function):
    """Triton's `operator` checks and types each new pair of operands. Then numpy's is enough."""
    known = {}

    def compute(a, b, like):
        dtype = like.handle.data.dtype
        a, b = (x.handle.data if type(x) is tl.tensor else getattr(x, "value", x) for x in (a, b))
        if like.dtype.is_ptr():
            step = like.dtype.element_ty.primitive_bitwidth // 8
            return function(a, (np.asarray(b, np.int64) * step).astype(dtype))
        return function(np.asarray(a, dtype), np.asarray(b, dtype))

    def apply(a, b, *arguments, **options):
        if (like := known.get(key := (_signature(a), _signature(b)))) is not None:
            return tl.tensor(interpreter.TensorHandle(compute(a, b, like), like.dtype), like.type)
        result = operator(a, b, *arguments, **options)
        is_plain = result.dtype in (tl.int32, tl.int64, tl.float32)
        if type(a) is tl.tensor and (is_plain or a.dtype.is_ptr()):
            np.testing.assert_array_equal(compute(a, b, result), result.handle.data, strict=True)
            known[key] = result
        return result

    return apply


@cache
def hasten_interpreter():
    """Little of its time goes into computing. Most goes into building the same types again."""
    # It would patch the language at each launch and at each call of a function.
    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    interpreter._patch_lang = lambda _: interpreter._LangPatchScope()
    # Triton 3.6 does this in a way that numpy 2.4 refuses.
    tl.tensor.__index__ = lambda self: int(self.handle.data.item())
    # Without debugging, the checks for overflow raise nothing.
    TritonSemantic.binary_op_sanitize_overflow_impl = lambda *_: None

    def attributes(kind, key):
        def build(*arguments, initialize=kind.__init__):
            initialize(built := object.__new__(kind), *arguments)
            return vars(built)

        return _remembered(build, key)

    of_tensor = attributes(tl.tensor, lambda _, type: type.name)
    of_block = attributes(tl.block_type, lambda element, shape: (element.name, *shape))
    tl.tensor.__init__ = lambda self, handle, type: vars(self).update(
        of_tensor(None, type), handle=handle
    )
    tl.block_type.__init__ = lambda self, *arguments: vars(self).update(of_block(*arguments))
    interpreter._get_np_dtype = _remembered(interpreter._get_np_dtype, lambda type: type.name)
    TritonSemantic.scalar_constant = _remembered(
        TritonSemantic.scalar_constant, lambda _, value, dtype: (repr(value), dtype.name)
    )
    for name, function in _OPERATORS.items():
        setattr(tl.tensor, f"__{name}__", _shortcut(getattr(tl.tensor, f"__{name}__"), function))
    for name in ("add", "sub", "mul"):
        setattr(tl, name, _shortcut(getattr(tl, name), _OPERATORS[name]))


def use_backend(patch, backend):
    """Every operation of the backend but `capture`, whatever the tensors' device."""

    def implementation(name, device_type):
        own = name != "capture" and hasattr(backend, name)
        return getattr(backend if own else reference, name)

    patch.setattr(ops, "_implementation", implementation)


def interpret(patch):
    hasten_interpreter()
    mend_interpreter(patch)
    use_backend(patch, cuda)
