"""Looks inside decoding: a replayed step, and the logits behind drafts."""

from ailia_kernels import ops
from ailia_py import KVCache
from ailia_py.engine.sampling import Sampler
from ailia_py.engine.speculation import Drafter


def replayed_logits(model, tokens):
    """The logits after each of `tokens`, from one step that is captured at the first."""
    cache, calls = KVCache(model), []
    ids, step = tokens[None, :1].clone(), cache.step(1)
    first, replay = ops.capture(lambda: calls.append(1) or model(ids, step), model.device)
    rows = [first.clone()]
    for token in tokens[1:]:
        ids.copy_(token)
        for target, value in zip(step.places, cache.step(1).places, strict=True):
            target.copy_(value)
        rows.append(replay().clone())
    assert len(calls) == 1
    return rows


def watch_drafts(monkeypatch, seen, attribute):
    """At each drafting, `seen` gets that list of the generation, the drafts and their logits."""

    def draft(self, runner, generation, *others, original=Drafter.draft):
        with monkeypatch.context() as patch:
            rows, distribution = [], Sampler.distribution
            patch.setattr(
                Sampler, "distribution", lambda s, x: rows.append(x.clone()) or distribution(s, x)
            )
            drafts = original(self, runner, generation, *others)
        seen.append((list(getattr(generation, attribute)), [each.token for each in drafts], rows))
        return drafts

    monkeypatch.setattr(Drafter, "draft", draft)
