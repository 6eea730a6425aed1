"""Takes Triton's launches: compiles each kernel as for a card, and executes its PTX."""

import contextlib
from collections import Counter
from functools import cache, partial

import pytest
import torch
import triton
from torch.utils.weak import WeakTensorKeyDictionary
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from ailia_kernels import cuda, ops, reference, targets
from ailia_kernels.cuda import arrivals
from ailia_kernels.operands import LayerPages, LowRankTable

from . import graphs, native
from .program import Fault, Program

_LARGEST_GRID = 2**31 - 1, 65535, 65535

_compiled = {}
_program = cache(Program)


@cache
def _binder(kernel, capability):
    backend = make_backend(GPUTarget("cuda", capability, 32))
    return backend, create_function_from_signature(kernel.signature, kernel.params, backend)


def _compile(kernel, capability, arguments, options):
    """The PTX and shared bytes of the variant that Triton would launch, and its arguments."""
    backend, bind = _binder(kernel, capability)
    bound, specialization, extra = bind(*arguments, **options)
    if (key := (kernel, capability, f"{specialization}{extra}")) not in _compiled:
        parsed, signature, *rest = kernel._pack_args(backend, options, bound, specialization, extra)
        # Leaving out ptxas saves time. Such half-built kernels get a cache of their own.
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(type(backend), "make_cubin", lambda *_: b"")
            patch.setenv("TRITON_CACHE_DIR", str(native.folder()))
            source = ASTSource(kernel, signature, *rest)
            built = triton.compile(source, backend.target, parsed.__dict__)
        if built.metadata.global_scratch_size:
            raise NotImplementedError(f"{kernel.__name__} wants scratch memory")
        _compiled[key] = built.asm["ptx"], built.metadata.shared, signature
    ptx, shared, signature = _compiled[key]
    return ptx, shared, list(_passed(tuple(bound.values()), signature.values()))


def _passed(values, types):
    for value, type in zip(values, types, strict=True):
        if isinstance(type, tuple):
            yield from _passed(value, type)
        elif type != "constexpr":
            yield value


def _extent(tensor):
    """From a tensor's first byte to its last. The rest of its storage is out of bounds."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize * bool(
        tensor.numel()
    )


class Card:
    """`launches` counts the kernels that have run, by name; `edit` may change their PTX."""

    def __init__(self, capability, edit):
        self.capability, self.edit = capability, edit
        self.launches, self.graphs = Counter(), graphs.Graphs()
        self.pages = WeakTensorKeyDictionary()  # by a paged layer's keys, and by its values
        self.factors = WeakTensorKeyDictionary()  # what a table's widest factor stands for
        self._programs = set()

    def ran(self, opcode):
        """Whether a kernel that has run has an instruction that begins so."""
        kernels = (program.kernel for program in self._programs)
        return any(x.opcode.startswith(opcode) for each in kernels for x in each.instructions)

    def launch(self, kernel, *arguments, grid, warmup, **options):
        ptx, shared, passed = _compile(kernel, self.capability, arguments, options)
        if shared > (limit := targets.Target(self.capability).shared_memory):
            raise triton.OutOfResources(shared, limit, "shared memory")  # `launch` expects this
        if not all(0 < side <= most for side, most in zip(grid, _LARGEST_GRID, strict=False)):
            raise Fault(f"{kernel.__name__} has a grid of {grid}")
        tensors = [each for each in passed if isinstance(each, torch.Tensor)]
        numbers = [each.data_ptr() if isinstance(each, torch.Tensor) else each for each in passed]
        paged = [(_extent(x), x.itemsize, self.pages[x]) for x in tensors if x in self.pages]
        program = _program(self.edit(ptx) if self.edit else ptx, shared)
        ranges = [each for x in tensors for each in self.factors.get(x) or [_extent(x)]]
        run = partial(self._run, program, grid, numbers, ranges, paged)
        self.graphs.submit(run, tensors)

    def _run(self, program, grid, numbers, ranges, paged):
        """Who is given a layer's part of page zero may use that part of each page that is there."""
        in_pages = [
            (start + distance * size, stop + distance * size)
            for (start, stop), size, pages in paged
            for distance in pages
        ]
        self.launches[program.kernel.name] += 1
        self._programs.add(program)
        program.run(grid, numbers, ranges + in_pages)


@contextlib.contextmanager
def card(capability=89, edit=None):
    """Within this, CPU tensors are on a card of that capability. Gives its `Card`."""
    card = Card(capability, edit)

    def note_pages(layer, *arguments, initialize=LayerPages.__init__, **options):
        initialize(layer, *arguments, **options)
        card.pages[layer.keys] = card.pages[layer.values] = layer.pages

    def note_adapters(table, members, initialize=LowRankTable.__init__):
        initialize(table, members)
        for side in (0, 1):
            card.factors[table.widest[side]] = [_extent(each[side]) for each in members if each]

    def implementation(name, device_type):
        return getattr(cuda, name, None) or getattr(reference, name)

    def new_empty(tensor, *size, original=torch.Tensor.new_empty, **options):
        return graphs.spoil(original(tensor, *size, **options))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(JITFunction, "run", lambda *args, **kwargs: card.launch(*args, **kwargs))
        patch.setattr(targets, "of", lambda device: targets.Target(capability))
        patch.setattr(ops, "_implementation", implementation)
        patch.setattr(LayerPages, "__init__", note_pages)
        patch.setattr(LowRankTable, "__init__", note_adapters)
        patch.setattr(torch.Tensor, "new_empty", new_empty)
        # A fault leaves the kernels' counters above zero, so each card has its own.
        patch.setattr(arrivals, "_zeros", cache(arrivals._zeros.__wrapped__))
        card.graphs.install(patch)
        yield card
