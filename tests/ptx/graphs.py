"""CUDA graphs on the CPU. A capture computes nothing; a replay repeats its work without its Python.

As on a card, a replay uses the addresses and the numbers of the capture, does not keep its inputs
alive, and may overwrite what was captured later in its pool.
"""

import contextlib
import ctypes
import weakref
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from .program import Fault


def spoil(tensor):
    """Fills the storage with NaNs, or with -1. This is no operation that a capture would see."""
    if tensor.is_cpu:
        storage = tensor.untyped_storage()
        ctypes.memset(storage.data_ptr(), 0xFF, storage.nbytes())
    return tensor


class _Place(NamedTuple):
    """Where a tensor was."""

    storage: weakref.ref
    dtype: torch.dtype
    layout: tuple

    def tensor(self):
        return torch.empty(0, dtype=self.dtype).set_(self.storage(), *self.layout)


def _meta(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


class Graph:
    def __init__(self, graphs):
        self._graphs, self._pool = graphs, []
        self.steps, self.buffers, self.constants, self.used = [], [], [], set()
        self.has_results = False

    def pool(self):
        return self._pool

    def join(self, pool):
        self._pool = self._pool if pool is None else pool
        self._pool.append(weakref.ref(self))

    def place(self, tensor):
        self.used.add(storage := weakref.ref(tensor.untyped_storage()))
        return _Place(
            storage, tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride())
        )

    def replay(self):
        if any(storage() is None for storage in self.used):
            raise Fault("a graph is replayed after one of its tensors was freed")
        members = [member() for member in self._pool]
        for later in members[members.index(self) + 1 :]:
            if later is not None and later.has_results:
                later.has_results = False
                for buffer in later.buffers:
                    spoil(buffer)
        self._graphs.replays += 1
        self.has_results = True
        with torch.inference_mode():
            for step in self.steps:
                step()


class _Capture(TorchDispatchMode):
    """Notes PyTorch's operations. Their results' shapes come from meta tensors."""

    def __init__(self, graph):
        super().__init__()
        self._graph = graph

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        graph, kwargs = self._graph, kwargs or {}
        if func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
            with self:  # such as `to`, which may be a view or a copy
                return func.decompose(*args, **kwargs)
        if func is torch.ops.aten.lift_fresh.default:  # a tensor made of Python's numbers
            graph.constants.append(args[0])
        if func.is_view or func is torch.ops.aten._unsafe_view.default:
            return func(*args, **kwargs)
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags) and (
            func is not torch.ops.aten.index.Tensor  # which depends on values only with a mask
        ):
            raise Fault(f"{func} reads values on the host during a capture")

        given = tree_map_only(torch.Tensor, graph.place, (args, kwargs))
        if func._schema.is_mutable:
            names = [x.name for x in func._schema.arguments]
            values = dict(zip(names, args, strict=False)) | kwargs
            written = [values[x.name] for x in func._schema.arguments if x.is_write]
            result, outputs = written[0] if len(written) == 1 else tuple(written), []
        else:
            meta_args, meta_kwargs = tree_map_only(torch.Tensor, _meta, (args, kwargs))
            meta_kwargs |= {"device": "meta"} if "device" in kwargs else {}
            result = tree_map_only(torch.Tensor, _allocate, func(*meta_args, **meta_kwargs))
            outputs = [each.detach() for each in tree_leaves(result) if torch.is_tensor(each)]
            graph.buffers += outputs

        def step():
            is_place = lambda each: isinstance(each, _Place)  # noqa: E731
            args, kwargs = tree_map_only(_Place, _Place.tensor, given, is_leaf=is_place)
            for output, value in zip(outputs, tree_leaves(func(*args, **kwargs)), strict=False):
                output.copy_(value)

        if "empty" in func.__name__:
            graph.steps.append(lambda: spoil(outputs[0]))
        else:
            graph.steps.append(step)
        return result


def _allocate(meta):
    return spoil(torch.empty_strided(meta.shape, meta.stride(), dtype=meta.dtype))


class Graphs:
    """Stands in for the part of `torch.cuda` that `ailia_kernels.cuda.graph` uses."""

    def __init__(self):
        self.captures = self.replays = 0
        self._capturing = None

    def install(self, patch):
        patch.setattr(torch.cuda, "CUDAGraph", lambda: Graph(self))
        patch.setattr(torch.cuda, "graph", self._capture)
        patch.setattr(torch.cuda, "Stream", lambda *_: None)
        patch.setattr(torch.cuda, "device", lambda device: contextlib.nullcontext())

    def submit(self, launch, tensors):
        """Runs a kernel, or adds it to the graph that is being captured."""
        if self._capturing is None:
            launch()
        else:
            self._capturing.steps.append(launch)
            for tensor in tensors:
                self._capturing.place(tensor)

    @contextlib.contextmanager
    def _capture(self, graph, pool=None, stream=None, capture_error_mode=None):
        graph.join(pool)
        self.captures, self._capturing = self.captures + 1, graph
        try:
            with _Capture(graph):
                yield
        finally:
            self._capturing = None
