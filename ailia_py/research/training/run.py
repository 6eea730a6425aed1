"""One run of training, from a file of chats to an adapter's file."""

import io
import os
import tempfile
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, redirect_stderr
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ailia_loaders.gguf.file import GGUFFile
from ailia_py.errors import AiliaError, InvalidInputError, StateError, UnsupportedError
from ailia_py.models import Decoder
from ailia_py.models.fingerprint import fingerprint
from ailia_py.projectors import Projector
from ailia_py.research.adapters import load_lora, save_lora
from ailia_py.research.lora import attach_lora, attached_adapter, detach_lora, lora_layers

from .chat_files import ChatSource, read_entries
from .dataset import LabelledChat, digest_of, hold_out, rows_of
from .labels import Labeller
from .layouts import read_chat
from .media_cache import MediaCache, media_key
from .progress import Display, counted
from .settings import Training
from .workspace import open_workspace

__all__ = ["TrainingResult", "require_train_extra", "train"]


class TrainingResult(NamedTuple):
    """Mean losses of a labelled token, by step. Step 0 is the model without the adapter."""

    losses: dict[int, float]
    held_out_losses: dict[int, float]


def require_train_extra() -> None:
    if missing := [name for name in ("accelerate", "peft") if find_spec(name) is None]:
        raise UnsupportedError(
            f"training needs {' and '.join(missing)}, of the train extra: "
            'in the clone, run pip install ".[train]"'
        )


def train(
    model: Decoder,
    chats: ChatSource,
    output: str | os.PathLike[str],
    projector: Projector | None = None,
    *,
    settings: Training | None = None,
    held_out: ChatSource | float | None = None,
    tools: Sequence[Any] = (),
    thinking: bool | None = None,
    chat_template: str | None = None,
    n_ctx: int = 0,
    skip_bad: bool = False,
    restart: bool = False,
    progress: bool = True,
) -> TrainingResult:
    """Teach `model` the replies in `chats`. The adapter is written to `output`, and attached.

    An unfinished run for the same `output` is resumed, unless its data or settings differ.

    `output`: a .gguf file for llama.cpp, or else a PEFT folder.
    `projector`: encodes each image and sound once. It is not trained.
    `settings`: the rank, the learning rate and so on.
    `held_out`: other chats, or a share of these, whose loss is measured after each epoch.
    None is 5% and at most 200, but none of fewer than 100.
    `restart`: discard an unfinished run.
    `progress`: show it on stderr.
    `chats`, `tools`, `thinking`, `chat_template`, `n_ctx`, `skip_bad`: as for `label_chats`.
    """
    require_train_extra()
    settings, display = settings or Training(), Display(progress)
    if isinstance(held_out, int | float) and not 0 <= held_out < 1:
        raise InvalidInputError(f"a held-out share is at least 0 and below 1, not {held_out}")
    inputs = [model.path, projector and projector.path, chats, held_out]
    path = _checked_output(output, [x for x in inputs if isinstance(x, str | os.PathLike)])
    labeller = Labeller(model, projector, tools, thinking, chat_template, n_ctx)

    with open_workspace(path) as workspace:
        layers = _rehearse(model, settings, path, workspace.folder)
        learned = _labelled(chats, labeller, skip_bad, display)
        if isinstance(held_out, int | float | None):
            learned, held = hold_out(learned, held_out, settings.seed)
        else:
            held = _labelled(held_out, labeller, skip_bad, display)
        encoder = _describe_encoder(projector, [*learned, *held])
        run = {
            "the model or its template": fingerprint(GGUFFile(model.path), (), chat_template),
            "the projector or its image size": encoder,
            "the chats to learn": digest_of([chat.digest for chat in learned]),
            "the held-out chats": digest_of([chat.digest for chat in held]),
            "the adapted layers": digest_of(layers),
            "weights": model.weight_mode,
            **asdict(settings),
            "epochs": settings.epochs_for(len(rows_of(learned))),
            "alpha": settings.alpha or 2 * settings.rank,
        }
        del run["targets"]
        workspace.begin(run, restart)
        display.note(_summary(learned, held, settings))
        digests = {chat.digest for chat in learned}
        if seen := sum(chat.digest in digests for chat in held):
            problem = f"{seen:,} of {counted(len(held), 'held-out chat')} will be learned too"
            warnings.warn(f"{problem}, so the held-out loss will be too low", stacklevel=2)
        if workspace.step:
            display.note(f"Resuming after step {workspace.step:,}.")
        cache = MediaCache(workspace.folder / f"media-{encoder}")
        if projector is not None:
            _encode_media([*learned, *held], projector, cache, display)

        from .trainer import AdapterTrainer, with_peft

        with with_peft(model, layers, settings) as adapted:
            rows = rows_of(learned), rows_of(held)
            trainer = AdapterTrainer(adapted, model, *rows, settings, cache, workspace)
            trainer.run(display)
            with nullcontext() if progress else _silence():
                save_lora(adapted, path)
        workspace.finished = True
    load_lora(model, path)
    return TrainingResult(trainer.logged("loss"), trainer.logged("eval_loss"))


