"""What we rely on in PyTorch's private names."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.modules import module as everywhere

from ailia_kernels import Norm
from ailia_kernels import torch_internals as internals

HOOKS = ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"]


def test_the_child_table_is_live_and_keeps_repeats():
    child, parent = nn.Identity(), nn.Module()
    table = internals.child_table(vars(parent))
    parent.a = parent.b = child
    assert dict(table) == {"a": child, "b": child}


def test_the_tensor_tables_hold_parameters_and_buffers():
    module = nn.BatchNorm1d(2)
    parameters, buffers = internals.tensor_tables(vars(module))
    assert parameters["weight"] is module.weight and buffers["running_mean"] is module.running_mean


@pytest.mark.parametrize("kind", HOOKS)
def test_a_hook_is_in_the_tables_and_counted(kind):
    module, before = nn.Identity(), internals.hooks_registered()
    tables = internals.hook_tables(vars(module))
    with getattr(module, f"register_{kind}")(print):
        assert any(tables) and internals.is_hooked(module)
    assert not any(tables) and not internals.is_hooked(module)
    assert internals.hooks_registered() > before


@pytest.mark.parametrize("kind", HOOKS)
def test_global_hooks_are_seen(kind, monkeypatch):
    monkeypatch.setattr(everywhere, "_global_is_full_backward_hook", None)  # which stays set
    with getattr(everywhere, f"register_module_{kind}")(print):
        assert internals.has_global_hooks() and internals.is_hooked(nn.Identity())
    assert not internals.has_global_hooks()


def test_a_write_in_place_changes_the_version():
    x = torch.zeros(2)
    before = internals.version(x)
    x[0] = 1
    assert internals.version(x) != before


def test_norms():
    assert internals.norms([torch.tensor([3.0, 4.0]), torch.ones(2, 2)]).tolist() == [5, 2]


def test_mutating_operators_are_told_apart():
    aten = torch.ops.aten
    operators = aten.add.Tensor, aten.add_.Tensor, aten.add.out
    assert list(map(internals.mutates, operators)) == [False, True, True]


def test_trees_reach_into_named_tuples():
    doubled = internals.tree_map(lambda x: 2 * x, [Norm(1, 2), {"a": 3}])
    assert doubled[0].eps == 4 and internals.tree_leaves(doubled) == [2, 4, 6]


def test_a_dispatch_mode_sees_operators_without_importing_the_compiler():
    program = """
import sys, torch
from ailia_kernels.torch_internals import DispatchMode
class Naming(DispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        print(func, "torch._dynamo" in sys.modules)
        return func(*args, **kwargs)
with Naming():
    torch.ones(1)
"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed == "aten.ones.default False\n"


def test_a_module_takes_part_in_its_parents_state():
    class Labelled(internals.StateDictModule):
        def before_saving(self, metadata):
            metadata["label"] = self.label

        def before_loading(self, metadata):
            return None if metadata["label"] == self.label else "x has another label"

    parent = nn.Sequential(child := Labelled())
    child.label, child.x = "a", nn.Parameter(torch.ones(1))
    state = parent.state_dict()
    parent.load_state_dict(state)
    child.label = "b"
    with pytest.raises(RuntimeError, match=r"0\.x has another label"):
        parent.load_state_dict(state)


def test_no_other_source_file_uses_a_private_name_of_pytorch():
    owners = torch, nn.Module(), torch.Tensor, everywhere, torch.utils, torch.ops.aten.add.Tensor
    private = {n for each in owners for n in dir(each) if n[0] == "_" and not n.endswith("__")}
    root, found = Path(__file__).parents[2], set()
    for path in [*root.glob("ailia_py/**/*.py"), *root.glob("[kl]*/ailia_*/**/*.py")]:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            match node:
                case ast.Attribute(ast.Name("self")):
                    pass
                case ast.Attribute(attr=name) if name in private:
                    found.add(path.name)
                case ast.ImportFrom(str(name)) | ast.alias(name) if "._" in name:
                    found |= {path.name} if name.startswith("torch.") else set()
    assert found == {"torch_internals.py"}
