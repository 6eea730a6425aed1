"""`ailia-py convert`: a safetensors checkpoint or a GGUF file in, a GGUF file out."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ailia_loaders.text_file import read_text
from ailia_py.errors import InvalidInputError, UnsupportedError

from .imatrix import Chunks, Device, ParseSpecial, Threads, Window
from .options import SOURCE_HELP, local_path
from .terminal import note, size

__all__ = ["command"]

_DEFAULT_TYPE = "Q4_K_M"


def command(
    source: Annotated[str, Argument(help=SOURCE_HELP)],
    output: Annotated[
        Path,
        Option("--output", "-o", parser=local_path, metavar="FILE", help="The GGUF file to write."),
    ],
    type: Annotated[
        str | None,
        Option(
            "--type",
            metavar="TYPE",
            show_default=_DEFAULT_TYPE,
            help="F16, Q8_0, Q5_K_M, IQ4_XS, Q3_K_M and so on. COPY keeps a GGUF's types.",
        ),
    ] = None,
    tensor_type: Annotated[
        list[str] | None,
        Option(
            metavar="PATTERN=TYPE",
            help="A type for the tensors whose names hold this regular expression. Repeatable.",
        ),
    ] = None,
    mmproj: Annotated[
        Path | None,
        Option(
            parser=local_path,
            metavar="FILE",
            help="Also write the source's projector, to this file.",
        ),
    ] = None,
    mmproj_type: Annotated[str, Option(metavar="TYPE", help="The projector's type.")] = "F16",
    imatrix: Annotated[
        Path | None,
        Option(parser=local_path, metavar="FILE", help="An importance matrix, GGUF or `.dat`."),
    ] = None,
    calibrate: Annotated[
        Path | None,
        Option(
            parser=local_path,
            metavar="FILE",
            help="Run this text, and round with error feedback. Better than `--imatrix`; slower.",
        ),
    ] = None,
    n_ctx: Window = 0,
    chunks: Chunks = None,
    parse_special: ParseSpecial = False,
    device: Device = None,
    threads: Threads = 0,
) -> None:
    """Convert safetensors weights to GGUF, or requantize a GGUF file."""
    from ailia_loaders.convert import (
        check_model,
        check_projector,
        check_type,
        convert,
        convert_projector,
        has_projector,
        read_imatrix,
        requantize,
    )
    from ailia_loaders.convert.requantizing import KEEP
    from ailia_loaders.convert.writer import check_output
    from ailia_loaders.hub.model_folder import MissingFileError
    from ailia_loaders.hub.sources import names_gguf, resolve_checkpoint

    # What can be refused at once is refused before gigabytes are downloaded.
    patterns = _patterns(tensor_type or [])
    for name in filter(None, (type, mmproj_type)):
        if name.upper() != KEEP:
            check_type(name)
    if mmproj and mmproj.resolve() == output.resolve():
        raise InvalidInputError(f"the model and its projector cannot both be written to {output}")
    if imatrix and calibrate:
        raise InvalidInputError("--calibrate measures all that --imatrix holds; give one of them")
    if not calibrate and (n_ctx or chunks or parse_special or device or threads):
        raise InvalidInputError(
            "--n-ctx, --chunks, --parse-special, --device and --threads need --calibrate"
        )
    matrix = read_imatrix(imatrix) if imatrix else None
    text = read_text(calibrate) if calibrate else None
    for path in filter(None, (output, mmproj)):
        check_output(path, filter(None, (imatrix, calibrate)))

    def write_model(path: Path, type: str) -> None:
        if text is None:
            (convert if path.is_dir() else requantize)(path, output, type, patterns, matrix)
            return
        from ailia_py.engine.threads import thread_count, using_threads
        from ailia_py.research import calibration

        with using_threads(thread_count(threads)):
            seen = calibration.calibrate(
                path,
                text,
                {output: type},
                patterns,
                n_ctx=n_ctx,
                windows=chunks,
                special=parse_special,
                device=device,
            )
        note(f"Calibrated on {seen.chunk_count * seen.chunk_size:,} tokens")

    def check(folder: Path) -> None:
        check_model(folder)
        if mmproj and has_projector(folder):
            check_projector(folder)

    folder = None
    if not (names_type := names_gguf(source)):
        with suppress(InvalidInputError, MissingFileError):  # a GGUF file, or a folder of them
            folder = resolve_checkpoint(source, check)
    if folder is None:
        type = type or (KEEP if names_type else _DEFAULT_TYPE)
        _requantize(source, output, type, write_model, mmproj, mmproj_type)
    elif mmproj and not has_projector(folder):
        raise InvalidInputError(f"{source} has no image or audio encoder; drop --mmproj")
    else:
        write_model(folder, type or _DEFAULT_TYPE)
        if mmproj:
            convert_projector(folder, mmproj, mmproj_type)
    for path in filter(None, (output, mmproj)):
        note(f"Wrote {path} ({size(path.stat().st_size)})")


def _patterns(arguments: list[str]) -> dict[str, str]:
    patterns: dict[str, str] = {}
    for argument in arguments:
        pattern, _, type = (part.strip() for part in argument.rpartition("="))
        if not pattern:
            raise InvalidInputError(f"--tensor-type takes PATTERN=TYPE, not '{argument}'")
        if patterns.setdefault(pattern, type) != type:
            raise InvalidInputError(f"--tensor-type gives '{pattern}' two types")
    return patterns


def _requantize(
    source: str,
    output: Path,
    type: str,
    write_model: Callable[[Path, str], None],
    mmproj: Path | None,
    mmproj_type: str,
) -> None:
    from ailia_loaders.convert.requantizing import KEEP, requantize
    from ailia_loaders.gguf.file import GGUFFile
    from ailia_loaders.hub.sources import find_projector, resolve_model
    from ailia_py.models import ARCHITECTURES

    known = (*ARCHITECTURES, "clip", "gemma4-assistant")

    def check(file: GGUFFile) -> None:
        architecture = str(file.require("general.architecture"))
        if type.upper() != KEEP and architecture not in known:
            raise UnsupportedError(
                f"which tensors of the architecture {architecture!r:.60} may be quantized is "
                f"unknown; name them with --type {KEEP} and --tensor-type"
            )

    check(file := GGUFFile(resolve_model(source, check)))
    projector = find_projector(source) if mmproj else None
    if mmproj and not projector:
        raise InvalidInputError(
            f"--mmproj names a file to write, and no projector comes with {source}; "
            "requantize a projector's file by itself"
        )
    if mmproj and projector:
        for target in filter(Path.exists, (output, mmproj)):
            if any(map(target.samefile, [*file.paths, projector])):
                raise InvalidInputError(f"the output {target} is one of the input files")
    write_model(file.path, type)
    if mmproj and projector:
        requantize(projector, mmproj, mmproj_type)
