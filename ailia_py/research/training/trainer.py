"""transformers' Trainer and PEFT, set up for a packed model. Imported only to train."""

import math
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import peft
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from ailia_loaders.termination import unwinding_on_termination
from ailia_py.errors import InvalidInputError
from ailia_py.models import Decoder
from ailia_py.models.layers import NarrowLinear
from ailia_py.research.transformers_view import to_transformers

from .dataset import Row, batch_of
from .labels import IGNORED
from .media_cache import MediaCache
from .progress import Display
from .settings import Training
from .workspace import Workspace

__all__ = ["AdapterTrainer", "with_peft"]

SECONDS_BETWEEN_CHECKPOINTS = 60
PASS_BYTES = 2 << 30  # what one pass may keep for its gradients, by the estimate below
_HEAD_SLOWDOWN = 10  # a step changes each of its weights directly, not through a small factor


@contextmanager
def with_peft(model: Decoder, layers: Sequence[str], settings: Training) -> Iterator[nn.Module]:
    """PEFT's model, with new adapters on `layers`. Afterwards `model` is as it was."""
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.rank,
        lora_alpha=settings.alpha or 2 * settings.rank,  # type: ignore[arg-type]
        target_modules=[f"decoder.{name}" for name in layers],
        modules_to_save=["decoder.output"] if settings.retrain_head else None,
    )
    own = {name: model.get_submodule(name) for name in [*layers, "output"]}
    wanted = [parameter for parameter in model.parameters() if parameter.requires_grad]
    was_training = model.training
    try:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            # The adapter should suit the kernels' rounding, as that is how it will run.
            warnings.filterwarnings("ignore", "a hook or a gradient is used")
            torch.manual_seed(settings.seed)
            adapted = peft.get_peft_model(to_transformers(model)[0], config)
            if settings.retrain_head:  # an optimizer's small steps would vanish in 16 bits
                copies = model.output.get_submodule("modules_to_save")
                head = copies.get_submodule("default")
                wide = nn.Parameter(head.get_parameter("weight").detach().float())
                copies.set_submodule("default", NarrowLinear(wide, getattr(head, "bias", None)))
            yield adapted
    finally:
        for name, layer in own.items():  # PEFT's unload() would leave the retrained head in place
            model.set_submodule(name, layer)
        for parameter in wanted:
            parameter.requires_grad_()
        model.train(was_training)


class _Arguments(TrainingArguments):
    place_model_on_device = False  # it may be split between devices, and stays where it is


