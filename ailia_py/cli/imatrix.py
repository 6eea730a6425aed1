"""`ailia-py imatrix`: an importance matrix, for `convert --imatrix` and for llama-quantize."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from ailia_loaders.text_file import read_text
from ailia_py.errors import BrokenFileError, FileAccessError, InvalidInputError

from .options import CONTEXT_FLAGS, SOURCE_HELP, local_path
from .terminal import note

__all__ = ["Chunks", "Device", "ParseSpecial", "Threads", "Window", "command"]

# `convert --calibrate` has these too.
Window = Annotated[
    int, Option(*CONTEXT_FLAGS, min=0, show_default="512", help="Tokens in a window of the text.")
]
Chunks = Annotated[int | None, Option(min=1, help="Run only the first so many windows.")]
ParseSpecial = Annotated[
    bool, Option("--parse-special", help="Read control tokens in the text, as in a rendered chat.")
]
Device = Annotated[
    str | None, Option(help="Where the text is run: cpu, cuda or cuda:N. By default, any GPU.")
]
Threads = Annotated[int, Option(min=0, help="CPU threads for the text. 0 is automatic.")]


def command(
    model: Annotated[str, Option("--model", "-m", metavar="SOURCE", help=SOURCE_HELP)],
    text: Annotated[
        Path, Option("--text", "-f", parser=local_path, metavar="FILE", help="The text to run.")
    ],
    output: Annotated[
        Path,
        Option("--output", "-o", parser=local_path, metavar="FILE", help="The GGUF file to write."),
    ],
    n_ctx: Window = 0,
    chunks: Chunks = None,
    parse_special: ParseSpecial = False,
    process_output: Annotated[
        bool, Option("--process-output", help="Include the output head.")
    ] = False,
    device: Device = None,
    threads: Threads = 0,
) -> None:
    """Compute an importance matrix from a text, for better small files."""
    content = read_text(text)

    from ailia_loaders.convert.writer import check_output
    from ailia_py.engine.threads import thread_count, using_threads
    from ailia_py.research.calibration import compute_imatrix
    from ailia_py.research.calibration.original import find_original

    check_output(output, inputs := [text, *find_original(model).files()])
    _refuse_to_replace_a_model(output)
    with using_threads(thread_count(threads)):
        matrix = compute_imatrix(
            model,
            content,
            n_ctx=n_ctx,
            windows=chunks,
            special=parse_special,
            head=process_output,
            device=device,
            scratch=output.parent,
        )
    replace(matrix, datasets=(text.name.encode(errors="replace").decode(),)).save(output, inputs)
    windows = f"{matrix.chunk_count:,} windows of {matrix.chunk_size:,} tokens"
    note(f"Wrote {output} ({len(matrix.entries):,} tensors, {windows})")
    stacks = [counts for _, counts in matrix.entries.values() if len(counts) > 1]
    if unused := sum(int((counts == 0).sum()) for counts in stacks):
        note(f"No token reached {unused:,} matrices of experts; a more varied text would help.")


def _refuse_to_replace_a_model(output: Path) -> None:
    from ailia_loaders.gguf.file import GGUFFile

    with suppress(BrokenFileError, FileAccessError):  # there is none, or it is no GGUF
        if GGUFFile(output).metadata.get("general.type") != "imatrix":
            raise InvalidInputError(
                f"the output {output} is a model or an adapter; name a new file for the matrix"
            )
