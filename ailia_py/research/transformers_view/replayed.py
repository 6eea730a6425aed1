"""A padded batch on the engine's replayed steps: a slot for each row, without its padding."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ailia_py.engine import KVCache
from ailia_py.engine.locks import device_lock
from ailia_py.engine.runner import Chunk, Runner
from ailia_py.engine.transfer import follow_last_stream
from ailia_py.models import Decoder

__all__ = ["ReplayedBatch"]


class ReplayedBatch:
    """Serves while nobody could tell, as its steps are flat and a replay runs no Python."""

    def __init__(self, model: Decoder, rows: int, n_ctx: int) -> None:
        self._model, self._cache = model, KVCache(model, n_ctx, rows)
        self._runner, self._lock = Runner(model, self._cache), device_lock(*model.devices)
        self._gpus = [device for device in model.devices if device.type == "cuda"]
        self._fingerprint = model.watcher.survey().fingerprint
        self._real = torch.ones(rows, 0, dtype=torch.bool)  # false at padding
        self.is_recurrent = bool(self._cache.recurrent.layers)

    @property
    def rows(self) -> int:
        return len(self._real)

    @property
    def columns(self) -> int:
        return self._real.shape[1]

    def run(
        self, model: Decoder, ids: Tensor, embeddings: Tensor | None, real: Tensor, wanted: int
    ) -> Tensor | None:
        """The logits of the last `wanted` columns, or None, with nothing done, if it cannot.

        `real` is on the CPU, covers the earlier columns too, and is false at padding.
        """
        survey, new = model.watcher.survey(), real[:, self.columns :]
        if not (
            model is self._model
            and survey.fusable
            and survey.fingerprint == self._fingerprint
            and real.shape[1] <= self._cache.n_ctx
            and torch.equal(real[:, : self.columns], self._real)
            and new[:, -wanted:].all()
        ):
            return None
        with self._lock, torch.inference_mode(False), torch.no_grad():  # as an engine does
            for gpu in self._gpus:
                follow_last_stream(gpu)
            if embeddings is None:
                rows = zip(ids.cpu(), new, strict=True)
                chunks = [
                    Chunk(i, row[kept].tolist(), wanted) for i, (row, kept) in enumerate(rows)
                ]
                # A prompt comes once, and a capture holds one device's work.
                may_replay = ids.shape[1] == 1 and not self._cache.is_split
                logits = self._runner.run(chunks, may_replay)[0].clone()
            else:
                self._runner.forget_replays()  # the cache may grow
                logits = torch.cat(
                    [self._row(i, ids, embeddings, new[i], wanted) for i in range(self.rows)]
                )
        self._real = real
        return logits.unflatten(0, (self.rows, wanted))

    def _row(self, row: int, ids: Tensor, embeddings: Tensor, real: Tensor, wanted: int) -> Tensor:
        count = int(real.sum())
        step = self._cache.step(count, row)
        step.wanted = torch.arange(count - wanted, count, device=self._cache.device)
        return self._model(ids[row, real][None], step, embeddings=embeddings[row, real][None])[0]

    def crop(self, count: int) -> None:
        """Forget the last `count` columns."""
        self._real = self._real[:, :-count]
        self._cache.lengths[:] = self._real.sum(1).tolist()

    def reorder(self, sources: list[int]) -> None:
        """Row i becomes what row `sources[i]` was. In place, since replays hold addresses."""
        cache = self._cache
        moves = {row: source for row, source in enumerate(sources) if row != source}
        targets, origins, longest = list(moves), list(moves.values()), max(cache.lengths)
        for layer in cache.layers.values() if moves else ():
            for part in layer:
                part[targets, :, :longest] = part[origins, :, :longest]
        if self.is_recurrent:
            states = [cache.recurrent.read(row, cache.lengths[row]).clone() for row in origins]
            for row, source, state in zip(targets, origins, states, strict=True):
                cache.recurrent.restore(row, cache.lengths[source], state)
        if cache.positions:
            cache.positions[:] = [cache.positions[source].copy() for source in sources]
        cache.lengths[:] = [cache.lengths[source] for source in sources]
        self._real = self._real[sources]

    def keys_and_values(self) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Each layer's index, keys and values: [rows, key heads, columns, head size]."""
        places = (self._real.cumsum(1) - 1).clamp(min=0)[:, None, :, None]
        for index, layer in self._cache.layers.items() if self.columns else ():
            there, real = (x.to(layer.keys.device) for x in (places, self._real[:, None, :, None]))
            keys, values = (part.take_along_dim(there, 2).where(real, 0) for part in layer)
            yield index, keys.to(self._model.dtype), values.to(self._model.dtype)

    def recurrent_states(self) -> dict[int, Tensor]:
        """By layer: [rows, elements]."""
        recurrent = self._cache.recurrent
        if not self.is_recurrent:
            return {}
        rows = [recurrent.row(slot, length) for slot, length in enumerate(self._cache.lengths)]
        return {index: states[rows].flatten(1) for index, states in recurrent.layers.items()}
