"""Steps are padded to a few captured shapes. That logic needs no GPU, so here the CPU does it."""

import random
from functools import partial
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")

from ailia_kernels import ops, reference
from ailia_kernels.cuda import graph
from ailia_kernels.torch_internals import tree_leaves
from ailia_py import Engine, Sampling, load_model
from ailia_py.chat import Prompt
from ailia_py.cli import execute
from ailia_py.engine import scheduler
from ailia_py.engine.batch_sampling import BatchSampler
from ailia_py.engine.runner import Runner
from ailia_py.engine.sampling import Shortlist
from ailia_py.engine.speculation import Drafter
from ailia_py.models.survey import Watcher
from ailia_py.server.web import Server
from support.assistant import tiny_assistant
from support.guessing import make_drafts_free, some_are_rejected, steered_replies
from support.tiny import tiny_gemma4, tiny_llama
from support.tiny_experts import tiny_mixture
from support.tiny_families import tiny_lfm2
from support.tiny_qwen35 import tiny_qwen35


@pytest.fixture
def graphs(monkeypatch):
    """Pads as CUDA does, with the reference for kernels. Each replay spoils the last one's result.

    Counts the captures, the replays, and the draws that were in neither.
    """
    seen = SimpleNamespace(captures=0, replays=0, loose_draws=0, result=())

    def capture(function, beside):
        def replay():
            for tensor in filter(torch.is_tensor, tree_leaves(seen.result)):
                tensor.fill_(torch.nan if tensor.is_floating_point() else -1)
            loose, seen.result = seen.loose_draws, function()
            seen.loose_draws, seen.replays = loose, seen.replays + 1
            return seen.result

        seen.captures += 1
        return replay(), replay

    def sample(*arguments):
        seen.loose_draws += 1
        return reference.sample(*arguments)

    own = {"captured_shape": graph.captured_shape, "capture": capture, "sample": sample}
    monkeypatch.setattr(
        ops, "_implementation", lambda name, _: own.get(name) or getattr(reference, name)
    )
    monkeypatch.setattr(scheduler, "_QUEUING_DEVICES", {"cpu"})
    return seen


class Alternating:
    """Masks every other step, by the token before."""

    def __init__(self, vocabulary):
        self.tokens, self.parities = [0], torch.arange(vocabulary) % 2

    def allowed(self):
        return self.parities != self.tokens[-1] % 2 if len(self.tokens) % 2 else None

    def accept(self, token):
        self.tokens.append(token)


def greedy(index):
    return {"sampling": Sampling(temperature=0), "stop_ids": ()}


