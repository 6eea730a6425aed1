"""Looking ahead must never change a reply. Its logic needs no GPU, so here the CPU does it."""

import pytest
import seeded_models
import torch

from ailia_py import load_model
from ailia_py.chat import Prompt
from ailia_py.engine import Engine, Sampling, scheduler
from ailia_py.engine.runner import Runner
from ailia_py.errors import BrokenFileError, ReplyParseError

WARM = Sampling(temperature=3, frequency_penalty=2)
DEVICES = [
    "cpu",
    pytest.param(
        "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
    ),
]


@pytest.fixture(scope="module", params=DEVICES)
def model(request, tmp_path_factory):
    layout = seeded_models.model_layout(seeded_models.SHAPES["tiny"])
    path = seeded_models.write(tmp_path_factory.mktemp("model") / "tiny.gguf", layout)
    return load_model(path, request.param)


@pytest.fixture
def both_ways(model, monkeypatch):
    """Runs a scenario without and with, checks that they agree, and counts the early steps."""

    def compare(scenario, **options):
        early, run_ahead = [], Runner.run_ahead
        monkeypatch.setattr(Runner, "run_ahead", lambda *a: early.append(1) or run_ahead(*a))
        monkeypatch.setattr(scheduler, "_QUEUING_DEVICES", set())
        plain = scenario(Engine(model, **options))
        assert not early
        monkeypatch.setattr(scheduler, "_QUEUING_DEVICES", {model.device.type})
        ahead = scenario(Engine(model, **options))
        for a, b in zip(plain, ahead, strict=True):
            assert (a.tokens, a.finish, a.logprobs) == (b.tokens, b.finish, b.logprobs)
            assert (a.cached_tokens, type(a.error)) == (b.cached_tokens, type(b.error))
        assert early
        return ahead, len(early)

    return compare


def submit(engine, ids, **options):
    return engine.submit(Prompt(list(ids)), WARM, **{"max_tokens": 8, "stop_ids": ()} | options)


def drain(engine, *replies):
    while engine.running or engine.waiting:
        engine.step()
    return replies


class Alternating:
    """Odd tokens after even ones and the reverse, until it gives up."""

    def __init__(self, patience=99):
        self.last, self.patience = 0, patience

    def allowed(self):
        if not self.patience:
            raise ReplyParseError("gave up")
        return torch.arange(512) % 2 != self.last % 2

    def accept(self, token):
        self.last, self.patience = token, self.patience - 1


def test_cuda_lookahead_runs_each_step_once(both_ways):
    [reply], early = both_ways(lambda e: drain(e, submit(e, [300, 301], top_logprobs=2)))
    assert len(set(reply.tokens)) > 3
    assert early == 6  # all but the prefill and the step after it


def test_cuda_lookahead_follows_the_mask_and_outlives_a_failure(both_ways):
    def scenario(engine):
        replies = [submit(engine, [300, n], constraint=Alternating(n)) for n in (99, 3)]
        return drain(engine, *replies)

    (whole, failed), _ = both_ways(scenario, parallel=2)
    assert [token % 2 for token in whole.tokens] == [1, 0] * 4
    assert len(failed.tokens) == 3 and isinstance(failed.error, ReplyParseError)


def test_cuda_lookahead_with_replies_that_join_and_leave(both_ways):
    def scenario(engine):
        replies = []
        for index, length in enumerate((12, 4, 9, 5)):
            replies.append(submit(engine, range(300 + index, 305), max_tokens=length))
            for _ in range(3):
                engine.step()
        engine.cancel(replies[2])
        return drain(engine, *replies)

    both_ways(scenario, parallel=2)


def test_cuda_lookahead_past_a_stop_leaves_the_prefix_usable(both_ways):
    def scenario(engine):
        [free] = drain(engine, submit(engine, [300, 301]))
        [stopped] = drain(engine, submit(engine, [300, 301], stop_ids=free.tokens[5:6]))
        return stopped, *drain(engine, submit(engine, [300, 301, *stopped.tokens, 400]))

    (stopped, continued), _ = both_ways(scenario)
    assert stopped.finish == "stop" and continued.cached_tokens == 2 + len(stopped.tokens)


def test_cuda_lookahead_while_the_cache_grows_and_fills(both_ways):
    [reply], _ = both_ways(lambda e: drain(e, submit(e, [300] * 55, max_tokens=None)), n_ctx=74)
    assert (len(reply.tokens), reply.finish) == (19, "context")


@pytest.mark.parametrize("factor", [-1, torch.nan])
def test_cuda_lookahead_is_dropped_for_a_new_hook(both_ways, model, factor):
    def scenario(engine):
        reply = submit(engine, [300, 301])
        for _ in range(4):
            engine.step()
        with model.output_norm.register_forward_hook(lambda module, x, y: y * factor):
            engine.step()
        return drain(engine, reply)

    [reply], _ = both_ways(scenario)
    assert isinstance(reply.error, BrokenFileError) == (factor != -1)
