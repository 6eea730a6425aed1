"""`ailia-py inspect`: what a GGUF file holds, and whether it runs here."""

import json
import math
import re
from collections import Counter
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from .options import SOURCE_HELP
from .terminal import print_table, size

if TYPE_CHECKING:
    from ailia_loaders.gguf.file import GGUFFile

    from .assessment import Assessment

__all__ = ["command"]

_SHOWN_CHARACTERS, _SHOWN_ITEMS = 80, 64


def command(
    source: Annotated[str, Argument(help=SOURCE_HELP)],
    tensors: Annotated[
        bool, Option("--tensors", help="List every tensor, not one row for all layers.")
    ] = False,
    as_json: Annotated[bool, Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Show a file's metadata and tensors, the memory it needs, and whether it is supported."""
    from ailia_loaders.gguf.file import GGUFFile
    from ailia_loaders.hub.sources import resolve_model

    from .assessment import assess

    file = GGUFFile(resolve_model(source))
    found = assess(file)
    if as_json:
        print(json.dumps(_report(file, found), indent=2))
        return
    print_table(["Key", "Value"], [(key, _brief(value)) for key, value in file.metadata.items()])
    print_table(["Tensor", "Shape", "Type", "Count", "Size"], _tensor_rows(file, tensors), right=2)
    print_table(["Summary", ""], _summary(file, found))


def _report(file: "GGUFFile", found: "Assessment") -> dict[str, Any]:
    return {
        "path": str(file.path),
        "supported": found.problem is None,
        **vars(found),
        "metadata": {key: _for_json(value) for key, value in file.metadata.items()},
        "tensors": [
            {"name": t.name, "shape": t.shape, "type": t.type.name, "bytes": t.n_bytes}
            for t in file.tensors.values()
        ],
    }


def _for_json(value: Any) -> Any:
    if isinstance(value, list):
        return {"length": len(value)} if len(value) > 1024 else [_for_json(x) for x in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _brief(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.7g}"
    if isinstance(value, list):
        text, whole = ", ".join(map(_brief, value[:_SHOWN_ITEMS])), f"{len(value):,} items"
    else:
        text = str(value)
        whole = f"{len(text):,} characters"
    text = text.replace("\n", "\\n")
    if len(text) > _SHOWN_CHARACTERS or (isinstance(value, list) and len(value) > _SHOWN_ITEMS):
        return f"{text[: _SHOWN_CHARACTERS - 24]}... ({whole})"
    return text


def _tensor_rows(file: "GGUFFile", each: bool) -> list[tuple[str, ...]]:
    counts = Counter(
        (name if each else re.sub(r"(?<=blk\.)\d+", "*", name), t.shape, t.type.name, t.n_bytes)
        for name, t in file.tensors.items()
    )
    return [
        (name, " x ".join(map(str, shape)), type, str(count), size(count * n_bytes))
        for (name, shape, type, n_bytes), count in (
            counts.items() if each else sorted(counts.items())
        )
    ]


def _summary(file: "GGUFFile", found: "Assessment") -> list[tuple[str, str]]:
    by_type: Counter[str] = Counter()
    for tensor in file.tensors.values():
        by_type[tensor.type.name] += tensor.n_bytes
    values = sum(math.prod(tensor.shape) for tensor in file.tensors.values())
    rows = [
        ("File", str(file.path)),
        ("Kind", found.kind),
        ("Parameters", f"{values:,} in {len(file.tensors):,} tensors"),
        ("Types", ", ".join(f"{name} {size(n)}" for name, n in by_type.most_common())),
    ]
    for mode, n_bytes in found.weight_bytes.items():
        rows.append((f"Memory, {mode}", size(n_bytes)))
    if found.mapped_bytes:
        rows.append(
            ("Tables", f"{size(found.mapped_bytes)} more on a GPU; the CPU leaves them on disk")
        )
    if per_token := found.cache_bytes_per_token:
        full = f"{size(per_token * found.context_length)} for all {found.context_length:,}"
        rows.append(("Cache", f"{size(per_token)} a token, {full}; double with float32"))
    if found.state_bytes_per_sequence:
        rows.append(("Recurrent state", f"{size(found.state_bytes_per_sequence)} a sequence"))
    return [*rows, ("Supported", "yes" if found.problem is None else f"no: {found.problem}")]
