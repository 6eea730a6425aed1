"""A mixture of experts on the CPU. `reference.py` has the arguments."""

import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from .. import reference
from ..formats import FORMATS
from ..operands import ExpertStacks, Routing, Stack
from . import expert_kernels as kernels
from . import floats, isa, matmul, packed, prefill
from .language import LANES
from .launch import Launch, run, tasks_for
from .memory import empty
from .rows import ELEMENTS_PER_TASK, check_indices, vectorizable

_TASK_BYTES = 1 << 18  # of weights: what stays in a core's cache while a group's pairs pass


def route(scores: Tensor, used: int, factor: float = 1, scales: Tensor | None = None) -> Routing:
    """The `used` experts with the highest `scores` for each token, and their shares."""
    tokens, experts = scores.shape
    fits = 0 < used <= experts and factor > 0 and (scales is None or scales.shape == (experts,))
    if not (fits and vectorizable(scores, scales, multiple=1)):
        return reference.route(scores, used, factor, scales)
    routing = Routing(scores.new_empty(tokens, used, dtype=torch.int64), empty(tokens, used))
    operands = scores.contiguous(), float(factor), None if scales is None else scales.contiguous()
    tasks = tasks_for(scores.numel() * used, ELEMENTS_PER_TASK, tokens)
    run(kernels.route(tasks, *operands, *routing, tokens, experts, used))
    return routing


class _Pairs:
    """Collects the launches that multiply each pair of a token and an expert by its matrices."""

    def __init__(self, chosen: Tensor, experts: int) -> None:
        self.tokens, self.count, self.experts = len(chosen), chosen.numel(), experts
        self.chosen = chosen.long().contiguous()
        self.order, self.groups = (self.chosen.new_empty(n) for n in (self.count, 4 * experts))
        self.launches = [
            kernels.group(1, self.chosen, self.order, self.groups, self.count, experts)
        ]

    def multiply(self, x: Tensor, *stacks: Stack) -> list[Tensor]:
        """[pairs, outputs] for each stack. `x` has a row for each token, or for each pair."""
        x_q8 = self._quantized(x) if any(stack.type is not None for stack in stacks) else x
        products = [empty(self.count, stack.shape[0]) for stack in stacks]
        for stack, out in zip(stacks, products, strict=True):
            per_row = self.count // len(x)
            if stack.type is None:
                launch = self._dense(stack, x, per_row, out)
            else:
                launch = self._packed(stack, stack.type, x_q8, per_row, out)
            self.launches.append(launch._replace(independent=out is not products[0]))
        for stack, out in zip(stacks, products, strict=True):
            terms = [
                None if t is None else t.float().contiguous() for t in (stack.scale, stack.bias)
            ]
            if any(term is not None for term in terms):
                tasks = tasks_for(out.numel(), ELEMENTS_PER_TASK, self.count)
                sizes = self.count, self.experts, stack.shape[0]
                self.launches.append(
                    kernels.scale_and_shift(tasks, out, *terms, self.chosen, *sizes)
                )
        return products

    def _quantized(self, x: Tensor) -> Tensor:
        groups = x.shape[1] // packed.GROUP
        x_q8 = empty(len(x) * groups * packed.Q8_BLOCK_BYTES, dtype=torch.uint8)
        tasks = tasks_for(x.numel(), ELEMENTS_PER_TASK, len(x))
        self.launches.append(packed.quantize(tasks, x, x_q8, len(x), groups, 1))
        return x_q8

    def _packed(self, stack: Stack, type: Type, x_q8: Tensor, per_row: int, out: Tensor) -> Launch:
        data, groups = stack.data, min(self.count, self.experts)
        tiles, blocks = data.shape[1], stack.shape[1] // FORMATS[type].block_size
        pieces = -(-tasks_for(groups * data[0].nbytes, _TASK_BYTES, groups * tiles) // groups)
        operands = data, data.stride(0), x_q8, per_row, self.order, self.groups, out
        sizes = self.experts, tiles, blocks, pieces
        panel_rows = isa.selected().rows if self.tokens > 1 else 1  # which compiles much sooner
        once = prefill.pays(FORMATS[type], self.count // (groups * panel_rows))
        return kernels.grouped_matmul(
            groups * pieces, *operands, *sizes, type=type, panel_rows=panel_rows, unpack_once=once
        )

    def _dense(self, stack: Stack, x: Tensor, per_row: int, out: Tensor) -> Launch:
        data, most = stack.data, stack.shape[0] // floats.DENSE_OUTPUTS
        tasks = tasks_for(data[0].nbytes, _TASK_BYTES, most)
        operands = data, data.stride(0), x, per_row, self.chosen, out
        return kernels.dense_matmul(tasks, *operands, self.count, self.experts, *stack.shape)


def _suits_kernels(stack: Stack, tokens: int) -> bool:
    if any(side % LANES for side in stack.shape) or not stack.data[0].is_contiguous():
        return False
    is_dense = stack.data.dtype in reference.FLOAT_TYPES.values()
    return stack.type is not None or (is_dense and tokens <= reference.MOST_CAPTURED)


def mix_experts(x: Tensor, experts: ExpertStacks, routing: Routing) -> Tensor:
    """The sum of each token's chosen experts' outputs, in their shares."""
    experts.check(x, routing)
    (tokens, used), count = routing.chosen.shape, len(experts.gate.data)
    check_indices("the chosen experts", routing.chosen.flatten(), count)
    if not (vectorizable(x) and all(_suits_kernels(stack, tokens) for stack in experts.stacks)):
        return reference.mix_experts(x, experts, routing, matmul.project)
    pairs = _Pairs(routing.chosen, count)
    gates, values = pairs.multiply(x.contiguous(), experts.gate, experts.up)
    vectors = gates.numel() // LANES
    tasks = tasks_for(gates.numel(), ELEMENTS_PER_TASK // 2, vectors)
    pairs.launches.append(floats.gate(tasks, gates, values, vectors, activation=experts.activation))
    [products] = pairs.multiply(gates, experts.down)
    out, shares = empty(*x.shape), routing.shares.float().contiguous()
    tasks = tasks_for(products.numel(), ELEMENTS_PER_TASK, tokens)
    run(*pairs.launches, kernels.combine(tasks, products, shares, out, tokens, used, x.shape[1]))
    return out
