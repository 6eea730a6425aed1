"""Compiles a kernel on first use, and keeps the machine code on disk."""

import hashlib
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

import llvmlite
import torch
from llvmlite import binding

from ..cache_folder import cache_folder
from .isa import INSTRUCTION_SETS
from .language import ADDRESS, F32, Builder, Pointer, Value

ArgumentType: TypeAlias = torch.dtype | type[int] | type[float] | None
_LLVM_LOCK = threading.Lock()


@dataclass(frozen=True)
class Specialization:
    """A kernel for certain argument types, constants and instructions."""

    source: Callable[..., None]
    types: tuple[ArgumentType, ...]
    constants: tuple[tuple[str, Any], ...]
    isa: str


def _argument(k: Builder, index: int, type: ArgumentType) -> Value | Pointer | None:
    if isinstance(type, torch.dtype):
        return Pointer(k, k.ir.inttoptr(k.arguments[index].ir, ADDRESS), type)
    if type is float:
        return (k.arguments + index).view(torch.int32)[0].view(F32)
    return None if type is None else k.arguments[index]


def machine_code(kernel: Specialization, triple: str | None = None) -> bytes:
    """An object file, for this machine or for the given target."""
    isa = INSTRUCTION_SETS[kernel.isa]
    k = Builder(isa)
    arguments = (_argument(k, index, type) for index, type in enumerate(kernel.types))
    kernel.source(k, *arguments, **dict(kernel.constants))
    k.ir.ret_void()

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    target = binding.Target.from_triple(triple or binding.get_process_triple())
    features = ",".join(f"+{feature}" for feature in isa.features)
    machine = target.create_target_machine(features=features, opt=3, jit=True)
    module = binding.parse_assembly(str(k.module))
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()
    tuning = binding.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
    passes = binding.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)


@cache
def _compiler_version() -> bytes:
    package = Path(__file__).parents[1]
    sources = sorted(
        [*package.glob("*.py"), *package.glob("cpu/*.py"), *package.glob("formats/*.py")]
    )
    digest = hashlib.sha256(f"{llvmlite.__version__} {binding.get_process_triple()}".encode())
    for path in sources:
        digest.update(path.read_bytes())
    return digest.digest()


def _cached_machine_code(kernel: Specialization) -> bytes:
    name = kernel.source.__name__
    key = repr((kernel.source.__module__, name, kernel.types, kernel.constants, kernel.isa))
    digest = hashlib.sha256(_compiler_version() + key.encode()).hexdigest()
    path = cache_folder() / "kernels" / f"{name}-{digest[:32]}"
    with suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    code = machine_code(kernel)
    with suppress(OSError):  # a read-only cache costs time, nothing else
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as partial:
            partial.write(hashlib.sha256(code).digest() + code)
        Path(partial.name).replace(path)
    return code


@cache
def entry_point(kernel: Specialization) -> int:
    """The address of the compiled kernel, valid for the life of the process."""
    with _LLVM_LOCK:
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine()
        engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
        engine.add_object_file(binding.ObjectFileRef.from_data(_cached_machine_code(kernel)))
        engine.finalize_object()
        address = engine.get_function_address("kernel")
        engine.detach()  # the engine owns the code, so it is never freed
        return address
