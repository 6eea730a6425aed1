"""The options that every command which loads a model shares, declared once.

@with_model_options()
def command(options: ModelOptions, port: Annotated[int, Option(help="...")] = 8080) -> None:
    engine = options.engine(parallel=4, find_projector=True)
"""

import functools
import inspect
import json
import os
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Context, Option

from ailia_loaders.text_file import read_text
from ailia_py.errors import InvalidInputError

if TYPE_CHECKING:
    from ailia_py.engine import Engine, Sampling
    from ailia_py.models import Decoder
    from ailia_py.projectors import Projector

__all__ = [
    "CONTEXT_FLAGS",
    "SAMPLING_OPTIONS",
    "SOURCE_HELP",
    "ModelOptions",
    "local_path",
    "with_model_options",
]

Command = Callable[..., None]

SOURCE_HELP = "A GGUF file, a safetensors folder, or `owner/repo:TYPE` or a link on the hub."
CONTEXT_FLAGS = ("--n-ctx", "--ctx-size", "-c")
SAMPLING_OPTIONS = (
    "temperature",
    "top_k",
    "top_p",
    "seed",
    "presence_penalty",
    "frequency_penalty",
    "min_p",
    "repetition_penalty",
    "repeat_last_n",
)

_model = functools.partial(Option, rich_help_panel="Model")
_sampling = functools.partial(Option, rich_help_panel="Sampling")


