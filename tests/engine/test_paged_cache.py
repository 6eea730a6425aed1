"""Reuse is an optimization: whatever is shared, evicted or preempted, replies equal cold ones."""

import copy
import gc
import random
import sys
import weakref
from types import SimpleNamespace

import pytest
import torch

from ailia_kernels import PAGE_TOKENS, operands, ops, reference
from ailia_py import Engine, Sampling, load_model
from ailia_py.chat import Prompt
from ailia_py.engine import scheduler
from ailia_py.engine.cache import PagedCache, budget, paged, pages, prefixes
from ailia_py.engine.cache.pages import PageGroup
from ailia_py.engine.cache.prefixes import PrefixTree
from ailia_py.errors import ContextFullError, InvalidInputError
from ailia_py.models.state import KeysAndValues
from support.tiny import tiny_gemma4, tiny_llama
from support.tiny_families import tiny_lfm2

NARROW = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
FOUR_LAYERS = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
KINDS = {
    "attention": lambda: tiny_llama(**NARROW),
    "sliding": lambda: tiny_gemma4(
        vision=False,
        audio=False,
        sliding_window=11,
        hidden_size_per_layer_input=0,
        **FOUR_LAYERS,
        **NARROW,
    ),
    "lfm2": lambda: tiny_lfm2(**NARROW),
}
SMALL_PAGE = 8
GREEDY = Sampling(temperature=0)


@pytest.fixture(scope="module", params=KINDS)
def model(request):
    return load_model(KINDS[request.param]().gguf(), "cpu", "float32")


@pytest.fixture(scope="module")
def llama():
    return load_model(tiny_llama(max_position_embeddings=8192, **NARROW).gguf(), "cpu", "float32")


@pytest.fixture(autouse=True)
def poisoned_pages(monkeypatch):
    def allocate(group, original=PageGroup.allocate):
        page = original(group)
        page.data.fill_(torch.nan)
        return page

    monkeypatch.setattr(PageGroup, "allocate", allocate)


