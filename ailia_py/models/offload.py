"""Shares a model between the GPUs and the CPU.

A plan is a `device_map`, from the names of modules to their devices. `Weights` follows it while
loading. After that only the tensors say where a module is, so `.to()` may change any of it.
"""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Literal, TypeAlias

import torch

from ailia_py.errors import InvalidInputError

from .decoder import Decoder
from .devices import CPU, Device, pick_devices
from .footprint import TABLE, Footprint
from .placement import (
    WORKING_ROOM,
    build_with_room,
    check_instruction_set,
    describe_misfit,
    free_gpu_memory,
)
from .step import FIRST_CAPACITY

__all__ = ["GpuLayers", "build_offloaded", "parse_gpu_layers"]

GpuLayers: TypeAlias = int | str  # a count, "all" or "auto"
Build: TypeAlias = Callable[[torch.device, Mapping[str, torch.device]], Decoder]

_TRUSTS = (1.0, 0.9, 0.75)  # shares of the free memory to plan for, while loading runs out of it
_OVERHEAD = 1.03  # for the allocator's rounding, or a split that fills a GPU would be loaded twice
_FILL_STEPS = 32


def parse_gpu_layers(value: GpuLayers) -> int | Literal["auto", "all"]:
    """Also from text. -1 is all in some programs and automatic in others, which suits both."""
    text = str(value).strip().lower()
    if text in ("auto", "-1"):
        return "auto"
    if text == "all":
        return "all"
    if text.isdecimal() and len(text) < 20:
        return int(text)
    raise InvalidInputError(f"gpu_layers must be a count, auto or all, not {value!r:.40}")


@dataclass(frozen=True)
class _Plan:
    gpus: tuple[torch.device, ...]  # of the first blocks. The first also has embedding and head
    cpu_moe: int  # so many of the first blocks leave their experts on the CPU
    host_table: bool

    def device_map(self, sizes: Footprint) -> dict[str, torch.device]:
        """The modules that are not with their parents."""
        blocks = [*self.gpus, *[CPU] * (len(sizes.blocks) - len(self.gpus))]
        found = {f"blk.{i}": device for i, device in enumerate(blocks) if device != blocks[0]}
        found |= {f"blk.{i}.experts": CPU for i in range(self.cpu_moe) if sizes.experts[i]}
        return found | ({TABLE: CPU} if self.host_table and sizes.table else {})

    def describe(self, depth: int) -> str:
        counts = Counter(self.gpus) + Counter({CPU: depth - len(self.gpus)})
        layers = ", ".join(f"{count} on {device}" for device, count in counts.items())
        experts = f", with the experts of {self.cpu_moe} on the CPU" if self.cpu_moe else ""
        return f"its layers are split: {layers}{experts}"


def build_offloaded(
    build: Build,
    name: str,
    sizes: Footprint,
    device: Device | None,
    gpu_layers: GpuLayers | None,
    cpu_moe: int,
    n_ctx: int,
) -> Decoder:
    """`build(device, device_map)` for the best plan that fits. `load_model` has the arguments."""
    check_instruction_set()
    depth, gpus = len(sizes.blocks), pick_devices(device)
    default = "auto" if device is None else "all"
    wanted = parse_gpu_layers(default if gpu_layers is None else gpu_layers)
    if not isinstance(cpu_moe, int) or cpu_moe < 0:
        raise InvalidInputError(f"cpu_moe must be a count or True, not {cpu_moe!r:.40}")
    if n_ctx < 0:
        raise InvalidInputError("n_ctx must not be negative")
    cpu_moe = (depth if cpu_moe is True else min(cpu_moe, depth)) if any(sizes.experts) else 0
    if gpus[0].type != "cuda" or wanted == 0:
        return build(gpus[0] if wanted else CPU, {})

    layers = None if wanted == "auto" else depth if wanted == "all" else wanted
    planner = _Planner(sizes, gpus, layers, cpu_moe, n_ctx, uses_all=device is not None)
    problem = describe_misfit(name, gpus)
    for plan in planner.plans():
        device_map = plan.device_map(sizes)
        model = build_with_room(partial(build, plan.gpus[0], device_map), planner.rooms(plan))
        if model is None:
            continue
        unasked = layers is None and len(plan.gpus) < depth
        if unasked or plan.cpu_moe > cpu_moe or (device is None and len(set(plan.gpus)) > 1):
            problem = describe_misfit(name, gpus[:1])
            warnings.warn(f"{problem}, so {plan.describe(depth)}", RuntimeWarning, stacklevel=4)
        return model
    if layers is not None:
        cure = "with gpu_layers auto (--gpu-layers auto), the CPU takes what is too much"
        raise torch.OutOfMemoryError(f"out of memory: {problem}; {cure}")
    warnings.warn(f"{problem}, so it runs on the CPU", RuntimeWarning, stacklevel=4)
    return build(CPU, {})


