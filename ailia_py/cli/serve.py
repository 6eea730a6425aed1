"""`ailia-py serve`: the HTTP server."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import BadParameter, Option

from ailia_py.errors import FileAccessError, InvalidInputError

from .file_sampling import with_file_sampling
from .options import ModelOptions, local_path, with_model_options
from .terminal import note

if TYPE_CHECKING:
    from ailia_py.engine import Engine
    from ailia_py.server import Service

__all__ = ["Parallel", "Seed", "command", "open_service", "served_name"]

Parallel = Annotated[int, Option(min=1, max=256, help="Replies that are generated at once.")]
Seed = Annotated[
    int,
    Option(help="For requests that have none. -1 is new each time.", rich_help_panel="Sampling"),
]


@with_model_options(without=["seed", "lora"], needs_model=False)
def command(
    options: ModelOptions,
    host: Annotated[str, Option(help="0.0.0.0 lets other machines connect.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8080,
    parallel: Parallel = 4,
    queue: Annotated[int, Option(min=0, help="Requests that may wait; the next gets 429.")] = 64,
    api_key: Annotated[
        str | None, Option(envvar="AILIA_API_KEY", help="The key that clients must send.")
    ] = None,
    seed: Seed = -1,
    grace_period: Annotated[
        int, Option(min=0, help="Seconds that requests have to finish after SIGTERM or Ctrl-C.")
    ] = 20,
    strict: Annotated[
        bool, Option("--strict", help="Refuse fields that would be ignored, to test a client.")
    ] = False,
    allow_origin: Annotated[
        list[str] | None,
        Option(help="Pages that may use the server, beside local ones: https://example.com, or *."),
    ] = None,
    script: Annotated[
        str | None,
        Option(metavar="FILE", help="Answer from this script or trace, and load no model."),
    ] = None,
    alias: Annotated[
        str | None, Option("--alias", "-a", metavar="NAME", help="The model's name for clients.")
    ] = None,
    lora: Annotated[
        list[str] | None,
        Option(
            metavar="[NAME=]PATH",
            help="A LoRA adapter, for every request. With a NAME it is served as that model; "
            "repeat it for more.",
            rich_help_panel="Model",
        ),
    ] = None,
) -> None:
    """Serve a model to OpenAI's and Anthropic's clients. Sampling options are their defaults."""
    if not (options.model or script):
        raise BadParameter("give a model, or a script", param_hint="'--model' or '--script'")
    attached, named = _read_adapters(lora or [], alias or served_name(options.model))
    from ailia_py.server.web import Server, listen
    from ailia_py.server.web.origins import origin_pattern

    origin_pattern(origins := allow_origin or [])  # a bad one is reported before the model loads
    if api_key is not None and not (api_key := api_key.strip()):
        raise InvalidInputError("the API key is empty; leave it out to serve without one")
    with listen(host, port) as listener:  # a taken port is reported before the model loads
        if script:
            service = _scripted_service(local_path(script), options, parallel, strict)
        else:
            service = open_service(replace(options, seed=seed, lora=attached), parallel, strict)
            _add_adapters(service.engine, named)
        service.name = alias or service.name
        if service.engine.model.device.type == "cuda":
            note("Preparing the GPU. The first time, its kernels are compiled.")
        service.engine.warm_up()
        server = Server(service, listener, queue, api_key, grace_period, origins)
        server.stop_on_signals()
        note(f"Serving {service.name} at {server.url}/v1, with {'an' if api_key else 'no'} API key")
        with service.engine.frozen():  # no one else holds the model
            server.run()


def open_service(options: ModelOptions, parallel: int, strict: bool = True) -> "Service":
    """Load the model of `options`, with its projector, into an engine with `parallel` slots.

    `strict` is as for `Service`. Batch jobs are, as nobody reads a warning among their lines.
    """
    from ailia_py.server import Service

    engine = options.engine(parallel, find_projector=True)
    name, options = served_name(options.model), with_file_sampling(options, engine.model)
    return Service(engine, name, options.sampling(), options.thinking, strict)


def _read_adapters(given: Sequence[str], model_name: str) -> tuple[str | None, dict[str, Path]]:
    """The `--lora` that has no name, and the others by name. A path that exists may have a `=`."""
    attached, named = None, dict[str, Path]()
    for each in given:
        name, equals, path = each.partition("=")
        if not equals or os.path.lexists(local_path(each)):
            if attached is not None:
                note(f"ailia-py: --lora {each} replaces {attached}; NAME=PATH serves several")
            attached = each
        elif not (name and path):
            raise InvalidInputError(f"--lora takes PATH or NAME=PATH, not {each!r}")
        elif name in named or name == model_name:
            raise InvalidInputError(f"two models would be named {name!r}; rename that --lora")
        elif not os.path.lexists(local_path(path)):  # before the model is downloaded
            raise FileAccessError(f"--lora {each}: neither that nor {path!r} is a file or a folder")
        else:
            named[name] = local_path(path)
    return attached, named


def _add_adapters(engine: "Engine", named: dict[str, Path]) -> None:
    for name, path in named.items():
        from ailia_py.research import read_lora

        engine.add_adapter(name, read_lora(engine.model, path))


def _scripted_service(path: Path, options: ModelOptions, parallel: int, strict: bool) -> "Service":
    from ailia_py.server.scripted import ScriptedService

    name = served_name(options.model) if options.model else path.stem
    return ScriptedService(
        path, name, parallel, options.n_ctx, thinking=options.thinking, strict=strict
    )


def served_name(source: str) -> str:
    """A repository's whole name, but not the folders that a local model lies in."""
    path = local_path(source)
    is_local = source.lower().endswith(".gguf") or path.is_absolute() or path.exists()
    return path.absolute().name.removesuffix(".gguf") if is_local else source
