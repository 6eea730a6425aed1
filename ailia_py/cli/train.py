"""`ailia-py train`: chats in, a LoRA adapter out."""

import functools
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ailia_loaders.text_file import read_text

from .options import CONTEXT_FLAGS, ModelOptions, local_path, with_model_options
from .terminal import note

__all__ = ["command"]

_MODEL_OPTIONS = {
    "model",
    "mmproj",
    "device",
    "weights",
    "threads",
    "image_tokens",
    "chat_template",
}

_data = functools.partial(Option, rich_help_panel="Chats")
_training = functools.partial(Option, rich_help_panel="Training")


@with_model_options(without=ModelOptions.__annotations__.keys() - _MODEL_OPTIONS)
def command(
    options: ModelOptions,
    chats: Annotated[
        Path, Argument(parser=local_path, metavar="CHATS", help="A JSONL or JSON file of chats.")
    ],
    output: Annotated[
        Path,
        Option(
            "--output",
            "-o",
            parser=local_path,
            metavar="ADAPTER",
            help="A .gguf file, which llama.cpp reads too, or else a PEFT folder.",
        ),
    ],
    restart: Annotated[
        bool, Option("--restart", help="Discard an unfinished run, instead of resuming it.")
    ] = False,
    held_out: Annotated[
        str | None,
        _data(
            metavar="FILE|SHARE",
            show_default="5% of 100 chats or more",
            help="Chats to measure the loss on, and not learn: a file, or a share such as 0.1.",
        ),
    ] = None,
    tools: Annotated[
        Path | None,
        _data(parser=local_path, metavar="FILE", help="Tools, for the chats that list none."),
    ] = None,
    thinking: Annotated[
        bool | None,
        _data(
            "--thinking/--no-thinking",
            show_default="on where a reply has a thought",
            help="For all replies. Off leaves their thoughts out.",
        ),
    ] = None,
    n_ctx: Annotated[
        int, _data(*CONTEXT_FLAGS, min=0, help="Refuse a longer chat. 0 is the model's context.")
    ] = 0,
    skip_bad: Annotated[
        bool, _data("--skip-bad", help="Name each chat that cannot be used, and go on without it.")
    ] = False,
    epochs: Annotated[
        int | None,
        _training(min=1, show_default="3, or enough for 40 steps", help="Passes over the chats."),
    ] = None,
    learning_rate: Annotated[
        float, _training("--learning-rate", "--lr", help="AdamW's highest.")
    ] = 5e-4,
    batch_size: Annotated[int, _training(min=1, help="Examples in a step.")] = 4,
    rank: Annotated[int, _training(min=1, help="Of each layer's adapter.")] = 16,
    alpha: Annotated[
        float | None, _training(show_default="twice the rank", help="Scales it by alpha / rank.")
    ] = None,
    targets: Annotated[
        str | None,
        _training(
            metavar="PATTERNS",
            show_default="the blocks' linear layers",
            help="Layers to adapt, such as `attn_q,blk.2?.ffn_*`.",
        ),
    ] = None,
    embeddings: Annotated[
        bool, _training("--embeddings", help="Adapt the token embeddings too.")
    ] = False,
    retrain_head: Annotated[
        bool, _training("--retrain-head", help="Train the whole head too. Needs a PEFT folder.")
    ] = False,
    seed: Annotated[int, _training(min=0, help="Of the start, the order and the split.")] = 1234,
) -> None:
    """Fine-tune a model on chats, as a LoRA adapter. Run it again to resume."""
    from ailia_py.engine.threads import thread_count, using_threads
    from ailia_py.research.training import Training, train
    from ailia_py.research.training.chat_files import read_entries
    from ailia_py.research.training.layouts import has_media, read_tools
    from ailia_py.research.training.run import require_train_extra

    require_train_extra()
    settings = Training(
        epochs=epochs,
        learning_rate=learning_rate,
        batch_size=batch_size,
        rank=rank,
        alpha=alpha,
        targets=None if targets is None else targets.replace(",", " ").split(),
        embeddings=embeddings,
        retrain_head=retrain_head,
        seed=seed,
    )
    offered = read_tools(read_text(tools)) if tools else ()
    learned = read_entries(chats)  # before a model is downloaded for them
    share = None if held_out is None else _share(held_out)
    held = read_entries(local_path(held_out)) if held_out is not None and share is None else []
    engine = options.engine()
    if any(map(has_media, [*learned, *held])):
        options.require_projector(engine)
    with using_threads(thread_count(options.threads)):
        result = train(
            engine.model,
            learned,
            output,
            engine.projector,
            settings=settings,
            held_out=held or share,
            tools=offered,
            thinking=thinking,
            chat_template=options.template(),
            n_ctx=n_ctx,
            skip_bad=skip_bad,
            restart=restart,
        )
    first, *_, last = [*result.losses.values()] * 2
    note(f"The loss went from {first:.4f} to {last:.4f}. Wrote {output}")


def _share(text: str) -> float | None:
    with suppress(ValueError):
        return float(text[:-1]) / 100 if text.endswith("%") else float(text)
    return None
