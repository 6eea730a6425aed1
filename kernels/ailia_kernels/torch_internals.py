"""Every use of PyTorch's private names. After an upgrade, this file's tests say what has moved."""

from collections.abc import Callable, Sequence
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode, is_in_torch_dispatch_mode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.hooks import RemovableHandle

__all__ = [
    "DeferredList",
    "DispatchMode",
    "StateDictModule",
    "child_table",
    "convert_parameter_table",
    "extension_path",
    "has_global_hooks",
    "hook_tables",
    "hooks_registered",
    "is_hooked",
    "is_in_torch_dispatch_mode",
    "is_transformed",
    "is_transforming",
    "mutates",
    "norms",
    "run_last",
    "tensor_tables",
    "tree_leaves",
    "tree_map",
    "version",
    "without_buffers",
    "without_children",
]

# These take `vars(module)`, and are getters so that a loop over all modules can run in C.
child_table = itemgetter("_modules")  # unlike `children()`, with repeats and None
tensor_tables = itemgetter("_parameters", "_buffers")
hook_tables = itemgetter(
    "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
)

version = attrgetter("_version")  # of a tensor: how often it was written in place


def without_children(state: dict[str, Any]) -> dict[str, Any]:
    """From a module's `__getstate__()`."""
    return state | {"_modules": {}}


def without_buffers(state: dict[str, Any]) -> dict[str, Any]:
    return state | {"_buffers": {}}


def convert_parameter_table(module: nn.Module, kind: type[dict[str, Any]]) -> None:
    """Keep its parameters in a dictionary of this class."""
    module._parameters = kind(module._parameters)


def has_global_hooks() -> bool:
    return bool(nn.modules.module._has_any_global_hook())


def is_hooked(module: nn.Module) -> bool:
    """Whether calling it runs a hook, or a `forward` that replaced its own. Children aside."""
    state = vars(module)
    return "forward" in state or any(hook_tables(state)) or has_global_hooks()


def is_transforming() -> bool:
    """Whether this runs inside a `torch.func` transform, or inside forward-mode autodiff."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def is_transformed(x: Tensor) -> bool:
    """Whether a transform wraps `x`, or it has a tangent. A kernel would see neither."""
    return is_transforming() and (
        torch._C._functorch.is_functorch_wrapped_tensor(x)
        or forward_ad.unpack_dual(x).tangent is not None
    )


def hooks_registered() -> int:
    """A number that grows whenever a hook is registered on anything."""
    return RemovableHandle.next_id


def run_last(hook: RemovableHandle) -> None:
    """Put a hook behind the others of its kind on its module."""
    if (table := hook.hooks_dict_ref()) is not None and hook.id in table:
        table.move_to_end(hook.id)


def norms(tensors: Sequence[Tensor]) -> Tensor:
    """The Euclidean norm of each, in one launch."""
    return torch.stack(torch._foreach_norm(list(tensors)))


def extension_path() -> str:
    """The shared library through which PyTorch's OpenMP runtime can be found."""
    return torch._C.__file__


def mutates(operator: Any) -> bool:
    """Whether an ATen operator writes to one of its arguments."""
    return operator._schema.is_mutable


class DispatchMode(TorchDispatchMode):
    """Within `with`, every ATen operator goes through the subclass's `__torch_dispatch__`."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or PyTorch imports its compiler, which takes seconds


class DeferredList(nn.ModuleList):
    """Calls `open` before PyTorch reads or writes its children. `child_table` does not."""

    def open(self) -> None:
        """Put the children into `child_table`, unless they are there."""

    def convert_tensors(self, convert: Callable[[Tensor], Tensor]) -> bool:
        """Do the work of `to()` and its kin, or return False to leave that to PyTorch."""
        return False

    @property
    def _modules(self) -> dict[str, Any]:
        self.open()
        return child_table(vars(self))

    @_modules.setter
    def _modules(self, table: dict[str, Any]) -> None:
        vars(self)["_modules"] = table

    def __getattr__(self, name: str) -> Any:
        if name.isdigit():
            self.open()
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.isdigit() or isinstance(value, nn.Module):
            self.open()
        super().__setattr__(name, value)

    def _apply(self, convert: Any, recurse: bool = True) -> Any:
        return self if self.convert_tensors(convert) else super()._apply(convert, recurse)


class StateDictModule(nn.Module):
    """A module that takes part in `state_dict` and `load_state_dict`, its parent's too."""

    def before_saving(self, metadata: dict[str, Any]) -> None:
        """A string that is put in `metadata` travels with the state.

        Safetensors and a plain `dict` drop PyTorch's own metadata, so it is written as an empty
        tensor that is named `key=value`.
        """

    def before_loading(self, metadata: dict[str, Any]) -> str | None:
        """Return what is wrong, starting with a tensor's name, to refuse the module's own state.

        A module with parameters of its own is not asked about a state that has none of them.
        """
        return None

    def _save_to_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        labels: dict[str, Any] = {}
        self.before_saving(labels)
        super()._save_to_state_dict(state, prefix, *rest)
        for key, value in labels.items():
            state[f"{prefix}{key}={value}"] = torch.empty(0, dtype=torch.uint8, device="cpu")

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *rest: Any) -> None:
        names = [key.removeprefix(prefix) for key in state if key.startswith(prefix)]
        labels = dict(name.split("=", 1) for name in names if "=" in name and "." not in name)
        for key, value in labels.items():
            del state[f"{prefix}{key}={value}"]  # from PyTorch's copy
        is_given = not self._parameters or not self._parameters.keys().isdisjoint(names)
        if is_given and (problem := self.before_loading(metadata | labels)):
            errors = rest[-1]
            errors.append(prefix + problem)
        else:
            super()._load_from_state_dict(state, prefix, metadata, *rest)