def _silence() -> AbstractContextManager[Any]:
    """Writing a GGUF shows its own progress."""
    return redirect_stderr(io.StringIO())


def _checked_output(output: str | os.PathLike[str], inputs: Sequence[Any]) -> Path:
    path = Path(os.path.abspath(Path(output).expanduser()))  # noqa: PTH100 - links stay
    if not path.name:
        raise InvalidInputError(f"the output {path} has no name")
    if not path.exists():
        return path
    sources = (Path(each).expanduser() for each in inputs)
    if any(source.exists() and path.samefile(source) for source in sources):
        raise InvalidInputError(f"the output {output} is one of the input files")
    if path.suffix.lower() != ".gguf":
        if not path.is_dir():
            raise InvalidInputError(f"the output {output} is a file; name a .gguf, or a folder")
        # transformers would apply the adapter whenever it loads that model.
        if (path / "config.json").exists() and any(path.glob("model*.safetensors")):
            raise InvalidInputError(f"the output {output} holds a model; name another folder")
    elif not path.is_file():
        raise InvalidInputError(f"the output {output} is a folder or a device, not a file")
    elif path.stat().st_size and GGUFFile(path).metadata.get("general.type") != "adapter":
        raise InvalidInputError(f"the output {output} is a model; only an adapter is replaced")
    return path


def _rehearse(model: Decoder, settings: Training, output: Path, folder: Path) -> list[str]:
    """The layers to adapt. What the output's format cannot hold is refused now, not at the end."""
    if attached_adapter(model):
        raise StateError("the model already has an adapter; call detach_lora first")
    retrain = ["output"] if settings.retrain_head else []
    try:
        with torch.random.fork_rng(devices=[]):
            attach_lora(model, settings.targets, rank=settings.rank, retrain=retrain)
            if settings.embeddings and "token_embd" not in lora_layers(model):
                attach_lora(model, "token_embd", rank=settings.rank)
        with tempfile.TemporaryDirectory(".partial", dir=folder) as scratch, _silence():
            save_lora(model, Path(scratch, output.name))
        return list(lora_layers(model))
    finally:
        detach_lora(model)


def _labelled(
    source: ChatSource, labeller: Labeller, skip_bad: bool, display: Display
) -> list[LabelledChat]:
    entries, chats = read_entries(source), []
    with display.task("Chat", len(entries)) as update:
        for labelled in labeller.label_all(entries, skip_bad):
            chats.append(LabelledChat.of(*labelled))
            update(len(chats), "")
    return chats


def _describe_encoder(projector: Projector | None, chats: Sequence[LabelledChat]) -> str:
    """A digest of all that decides the embeddings of the chats' media, if they have any."""
    if projector is None or not any(row.media for row in rows_of(chats)):
        return ""
    return digest_of([fingerprint(GGUFFile(projector.path)), projector.image_tokens])


def _encode_media(
    chats: Sequence[LabelledChat], projector: Projector, cache: MediaCache, display: Display
) -> None:
    """Each chat is read again, so that only its own files are in memory at a time."""
    missing = {key for row in rows_of(chats) for key in row.media if key not in cache}
    total = len(missing)
    with display.task("Encoding media", total) as update:
        for entry, _, rows in chats:
            if not (wanted := missing.intersection(key for row in rows for key in row.media)):
                continue
            try:
                turns = read_chat(entry.value, entry.folder).turns
                found = {media_key(item): item for turn in turns for item in turn.message.media}
                for key in wanted:
                    if key not in found:
                        raise InvalidInputError("its media changed while it was being read")
                    cache.add(found[key], projector)
                    missing.remove(key)
                    update(total - len(missing), "")
            except AiliaError as error:
                raise type(error)(f"{entry.where}: {error}") from error


def _summary(
    learned: Sequence[LabelledChat], held: Sequence[LabelledChat], settings: Training
) -> str:
    rows = rows_of(learned)
    tokens, labels = sum(len(row.ids) for row in rows), sum(row.learned for row in rows)
    return (
        f"Learning {counted(len(learned), 'chat')} as {counted(len(rows), 'example')} "
        f"({tokens:,} tokens, {labels:,} of them in replies) "
        f"for {counted(settings.epochs_for(len(rows)), 'epoch')}; "
        f"{counted(len(held), 'chat') if held else 'none'} held out."
    )
