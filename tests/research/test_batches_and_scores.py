"""Batches equal single calls, and log-probabilities are those of transformers."""

import pytest
import torch

import ailia_py
from ailia_loaders.tokenizer import Tokenizer
from ailia_py import Sampling
from ailia_py.errors import ContextFullError, InvalidInputError
from support.tiny import tiny_gemma4, tiny_llama
from support.tiny_families import tiny_lfm2
from support.tiny_qwen3vl import their_logits, tiny_qwen_vision
from support.tiny_qwen35 import tiny_qwen35

MESSAGES = [{"role": "user", "content": "Hello"}]
LONG = torch.randint(20, 440, (150,), generator=torch.Generator().manual_seed(3)).tolist()
PROMPTS = ["Once upon", MESSAGES, [30, 31, 32], torch.tensor([LONG[:20]]), "Once upon"]
slow = pytest.mark.slow


def load(build=tiny_llama, **options):
    return ailia_py.load_model(build().gguf(), "cpu", **(options or {"weights": "float32"}))


def their_logprobs(build, ids, start):
    """Of the whole vocabulary, for each token from `start` on."""
    with torch.no_grad():
        return build().reference(torch.tensor([ids])).logits[0, start - 1 : -1].log_softmax(-1)


def assert_scored(result, truth, top=0):
    chosen = truth[range(len(truth)), result.ids]
    assert result.logprobs == pytest.approx(chosen.tolist(), abs=1e-4)
    for ours, row in zip(result.top_logprobs, truth, strict=True):
        values, ids = row.topk(top)
        assert list(ours) == ids.tolist()
        assert list(ours.values()) == pytest.approx(values.tolist(), abs=1e-4)


@pytest.fixture
def steps(monkeypatch):
    """The tokens in each forward pass. A hook would change how they are run."""
    from ailia_py.engine.runner import Runner

    counts, run = [], Runner.run

    def counted(self, chunks, *others, **named):
        counts.append(sum(len(chunk.ids) for chunk in chunks))
        return run(self, chunks, *others, **named)

    monkeypatch.setattr(Runner, "run", counted)
    return counts


@pytest.mark.parametrize("seed", [7, None])
@pytest.mark.parametrize("build", [tiny_llama, pytest.param(tiny_qwen35, marks=slow)])
def test_a_batch_gives_the_single_calls_replies_in_shared_steps(build, seed, steps):
    model, sampling = load(build), Sampling(temperature=1, seed=seed)
    torch.manual_seed(0)
    batch = ailia_py.generate(model, PROMPTS, max_tokens=5, sampling=sampling)
    assert len(steps) < 10  # of 25 alone; recurrent layers cut a prompt at its checkpoints
    torch.manual_seed(0)
    alone = [ailia_py.generate(model, each, max_tokens=5, sampling=sampling) for each in PROMPTS]
    assert [(r.ids, r.text, r.finish) for r in batch] == [(r.ids, r.text, r.finish) for r in alone]
    assert (batch[0].ids == batch[-1].ids) == (seed is not None)


def test_each_prompt_may_have_its_own_sampling_and_wait_for_a_slot():
    model, samplings = load(), [Sampling(temperature=1, seed=seed) for seed in range(3)]
    batch = ailia_py.generate(model, ["a"] * 3, max_tokens=3, sampling=samplings, batch_size=2)
    alone = [ailia_py.generate(model, "a", max_tokens=3, sampling=each).ids for each in samplings]
    assert [each.ids for each in batch] == alone and alone[0] != alone[1]
    assert [each.ids for each in ailia_py.generate(model, [[5]], max_tokens=0)] == [[]]


def test_a_stop_string_ends_its_reply_at_once_and_streams_are_lazy(steps):
    model, prompts = load(), [LONG[:5], LONG[5:9]]
    first, second = ailia_py.generate(model, prompts, max_tokens=9, stream=True)
    assert not steps
    pieces = list(second)
    stop = next(piece for piece in pieces if piece.strip(" \ufffd"))
    assert stop not in "".join(first) and pieces.index(stop) < 6
    steps.clear()
    whole, cut = ailia_py.generate(model, prompts, max_tokens=9, stop=iter([stop]), logprobs=True)
    assert (whole.text, cut.text) == (first.text, second.text.partition(stop)[0])
    assert cut.finish == "stop" and len(cut.logprobs) == len(cut.ids) and steps[-1] == 1