def varied(index, vocabulary=512):
    """Each kind of draw, among plain ones. One token in eight ends a reply."""
    kinds = [
        {"min_p": 0.5},
        {"top_k": 5, "frequency_penalty": 1, "repetition_penalty": 2, "repeat_last_n": 5},
        {"top_k": 0, "top_p": 1},
        {"top_k": 100, "logit_bias": {7: 3.0}},
        {"logit_bias": dict.fromkeys(range(300), -1.0)},
        {"temperature": 0},
        {"logit_bias": {0: 2.0, 9: 9.0, 11: -1e30}},
    ]
    kind = kinds[index // 2 % len(kinds)] if index % 2 else {}
    return {
        "sampling": Sampling(**{"seed": index, "temperature": 2} | kind),
        "constraint": Alternating(vocabulary) if index % 7 == 4 else None,
        "top_logprobs": 1 if index % 5 == 2 else None,
        "stop_ids": range(0, vocabulary, 8),
    }


def serve(engine, requests, longest, options=greedy, most_tokens=8):
    """Requests of random lengths, arriving at random."""
    chance, replies = random.Random(0), []
    while len(replies) < requests or engine.running or engine.waiting:
        while len(replies) < requests and chance.random() < 0.6:
            ids = [chance.randrange(120, 450) for _ in range(chance.randint(1, longest))]
            limit = chance.randint(1, most_tokens)
            replies.append(engine.submit(Prompt(ids), max_tokens=limit, **options(len(replies))))
        engine.step()
    return replies


def tiny_experts():
    return tiny_mixture(model_type="qwen3_moe")


@pytest.mark.parametrize("tiny", [tiny_llama, tiny_gemma4, tiny_lfm2, tiny_experts])
@torch.no_grad()
def test_cuda_padding_changes_no_reply(tiny, graphs):
    model = load_model(tiny().gguf(), "cpu", "float32")
    for reply in serve(Engine(model, parallel=5, chunk=24), requests=8, longest=40):
        logits = model(torch.tensor([reply.sequence]))[0, len(reply.prompt.ids) - 1 : -1]
        assert reply.tokens == logits.argmax(-1).tolist()
    assert graphs.captures


@pytest.mark.parametrize("drafts", [0, 2])
def test_cuda_draws_are_those_of_the_cpu(graphs, monkeypatch, drafts):
    model = load_model((tiny_gemma4 if drafts else tiny_llama)().gguf(), "cpu", "float32")

    def replies():
        engine = Engine(model, parallel=3, chunk=8)
        if drafts:
            engine.load_assistant(tiny_assistant()[1], drafts)
        options = partial(varied, vocabulary=model.config.vocabulary)
        return serve(engine, 14, longest=4, options=options, most_tokens=6 if drafts else 14)

    captured = replies()
    assert not graphs.loose_draws
    monkeypatch.setattr(scheduler, "_QUEUING_DEVICES", set())
    for ours, truth in zip(captured, replies(), strict=True):
        assert (ours.tokens, ours.finish, ours.error) == (truth.tokens, truth.finish, None)
        scores = ([each.chosen for each in reply.logprobs] for reply in (ours, truth))
        assert next(scores) == pytest.approx(next(scores), abs=1e-4)
    assert {each.finish for each in captured} == {"stop", "length"}


@pytest.mark.parametrize(
    ("tiny", "parallel", "drafts"),
    [
        (tiny_llama, 64, 0),
        pytest.param(tiny_lfm2, 8, 0, marks=pytest.mark.slow),
        pytest.param(tiny_gemma4, 8, 3, marks=pytest.mark.slow),
    ],
)
def test_cuda_steps_of_a_random_load_are_replays_after_the_warm_up(
    graphs, monkeypatch, tiny, parallel, drafts
):
    """The forward passes are left out: their sizes are all that matters."""
    passes, logits = [], torch.randn(1024, 512, generator=torch.Generator().manual_seed(0))

    def forward(runner, table, wanted=None, *_):
        passes.append(rows := table.shape[1] if wanted is None else len(wanted))
        return logits[:rows].clone(), torch.zeros(rows, 256)

    def draft(drafter, runner, table, hidden, settings):
        passes.append(1)
        return logits[None, :1].clone(), hidden.clone(), Shortlist.of(logits[:1], settings)

    def replay(runner, name, *arguments, replay=Runner.replay):
        before = len(passes), graphs.captures
        result = replay(runner, name, *arguments)
        if graphs.captures == before[1]:
            replayed.extend(passes[before[0] :])
        return result

    monkeypatch.setattr(Runner, "_forward", forward)
    monkeypatch.setattr(Runner, "replay", replay)
    monkeypatch.setattr(Drafter, "_forward", draft)
    engine = Engine(load_model(tiny().gguf(), "cpu"), parallel=parallel)
    if drafts:
        engine.load_assistant(tiny_assistant()[1], drafts)
    replayed = []
    engine.warm_up()
    warm, passes, replayed = graphs.captures, [], []

    def options(index):
        kind = index if index % 8 == 3 and not drafts else 0
        return varied(kind) | {"stop_ids": ()}

    serve(engine, 200, longest=900, options=options, most_tokens=3 * parallel)
    assert len(replayed) >= 0.99 * len(passes) > 300 and max(passes) >= parallel
    assert graphs.captures - warm <= 0.01 * len(passes) and not graphs.loose_draws


def test_cuda_a_seed_gives_its_tokens_whatever_shares_the_batch(graphs):
    model = load_model(tiny_llama().gguf(), "cpu", "float32")
    together = serve(Engine(model, parallel=6, chunk=8), 14, 6, varied, most_tokens=10)
    engine = Engine(model)
    for index, reply in enumerate(together):
        limit = len(reply.tokens) + (reply.finish == "stop")
        alone = engine.submit(reply.prompt, max_tokens=limit, **varied(index))
        assert (list(engine.stream(alone)), alone.finish) == (reply.tokens, reply.finish)


@pytest.mark.parametrize(
    ("tiny", "drafts_with_model"),
    [
        (tiny_llama, False),
        pytest.param(tiny_llama, True, marks=pytest.mark.slow),
        pytest.param(tiny_lfm2, False, marks=pytest.mark.slow),
        pytest.param(tiny_lfm2, True, marks=pytest.mark.slow),
    ],
)
def test_cuda_guesses_are_verified_in_warm_graphs_of_exact_size(
    graphs, monkeypatch, tiny, drafts_with_model
):
    def run(runner, chunks, *others, original=Runner.run):
        if runner.model is model and all(chunk.wanted == len(chunk.ids) for chunk in chunks):
            sizes.append(sum(chunk.wanted for chunk in chunks))
        return original(runner, chunks, *others)

    make_drafts_free(monkeypatch)
    model, sizes = load_model(tiny().gguf(), "cpu", "float32"), []
    plain = steered_replies(Engine(model, lookup=False), (7, 9, 8), 10)
    engine = Engine(model, parallel=2, chunk=4)
    if drafts_with_model:
        engine.load_draft_model(model.path)
    engine.warm_up()
    monkeypatch.setattr(Runner, "run", run)
    warm, replies = graphs.captures, steered_replies(engine, (7, 9, 8), 10)
    assert [each.tokens for each in replies] == [each.tokens for each in plain]
    assert some_are_rejected(replies) and max(sizes) == 4 and graphs.captures == warm


def test_cuda_steps_are_queued_ahead_until_there_is_something_to_copy(graphs, monkeypatch):
    def counts(ids, sampling):
        early.clear()
        reply = engine.submit(Prompt(ids), sampling, max_tokens=14, stop_ids=())
        list(engine.stream(reply))
        return len(early), reply.accepted

    early, run_ahead = [], Runner.run_ahead
    monkeypatch.setattr(Runner, "run_ahead", lambda *a: early.append(1) or run_ahead(*a))
    engine = Engine(load_model(tiny_llama().gguf(), "cpu", "float32"))
    assert counts(list(range(100, 400)), Sampling(temperature=3)) == (12, 0)
    queued, accepted = counts([200] * 20, Sampling(logit_bias={200: 100.0}))
    assert queued <= 1 and accepted >= 9


def test_cuda_a_few_biases_need_no_second_draw(graphs, monkeypatch):
    """The server bars the tool opener in every chat without tools."""
    monkeypatch.setattr(BatchSampler, "draw", lambda *_: pytest.fail("it drew again"))
    engine = Engine(load_model(tiny_llama().gguf(), "cpu", "float32"))
    sampling = Sampling(logit_bias={7: 50.0, 8: 90.0, 9: -1e30})
    assert list(engine.stream(engine.submit(Prompt([200]), sampling, max_tokens=4))) == [8] * 4


def test_cuda_server_is_warm_before_it_listens_and_frozen_after(graphs, monkeypatch):
    def run(server):
        monkeypatch.setattr(Watcher, "survey", lambda _: pytest.fail("it looked for changes"))
        warm, [reply] = graphs.captures, serve(server._dispatcher.engine, 1, 5)
        assert reply.tokens and graphs.captures == warm > 0
        monkeypatch.undo()

    monkeypatch.setattr(Server, "run", run)
    monkeypatch.setattr(Server, "stop_on_signals", lambda _: None)
    arguments = ["--port", "0", "--device", "cpu", "--weights", "float32", "--n-ctx", "16"]
    assert execute(["serve", "-m", str(tiny_llama().gguf()), *arguments, "--parallel", "1"]) == 0


def test_cuda_warm_up_leaves_an_assistants_own_cache_alone(graphs):
    path = tiny_qwen35().gguf()
    engines = [Engine(load_model(path, "cpu", "float32"), chunk=4) for _ in range(2)]
    for engine in engines:
        engine.load_assistant(path, 1)
    engines[0].warm_up()
    before, [warm] = graphs.captures, serve(engines[0], 1, 9)
    assert graphs.captures == before and warm.drafted
    [cold] = serve(engines[1], 1, 9)
    assert (warm.tokens, warm.accepted) == (cold.tokens, cold.accepted)
