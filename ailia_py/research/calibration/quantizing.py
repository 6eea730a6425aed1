"""Quantizes a model with error feedback, block by block, as a text passes through it."""

import math
import os
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from ailia_kernels import reference
from ailia_kernels.formats.quantize_feedback import ErrorFeedback
from ailia_kernels.formats.quantize_search import SCHEMES
from ailia_loaders.convert import TensorSource, check_type, write_gguf
from ailia_loaders.convert.file_types import EMBEDDINGS
from ailia_loaders.convert.imatrix import ImportanceMatrix, SquaredInputs, list_names
from ailia_loaders.convert.requantizing import KEEP, TensorTypes, plan_requantizing
from ailia_loaders.convert.writer import Plan, check_output, progress_bar
from ailia_loaders.gguf.file import GGUFFile
from ailia_py.errors import BrokenFileError, InvalidInputError
from ailia_py.models.devices import pick_device
from ailia_py.models.weights import as_stored

from .blockwise import BlockwiseModel, Matrix
from .importance import TOKENS_AT_ONCE, add_squares
from .original import Original, find_original, scratch_folder
from .statistics import Moments

__all__ = ["calibrate"]

_ROWS = 4096  # that are dequantized at a time
# A tied head's rows are also looked up as embeddings, where every column counts alike.
_TIED_DAMPING = 0.1


def calibrate(
    source: str | os.PathLike[str],
    text: str,
    outputs: Mapping[str, str] | Mapping[Path, str],
    tensor_types: TensorTypes | None = None,
    *,
    n_ctx: int = 0,
    windows: int | None = None,
    special: bool = False,
    device: str | torch.device | None = None,
) -> ImportanceMatrix:
    """Quantizes the model in `source` so that each matrix's output on `text` changes least.

    `outputs` maps each GGUF to write to its type; one pass over the text serves them all.
    `tensor_types` is as for `convert`, and the rest as for `compute_imatrix`, whose result this
    returns too. Without `windows`, a long text gives 65,536 tokens, from all over it.
    """
    types = {Path(path): type for path, type in outputs.items()}
    if not types or len({path.resolve() for path in types}) < len(outputs):
        raise InvalidInputError("give at least one output, and each file once")
    for type in types.values():
        if type.upper() != KEEP:
            check_type(type)
    chosen, original = pick_device(device), find_original(source)
    for path in types:
        check_output(path, original.files())
    with scratch_folder(next(iter(types)).parent) as folder:
        model = BlockwiseModel(original.open(folder), chosen)
        files = [
            _Output(path, _plan(original, model.file, type, tensor_types), folder / f"{index}.bin")
            for index, (path, type) in enumerate(types.items())
        ]
        ids = model.windows(text, n_ctx, windows, special)
        matrix = _quantize(model, ids if windows else _thinned(ids), files)
        while files:
            files.pop(0).write(matrix, model.file)
        del model  # Windows cannot remove a file that is mapped
    return matrix


def _plan(original: Original, file: GGUFFile, type: str, tensor_types: TensorTypes | None) -> Plan:
    plan = plan_requantizing(file, type, tensor_types, weighted=True)
    if original.is_checkpoint:  # as in `convert`: experts that were published in MXFP4 stay so
        named = plan_requantizing(file, KEEP, tensor_types, weighted=True)
        for name in (name for name, info in file.tensors.items() if info.type == Type.MXFP4):
            plan.types[name], plan.tensors[name] = named.types[name], named.tensors[name]
    if not plan.rounded():
        names = ", ".join(each.name for each in SCHEMES)
        raise InvalidInputError(
            f"{type} leaves nothing to calibrate: no tensor changes its type to one of {names}"
        )
    return plan._replace(inputs=original.files())


