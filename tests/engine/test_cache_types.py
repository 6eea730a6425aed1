"""An engine with an 8-bit cache does all that others do, in half the memory."""

import json

import cache_types
import pytest
import torch

from ailia_kernels.q8_rows import pack, unpack
from ailia_py import AiliaLLM, Engine, KVCache, Sampling, attach_lora, load_model
from ailia_py.chat import Prompt
from ailia_py.cli import execute
from ailia_py.compat.status import AiliaLLMError
from ailia_py.engine.cache import PagedCache
from ailia_py.engine.cache.pages import PageGroup
from ailia_py.errors import InvalidInputError, UnsupportedError
from ailia_py.models.step import ForwardContext
from support.assistant import tiny_assistant
from support.blocks import error
from support.emulated_gpus import emulated_gpus
from support.guessing import make_drafts_free, some_are_rejected, steered_replies
from support.tiny import tiny_gemma4, tiny_llama
from support.tiny_families import tiny_gemma2, tiny_lfm2
from support.tiny_gpt_oss import tiny_gpt_oss
from support.tiny_qwen35 import tiny_qwen35

IDS = [(7 * i) % 200 + 120 for i in range(100)]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def llama():
    return load_model(tiny_llama().gguf(), "cpu", "float32")


@pytest.fixture(autouse=True)
def poisoned_pages(monkeypatch):
    def allocate(group, original=PageGroup.allocate):
        page = original(group)
        page.data.view(torch.uint8).fill_(255)
        return page

    monkeypatch.setattr(PageGroup, "allocate", allocate)


def finished(engine, prompts, count):
    options = {"max_tokens": count, "stop_ids": (), "top_logprobs": 20}
    replies = [engine.submit(Prompt(ids), Sampling(temperature=0), **options) for ids in prompts]
    while engine.running or engine.waiting:
        engine.step()
    return replies


@torch.no_grad()
def distance(model, reply):
    """Of its log-probabilities from those of a pass with no cache: the root mean square."""
    ids = reply.prompt.ids
    cold = model(torch.tensor([ids + reply.tokens]))[0, len(ids) - 1 : -1].log_softmax(-1)
    pairs = zip(cold, reply.logprobs, strict=True)
    errors = torch.stack([row[token] - value for row, found in pairs for token, value in found.top])
    return float(errors.square().mean().sqrt())


@pytest.mark.parametrize(
    "tiny", [tiny_llama, *map(slow, [tiny_gemma4, tiny_gemma2, tiny_gpt_oss, tiny_lfm2])]
)
def test_reused_and_preempted_replies_follow_a_cold_pass_that_rounds(tiny, monkeypatch):
    model = load_model(tiny().gguf(), "cpu", "float32")
    cache = PagedCache(model, slots=2, cache_type="q8")
    room = cache.used + 3 * sum(group.page_bytes for group in cache.groups)
    engine = Engine(model, parallel=2, chunk=48, cache_memory=room, cache_type="q8", lookup=False)
    replies = finished(engine, [IDS[:58], IDS[1:60]], 10)
    replies += finished(engine, [replies[1].sequence + IDS[:3]], 3)
    assert engine.cache_used <= room
    if tiny is not tiny_lfm2:  # whose states leave room for one reply, and for no checkpoint
        assert engine._scheduler.preemptions and replies[2].cached_tokens > 64

    def keep(context, layer, *heads, original=ForwardContext.keep):
        original(context, layer, *(unpack(pack(x)) for x in heads))

    unrounded = [distance(model, reply) for reply in replies]
    monkeypatch.setattr(ForwardContext, "keep", keep)
    # Not equal: a few codes round the other way, and seeded weights amplify that.
    for reply, far in zip(replies, unrounded, strict=True):
        assert distance(model, reply) < min(0.05, far / 3)