def test_a_hook_sees_one_sequence_at_a_time_unless_a_size_is_given(steps):
    def steer(_, __, x):
        x[:, -1] *= -1

    model, prompts = load(), [LONG[:5], LONG[:9]]
    model.blk[0].register_forward_hook(steer)
    alone = [ailia_py.generate(model, each, max_tokens=2).ids for each in prompts]
    assert [each.ids for each in ailia_py.generate(model, prompts, max_tokens=2)] == alone
    steps.clear()
    ailia_py.generate(model, prompts, max_tokens=2, batch_size=2)
    ailia_py.score(model, LONG[:9], [[5, 6], [7, 8]])
    assert steps == [14, 2, 10, 10]


def test_a_reply_s_logprobs_are_transformers_whatever_the_sampling():
    model, sampling = load(), Sampling(temperature=2, top_k=0, logit_bias={40: 3})
    prompts = [LONG[:4], LONG[:11]]
    replies = ailia_py.generate(model, prompts, max_tokens=4, sampling=sampling, top_logprobs=3)
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_scored(reply, their_logprobs(tiny_llama, prompt + reply.ids, len(prompt)), 3)
        assert reply.stop_logprob is None
    ended = ailia_py.generate(model, [9], sampling=Sampling(logit_bias={2: 99}), logprobs=True)
    assert ended.stop_logprob == pytest.approx(
        float(their_logprobs(tiny_llama, [9, 2], 1)[0, 2]), abs=1e-4
    )
    assert ailia_py.generate(model, [9], max_tokens=1).logprobs == []


@pytest.mark.parametrize(
    ("build", "exact"),
    [
        (tiny_llama, False),
        (tiny_gemma4, True),
        pytest.param(tiny_gemma4, False, marks=slow),
        pytest.param(tiny_lfm2, False, marks=slow),
        pytest.param(tiny_qwen35, True, marks=slow),
    ],
)
def test_continuations_have_transformers_logprobs_and_share_the_prompt(build, exact, steps):
    model = load(build, exact=True) if exact else load(build)
    prompt, endings = LONG[:90], [[33], [33, 34, 35], LONG[90:99], [36], LONG]
    scores = ailia_py.score(model, prompt, endings, top_logprobs=2)
    assert sum(steps) == 89 + sum(map(len, endings)) and len(steps) <= 4
    for ending, score in zip(endings, scores, strict=True):
        assert score.ids == ending and score.total == pytest.approx(sum(score.logprobs))
        assert_scored(score, their_logprobs(build, prompt + ending, 90), 2)


def test_a_greedy_reply_scores_as_it_was_generated():
    model = load()
    reply = ailia_py.generate(model, MESSAGES, max_tokens=3, logprobs=True)
    score = ailia_py.score(model, MESSAGES, torch.tensor(reply.ids))
    assert score.is_greedy and score.logprobs == pytest.approx(reply.logprobs, abs=1e-4)
    assert not ailia_py.score(model, MESSAGES, [*reply.ids[:2], reply.ids[2] + 1]).is_greedy


def test_a_text_that_ends_inside_a_token_is_scored_from_that_token():
    model, encode = load(), lambda text: tiny_llama().tokenizer.encode(text).ids
    prompt, endings = "It is in ", ["the end", "7"]
    start = len(encode("It is in"))
    assert encode(prompt + "the")[start] != encode(prompt + "7")[start] == encode(prompt)[start]
    for ending, score in zip(endings, ailia_py.score(model, prompt, endings), strict=True):
        whole = encode(prompt + ending)
        assert score.ids == whole[start:]
        assert_scored(score, their_logprobs(tiny_llama, whole, start))
    assert ailia_py.score(model, "It is in", " the end").ids == encode(" the end")
    assert ailia_py.score(model, encode(prompt), "the end").ids == encode("the end")
    assert ailia_py.score(model, MESSAGES, "7<|im_end|>").ids == encode("7<|im_end|>")


