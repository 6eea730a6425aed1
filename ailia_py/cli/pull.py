"""`ailia-py pull`: fetch a model ahead of its use, or bring it up to date."""

import os
from typing import Annotated

from typer import Argument

from ailia_py.errors import FileAccessError

from .options import local_path
from .terminal import note, size

__all__ = ["command"]


def command(
    source: Annotated[
        str, Argument(help="`owner/repo:TYPE`, a link to the hub, or a safetensors folder.")
    ],
) -> None:
    """Download or convert a model's latest revision, with its projector, and print the paths."""
    if not {"/", os.sep} & set(source) and not any(
        local_path(s).exists() for s in (source, source.split(":")[0])
    ):
        raise FileAccessError(
            f"{source} has no owner: models come from the Hugging Face hub, as owner/repo:TYPE"
        )

    from ailia_loaders.hub.file_names import parts_of
    from ailia_loaders.hub.sources import pull
    from ailia_py.models import check_loadable
    from ailia_py.projectors.projector import check_loadable as check_projector

    n_bytes = 0
    for path in pull(source, check_loadable, check_projector):
        print(path, flush=True)
        n_bytes += sum(path.with_name(part).stat().st_size for part in parts_of(path.name))
    note(f"{source} is up to date ({size(n_bytes)}).")
