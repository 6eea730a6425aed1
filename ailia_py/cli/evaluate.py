"""`ailia-py eval`: perplexity, and a comparison with another model."""

import json
import warnings
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from ailia_loaders.text_file import read_text
from ailia_py.errors import InvalidInputError

from .options import CONTEXT_FLAGS, SAMPLING_OPTIONS, ModelOptions, local_path, with_model_options
from .terminal import console, note, print_table

if TYPE_CHECKING:
    from ailia_py.research.evaluation import Evaluation

__all__ = ["command"]

_FOR_REPLIES = (
    "sampling_from",
    "mmproj",
    "image_tokens",
    "mtp",
    "draft",
    "n_draft",
    "lookup",
    "chat_template",
    "thinking",
)
_STDOUT = Path("-")


@with_model_options(without=("n_ctx", "cache_memory", *_FOR_REPLIES, *SAMPLING_OPTIONS))
def command(
    options: ModelOptions,
    text: Annotated[Path, Option(parser=local_path, metavar="FILE", help="The text to score.")],
    against: Annotated[
        str | None, Option(metavar="SOURCE", help="A model to compare with, such as the original.")
    ] = None,
    against_weights: Annotated[
        Literal["packed", "float32", "bfloat16"] | None,
        Option(metavar="MODE", help="Its `--weights`, if they differ."),
    ] = None,
    n_ctx: Annotated[
        int, Option(*CONTEXT_FLAGS, min=0, show_default="512", help="Tokens in a window.")
    ] = 0,
    chunks: Annotated[int | None, Option(min=1, help="Score only this many windows.")] = None,
    json_file: Annotated[
        Path | None,
        Option(
            "--json",
            parser=local_path,
            metavar="FILE",
            help="Write JSON too. `-` prints it, and no table.",
        ),
    ] = None,
    plot: Annotated[
        Path | None,
        Option(parser=local_path, metavar="FILE", help="Draw a plot: .png, .svg, .pdf and others."),
    ] = None,
) -> None:
    """Measure perplexity on a text, and the distance from another model."""
    if against_weights and not against:
        raise InvalidInputError("--against-weights needs --against")
    if json_file and plot and json_file.resolve() == plot.resolve():
        raise InvalidInputError(f"the JSON and the plot cannot both be written to {plot}")
    content = read_text(text)

    from rich.progress import track

    from ailia_loaders.convert.writer import replacing
    from ailia_py.engine.threads import thread_count, using_threads
    from ailia_py.research.evaluation import evaluate

    if plot:
        from ailia_py.research.evaluation_plot import plot_evaluation, plot_formats

        if (plot_format := plot.suffix[1:].lower()) not in plot_formats():
            raise InvalidInputError(f"{plot} must end in one of .{', .'.join(plot_formats())}")

    weights = against_weights or options.weights
    other = replace(options, model=against, weights=weights, lora=None) if against else None
    model, reference = options.load_model(), other.load_model() if other else None
    loaded = [each.path for each in (model, reference) if each is not None]
    inputs = [text, *_files([options.model, against, options.lora], loaded)]
    names = {"model": options.model, "against_model": against, "text": str(text)}
    stderr = console(stderr=True)
    progress = partial(
        track, description="Scoring", console=stderr, transient=True, disable=not stderr.is_terminal
    )
    with ExitStack() as stack:
        # Claimed now, so that a bad path is refused before the work and not after it.
        partials = {
            path: stack.enter_context(replacing(path, inputs))
            for path in (json_file, plot)
            if path and path != _STDOUT
        }
        for path in partials.values():
            path.touch()
        with using_threads(thread_count(options.threads)), warnings.catch_warnings():
            # The hooks are our own, and the rounding is what is being measured.
            warnings.filterwarnings("ignore", "a hook or a gradient is used")
            result = evaluate(
                model,
                content,
                reference,
                n_ctx=n_ctx,
                windows=chunks,
                track=progress,
                cache_type=options.cache_type,
            )
        report = json.dumps(names | result.to_json(), indent=2)
        if json_file in partials:
            partials[json_file].write_text(report + "\n")
        if plot:
            title = " against ".join(path.name for path in loaded)
            plot_evaluation(result, title).savefig(partials[plot], format=plot_format, dpi=150)
    if json_file == _STDOUT:
        print(report)
    else:
        _print(result)


def _files(sources: list[str | None], loaded: list[Path]) -> list[Path]:
    """What the sources may have read: files, the contents of folders, and parts of split files."""
    paths = [local_path(source) for source in sources if source]
    paths += [part for path in loaded for part in path.parent.glob("*.gguf")]
    return [file for path in paths for file in (path, *path.glob("*")) if file.is_file()]


def _print(result: "Evaluation") -> None:
    windows = f"in {len(result.window_perplexities):,} windows of {result.n_ctx:,}"
    rows = [
        ("Scored tokens", f"{result.scored_tokens:,} {windows}"),
        ("Perplexity", "{:.4f} +/- {:.4f}".format(*result.perplexity)),
    ]
    if against := result.against:
        tail = (f"{against.kl_percentiles[percentile]:.5f}" for percentile in (50, 99, 100))
        rows += [
            ("Perplexity of --against", "{:.4f} +/- {:.4f}".format(*against.perplexity)),
            ("KL divergence, mean", "{:.5f} +/- {:.5f}".format(*against.kl_divergence)),
            *zip(("  median", "  99th percentile", "  maximum"), tail, strict=True),
            ("Top-token agreement", "{:.2%} +/- {:.2%}".format(*against.top_token_agreement)),
        ]
    print_table(["Measure", "Value"], rows)
    if against and against.layer_errors:
        errors = [(str(index), f"{error:.3%}") for index, error in enumerate(against.layer_errors)]
        print_table(["Layer", "Relative error"], errors, right=2)
    elif against:
        note("The models differ in depth or width, so there is no error by layer.")
