"""A GPU that is not there: tensors with shapes and no values, and launches that are only noted."""

import contextlib
import math
import re
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import gguf
import torch
import triton
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from ailia_kernels import Packed, gpus, ops, targets
from ailia_kernels.cuda import arrivals, descriptions, launch
from ailia_loaders.gguf.file import GGUFFile, TensorInfo
from ailia_py.models import weights
from support import machine_code


class Pointer:
    """All that Triton specializes a kernel on."""

    def __init__(self, tensor):
        self.dtype, self._offset = tensor.dtype, tensor.storage_offset() * tensor.element_size()

    def data_ptr(self):
        return self._offset


class Launch(NamedTuple):
    kernel: JITFunction
    arguments: list
    options: dict
    grid: tuple


class Trace(TorchDispatchMode):
    """Our launches, and the PyTorch operations that would each start a kernel.

    Fake tensors raise on reading a value, on a shape that depends on one, and on mixed devices.
    """

    def __init__(self):
        super().__init__()
        self.launches, self.operations, self.on_cpu = [], [], []
        self.product_types = set()

    def __len__(self):
        return len(self.launches) + len(self.operations)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        tensors = [x for x in tree_leaves((args, result)) if isinstance(x, torch.Tensor)]
        if (
            func.namespace == "aten"
            and tensors
            and not re.search("empty|view", func.__name__)
            and not func.is_view
        ):
            self.operations.append(func.__name__)
            if re.search(r"mm\.|linear|convolution|attention", func.__name__):
                self.product_types |= {x.dtype for x in tensors if x.is_floating_point()}
            if any(x.device.type == "cpu" and x.ndim for x in tensors):
                self.on_cpu.append(func.__name__)
        return result


@contextlib.contextmanager
def fake_gpu(patch, arch=89):
    """Gives a function that starts a trace. `arch` is that of the card's `Target`."""
    traces = [Trace()]

    def run(kernel, *arguments, grid, warmup, **options):
        assert grid[0] < 2**31 and all(side < 2**16 for side in grid[1:])
        assert all(x.is_cuda for x in arguments if isinstance(x, torch.Tensor))
        described = [Pointer(x) if isinstance(x, torch.Tensor) else x for x in arguments]
        traces[-1].launches.append(Launch(kernel, described, options, grid))

    def tile(weight):
        data = torch.empty(-(-weight.shape[0] // 16), 16 * weight.data.shape[1], dtype=torch.uint8)
        return Packed(data, weight.type, weight.shape, 16)

    def trace():
        traces.append(Trace())
        return traces[-1]

    patch.setattr(JITFunction, "run", run)
    patch.setattr(ops, "tile", tile)
    patch.setattr(weights, "_holds_bfloat16", lambda info: True)  # as in the published files
    patch.setattr(weights, "_is_all_zero", lambda info: False)
    patch.setattr(targets, "of", lambda device: targets.Target(arch))
    patch.setattr(descriptions, "_all_grids", cache(descriptions._all_grids.__wrapped__))
    patch.setattr(gpus, "find", lambda: (gpus.Gpu(torch.device("cuda", 0)),))
    patch.setattr(arrivals, "_zeros", cache(arrivals._zeros.__wrapped__))
    patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    patch.setattr(torch.cuda, "device_count", lambda: 1)
    patch.setattr(torch.cuda, "device_of", lambda tensor: contextlib.nullcontext())
    patch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        yield trace


def fake_file(layout):
    """A GGUF file's header, with no bytes behind it. Call this within `fake_gpu`."""
    file = GGUFFile.__new__(GGUFFile)
    file.path, file.metadata, file.tensors, file._parts = Path("fake.gguf"), layout[0], {}, []
    for name, (shape, type) in layout[1].items():
        block, block_bytes = gguf.GGML_QUANT_SIZES[type]
        size = math.prod(shape) // block * block_bytes
        if not name.endswith(("_min", "_max")):  # bounds are read as numbers, and are optional
            data = torch.empty(size, dtype=torch.uint8)
            file.tensors[name] = TensorInfo(name, shape, type, size, data)
    return file


def variants(launches, arch):
    """What Triton would compile for these launches, each once."""
    target = targets.Target(arch)
    backend = make_backend(GPUTarget(target.backend, arch, target.warp_size))
    binders, found = {}, {}
    for kernel, arguments, options, _ in launches:
        options = launch.suited(options, kernel, target)
        if kernel not in binders:
            binders[kernel] = create_function_from_signature(
                kernel.signature, kernel.params, backend
            )
        bound, specialization, extra = binders[kernel](*arguments, **options)
        key = f"{kernel.__name__}{specialization}{extra}"
        if key not in found:
            parsed, *source = kernel._pack_args(backend, options, bound, specialization, extra)
            found[key] = ASTSource(kernel, *source), backend.target, parsed.__dict__
    return found


def build(variant):
    """Compiles, and reads what each thread and each program needs."""
    compiled = triton.compile(*variant)
    registers, spilled = machine_code.registers_and_spills(compiled.asm)
    return SimpleNamespace(
        registers=registers, spilled=spilled, shared=compiled.metadata.shared, code=compiled.asm
    )