def random_ids(count, seed=0):
    return torch.randint(120, 450, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def submit(engine, ids, count=4):
    return engine.submit(Prompt(list(ids)), GREEDY, max_tokens=count, stop_ids=(), top_logprobs=5)


def drain(engine):
    for _ in range(5000):
        engine.step()
        if not engine.running and not engine.waiting:
            return
    raise AssertionError("the engine makes no progress")


def reply(engine, ids, count=4):
    generation = submit(engine, ids, count)
    drain(engine)
    return generation


def room_for(model, prompts, tokens, slots=2):
    """A budget for so many sequences of this length, each with all its pages."""
    cache = PagedCache(model, slots=slots)
    block = sum(group.page_bytes for group in cache.groups)
    return cache.used + prompts * -(-tokens // PAGE_TOKENS) * block


@torch.no_grad()
def assert_is_cold(model, generation):
    assert generation.error is None
    ids = generation.prompt.ids
    cold = model(torch.tensor([ids + generation.tokens]))[0, len(ids) - 1 : -1].log_softmax(-1)
    for row, found in zip(cold, generation.logprobs, strict=True):
        tokens, values = zip(*found.top, strict=True)
        torch.testing.assert_close(torch.tensor(values), row[list(tokens)], atol=1e-3, rtol=0)
        assert found.chosen == pytest.approx(float(row.max()), abs=1e-3)


def assert_accounts_for_its_memory(cache):
    blocks = [cache.prefixes.root]
    for block in blocks:
        blocks += block.children
    pages = [(group, page) for block in blocks for group, page in block.pages.items()]
    states = [state for block in blocks for state in block.checkpoints.values()]
    assert cache.prefixes.used == sum(x.nbytes for x in [*states, *(p.data for _, p in pages)])
    assert cache.prefixes.pinned == sum(page.data.nbytes for _, page in pages if page.readers)
    assert cache.used <= cache.budget
    cache.reserve(0)
    for group, table in zip(cache.groups, cache._block_tables[cache.device], strict=True):
        own = [page for owner, page in pages if owner is group]
        assert group.allocated.keys() == {0, *(page.distance for page in own)}
        mapped = sorted(table[table != 0].tolist())
        assert mapped == sorted(page.distance for page in own for _ in range(page.readers))


def random_traffic(engine, chance, actions):
    """Submits, shares, edits, cancels and evicts, and checks the books after each."""
    replies = [submit(engine, random_ids(20))]
    for _ in range(actions):
        earlier, count = chance.choice(replies[-5:]), chance.choice([1, 3, 8, 30])
        action = chance.choices(["new", "continue", "edit", "cancel", "clear"], [3, 4, 4, 2, 1])[0]
        more = random_ids(chance.randint(0, 8), chance.randrange(99))
        if action == "new":  # of few seeds, so that some begin alike
            replies.append(
                submit(engine, random_ids(chance.randint(1, 34), chance.randrange(4)), count)
            )
        elif action in ("continue", "edit"):
            kept = chance.randint(1, len(earlier.sequence)) if action == "edit" else None
            replies.append(submit(engine, (earlier.sequence[:kept] + more)[:34], count))
        elif action == "cancel":
            engine.cancel(earlier)
        else:
            engine.clear_cache()
        for _ in range(chance.randint(0, 8)):
            engine.step()
            assert_accounts_for_its_memory(engine._scheduler.cache)
    drain(engine)
    return replies


@pytest.mark.parametrize("seeds", [2, pytest.param(100, marks=pytest.mark.slow)])
def test_any_traffic_gives_cold_logits_and_leaks_no_page(model, seeds, monkeypatch):
    # Small pages, so that short sequences cross many. Only the reference attends to those.
    for module in (operands, reference, pages, paged, prefixes, sys.modules[__name__]):
        monkeypatch.setattr(module, "PAGE_TOKENS", 8)
    monkeypatch.setattr(ops, "_implementation", lambda name, _: getattr(reference, name))
    reused = preemptions = 0
    for seed in range(seeds):
        monkeypatch.setattr(scheduler, "_QUEUING_DEVICES", {"cpu"} if seed % 2 else set())
        chance = random.Random(seed)
        engine = Engine(
            model,
            parallel=chance.randint(3, 5),
            chunk=chance.choice([6, 512]),
            cache_memory=room_for(model, 1, 8 * chance.randint(8, 8 + 2 * (seed % 10)), slots=5),
        )
        for generation in random_traffic(engine, chance, actions=30):
            assert generation.finish in ("length", "cancelled")
            assert_is_cold(model, generation)
            reused += generation.cached_tokens
        preemptions += engine._scheduler.preemptions
        engine.clear_cache()
        tree = engine._scheduler.cache.prefixes
        assert (tree.used, tree.pinned, tree.root.children) == (0, 0, [])
    assert reused > 100 and preemptions


def test_sixteen_prompts_share_the_room_of_three(model):
    engine = Engine(model, parallel=16, cache_memory=room_for(model, 3, 250, slots=16))
    replies = [submit(engine, random_ids(250, seed), 12) for seed in range(16)]
    drain(engine)
    for generation in replies:
        assert generation.finish == "length"
        assert_is_cold(model, generation)


def test_replies_that_outgrow_the_budget_together_take_turns(model):
    engine = Engine(model, parallel=2, cache_memory=room_for(model, 1, 3 * PAGE_TOKENS))
    replies = [submit(engine, random_ids(60, seed), 75) for seed in range(2)]
    drain(engine)
    assert engine._scheduler.preemptions
    for generation in replies:
        assert (len(generation.tokens), generation.cached_tokens) == (75, 0)
        assert_is_cold(model, generation)


def test_a_conversation_outlasts_short_requests(model):
    engine = Engine(model, parallel=4, cache_memory=room_for(model, 2, 400))
    first = reply(engine, random_ids(400))
    for seed in range(1, 21):
        reply(engine, random_ids(30, seed))
    # Templates often rewrite the last reply, so the next turn parts just before it.
    for ids in (first.sequence, first.prompt.ids[:-1]):
        later = reply(engine, ids + random_ids(10, 99))
        assert later.cached_tokens >= 399
        assert_is_cold(model, later)


@pytest.mark.parametrize("ending", [lambda run: [], lambda run: [run + 1]], ids=["equal", "not"])
def test_a_conversation_outlasts_one_that_is_answered_again_and_again(llama, ending):
    engine = Engine(llama, cache_memory=room_for(llama, 1, 10 * PAGE_TOKENS))
    first = reply(engine, random_ids(150))
    for run in range(12):
        reply(engine, random_ids(200, 1) + ending(run), 1)
    engine.step()  # closes the last slot
    assert ending(0) or engine.cache_used == room_for(llama, 1, (3 + 4) * PAGE_TOKENS)
    assert reply(engine, first.sequence).cached_tokens == 153


def test_requests_that_arrive_together_share_their_prefix(llama):
    engine, system = Engine(llama, parallel=4, chunk=64), random_ids(256)
    replies = [submit(engine, system + random_ids(5, seed)) for seed in range(1, 5)]
    drain(engine)
    assert [each.cached_tokens for each in replies] == [0, 256, 256, 256]
    assert engine.cache_used == room_for(llama, 1, (4 + 4) * PAGE_TOKENS)


def test_conversations_that_began_together_each_find_their_own_pages(llama):
    engine, system = Engine(llama, parallel=2), random_ids(70)
    firsts = [submit(engine, system + random_ids(70, seed)) for seed in (1, 2)]
    drain(engine)
    assert [reply(engine, first.sequence).cached_tokens for first in firsts] == [143, 143]


def test_a_prefix_that_lost_its_window_is_computed_again():
    model, ids = load_model(KINDS["sliding"]().gguf(), "cpu", "float32"), random_ids(600)
    engine = Engine(model, cache_memory=PagedCache(model).needed(600))
    reply(engine, ids)
    edited = reply(engine, ids[:200] + random_ids(5, 1))
    assert edited.cached_tokens == 0
    assert_is_cold(model, edited)


def test_recurrent_state_is_saved_where_sequences_have_parted():
    model, system = load_model(KINDS["lfm2"]().gguf(), "cpu", "float32"), random_ids(100)
    engine = Engine(model)
    replies = [reply(engine, system + random_ids(40, seed)) for seed in (1, 2, 3)]
    assert [each.cached_tokens for each in replies] == [0, 0, 100]
    assert_is_cold(model, replies[2])


def test_a_running_engine_follows_edits_of_the_blocks():
    model, ids = load_model(KINDS["attention"]().gguf(), "cpu", "float32"), random_ids(70)
    engine = Engine(model)
    reply(engine, ids)
    model.blk[1] = copy.deepcopy(model.blk[0])
    assert_is_cold(model, reply(engine, ids))
    model.blk.insert(1, model.blk[0])
    assert_is_cold(model, reply(engine, ids))


def test_what_can_never_fit_fails_alone(llama):
    engine = Engine(llama, parallel=2, cache_memory=room_for(llama, 1, 128))
    endless, short = submit(engine, random_ids(50), None), submit(engine, random_ids(20, 1), 60)
    with pytest.raises(ContextFullError, match=r"129 tokens.*cache_memory"):
        submit(engine, random_ids(129))
    drain(engine)
    assert (endless.finish, len(endless.sequence), short.finish) == ("context", 129, "length")


def test_a_size_without_its_unit_is_refused_at_once(llama):
    with pytest.raises(InvalidInputError, match=r"is 4 bytes.*such as 4GB"):
        Engine(llama, cache_memory="4")


def test_a_device_that_runs_out_early_only_delays_replies(llama, monkeypatch):
    def allocate(group, original=PageGroup.allocate):
        if len(group.allocated) > 3:
            raise torch.OutOfMemoryError
        return original(group)

    monkeypatch.setattr(PageGroup, "allocate", allocate)
    engine = Engine(llama, parallel=3)
    *replies, large = [submit(engine, random_ids(n, n)) for n in (100, 110, 300)]
    drain(engine)
    assert isinstance(large.error, ContextFullError)
    for generation in replies:
        assert generation.finish == "length"
        assert_is_cold(llama, generation)


def test_an_interruption_inside_the_cache_is_survived(llama, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    engine = Engine(llama)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(PrefixTree, "pin", interrupt)
        reply(engine, random_ids(70))
    assert_is_cold(llama, reply(engine, random_ids(70)))
    assert_accounts_for_its_memory(engine._scheduler.cache)


def test_memory_follows_the_tokens_and_goes_with_the_engine(llama):
    engine = Engine(llama, parallel=32)
    reply(engine, random_ids(4100), 1)
    cache = engine._scheduler.cache
    assert cache.used <= 1.25 * 4100 * 4 * llama.config.cached_values_per_token
    page = weakref.ref(list(cache.groups[0].allocated.values())[-1])
    gc.disable()
    try:
        del engine, cache
        assert page() is None
    finally:
        gc.enable()


def test_32000_tokens_of_gemma_3_12b_fit_4_gb():
    states = {i: KeysAndValues(8, 256, 1024 if (i + 1) % 6 else 0) for i in range(48)}
    model = SimpleNamespace(
        layer_states=lambda: states,
        layout=tuple,
        config=SimpleNamespace(context_length=131_072, rope_sections=()),
        device=torch.device("meta"),
        devices={torch.device("meta")},
        watcher=SimpleNamespace(block_devices=tuple),
        dtype=torch.float32,
        weight_mode="packed",
        exact=False,
    )
    cache = PagedCache(model, slots=32, memory=4 * 10**9)
    assert cache.needed(32_000) < 2.5e9
    assert cache.open(0, cache.prefixes.find([], int), 32_000)
    for stop in range(500, 32_001, 500):
        assert cache.extend(0, stop) == stop
        cache.lengths[0] = stop
        assert cache.used <= 4e9


@pytest.mark.parametrize(
    ("text", "size"),
    [("4GB", 4e9), ("4g", 4e9), (" 512 MiB", 2**29), ("1.5Gi", 1.5 * 2**30), (4e9, 4e9), ("7", 7)],
)
def test_sizes(text, size):
    assert budget.parse_size(text) == size


@pytest.mark.parametrize("text", ["", "4,5GB", "-1GB", 0, "4 gigs", True, "50%", "nan"])
def test_what_is_no_size(text):
    with pytest.raises(InvalidInputError, match="such as 4GB"):
        budget.parse_size(text)


@pytest.mark.parametrize(("limit", "wanted"), [("max", 31.5), (str(3 << 30), 0.75)])
def test_the_default_follows_a_container(limit, wanted, tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text(limit + "\n")
    (tmp_path / "memory.stat").write_text(f"anon {1 << 30}\nfile {2 << 30}\n")
    monkeypatch.setattr(budget, "_CGROUPS", [(tmp_path / "memory.max", "anon")])
    monkeypatch.setattr(
        budget.psutil, "virtual_memory", lambda: SimpleNamespace(available=127 << 29)
    )
    assert budget.budget_on(torch.device("cpu"), None, 1 << 29, 64) == wanted * 2**30