def _thinned(ids: Tensor) -> Tensor:
    most = max(1, TOKENS_AT_ONCE // ids.shape[1])
    if len(ids) <= most:
        return ids
    warnings.warn(
        f"calibrating on {most:,} of the text's {len(ids):,} windows, evenly spaced; "
        "windows (--chunks) sets another number",
        RuntimeWarning,
        3,
    )
    return ids[torch.arange(most) * len(ids) // most]


class _Output:
    """A file to be written. Its matrices wait on disk, since they come in another order."""

    def __init__(self, path: Path, plan: Plan, spool: Path) -> None:
        self._path, self._plan, self._spool = path, plan, spool
        self.types = {name: plan.types[name] for name in plan.rounded()}
        self._places: dict[Matrix, list[tuple[int, int]]] = defaultdict(list)

    def add(self, matrix: Matrix, packed: Tensor) -> None:
        with self._spool.open("ab") as file:
            self._places[matrix].append((file.tell(), file.write(packed.numpy().data)))

    def write(self, importance: ImportanceMatrix, file: GGUFFile) -> None:
        metadata, tensors, types, inputs = self._plan
        done = {name for name, _ in self._places}
        tensors = tensors | {
            name: TensorSource(tensors[name].shape, partial(self._pieces, file, name))
            for name in done
        }
        if plain := [name for name in self.types if name not in done and name not in EMBEDDINGS]:
            problem = f"no text passes through {list_names(plain)}"
            warnings.warn(f"{problem}; they are rounded without calibration", RuntimeWarning, 3)
        experts = sum(_count(file, name) for name in done)
        if unused := experts - len(self._places):
            warnings.warn(
                f"no token reached {unused:,} matrices of experts, which are rounded without "
                "calibration; a longer or more varied text would help",
                RuntimeWarning,
                3,
            )
        write_gguf(self._path, importance.noted_in(metadata), tensors, types, inputs)

    def _pieces(self, file: GGUFFile, name: str) -> Iterator[Tensor]:
        with self._spool.open("rb") as spool:
            for number in range(_count(file, name)):
                if (name, number) not in self._places:
                    yield from _rows(file, (name, number))
                for start, size in self._places.get((name, number), ()):
                    spool.seek(start)
                    yield torch.frombuffer(bytearray(spool.read(size)), dtype=torch.uint8)


def _quantize(model: BlockwiseModel, ids: Tensor, outputs: list[_Output]) -> ImportanceMatrix:
    entries: dict[str, SquaredInputs] = {}
    with progress_bar() as progress:
        # Half of the bar is for running a block, and half for rounding it.
        task = progress.add_task("Calibrating", total=len(ids) * (2 * model.depth + 1))
        for statistics in model.observe(ids, Moments, partial(progress.advance, task)):
            add_squares(entries, statistics, model.file)
            readers: dict[Moments, list[Matrix]] = defaultdict(list)
            for matrix, moments in statistics.items():
                if any(matrix[0] in output.types for output in outputs):
                    readers[moments].append(matrix)
            for moments, matrices in readers.items():
                _quantize_readers(model.file, moments, matrices, outputs)
            progress.advance(task, len(ids))
    del entries[model.head]
    return ImportanceMatrix(entries, (), *ids.shape)


def _quantize_readers(
    file: GGUFFile, moments: Moments, matrices: list[Matrix], outputs: list[_Output]
) -> None:
    """Quantizes the `matrices` that read one input."""
    feedback = ErrorFeedback(moments.estimate(_TIED_DAMPING if matrices[0][0] in EMBEDDINGS else 0))
    for matrix in matrices:
        name = matrix[0]
        wanting = [output for output in outputs if name in output.types]
        for rows in _rows(file, matrix):
            try:
                packed = {t: feedback.quantize(rows, t) for t in {o.types[name] for o in wanting}}
            except ValueError as error:
                raise BrokenFileError(f"tensor {name} cannot be written: {error}") from error
            for output in wanting:
                output.add(matrix, packed[output.types[name]])


def _count(file: GGUFFile, name: str) -> int:
    return math.prod(file.tensors[name].shape[:-2])


def _rows(file: GGUFFile, matrix: Matrix) -> Iterator[Tensor]:
    name, number = matrix
    info = file.tensors[name]
    for ids in (torch.arange(info.shape[-2]) + number * info.shape[-2]).split(_ROWS):
        yield reference.lookup(as_stored(info), ids)
        file.release(name)
