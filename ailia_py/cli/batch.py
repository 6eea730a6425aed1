"""`ailia-py batch`: a file of requests in, a file of responses out."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

from rich.progress import MofNCompleteColumn, Progress
from typer import Argument, Exit, Option

from ailia_py.errors import StateError

from .options import ModelOptions, local_path, with_model_options
from .serve import Parallel, Seed, open_service, served_name
from .terminal import console, note

__all__ = ["command"]


@with_model_options(without=["seed"])
def command(
    options: ModelOptions,
    requests: Annotated[
        Path, Argument(parser=local_path, metavar="IN.jsonl", help="In OpenAI's batch format.")
    ],
    output: Annotated[
        Path, Argument(parser=local_path, metavar="OUT.jsonl", help="Continued, if it exists.")
    ],
    parallel: Parallel = 8,
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run on this Ray cluster; `auto` finds it.")
    ] = None,
    seed: Seed = -1,
    retry_failed: Annotated[
        bool, Option("--retry-failed", help="Remove the output's failures, and run them again.")
    ] = False,
    fail_on_error: Annotated[
        bool, Option("--fail-on-error", help="End with status 1 if any line has failed.")
    ] = False,
) -> None:
    """Answer a JSONL file of OpenAI requests. Run it again to resume a job that was stopped."""
    from ailia_py.batch import Batch, answer, answer_on_ray

    options = replace(options, seed=seed)
    # A cluster's model need not be on this machine, and is not downloaded just to be known.
    sources = filter(None, [options.model, options.mmproj, options.lora, options.chat_template])
    is_at_hand = ray is None or all(local_path(source).exists() for source in sources)
    identify = partial(_fingerprint, options) if is_at_hand else None
    with Batch(requests, output, served_name(options.model), identify, retry_failed) as batch:
        if batch.done < batch.total:
            if ray is None:
                results = answer(open_service(options, parallel), batch.remaining())
            else:
                opener = partial(open_service, _with_absolute_paths(options), parallel)
                results = answer_on_ray(
                    ray, opener, batch.remaining(), parallel, options.threads, options.device
                )
            columns = *Progress.get_default_columns(), MofNCompleteColumn()
            with Progress(*columns, console=console(stderr=True), refresh_per_second=2) as progress:
                bar = progress.add_task("Requests", total=batch.total, completed=batch.done)
                for result in results:
                    batch.write(result)
                    progress.advance(bar)
        note(f"{output}: {batch.done - batch.failed:,} answered, {batch.failed:,} failed")
    if missing := batch.total - batch.done:
        raise StateError(f"{missing:,} of {batch.total:,} lines have no result; run the job again")
    if fail_on_error and batch.failed:
        raise Exit(1)


def _fingerprint(options: ModelOptions) -> str:
    from ailia_loaders.gguf.file import GGUFFile
    from ailia_loaders.hub.sources import find_projector, resolve_model, resolve_projector
    from ailia_py.models import check_loadable
    from ailia_py.models.fingerprint import fingerprint
    from ailia_py.projectors.projector import check_loadable as check_projector

    adapter = []
    if options.lora is not None:
        from ailia_py.research.adapters import adapter_files

        adapter = adapter_files(local_path(options.lora))
    template = options.template()
    model = GGUFFile(resolve_model(options.model, check_loadable))
    projector = (
        resolve_projector(options.mmproj, check_projector)
        if options.mmproj
        else find_projector(options.model, check_projector)
    )
    return fingerprint(model, adapter, template, GGUFFile(projector) if projector else None)


def _with_absolute_paths(options: ModelOptions) -> ModelOptions:
    """Workers start in another folder."""
    for name in ("model", "mmproj", "mtp", "draft", "lora", "chat_template"):
        if (source := getattr(options, name)) and Path(source).exists():
            options = replace(options, **{name: str(Path(source).absolute())})  # type: ignore[arg-type]
    return options
