"""GPUs that are not there, with real numbers: CPU tensors that say, and keep to, another device.

Any operation or kernel that mixes devices raises, as does a capture that leaves its GPU. Each GPU
has so many bytes. The CPU's kernels do the arithmetic, so this checks placement, and no CUDA code.
"""

import contextlib
import ctypes
import dataclasses
import weakref
from collections import Counter
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint

from ailia_kernels import gpus, ops, reference, targets

CPU = torch.device("cpu")
_ANY_DEVICES = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "_parse_to"}
_HOST_READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "nonzero"}


def _tensors(value):
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _tensors(each)
    elif isinstance(value, dict):
        yield from _tensors(list(value.values()))
    elif dataclasses.is_dataclass(value):
        yield from _tensors(vars(value))


def _where(tensor):
    return getattr(tensor.untyped_storage(), "gpu", CPU)


def _indexed(device):
    device = torch.device(device)
    return torch.device("cuda", device.index or 0) if device.type == "cuda" else device


class Stream:
    """Everything runs at once, so it only notes the streams that it was told to wait for."""

    def __init__(self):
        self.awaited = []

    def wait_stream(self, other):
        self.awaited.append(other)

    def record_event(self):
        return SimpleNamespace(synchronize=lambda: None)


class EmulatedGpus(TorchFunctionMode):
    def __init__(self, sizes):
        super().__init__()
        self.sizes, self.used, self.asked = sizes, Counter(), set()
        self.streams = [Stream() for _ in sizes]  # the current one of each
        self.copies = []  # between devices: (from, to, bytes)
        self.captures, self._capturing, self._pinned = 0, None, set()
        self._in_backward = False

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__, kwargs or {}
        if name == "__get__":
            if (field := func.__self__.__name__) not in ("device", "is_cpu", "is_cuda"):
                return func(*args)
            device = _where(args[0])
            return device if field == "device" else field == f"is_{device.type}"
        if name in ("to", "cpu", "cuda"):
            return self._to(*args, *[name][: name != "to"], **kwargs)
        if name == "pin_memory":
            self._pinned.add((copy := args[0].clone()).data_ptr())
            return copy
        if name == "as_tensor" and hasattr(args[0], "__cuda_array_interface__"):
            return self._from_interface(args[0], _indexed(kwargs["device"]))
        if name == "numpy":
            assert _where(args[0]) == CPU, "numpy cannot read a GPU's memory"
        assert not (self._capturing and name in _HOST_READS), f"{name} within a capture"
        if name in _ANY_DEVICES:
            return func(*args, **kwargs)
        if (named := kwargs.get("device")) is not None and _indexed(named).type == "cuda":
            return self._put(func(*args, **kwargs | {"device": CPU}), _indexed(named))
        device = self._common(name, (args, kwargs))
        return self._put(func(*args, **kwargs), device if named is None else CPU)

    def kernel(self, name, implementation):
        def run(*args, **kwargs):
            with torch._C.DisableTorchFunction():
                device = self._common(name, (args, kwargs))
                return self._put(implementation(*args, **kwargs), device)

        return run

    def capture(self, function, *_):
        def replay():
            self._capturing = True
            try:
                return function()
            finally:
                self._capturing = None

        function()  # a real capture also runs once first
        self.captures += 1
        return replay(), replay

    def backward(self, loss):
        """Autograd makes its tensors out of sight, so in here those on the CPU may be anywhere."""
        self._in_backward = True
        ones = torch.ones_like(loss)
        torch.autograd.graph._engine_run_backward((loss,), (ones,), False, False, (), True, True)
        self._in_backward = False

    def _common(self, name, operands):
        devices = {_where(x) for x in _tensors(operands) if x.ndim or _where(x) != CPU}
        devices -= {CPU} if self._in_backward else set()
        assert len(devices) < 2, f"{name} mixes {sorted(map(str, devices))}"
        assert not (self._capturing and CPU in devices), f"{name} on the CPU within a capture"
        return next(iter(devices), CPU)

    def _to(self, tensor, *args, copy=False, **kwargs):
        device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        source = _where(tensor)
        like = args and isinstance(args[0], Tensor)
        device = _where(args[0]) if like else _indexed(device or source)
        if device != source:
            assert not self._capturing, f"a copy from {source} to {device} within a capture"
            self.copies.append((source, device, tensor.nbytes))
        return self._put(tensor.to(dtype or tensor.dtype, copy=copy or device != source), device)

    def _from_interface(self, holder, device):
        described = holder.__cuda_array_interface__
        (address, _), shape = described["data"], described["shape"]
        assert address in self._pinned and described["typestr"] == "|u1"
        memory = (ctypes.c_ubyte * torch.Size(shape).numel()).from_address(address)
        memory.holder = holder
        tensor = torch.frombuffer(memory, dtype=torch.uint8).view(shape)
        tensor.untyped_storage().gpu = device
        return tensor

    def _put(self, result, device):
        for tensor in _tensors(result) if device.type == "cuda" else ():
            if not hasattr(storage := tensor.untyped_storage(), "gpu"):
                if (size := storage.nbytes()) + self.used[device] > self.sizes[device.index]:
                    raise torch.OutOfMemoryError(f"CUDA out of memory on {device}")
                storage.gpu = device
                self.used[device] += size
                weakref.finalize(storage, self.used.subtract, {device: size})
        return result

    def free(self, device):
        self.asked.add(device := _indexed(device))
        return self.sizes[device.index] - self.used[device], self.sizes[device.index]


@contextlib.contextmanager
def emulated_gpus(patch, *sizes):
    """One GPU for each size, in bytes."""
    machine, original = EmulatedGpus(sizes), ops._implementation
    found = tuple(gpus.Gpu(torch.device("cuda", index)) for index in range(len(sizes)))

    def implementation(name, device_type):
        if name == "capture":
            return machine.capture if device_type == "cuda" else original(name, "cpu")
        if (kernel := original(name, "cpu")) is getattr(reference, name, None):
            return kernel  # its operations are checked one by one, and `ops` may split it
        return machine.kernel(name, kernel)

    with patch.context() as patch, machine:
        patch.setattr(ops, "_implementation", implementation)
        patch.setattr(gpus, "find", lambda: found)
        patch.setattr(targets, "of", lambda device: targets.Target(75))
        # Checkpointing notes a saved tensor's device where this mode is off, and then compares it.
        patch.setitem(checkpoint._allowed_determinism_checks_to_fns, "default", Tensor.size)
        for name, function in {
            "_lazy_init": lambda: None,
            "current_device": lambda: 0,
            "current_stream": lambda device: machine.streams[_indexed(device).index],
            "device": contextlib.nullcontext,
            "mem_get_info": machine.free,
            "memory_allocated": lambda device: 0,
            "memory_reserved": lambda device: 0,
        }.items():
            patch.setattr(torch.cuda, name, function)
        yield machine