class AdapterTrainer(Trainer):
    """Its loss is the mean over labelled tokens, of a whole step or of all held-out chats."""

    loss_is_scaled_for_ga = True

    def __init__(
        self,
        adapted: nn.Module,
        decoder: Decoder,
        rows: Sequence[Row],
        held_out: Sequence[Row],
        settings: Training,
        cache: MediaCache,
        workspace: Workspace,
    ) -> None:
        longest = max(len(row.ids) for row in rows)
        needed = _pass_bytes(decoder, longest)
        sizes = (n for n in range(1, settings.batch_size + 1) if not settings.batch_size % n)
        together = max((n for n in sizes if n * needed <= PASS_BYTES), default=1)
        epochs = settings.epochs_for(len(rows))
        self._steps = epochs * math.ceil(len(rows) / settings.batch_size)
        arguments = _Arguments(
            workspace.folder,
            num_train_epochs=epochs,
            per_device_train_batch_size=together,
            gradient_accumulation_steps=settings.batch_size // together,
            activation_checkpointing=needed > PASS_BYTES,
            warmup_steps=self._steps // 20,  # rounded down, as the first of them learns nothing
            seed=settings.seed,
            per_device_eval_batch_size=1,
            eval_strategy="epoch" if held_out else "no",
            eval_on_start=bool(held_out) and not workspace.step,
            prediction_loss_only=True,
            label_names=["labels"],
            remove_unused_columns=False,
            logging_steps=1,
            logging_nan_inf_filter=False,
            save_strategy="no",  # `_Watch` saves, by the clock
            report_to="none",
            disable_tqdm=True,
            use_cpu=True,  # for the Trainer's own counts; the model takes its inputs from there
            dataloader_pin_memory=False,
        )
        super().__init__(
            adapted,
            arguments,
            partial(batch_of, cache=cache),
            rows,
            held_out or None,
            optimizers=(_optimizer(adapted, settings), None),
        )
        self.accelerator.device_placement = False
        self.model_accepts_loss_kwargs = True  # so that it counts a step's labels
        self.remove_callback(PrinterCallback)
        self._decoder, self._workspace = decoder, workspace
        self._held_out_mean = sum(row.learned for row in held_out) / max(1, len(held_out))

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Tensor],
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        device = self._decoder.device
        ids, labels = inputs["input_ids"].to(device), inputs["labels"][:, 1:].to(device)
        embeddings = self._decoder.embed(ids, inputs.get("media"))
        # A vocabulary is wide, so the head skips the places where no row has a label.
        wanted = (labels != IGNORED).any(0).nonzero()[:, 0]
        logits = model(
            input_ids=ids, inputs_embeds=embeddings, logits_to_keep=wanted, use_cache=False
        ).logits
        targets = labels[:, wanted].to(logits.device)
        total = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum").cpu()
        # The Trainer takes the mean over held-out examples, however long each is.
        loss = total / (num_items_in_batch if model.training else self._held_out_mean)
        return (loss, {}) if return_outputs else loss

    def run(self, display: Display) -> None:
        """Train to the end. If that is interrupted, the last whole step is saved."""
        workspace, steps = self._workspace, self._steps
        with unwinding_on_termination(), display.task("Step", steps, workspace.step) as update:
            self.add_callback(watch := _Watch(workspace, display, update))
            try:
                self.train(str(workspace.checkpoint) if workspace.step else None)
            except KeyboardInterrupt:
                step = self.state.global_step
                if workspace.step < step < steps and not watch.is_updating:
                    self._save_checkpoint(self.model, None)
                    workspace.commit(step)
                if workspace.step:
                    display.note(f"Step {workspace.step:,} is saved. Run this again to resume.")
                raise

    def logged(self, key: str) -> dict[int, float]:
        """By step, with those before a resumption."""
        return {entry["step"]: entry[key] for entry in self.state.log_history if key in entry}


class _Watch(TrainerCallback):
    """Shows the losses, and has a checkpoint saved now and then."""

    def __init__(
        self, workspace: Workspace, display: Display, update: Callable[[int, str], None]
    ) -> None:
        self._workspace, self._display, self._update = workspace, display, update
        self._saved_at = time.monotonic()
        self.is_updating = False  # weights, optimizer and log may then be of different steps

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self.is_updating = True

    def on_step_end(self, _: Any, state: Any, control: Any, **__: Any) -> None:
        is_due = time.monotonic() - self._saved_at >= SECONDS_BETWEEN_CHECKPOINTS
        control.should_save = is_due and state.global_step < state.max_steps

    def on_log(self, _: Any, state: Any, __: Any, logs: dict[str, float], **___: Any) -> None:
        step = state.global_step
        if "loss" in logs:
            if not math.isfinite(logs["loss"] + logs["grad_norm"]):
                raise InvalidInputError(
                    f"the loss or its gradient is not finite at step {step:,}; "
                    "try a lower learning rate"
                )
            self.is_updating = False
            self._update(step, f"loss {logs['loss']:.4f}")
        if "eval_loss" in logs:
            self._display.note(f"Held-out loss at step {step:,}: {logs['eval_loss']:.4f}")

    def on_save(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
        self._workspace.commit(state.global_step)
        self._saved_at = time.monotonic()


def _optimizer(adapted: nn.Module, settings: Training) -> torch.optim.Optimizer:
    trained = {name: each for name, each in adapted.named_parameters() if each.requires_grad}
    head = [trained.pop(name) for name in list(trained) if ".modules_to_save." in name]
    rate = settings.learning_rate
    groups: list[dict[str, Any]] = [{"params": list(trained.values())}]
    if head:
        groups.append({"params": head, "lr": rate / _HEAD_SLOWDOWN})
    return torch.optim.AdamW(groups, rate, weight_decay=0.0)


def _pass_bytes(model: Decoder, tokens: int) -> int:
    """Roughly what autograd keeps of one sequence: activations, attention weights and logits."""
    config = model.config
    blocks = sum(28 * config.width + 2 * layer.heads * tokens for layer in config.layers)
    return 4 * tokens * (blocks + 3 * config.vocabulary)
