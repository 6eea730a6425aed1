"""An importance matrix from a text, as llama-imatrix computes it."""

import math
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import torch

from ailia_loaders.convert.imatrix import ImportanceMatrix, SquaredInputs
from ailia_loaders.convert.writer import progress_bar
from ailia_loaders.gguf.file import GGUFFile
from ailia_py.errors import BrokenFileError
from ailia_py.models.devices import pick_device

from .blockwise import BlockwiseModel, Matrix
from .original import find_original, scratch_folder
from .statistics import Squares

__all__ = ["TOKENS_AT_ONCE", "add_squares", "compute_imatrix"]

TOKENS_AT_ONCE = 1 << 16  # whose residual stream is held: 1 GiB at a width of 4,096


def compute_imatrix(
    source: str | os.PathLike[str],
    text: str,
    *,
    n_ctx: int = 0,
    windows: int | None = None,
    special: bool = False,
    head: bool = False,
    device: str | torch.device | None = None,
    scratch: str | os.PathLike[str] | None = None,
) -> ImportanceMatrix:
    """Runs the model in `source` over `text`, and sums the squared inputs of each block's matrices.

    `source` is a GGUF or a safetensors checkpoint, local or on the hub. The text is cut as for
    `evaluate`, by `n_ctx` and `windows`. With `special`, control tokens in it are read as such.
    `head` adds an entry for the output head. `device` runs the blocks, one at a time.
    A checkpoint is converted first, into the folder `scratch` or else a temporary one.
    """
    chosen, original = pick_device(device), find_original(source)
    with scratch_folder(None if scratch is None else Path(scratch)) as folder:
        model = BlockwiseModel(original.open(folder), chosen)
        ids = model.windows(text, n_ctx, windows, special)
        entries: dict[str, SquaredInputs] = {}
        with progress_bar() as progress:
            task = progress.add_task("Running the text", total=len(ids) * model.depth)
            for batch in ids.split(max(1, TOKENS_AT_ONCE // ids.shape[1])):
                for statistics in model.observe(batch, Squares, partial(progress.advance, task)):
                    add_squares(entries, statistics, model.file)
        if not head:
            del entries[model.head]
        del model  # Windows cannot remove a file that is mapped
    return ImportanceMatrix(entries, (), *ids.shape)


def add_squares(
    entries: dict[str, SquaredInputs], statistics: Mapping[Matrix, Squares], file: GGUFFile
) -> None:
    """Adds what a block's matrices have read to their `entries`."""
    for (name, number), statistic in statistics.items():
        if not statistic.sums.isfinite().all():
            raise BrokenFileError(
                f"the inputs of {name} are not numbers; the model's weights may be damaged"
            )
        if name not in entries:
            shape = file.tensors[name].shape
            matrices = math.prod(shape[:-2])
            entries[name] = SquaredInputs(torch.zeros(matrices, shape[-1]), torch.zeros(matrices))
        entries[name].sums[number] += statistic.sums.cpu()
        entries[name].counts[number] += statistic.count
