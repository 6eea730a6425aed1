"""The one check that decides whether fast paths may run: they must never change what is seen."""

from typing import NamedTuple

import torch
from torch import nn
from torch.nn.modules import module as global_state

__all__ = ["Survey", "is_foreign", "survey"]

_STOCK = {nn.Embedding, nn.Identity, nn.Linear, nn.ModuleList}


class Survey(NamedTuple):
    hooked: bool  # someone watches, or edits, what passes between the modules
    fusable: bool  # no hook, no foreign module such as an adapter, and no gradient wanted
    versions: list[int]  # of every module, weight and buffer
    trained: list[torch.Tensor]

    @property
    def fingerprint(self) -> list[int]:
        """Changes when a module or a weight does."""
        if not self.trained:
            return self.versions
        # Fused optimizers write without counting a version, so these are known by their values.
        with torch.no_grad():
            norms = torch.stack(torch._foreach_norm(self.trained)).float()
        return self.versions + norms.view(torch.int32).tolist()


def is_foreign(module: nn.Module) -> bool:
    """Whether a kernel, given this module's weight, might compute something else than it does."""
    return type(module) not in _STOCK and not type(module).__module__.startswith(__package__)


def survey(model: nn.Module) -> Survey:
    """Runs before every step, so it reads the modules' own tables: `modules()` is slower."""
    hooked = global_state._has_any_global_hook()
    kinds, versions, trained = {}, [], []
    modules = [model]
    for module in modules:
        state = module.__dict__
        versions.append(id(module))
        if (
            state["_forward_hooks"]
            or state["_forward_pre_hooks"]
            or state["_backward_hooks"]
            or state["_backward_pre_hooks"]
            or "forward" in state
        ):
            hooked = True
        kinds[type(module)] = module
        for weight in (*state["_parameters"].values(), *state["_buffers"].values()):
            if weight is not None:
                versions += weight.data_ptr(), 0 if weight.is_inference() else weight._version
                if weight.requires_grad:
                    trained.append(weight)
        if children := state["_modules"]:
            modules += [child for child in children.values() if child is not None]
    foreign = any(map(is_foreign, kinds.values()))
    fusable = not (hooked or foreign or (trained and torch.is_grad_enabled()))
    return Survey(bool(hooked), fusable, versions, trained)