def test_sentencepiece_puts_a_space_before_a_continuation_only_after_a_marker():
    tokens = ["<unk>", "<s>", "▁", "a", "b", "▁a", "▁b"]
    values = {"model": "llama", "tokens": tokens, "token_type": [2, 3, 1, 1, 1, 1, 1]}
    tokenizer = Tokenizer({f"tokenizer.ggml.{key}": value for key, value in values.items()})
    assert [5, *tokenizer.encode_after(5, "b a")] == tokenizer.encode("ab a") == [5, 4, 5]
    assert [1, *tokenizer.encode_after(1, "b")] == tokenizer.encode("<s>b") == [1, 6]


def test_continuations_after_media_encode_it_once(media_messages, monkeypatch, steps):
    model = load(tiny_gemma4)
    projector = ailia_py.load_projector(tiny_gemma4().mmproj(), "cpu", "float32", image_tokens=4)
    ids, embeddings, _ = ailia_py.prepare_inputs(model, media_messages, projector)
    kinds, encode = [], type(projector).encode
    monkeypatch.setattr(
        type(projector), "encode", lambda self, x: kinds.append(x.kind) or encode(self, x)
    )
    scores = ailia_py.score(model, media_messages, ["A cat", "No"], projector)
    assert kinds == ["image", "audio"]
    assert sum(steps) == ids.shape[1] - 1 + sum(len(each.ids) for each in scores)
    for score in scores:
        own = torch.tensor([score.ids])
        x = torch.cat([embeddings, model.embed(own)], 1)
        logits = model(torch.cat([ids, own], 1), embeddings=x)
        assert_scored(score, logits[0, ids.shape[1] - 1 : -1].log_softmax(-1))


@slow
def test_continuations_after_an_image_have_transformers_logprobs(media_messages):
    tiny = tiny_qwen_vision(architecture="qwen3vl")
    model = ailia_py.load_model(tiny.gguf(), "cpu", "float32")
    projector = ailia_py.load_projector(tiny.mmproj(), "cpu", "float32")
    media_messages[0]["content"].pop()
    ids = ailia_py.prepare_inputs(model, media_messages, projector).ids[0].tolist()
    picture = media_messages[0]["content"][0]["data"]
    for score in ailia_py.score(model, media_messages, ["A cat", "No"], projector):
        logits = their_logits(tiny, ids + score.ids, [picture]).flatten(0, -2)
        assert_scored(score, logits[len(ids) - 1 : -1].log_softmax(-1))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda m: ailia_py.generate(m, ["a", []]), r"prompt\[1\]: the prompt is empty"),
        (lambda m: ailia_py.generate(m, [["a"]]), r"prompt\[0\]: messages\[0\] must be an object"),
        (lambda m: ailia_py.generate(m, torch.ones(2, 3).long()), "a list of those, without pad"),
        (lambda m: ailia_py.generate(m, ["a", "b"], sampling=[Sampling()]), "a list of 2"),
        (lambda m: ailia_py.generate(m, ["a"], batch_size=0), "batch_size"),
        (lambda m: ailia_py.generate(m, "a", logprobs=5), "top_logprobs=5"),
        (lambda m: ailia_py.generate(m, "a", top_logprobs=-1), "negative"),
        (lambda m: ailia_py.score(m, "a", ["b", ""]), r"continuations\[1\]: .* is empty"),
        (lambda m: ailia_py.score(m, "a", [5, 9999]), "9999 is not in the vocabulary"),
        (lambda m: ailia_py.score(m, "a", MESSAGES), "a text or ids"),
        (lambda m: ailia_py.score(m, " th", "e"), "inside the first token"),
        (lambda m: ailia_py.score(m, ["a", "b"], "c"), "one prompt"),
    ],
)
def test_a_bad_argument_names_its_cause(call, cause):
    with pytest.raises(InvalidInputError, match=cause):
        call(load())


def test_a_continuation_past_the_context_is_refused_before_any_work(steps):
    with pytest.raises(ContextFullError, match=r"continuations\[1\]"):
        ailia_py.score(load(), LONG, [[5], [5] * 4000])
    assert not steps