class _Planner:
    """`layers` go to the GPUs; with None, as many as fit. With `uses_all`, each GPU gets some."""

    def __init__(
        self,
        sizes: Footprint,
        gpus: Sequence[torch.device],
        layers: int | None,
        cpu_moe: int,
        n_ctx: int,
        uses_all: bool,
    ) -> None:
        self._sizes, self._gpus, self._depth = sizes, gpus, len(sizes.blocks)
        self._layers = None if layers is None else min(layers, self._depth)
        self._cpu_moe = cpu_moe
        self._groups = [gpus] if uses_all else [*([gpu] for gpu in gpus), gpus]
        self._free = cache(free_gpu_memory)  # a GPU is not asked until it is needed
        # A model that fits is not split for a long context. One that is split anyway makes room,
        # and a little more, since the cache takes only nine tenths of what is free.
        self._least_caches = sizes.caches(min(n_ctx or FIRST_CAPACITY, FIRST_CAPACITY))
        self._caches = [size * 5 // 4 for size in sizes.caches(n_ctx or FIRST_CAPACITY)]

    def plans(self) -> Iterator[_Plan]:
        """Each is asked for once the one before has run out of memory."""
        if self._layers is not None and len(self._gpus) == 1:  # trying is surer than an estimate
            plan = partial(_Plan, (self._gpus[0],) * self._layers, min(self._cpu_moe, self._layers))
            if self._layers == self._depth and not self._cpu_moe and self._sizes.table:
                yield plan(host_table=False)
            yield plan(host_table=True)
            return
        tried = set()
        for trust in _TRUSTS:
            if (found := next(self._fitting(trust), None)) and found not in tried:
                tried.add(found)
                yield found

    def rooms(self, plan: _Plan) -> list[tuple[torch.device, int]]:
        """What each GPU must still have free once the weights are there."""
        rooms = dict.fromkeys(plan.gpus, WORKING_ROOM)
        for gpu, size in zip(plan.gpus, self._least_caches, strict=False):
            rooms[gpu] += size if self._layers is None else 0
        return list(rooms.items())

    def _fitting(self, trust: float) -> Iterator[_Plan]:
        """The fastest first: the table leaves, then experts, of which few are read, then blocks."""
        depth, has_experts = self._depth, any(self._sizes.experts)
        choices = [(self._layers or depth, self._cpu_moe)]
        if self._layers is None:
            choices += [(depth, n) for n in range(self._cpu_moe + 1, depth + 1) if has_experts]
            choices += [(n, n * has_experts) for n in range(depth - 1, 0, -1)]
        for layers, cpu_moe in choices:
            for gpus in self._groups:
                whole = (layers, cpu_moe, len(gpus)) == (depth, 0, 1)
                free = {gpu: self._free(gpu) * trust - WORKING_ROOM for gpu in gpus}
                costs = self._costs(layers, cpu_moe, whole)
                for host_table in (False, True) if whole else (True,):
                    rest = self._sizes.rest + (0 if host_table else self._sizes.table)
                    if spread := _spread([rest + costs[0], *costs[1:]], free):
                        yield _Plan(spread, min(cpu_moe, layers), host_table)

    def _costs(self, layers: int, cpu_moe: int, whole: bool) -> list[float]:
        blocks, experts = self._sizes.blocks, self._sizes.experts
        factor, caches = (1, self._least_caches) if whole else (_OVERHEAD, self._caches)
        weights = (blocks[i] + (i >= cpu_moe) * experts[i] for i in range(layers))
        return [size * factor + cache for size, cache in zip(weights, caches, strict=False)]


def _spread(costs: list[float], free: Mapping[torch.device, float]) -> tuple[torch.device, ...]:
    """A GPU for each of `costs`, in runs that fill them about equally. Empty if they do not fit."""

    def fill(share: float) -> tuple[torch.device, ...]:
        found: list[torch.device] = []
        for gpu, room in free.items():
            room *= share
            while len(found) < len(costs) and (room := room - costs[len(found)]) >= 0:
                found.append(gpu)
        return tuple(found) if len(found) == len(costs) else ()

    if not (tightest := fill(1)) or len(free) == 1:
        return tightest
    least = sum(costs) / sum(room for room in free.values() if room > 0)
    shares = (least ** (1 - step / _FILL_STEPS) for step in range(_FILL_STEPS))
    return next(filter(None, map(fill, shares)), tightest)