def test_a_budget_holds_nearly_twice_the_tokens():
    model = load_model(tiny_llama().gguf(), "cpu")
    plain, q8 = (Engine(model, cache_memory="1MB", cache_type=name) for name in ("auto", "q8"))
    page_bytes = [2 * 2 * 2 * 64 * row for row in (2 * 32, 32 + 4)]  # layers, heads, K and V
    for engine, size in zip((plain, q8), page_bytes, strict=True):
        assert engine.longest_prompt == (10**6 // size - 1) * 64
    finished(q8, [IDS], 1)
    [group] = q8._scheduler.cache.groups
    assert q8.cache_used == sum(page.nbytes for page in group.allocated.values()) == 3 * size


@pytest.mark.parametrize("drafter", ["model", slow("gemma4"), slow("qwen35")])
def test_drafts_change_no_token(monkeypatch, drafter):
    make_drafts_free(monkeypatch)
    tiny = {"model": tiny_llama, "gemma4": tiny_gemma4, "qwen35": tiny_qwen35}[drafter]()
    model = load_model(tiny.gguf(), "cpu", "float32")
    plain, drafting = (Engine(model, cache_type="q8", lookup=False) for _ in range(2))
    if drafter == "model":
        drafting.load_draft_model(tiny_llama(seed=1).gguf())
    else:
        drafting.load_assistant(tiny_assistant()[1] if drafter == "gemma4" else model.path)
    wanted, found = (steered_replies(engine, [60, 9], 12) for engine in (plain, drafting))
    assert found[0].tokens == wanted[0].tokens and some_are_rejected(found)  # the greedy one
    if drafter == "model":
        assert found[1].tokens == wanted[1].tokens
        assert drafting._guesser.draft_model._cache.dtype == torch.uint8


@torch.no_grad()
def test_a_hook_sees_the_weights_over_the_rounded_keys(llama):
    def weights_and_logits(cache_type, hooked=True):
        cache, seen = KVCache(llama, 128, cache_type=cache_type), []
        llama(torch.tensor([IDS[:70]]), cache.step(70))
        point = llama.blk[1].attn_weights
        hook = point.register_forward_hook(lambda _, __, x: seen.append(x)) if hooked else None
        logits = llama(torch.tensor([IDS[70:73]]), cache.step(3))
        if hook:
            hook.remove()
        return seen, logits

    [plain], _ = weights_and_logits("auto")
    [rounded], logits = weights_and_logits("q8")
    assert 1e-4 < error(rounded, plain) < 0.05
    assert error(logits, weights_and_logits("q8", hooked=False)[1]) < 3e-3


@pytest.mark.slow
def test_bfloat16_weights(llama):
    engine = Engine(load_model(llama.path, "cpu", "bfloat16"), cache_type="q8")
    assert distance(llama, finished(engine, [IDS], 6)[0]) < 0.1


def test_what_cannot_work_is_refused(llama):
    with pytest.raises(InvalidInputError, match="auto or q8, not 'q4'"):
        Engine(llama, cache_type="q4")
    with pytest.raises(InvalidInputError, match="exact model"):
        Engine(load_model(llama.path, "cpu", exact=True), cache_type="q8")
    attach_lora(trained := load_model(llama.path, "cpu", "float32"))
    with pytest.raises(ValueError, match="no gradient passes"):
        trained(torch.tensor([IDS[:2]]), KVCache(trained, 8, cache_type="q8").step(2))


@pytest.mark.slow
@pytest.mark.parametrize("layers", ["all", 1])
def test_a_gpu_is_refused(llama, layers, monkeypatch):
    with (
        emulated_gpus(monkeypatch, 1 << 32),
        pytest.raises(UnsupportedError, match="only for the CPU"),
    ):
        Engine(load_model(llama.path, "cuda", gpu_layers=layers), cache_type="q8")


def test_ailia_llm_takes_an_argument_or_the_variable(llama, monkeypatch):
    with AiliaLLM() as llm:
        llm.set_backend(0)
        cases = [("", "q8", "q8"), ("q8", None, "q8"), ("q8 ", None, "q8"), ("q8", "auto", "auto")]
        for variable, given, used in cases:
            monkeypatch.setenv("AILIA_PY_CACHE_TYPE", variable)
            llm.open(llama.path, 64, cache_type=given)
            assert llm.engine.cache_type == used
        monkeypatch.setenv("AILIA_PY_CACHE_TYPE", "q9")
        with pytest.raises(AiliaLLMError, match="auto or q8"):
            llm.open(llama.path, 64)


@pytest.mark.slow
def test_evaluate_and_the_benchmark_compare_the_types(llama, tmp_path, capsys):
    (text := tmp_path / "text").write_text("Some words, and then some more. " * 20)
    path, divergences = str(llama.path), []
    for name in ("auto", "q8"):
        flags = ["--device", "cpu", "--weights", "float32", "-c", "32", "--cache-type", name]
        command = ["eval", "-m", path, "--against", path, "--text", str(text), "--json", "-"]
        assert execute([*command, *flags]) == 0
        divergences.append(json.loads(capsys.readouterr().out)["against"]["kl_divergence"])
    assert divergences[0] == 0 < divergences[1] < 0.01
    cache_types.main(["quality", path, str(text), "--decoded", "4"])
    cache_types.main(["speed", path, "--depth", "512", "--rounds", "1"])
    output = capsys.readouterr().out
    assert "decoded     4 tokens" in output and "prefill at depth   512" in output
