"""Perplexity by llama.cpp's method, and how far one model is from another."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ailia_py.engine import KVCache
from ailia_py.engine.cache import CacheType
from ailia_py.errors import BrokenFileError, InvalidInputError
from ailia_py.models import Decoder

__all__ = ["Comparison", "Estimate", "Evaluation", "evaluate", "text_windows"]

DEFAULT_WINDOW = 512
_MIN_WINDOW = 8
_MOST_STEP_TOKENS = 512
_MOST_LOGITS = 1 << 25  # of one model at a time: 128 MiB, or 128 rows of Gemma's vocabulary
_SCORED_AT_ONCE = 1 << 20  # logits, in float64


class Estimate(NamedTuple):
    value: float
    error: float  # one standard error, if tokens were independent


@dataclass(frozen=True)
class Comparison:
    """The evaluated model beside the one that it was measured against."""

    perplexity: Estimate  # of that other model
    kl_divergence: Estimate  # mean of KL(other ‖ evaluated), in nats
    kl_percentiles: dict[int, float]  # from 0 to 100
    top_token_agreement: Estimate  # the share of places where both find the same token likeliest
    layer_errors: list[float]  # of each block's output; empty if depth or width differ


@dataclass(frozen=True)
class Evaluation:
    n_ctx: int
    scored_tokens: int
    perplexity: Estimate
    window_perplexities: list[float]
    against: Comparison | None = None

    def to_json(self) -> dict[str, Any]:
        return asdict(self, dict_factory=_spread_estimates)


def _spread_estimates(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    spread: dict[str, Any] = {}
    for name, value in fields:
        if isinstance(value, Estimate):
            spread[name], spread[f"{name}_error"] = value
        else:
            spread[name] = value
    return spread


@torch.no_grad()
def evaluate(
    model: Decoder,
    text: str,
    against: Decoder | None = None,
    *,
    n_ctx: int = 0,
    windows: int | None = None,
    track: Callable[[Sequence[Tensor]], Iterable[Tensor]] = iter,
    cache_type: CacheType = "auto",
) -> Evaluation:
    """Score the second half of each whole window of `n_ctx` tokens, the first `windows` only.

    `text` is what `model` is scored on, and `against` a second model to compare it with.
    `n_ctx` 0 is 512, or the model's context if that is less. `track` wraps the loop over the
    windows, as `rich.progress.track` or `tqdm` do. `cache_type` is as for `Engine`, and is that of
    `model` alone.
    """
    models = [model] if against is None else [model, against]
    if against is not None:
        _check_vocabularies(model, against)
    ids = text_windows(models, text, n_ctx, windows)
    by_layer = len(models) == 2 and len({(len(m.blk), m.config.width) for m in models}) == 1
    tally = _Tally(models)
    for window in track(ids.unbind()):
        for targets, outputs in _run_window(models, window, by_layer, cache_type):
            tally.add(targets, outputs)
            outputs.clear()  # or these logits would live on beside the next
    return tally.result(ids.shape[1], len(ids))


def _check_vocabularies(model: Decoder, against: Decoder) -> None:
    ours, theirs = model.tokenizer.tokens, against.tokenizer.tokens
    if ours == theirs:
        return
    if len(ours) == len(theirs):
        at = next(i for i, token in enumerate(ours) if token != theirs[i])
        cause = f"token {at} is {ours[at]!r:.40} in one and {theirs[at]!r:.40} in the other"
    else:
        cause = f"{len(ours):,} and {len(theirs):,} tokens"
    raise InvalidInputError(
        f"{model.path.name} and {against.path.name} have different vocabularies ({cause}), "
        "so their predictions cannot be compared"
    )


def text_windows(
    models: Sequence[Decoder], text: str, n_ctx: int, most: int | None, special: bool = False
) -> Tensor:
    """The ids [windows, n_ctx] of `text`, for `models` of one vocabulary; the first `most` only.

    Where the first model wants a BOS, it replaces each window's first token. `n_ctx` is as for
    `evaluate`. With `special`, control tokens in the text are read as such.
    """
    n_ctx = n_ctx or min(DEFAULT_WINDOW, *(each.config.context_length for each in models))
    if n_ctx < _MIN_WINDOW or (most is not None and most < 1):
        raise InvalidInputError(f"take at least one window, of at least {_MIN_WINDOW} tokens")
    tokenizer = models[0].tokenizer
    bos = [tokenizer.bos_id] if tokenizer.add_bos else []
    ids = [*bos, *tokenizer.encode(text.removesuffix("\n"), special=special)]
    count = min(len(ids) // n_ctx, most or len(ids))
    if not count:
        raise InvalidInputError(
            f"the text is too short: it has {len(ids) - len(bos):,} tokens, and one "
            f"window takes {n_ctx:,}; give more text or a smaller n_ctx"
        )
    windows = torch.tensor(ids[: count * n_ctx]).view(count, n_ctx)
    if bos:
        windows[:, 0] = windows[0, 0]
    return windows


class _Output(NamedTuple):
    logits: Tensor  # [tokens, vocabulary]
    layers: list[Tensor]  # each block's output, if asked for


def _run_window(
    models: Sequence[Decoder], window: Tensor, by_layer: bool, cache_type: CacheType
) -> Iterator[tuple[Tensor, list[_Output]]]:
    """For each step of the second half, the tokens that follow and each model's output."""
    half, caches = len(window) // 2, [KVCache(models[0], len(window), cache_type=cache_type)]
    caches += [KVCache(model, len(window)) for model in models[1:]]
    for model, cache in zip(models, caches, strict=True):
        for ids in window[:half].split(_MOST_STEP_TOKENS):
            model(ids[None], cache.step(len(ids), last_only=True))
    rows = min(_MOST_STEP_TOKENS, _MOST_LOGITS // models[0].config.vocabulary + 1)
    steps = window[half:-1].split(rows), window[half + 1 :].split(rows)
    for ids, targets in zip(*steps, strict=True):
        yield targets, [_step(*each, ids, by_layer) for each in zip(models, caches, strict=True)]


def _step(model: Decoder, cache: KVCache, ids: Tensor, by_layer: bool) -> _Output:
    layers: list[Tensor] = []
    with ExitStack() as hooks:
        for block in model.blk.children() if by_layer else ():
            hooks.enter_context(block.register_forward_hook(lambda _, __, x: layers.append(x)))
        return _Output(model(ids[None], cache.step(len(ids)))[0], layers)


class _Tally:
    """Keeps a few numbers for each token, and two for each layer."""

    def __init__(self, models: Sequence[Decoder]) -> None:
        self._models = models
        self._values: dict[str | int, list[float]] = defaultdict(list)  # a model's index: its loss
        self._squares = torch.zeros(len(models[0].blk), 2, dtype=torch.float64)

    def add(self, targets: Tensor, outputs: Sequence[_Output]) -> None:
        device, values = outputs[0].logits.device, self._values
        rows = _SCORED_AT_ONCE // outputs[0].logits.shape[1] + 1
        pieces = [output.logits.split(rows) for output in outputs]
        for wanted, *logits in zip(targets.to(device).split(rows), *pieces, strict=True):
            logprobs = [each.to(device, torch.float64).log_softmax(1) for each in logits]
            for index, each in enumerate(logprobs):
                losses = -each.gather(1, wanted[:, None])[:, 0]
                if not losses.isfinite().all():
                    raise BrokenFileError(
                        f"the logits of {self._models[index].path.name} are not numbers; "
                        "its weights may be damaged"
                    )
                values[index] += losses.tolist()
            if len(logprobs) == 2:
                ours, theirs = logprobs
                values["kl"] += (theirs.exp() * (theirs - ours)).sum(1).clamp(min=0).tolist()
                values["same"] += (ours.argmax(1) == theirs.argmax(1)).tolist()
        for index, pair in enumerate(zip(*(output.layers for output in outputs), strict=True)):
            ours, theirs = (each.to(device, torch.float64) for each in pair)
            self._squares[index] += torch.stack([ours.dist(theirs), theirs.norm()]).square().cpu()

    def result(self, n_ctx: int, windows: int) -> Evaluation:
        values = {key: torch.tensor(x, dtype=torch.float64) for key, x in self._values.items()}
        against = None
        if len(self._models) == 2:
            ordered, (differences, sizes) = values["kl"].sort().values, self._squares.T
            against = Comparison(
                _perplexity(values[1]),
                _mean(values["kl"]),
                {p: float(ordered[round(p / 100 * (len(ordered) - 1))]) for p in range(101)},
                _mean(values["same"]),
                (differences / sizes).sqrt().tolist() if sizes.all() else [],
            )
        by_window = values[0].view(windows, -1).mean(1).exp().tolist()
        return Evaluation(n_ctx, len(values[0]), _perplexity(values[0]), by_window, against)


def _mean(values: Tensor) -> Estimate:
    return Estimate(float(values.mean()), float(values.std()) / math.sqrt(len(values)))


def _perplexity(losses: Tensor) -> Estimate:
    value = float(losses.mean().exp())
    return Estimate(value, value * _mean(losses).error)