def local_path(text: str) -> Path:
    """A shell leaves the tilde in `--option=~/file`. pathlib would raise on an unknown ~user."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


@dataclass(frozen=True)
class ModelOptions:
    """Plain values, so that another process can be sent them and load the same engine."""

    model: Annotated[str, _model("--model", "-m", metavar="SOURCE", help=SOURCE_HELP)]
    mmproj: Annotated[
        str | None,
        _model(metavar="SOURCE", help="The projector, unless one comes with the model's source."),
    ] = None
    device: Annotated[
        str | None,
        _model(help="cpu, cuda, cuda:N or cuda:0,cuda:1. By default, any GPUs that work."),
    ] = None
    weights: Annotated[
        Literal["packed", "float32", "bfloat16"], _model(help="How weights are held in memory.")
    ] = "packed"
    n_ctx: Annotated[
        int, _model(*CONTEXT_FLAGS, min=0, help="Tokens of context. 0 is the model's own.")
    ] = 0
    threads: Annotated[int, _model(min=0, help="CPU threads. 0 is automatic.")] = 0
    mtp: Annotated[
        str | None,
        _model(
            metavar="SOURCE",
            help="An MTP assistant, or the model again if it has a drafting block.",
        ),
    ] = None
    n_draft: Annotated[
        int, _model(min=1, help="The most tokens that --mtp or --draft drafts a step.")
    ] = 3
    lora: Annotated[
        str | None, _model(metavar="PATH", help="A LoRA adapter: a PEFT folder or a GGUF file.")
    ] = None
    image_tokens: Annotated[
        int | None, _model(min=1, help="The most tokens for one image. Fewer are faster.")
    ] = None
    chat_template: Annotated[
        str | None, _model(metavar="FILE", help="A Jinja template in place of the model's own.")
    ] = None
    thinking: Annotated[
        bool, _model("--thinking", help="Let the model think before it answers.")
    ] = False

    temperature: Annotated[float, _sampling(help="0 always takes the likeliest token.")] = 0.4
    top_k: Annotated[int, _sampling(min=0, help="Draw from this many tokens. 0 is all.")] = 40
    top_p: Annotated[
        float, _sampling(min=0, max=1, help="Draw from tokens that hold this much probability.")
    ] = 0.9
    seed: Annotated[int, _sampling(help="Of the random draws. -1 is new each time.")] = 1234
    presence_penalty: Annotated[
        float, _sampling(help="Taken from the logit of each token that the reply has used.")
    ] = 0.0
    frequency_penalty: Annotated[float, _sampling(help="The same, once for every use.")] = 0.0

    cache_memory: Annotated[
        str | None,
        _model(
            metavar="SIZE", help="The KV cache's budget, such as 4GB. By default, from free memory."
        ),
    ] = None
    gpu_layers: Annotated[
        str | None,
        _model(
            "--gpu-layers",
            "--n-gpu-layers",
            "-ngl",
            metavar="N",
            help="Layers on the GPUs: a count, all, or auto for as many as fit.",
        ),
    ] = None
    cpu_moe: Annotated[bool, _model("--cpu-moe", "-cmoe", help="Keep all experts on the CPU.")] = (
        False
    )
    n_cpu_moe: Annotated[
        int, _model("--n-cpu-moe", "-ncmoe", min=0, help="The same, for so many layers.")
    ] = 0

    min_p: Annotated[
        float, _sampling(min=0, max=1, help="Drop tokens below this share of the top chance.")
    ] = 0.0
    repetition_penalty: Annotated[
        float, _sampling(help="Above 1, recent tokens become less likely.")
    ] = 1.0
    repeat_last_n: Annotated[int, _sampling(min=-1, help="How many are recent. -1 is all.")] = 64
    sampling_from: Annotated[
        Literal["ailia", "model"],
        _sampling("--sampling", help="Whose defaults: those shown here, or the model file's."),
    ] = "ailia"
    draft: Annotated[
        str | None,
        _model(
            "--draft",
            "--model-draft",
            "-md",
            metavar="SOURCE",
            help="A small model with the same vocabulary, to draft tokens.",
        ),
    ] = None
    lookup: Annotated[
        bool,
        _model("--lookup/--no-lookup", help="Draft what repeats earlier text or a grammar forces."),
    ] = True
    cache_type: Annotated[
        Literal["auto", "q8"],
        _model(help="q8 halves the KV cache, and speeds up long contexts. On the CPU only."),
    ] = "auto"
    given: frozenset[str] = frozenset()  # no option: the fields that the command line has set

    def sampling(self) -> "Sampling":
        """As the fields say. `with_file_sampling` puts a model's own defaults into them."""
        from ailia_py.engine import Sampling

        values = {name: getattr(self, name) for name in SAMPLING_OPTIONS}
        values["seed"] = None if self.seed == -1 else self.seed
        return Sampling(**values)

    def template(self) -> str | None:
        """The source in `--chat-template`'s file. Jinja would take any other text for one too."""
        if not self.chat_template:
            return None
        source = read_text(local_path(self.chat_template))
        with suppress(ValueError, RecursionError):
            match json.loads(source):
                case {"chat_template": str(inner)}:  # as a checkpoint's JSON files hold it
                    source = inner
                case _:
                    source = ""
        if "messages" not in source:
            raise InvalidInputError(
                f"{self.chat_template} is neither a Jinja template that reads `messages`, "
                "nor JSON with one such chat_template"
            )
        return source

    def load_model(self) -> "Decoder":
        """The decoder alone, with its adapter."""
        from ailia_py.models import load_model

        model = load_model(
            self.model,
            self.device,
            self.weights,
            gpu_layers=self.gpu_layers,
            cpu_moe=self.cpu_moe or self.n_cpu_moe,
            n_ctx=self.n_ctx,
        )
        if self.lora is not None:
            from ailia_py.research import load_lora

            load_lora(model, local_path(self.lora))
        return model

    def engine(self, parallel: int = 1, find_projector: bool = False) -> "Engine":
        """An engine with `parallel` slots, and its assistant or draft model.

        `--mmproj` is always opened; the source's own projector only with `find_projector`.
        """
        from ailia_py.engine import Engine
        from ailia_py.models.qwen35_assistant import has_drafting_block

        self.sampling()  # a bad value is reported before the model loads
        if self.mtp is not None and self.draft is not None:
            raise InvalidInputError("--mtp and --draft each name what drafts; give one of them")
        template = self.template()
        engine = Engine(
            self.load_model(),
            n_ctx=self.n_ctx,
            parallel=parallel,
            threads=self.threads,
            chat_template=template,
            cache_memory=self.cache_memory,
            lookup=self.lookup,
            cache_type=self.cache_type,
        )
        if self.draft is not None:
            engine.load_draft_model(self.draft, self.n_draft)
        if self.mtp is not None:
            # A repository's name must mean the model's file, if that has the drafting block.
            own = self.mtp == self.model and has_drafting_block(engine.model)
            engine.load_assistant(engine.model.path if own else self.mtp, self.n_draft)
        if find_projector or self.mmproj is not None:
            self.open_projector(engine)
        return engine

    def open_projector(self, engine: "Engine") -> None:
        """Give the engine its projector, fetched or converted if need be, where there is one."""
        from ailia_loaders.hub.sources import find_projector
        from ailia_py.projectors.projector import check_loadable, load_projector

        if engine.projector is not None:
            return
        if source := self.mmproj or find_projector(self.model, check_loadable):
            device = engine.model.device if engine.model.device.type == "cuda" else self.device
            or_cpu = self.device is None or self.gpu_layers is not None
            engine.projector = load_projector(
                source, device, self.weights, self.image_tokens, or_cpu=or_cpu
            )

    def require_projector(self, engine: "Engine") -> "Projector":
        self.open_projector(engine)
        if engine.projector is None:
            raise InvalidInputError(
                f"images and audio need a projector, and none comes with {self.model}: "
                "name one with --mmproj"
            )
        return engine.projector


def with_model_options(
    without: Collection[str] = (), needs_model: bool = True
) -> Callable[[Command], Command]:
    """Spread a command's `options: ModelOptions` parameter into one option for each field.

    The fields named in `without` are not offered, and keep their defaults. Unless the command
    `needs_model`, that may be left out, and is then empty.
    """
    shared = {
        name: parameter
        for name, parameter in inspect.signature(ModelOptions).parameters.items()
        if name not in (*without, "given")
    }
    if not needs_model:
        shared["model"] = shared["model"].replace(default="")

    def decorate(command: Command) -> Command:
        def spread(_context: Context | None = None, **arguments: Any) -> None:
            sources = {name: _context and _context.get_parameter_source(name) for name in shared}
            given = frozenset(name for name, by in sources.items() if by and by.name != "DEFAULT")
            options = ModelOptions(**{name: arguments.pop(name) for name in shared}, given=given)
            command(options=options, **arguments)

        own = [p for p in inspect.signature(command).parameters.values() if p.name != "options"]
        own.append(
            inspect.Parameter("_context", inspect.Parameter.KEYWORD_ONLY, annotation=Context)
        )
        parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in (*own, *shared.values())]
        spread.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        spread.__annotations__ = {p.name: p.annotation for p in parameters}
        spread.__doc__ = command.__doc__
        return spread

    return decorate
