"""The memory that each part of a model takes, from its file's header."""

import math
import re
from dataclasses import dataclass
from typing import Self

from ailia_kernels import FORMATS
from ailia_kernels.reference import FLOAT_TYPES
from ailia_loaders.gguf.file import GGUFFile, TensorInfo

from .config import Config
from .state import KeysAndValues
from .step import FIRST_CAPACITY
from .weights import WeightMode

__all__ = ["TABLE", "Footprint", "held_bytes"]

TABLE = "per_layer_token_embd"  # of which a token reads one row
_STATE_COPIES = 8  # a slot's rows of recurrent state, and a few checkpoints


def held_bytes(tensor: TensorInfo, mode: WeightMode, exact: bool = False) -> int:
    """At most what a tensor takes once loaded. Types that have no kernel are held as floats."""
    if mode == "packed" and (tensor.type in FORMATS or tensor.type in FLOAT_TYPES):
        return tensor.n_bytes
    return math.prod(tensor.shape) * (4 if exact or mode == "float32" else 2)


@dataclass
class Footprint:
    """In bytes."""

    config: Config
    mode: WeightMode
    blocks: list[int]  # without their experts
    experts: list[int]  # of each block
    table: int = 0
    rest: int = 0  # the embedding and the head
    exact: bool = False

    @classmethod
    def of(cls, file: GGUFFile, config: Config, mode: WeightMode, exact: bool = False) -> Self:
        depth = len(config.layers)
        found = cls(config, mode, [0] * depth, [0] * depth, exact=exact)
        for name, tensor in file.tensors.items():
            if block := re.match(r"blk\.(\d{1,9})\.", name):
                if (index := int(block[1])) < depth:  # those after them are for drafting
                    sizes = found.experts if "_exps." in name else found.blocks
                    sizes[index] += held_bytes(tensor, mode, exact)
            elif name == f"{TABLE}.weight":
                found.table = tensor.n_bytes
            elif name.count(".") < 2:  # longer names are those of the towers in Ollama's files
                found.rest += held_bytes(tensor, mode, exact)
        return found

    def caches(self, tokens: int) -> list[int]:
        """What each block keeps for a sequence of this length, or of the model's longest."""
        sizes, tokens = [0] * len(self.blocks), min(tokens, self.config.context_length)
        for index, state in self.config.layer_states().items():
            if isinstance(state, KeysAndValues):
                rows = min(tokens, state.window + FIRST_CAPACITY) if state.window else tokens
                values = 2 * rows * state.key_heads * state.head_size
                sizes[index] = values * (4 if self.exact or self.mode == "float32" else 2)
            else:
                sizes[index] = _STATE_COPIES * 4 * math.prod(state.shape)
        return sizes
