"""Hidden states and attention weights, collected by hooks."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn

from ailia_kernels.torch_internals import run_last
from ailia_py.errors import InvalidInputError
from ailia_py.models import ForwardContext

__all__ = ["Activations", "Pass", "blocks_of", "record"]

_ATTENTION_WEIGHTS = ("attn_weights", "attention.weights")  # in a decoder, and in an encoder


class Activations(NamedTuple):
    """What one forward pass computed. The tensors stay in the autograd graph."""

    hidden_states: list[Tensor]  # the first block's input, then each block's output
    attentions: list[Tensor]  # one for each block that attends, if asked for


Pass = Activations  # its released name


def blocks_of(model: nn.Module) -> nn.ModuleList:
    """The `blk` of a decoder or an encoder."""
    if not isinstance(blocks := getattr(model, "blk", None), nn.ModuleList):
        raise InvalidInputError(
            f"a {type(model).__name__} has no blocks of its own; "
            "pass a decoder, projector.vision or projector.audio"
        )
    return blocks


@contextmanager
def record(model: nn.Module, attention: bool = False) -> Iterator[list[Activations]]:
    """Gives a list that gains an entry each time `model`, a decoder or an encoder, runs.

    With `attention`, the entries hold the attention weights too. All are what the model went on
    with, after any other hook's edit.
    """
    blocks = blocks_of(model)
    passes: list[Activations] = []
    arrived: dict[nn.Module, Tensor] = {}

    def start(_: object, arguments: tuple[Any, ...]) -> None:
        # The first block may stand at a later position too.
        if not any(isinstance(each, ForwardContext) and each.index for each in arguments):
            passes.append(Activations([], []))

    def arrive(block: nn.Module, arguments: tuple[Any, ...]) -> None:
        arrived[block] = arguments[0]

    def keep_state(block: nn.Module, arguments: tuple[Any, ...], x: Tensor) -> None:
        states = passes[-1].hidden_states
        is_edited = arrived.pop(block, None) is not arguments[0]  # by a pre-hook
        if is_edited or not states:
            states[-1:] = [arguments[0]]
        states.append(x)

    def watch(module: nn.Module, keep: Callable[..., None]) -> None:
        hook = hooks.enter_context(module.register_forward_hook(keep))
        hooks.enter_context(module.register_forward_pre_hook(lambda *_: run_last(hook)))

    with ExitStack() as hooks:
        hooks.enter_context(blocks[0].register_forward_pre_hook(start))
        for block in blocks.children():
            hooks.enter_context(block.register_forward_pre_hook(arrive, prepend=True))
            watch(block, keep_state)
        for name, module in blocks.named_modules() if attention else ():
            if name.endswith(_ATTENTION_WEIGHTS):
                watch(module, lambda _, __, x: passes[-1].attentions.append(x))
        yield passes
