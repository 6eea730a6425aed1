"""A replayed step never returns what Python read while it was recorded."""

import copy
import pickle

import numpy as np
import pytest
import torch

from ailia_kernels import ops

CPU = torch.device("cpu")
MODES = pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])

READS = {
    "item": lambda x: x * x[0].item(),
    "if": lambda x: x + 1 if x[0] > 2 else x - 1,
    "tolist": lambda x: x * x.tolist()[0],
    "numpy": lambda x: torch.from_numpy(x.numpy() * 2),
    "array": lambda x: x * int(np.asarray(x).sum()),
    "dlpack": lambda x: x * int(np.from_dlpack(x).sum()),
    "storage": lambda x: x * x.untyped_storage()[0],
    "repr": lambda x: x * repr(x).count("3"),
    "format": lambda x: x * f"{x}".count("3"),
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "deepcopy": copy.deepcopy,
    "apply_": lambda x: x.clone().apply_(lambda value: value + 1),
    "list of tensors": lambda x: torch.tensor([x[0], x[1]]),
    "new_tensor": lambda x: x.new_tensor([x[0], x[1]]),
    "legacy constructor": lambda x: torch.LongTensor([x[0], x[1]]),
    "list as index": lambda x: torch.arange(9)[[x[0], x[1]], None],
    "index": lambda x: torch.arange(9)[x[0]],
    "slice": lambda x: torch.arange(9)[: x[0]],
    "size": lambda x: torch.ones(x[0]),
    "narrow": lambda x: torch.arange(9).narrow(0, x[0], 2),
    "tensor_split": lambda x: torch.arange(9).tensor_split(x[:1])[0],
    "mask": lambda x: x[x > 2],
    "repeat_interleave": lambda x: x.repeat_interleave(x),
    "one_hot": torch.nn.functional.one_hot,
    "overwritten constant": lambda x: torch.tensor([1, 2, 3, 4]).add_(x),
    "shape changed in place": lambda x: (x + 1).unsqueeze_(0),
}
REPEATABLE = {
    "copying reshape": lambda x: x.view(2, 2).T.reshape(4) + 1,
    "contiguous": lambda x: x[::2].contiguous(),
    "write in place": lambda x: x.clone().mul_(2),
    "to": lambda x: x.to(torch.float32),
    "tensor_split at numbers": lambda x: x.tensor_split([1])[1] * 2,
}


def replayed(function, mode):
    """Checks a replay on new values. Gives how often the function's Python ran."""
    calls = []
    with mode():
        x = torch.tensor([1, 2, 1, 2])
        _, replay = ops.capture(lambda: calls.append(1) or function(x), CPU)
        x += 2
        assert torch.equal(replay(), function(x))
    return len(calls)


@MODES
@pytest.mark.parametrize("name", READS)
def test_a_step_that_reads_values_gives_new_ones(name, mode):
    replayed(READS[name], mode)


@MODES
@pytest.mark.parametrize("name", REPEATABLE)
def test_copies_and_writes_are_replayed(name, mode):
    assert replayed(REPEATABLE[name], mode) == 1
