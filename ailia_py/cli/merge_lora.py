"""`ailia-py merge-lora`: a model and an adapter in, one GGUF file out."""

from pathlib import Path
from typing import Annotated

from typer import Option

from .options import SOURCE_HELP, local_path
from .terminal import note, size

__all__ = ["command"]


def command(
    model: Annotated[str, Option("--model", "-m", metavar="SOURCE", help=SOURCE_HELP)],
    lora: Annotated[
        Path, Option(parser=local_path, metavar="PATH", help="A PEFT folder or a GGUF adapter.")
    ],
    output: Annotated[
        Path,
        Option("--output", "-o", parser=local_path, metavar="FILE", help="The GGUF file to write."),
    ],
    type: Annotated[
        str | None,
        Option(
            "--type",
            metavar="TYPE",
            show_default="Q8_0, or their own if it is a float",
            help="For the adapted matrices: F16, Q4_K_M and so on. The others keep their bytes.",
        ),
    ] = None,
    scale: Annotated[float, Option(help="Multiplies the adapter's own scale.")] = 1.0,
) -> None:
    """Add a LoRA adapter to a model's weights, as a new GGUF file."""
    from ailia_py.research import merge_lora

    merge_lora(model, lora, output, type, scale)
    note(f"Wrote {output} ({size(output.stat().st_size)})")
