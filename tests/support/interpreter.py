"""Runs the CUDA backend on CPU tensors, in a process that has chosen Triton's interpreter."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from ailia_kernels import cuda, ops, reference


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

    def call(self, *args, **kwargs):  # the launch has patched the language; again is only slow
        return self.rewrite()(*args, **kwargs)

    def patch_language(function, original=interpreter._patch_lang):
        function.__globals__.setdefault("core", tl.core)
        scope = original(function)
        # Triton 3.6 does this in a way that numpy 2.4 refuses.
        scope.set_attr(tl.tensor, "__index__", lambda self: int(self.handle.data.item()))
        return scope

    patch.setattr(builder, "cast_impl", rounding_cast)
    patch.setattr(builder, "create_dot", widening_dot)
    patch.setattr(interpreter, "_patch_lang", patch_language)
    patch.setattr(interpreter.InterpretedFunction, "__call__", call)


def use_backend(patch, backend):
    """Every operation of the backend but `capture`, whatever the tensors' device."""

    def implementation(name, device_type):
        own = name != "capture" and hasattr(backend, name)
        return getattr(backend if own else reference, name)

    patch.setattr(ops, "_implementation", implementation)


def interpret(patch):
    mend_interpreter(patch)
    use_backend(patch, cuda)
