"""Models that are shared between GPUs and the CPU, on emulated GPUs with real numbers."""

import contextlib
import io
import warnings
from itertools import combinations_with_replacement, islice

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from ailia_loaders.gguf.file import GGUFFile
from ailia_loaders.media import open_image
from ailia_py import AiliaLLM, Engine, KVCache, Sampling, load_model, load_projector
from ailia_py.chat import Message, Prompt
from ailia_py.cli import execute
from ailia_py.compat.status import Status, status_of
from ailia_py.engine.cache import PagedCache, budget
from ailia_py.errors import InvalidInputError
from ailia_py.models import offload, placement, read_config
from ailia_py.models.devices import in_host_memory
from ailia_py.models.footprint import Footprint
from ailia_py.research import attach_lora, gradient_checkpointing, record
from support.assistant import tiny_assistant
from support.emulated_gpus import CPU, Stream, emulated_gpus
from support.low_rank import add_adapters
from support.tiny import tiny_gemma4, tiny_llama
from support.tiny_experts import tiny_mixture
from support.tiny_families import tiny_decoder, tiny_gemma3, tiny_large_gemma4, tiny_lfm2
from support.tiny_gemma3n import tiny_gemma3n
from support.tiny_gpt_oss import tiny_gpt_oss
from support.tiny_llama_kin import tiny_ministral3, tiny_smollm3
from support.tiny_qwen3vl import tiny_qwen_vision
from support.tiny_qwen35 import tiny_qwen35

SLOW = pytest.mark.slow
FIRST, SECOND = torch.device("cuda", 0), torch.device("cuda", 1)
ROOM, PLENTY = 1 << 20, 1 << 30
SLACK = 1 << 12  # for the few tensors that are not in the file
MODELS = {
    "llama": tiny_llama,
    "gemma4": tiny_gemma4,
    "qwen35": tiny_qwen35,
    "qwen3moe": lambda: tiny_mixture(model_type="qwen3_moe"),
    "qwen35moe": lambda: tiny_mixture(model_type="qwen3_5_moe_text"),
    "gemma4moe": lambda: tiny_large_gemma4(size="26B"),
    "gemma3": tiny_gemma3,
    "gemma3n": tiny_gemma3n,
    "gpt-oss": tiny_gpt_oss,
    "lfm2": tiny_lfm2,
    "mistral3": tiny_ministral3,
    "phi3": lambda: tiny_decoder(model_type="phi3"),
    "smollm3": tiny_smollm3,
}
PROMPT = [(7 * i) % 200 + 20 for i in range(70)]


@pytest.fixture(autouse=True)
def _tiny_working_room(monkeypatch):
    for module in (offload, placement, budget):
        monkeypatch.setattr(module, "WORKING_ROOM", ROOM)


def path_of(name):
    return MODELS[name]().gguf("Q8_0")


def replies(model, assistant=None):
    """Two at once, in chunks, then one that starts from what the first has left in the cache."""
    engine = Engine(model, parallel=2, chunk=48, n_ctx=256)
    if assistant:
        engine.load_assistant(assistant, 2)

    def submit(ids):
        sampling = Sampling(temperature=0)
        return engine.submit(Prompt(ids), sampling, max_tokens=4, stop_ids=(), top_logprobs=0)

    first, second = submit(PROMPT), submit(PROMPT[:9])
    found = [list(engine.stream(each)) for each in (first, second)]
    later = submit([*PROMPT, *found[0], 30])
    found.append(list(engine.stream(later)))
    assert later.cached_tokens >= len(PROMPT)
    return found, [p.chosen for each in (first, second, later) for p in each.logprobs]


def assert_alike(ours, theirs):
    assert ours[0] == theirs[0]
    assert ours[1] == pytest.approx(theirs[1], abs=1e-4)


def all_logits(model):
    """Without a cache; then with one, of a prompt and of one more token."""
    ids, cache = torch.tensor([PROMPT[:12]]), KVCache(model)
    parts = model(ids), model(ids[:, :11], cache.step(11)), model(ids[:, 11:], cache.step(1))
    return torch.cat(parts, 1).cpu()


def devices_of(model):
    return [str(block.attn_norm.weight.device) for block in model.blk]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"gpu_layers": 1}),
        ("gemma4", {"gpu_layers": 3}),  # blk.4 and 5 read the caches of blk.2 and 3
        pytest.param("gemma4", {"gpu_layers": 5, "device": "cuda:1,cuda:0"}, marks=SLOW),
        ("qwen35", {"gpu_layers": 2, "device": "cuda:0,cuda:1"}),
        ("qwen3moe", {"cpu_moe": 1}),
        *(pytest.param(name, {"gpu_layers": 1, "cpu_moe": True}, marks=SLOW) for name in MODELS),
        *(pytest.param(name, {"device": "cuda:1,cuda:0"}, marks=SLOW) for name in MODELS),
    ],
    ids=str,
)
def test_a_split_model_gives_the_replies_of_a_whole_one(monkeypatch, name, options):
    whole = load_model(path := path_of(name), "cpu")
    expected, logits = replies(whole), all_logits(whole)
    with emulated_gpus(monkeypatch, PLENTY, PLENTY) as machine:
        model = load_model(path, **options)
        assert len(model.devices) > 1
        assert sum(each != "cpu" for each in devices_of(model)) == options.get(
            "gpu_layers", len(model.blk)
        )
        assert_alike(replies(model), expected)
        assert machine.captures == 0
        assert torch.equal(all_logits(model), logits)


@pytest.mark.parametrize("device", ["cuda:1", "cuda:0,cuda:1"])
def test_a_step_waits_for_the_stream_of_the_step_before(monkeypatch, device):
    with emulated_gpus(monkeypatch, PLENTY, PLENTY) as machine:
        model = load_model(path_of("llama"), device)
        one, other = (Engine(model, n_ctx=64) for _ in range(2))
        for engine in (one, other):
            engine.submit(Prompt(PROMPT[:3]), stop_ids=())
        first, second = machine.streams[1], Stream()
        one.step()
        first.awaited.clear()
        machine.streams[1] = second
        one.step()
        one.step()
        assert (first.awaited, second.awaited) == ([], [first])
        machine.streams[1] = first
        other.step()
        assert (first.awaited, second.awaited) == ([second], [first])


@SLOW
def test_trained_weights_on_three_devices(monkeypatch, smollm):
    def answer(model):
        engine = Engine(model)
        prompt = engine.prompt([Message("user", ("What is the capital of France?",))])
        reply = engine.submit(prompt, Sampling(temperature=0), max_tokens=8)
        return model.tokenizer.decode(list(engine.stream(reply))), all_logits(model)

    text, logits = answer(load_model(smollm, "cpu"))
    with emulated_gpus(monkeypatch, PLENTY, PLENTY):
        model = load_model(smollm, "cuda:0,cuda:1", gpu_layers=20)
        assert model.devices == {FIRST, SECOND, CPU}
        found = answer(model)
        assert "Paris" in text and found[0] == text and torch.equal(found[1], logits)


@SLOW
@pytest.mark.parametrize("name", ["gemma4", "qwen35moe"])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_adapters_hooks_and_gradients_cross_devices(monkeypatch, name, checkpointed):
    def observed(model, backward):
        torch.manual_seed(0)
        trained = attach_lora(model, rank=2)
        saving = gradient_checkpointing(model) if checkpointed else contextlib.nullcontext()
        with saving, record(model, attention=not checkpointed) as passes:
            loss = model(torch.tensor([PROMPT[:6]])).square().mean()
        backward(loss)
        seen = *passes[0].hidden_states, *passes[0].attentions
        return [each.detach().cpu() for each in (*seen, *(p.grad for p in trained))]

    expected = observed(load_model(path := path_of(name), "cpu"), torch.Tensor.backward)
    with emulated_gpus(monkeypatch, PLENTY) as machine:
        model = load_model(path, gpu_layers=3 if name == "gemma4" else 1, cpu_moe=True)
        found = observed(model, machine.backward)
    assert expected[-1].any()
    torch.testing.assert_close(found, expected)


@SLOW
@pytest.mark.parametrize("name", ["gemma4", "qwen35"])
def test_drafts_follow_the_caches(monkeypatch, name):
    path = path_of(name)
    assistant = tiny_assistant()[1] if name == "gemma4" else path
    expected = replies(load_model(path, "cpu"), assistant)
    with emulated_gpus(monkeypatch, PLENTY):
        assert_alike(replies(load_model(path, gpu_layers=3), assistant), expected)


def test_a_block_may_be_moved_by_hand_and_only_its_edges_are_copied(monkeypatch):
    path = tiny_llama(num_hidden_layers=4).gguf("Q8_0")
    ids, whole = torch.tensor([PROMPT[:5]]), load_model(path, "cpu")
    expected = whole(ids, KVCache(whole).step(5))
    with emulated_gpus(monkeypatch, PLENTY) as machine:
        model = load_model(path)
        model.blk[1:3].cpu()
        step, ids = (cache := KVCache(model)).step(5), ids.to(FIRST)
        machine.copies.clear()
        logits = model(ids, step)
        streams = [copy[:2] for copy in machine.copies if copy[2] >= 5 * 256 * 4]
        assert streams == [(FIRST, CPU), (CPU, FIRST)]
        assert [each.keys.device for each in cache.layers.values()] == [FIRST, CPU, CPU, FIRST]
        assert torch.equal(logits.cpu(), expected)


def test_the_emulation_catches_a_tensor_on_the_wrong_device(monkeypatch):
    path = path_of("llama")
    with emulated_gpus(monkeypatch, PLENTY):
        model = load_model(path)
        model.blk[1].ffn_down.cpu()
        with pytest.raises(AssertionError, match="mixes"):
            model(torch.tensor([PROMPT[:3]]))


def sizes_of(path):
    file = GGUFFile(path)
    return Footprint.of(file, read_config(file), "packed")


def whole_size(sizes, n_ctx=4096):
    parts = *sizes.blocks, *sizes.experts, *sizes.caches(n_ctx), sizes.table, sizes.rest
    return sum(parts) + ROOM + SLACK


def load_noting(*arguments, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return load_model(*arguments, **options), "".join(str(each.message) for each in caught)


@pytest.mark.parametrize("device", [None, "cuda"])
def test_the_table_leaves_first_and_steps_are_still_captured(monkeypatch, device):
    sizes = sizes_of(path := path_of("gemma4"))
    expected = replies(load_model(path, "cpu")) if device is None else None
    size = whole_size(sizes) - sizes.table // 2 - (sum(sizes.caches(4096)) if device else 0)
    with emulated_gpus(monkeypatch, size, PLENTY) as machine:
        model, warning = load_noting(path, device)
        assert model.devices == {FIRST} and not warning and SECOND not in machine.asked
        assert machine.used[FIRST] < sum(sizes.blocks) + sizes.rest + sizes.table // 2
        if expected:
            assert_alike(replies(model), expected)
            assert machine.captures


def test_less_memory_moves_experts_then_blocks_then_all(monkeypatch):
    sizes = sizes_of(path := path_of("qwen3moe"))
    whole, experts = whole_size(sizes, 64), sizes.experts[0]
    outcomes = [
        (whole, "cuda:0 cuda:0 cuda:0 cuda:0", ""),
        (whole - experts // 2, "cuda:0 cpu cuda:0 cuda:0", "2 on cuda:0, with the experts of 1 on"),
        (whole - experts, "cuda:0 cpu cuda:0 cpu", "2 on cuda:0, with the experts of 2 on the CPU"),
        (whole - 2 * experts, "cuda:0 cpu cpu cpu", "split: 1 on cuda:0, 1 on cpu, with the"),
        (ROOM, "cpu cpu cpu cpu", "does not fit the free memory of the GPU (cuda:0), so it runs"),
    ]
    for size, places, said in outcomes:
        with emulated_gpus(monkeypatch, size):
            model, warning = load_noting(path, n_ctx=64)
            parts = [(block.attn_norm.weight, block.experts.gate_data) for block in model.blk]
            assert " ".join(str(x.device) for pair in parts for x in pair) == places
            assert said in warning and bool(said) == bool(warning)


def test_more_cards_are_used_only_as_needed_and_filled_alike(monkeypatch):
    sizes = sizes_of(path := tiny_llama(num_hidden_layers=4).gguf("Q8_0"))
    whole = whole_size(sizes)
    short = whole - 2 * SLACK
    for cards, places in {
        (whole, PLENTY): [0, 0, 0, 0],
        (whole // 2, whole): [1, 1, 1, 1],
        (short, short): [0, 0, 1, 1],
        (0, short, whole // 2): [1, 1, 1, 2],
    }.items():
        with emulated_gpus(monkeypatch, *cards):
            model, warning = load_noting(path)
            assert devices_of(model) == [f"cuda:{index}" for index in places]
            assert bool(warning) == (len(set(places)) > 1)


@given(
    st.lists(st.integers(1, 100), min_size=1, max_size=12),
    st.lists(st.integers(-50, 400), min_size=1, max_size=4),
)
def test_blocks_are_spread_in_order_whenever_they_can_fit(costs, rooms):
    def fits(order):
        loads = [sum(c for c, gpu in zip(costs, order, strict=True) if gpu == g) for g in cards]
        return all(load <= max(room, 0) for load, room in zip(loads, rooms, strict=True))

    cards = range(len(rooms))
    possible = list(filter(fits, combinations_with_replacement(cards, len(costs))))
    assert offload._spread(costs, dict(enumerate(rooms))) in (possible or [()])


def test_the_ailia_api_splits_a_model_unless_a_backend_was_set(monkeypatch):
    def answer(llm):
        llm.open(str(path), 4096)
        return "".join(islice(llm.generate([{"role": "user", "content": "Hi"}], top_k=1), 3))

    sizes = sizes_of(path := path_of("llama"))
    expected = answer(AiliaLLM())
    monkeypatch.setattr(torch.cuda, "get_device_name", str)
    size, said = whole_size(sizes) - 2 * SLACK, "1 on cuda:0, 1 on cpu"
    with emulated_gpus(monkeypatch, size), pytest.warns(RuntimeWarning, match=said):
        assert answer(AiliaLLM()) == expected != ""
    with emulated_gpus(monkeypatch, ROOM), pytest.raises(RuntimeError, match="does not fit"):
        (llm := AiliaLLM()).set_backend(1)
        answer(llm)


def test_a_split_leaves_room_for_the_context_and_the_cache_keeps_to_it(monkeypatch):
    path = tiny_llama(num_hidden_layers=4).gguf("Q8_0")
    with emulated_gpus(monkeypatch, size := whole_size(sizes_of(path)) * 3 // 4) as machine:
        assert devices_of(load_noting(path, n_ctx=64)[0]).count("cuda:0") == 4
        model, _ = load_noting(path)
        assert devices_of(model) == ["cuda:0", "cuda:0", "cpu", "cpu"]
        cache = PagedCache(model, slots=8, memory=PLENTY)
        assert cache.needed(4096) <= cache.budget
        for slot in range(8):
            cache.open(slot, cache.prefixes.find([], int), 4096)
            reached = cache.extend(slot, 4096)
        assert reached == 0 and size - 1.1 * ROOM < machine.used[FIRST] < size - 0.9 * ROOM


def test_an_estimate_that_proves_wrong_is_lowered(monkeypatch):
    whole = whole_size(sizes_of(path := path_of("llama")))
    with emulated_gpus(monkeypatch, whole * 0.9) as machine:
        monkeypatch.setattr(offload, "free_gpu_memory", lambda device: whole)
        model, warning = load_noting(path)
        assert devices_of(model) == ["cuda:0", "cpu"] and "1 on cuda:0, 1 on cpu" in warning
        del model
        assert machine.used[FIRST] == 0


@pytest.mark.parametrize("options", [{"device": "cuda"}, {"gpu_layers": 99}])
def test_what_was_asked_for_and_does_not_fit_is_an_error_that_holds_no_memory(monkeypatch, options):
    with emulated_gpus(monkeypatch, sizes_of(path := path_of("llama")).rest + 9999) as machine:
        with pytest.raises(torch.OutOfMemoryError, match="--gpu-layers auto") as caught:
            load_model(path, **options)
        assert status_of(caught.value) == Status.MEMORY_INSUFFICIENT
        assert machine.used[FIRST] == 0


@SLOW
@pytest.mark.parametrize("name", ["gemma4", "qwen3vl"])
def test_a_picture_reaches_a_split_model_from_an_encoder_that_did_not_fit(monkeypatch, name):
    tiny = tiny_gemma4() if name == "gemma4" else tiny_qwen_vision(architecture=name)
    path, mmproj = tiny.gguf("Q8_0"), tiny.mmproj()
    picture = io.BytesIO()
    Image.effect_mandelbrot((64, 48), (-2, -1, 1, 1), 20).save(picture, "PNG")
    messages = [Message("user", (open_image(picture.getvalue()), "What?"))]

    def answer(model, projector):
        engine = Engine(model, projector)
        prompt, sampling = engine.prompt(messages), Sampling(temperature=0)
        reply = engine.submit(prompt, sampling, max_tokens=2, stop_ids=(), top_logprobs=0)
        return list(engine.stream(reply)), [each.chosen for each in reply.logprobs]

    expected = answer(load_model(path, "cpu"), load_projector(mmproj, "cpu", image_tokens=6))
    with emulated_gpus(monkeypatch, PLENTY) as machine:
        model = load_model(path, "cuda", gpu_layers=1)
        projector = load_projector(mmproj, "cuda", image_tokens=6, or_cpu=True)
        monkeypatch.setattr(placement, "WORKING_ROOM", 2 * PLENTY)
        with pytest.warns(RuntimeWarning, match="vision encoder .* runs on the CPU"):
            assert_alike(answer(model, projector), expected)
        used = machine.used[FIRST]
        with pytest.raises(torch.OutOfMemoryError, match="vision encoder"):
            load_projector(mmproj, "cuda").load_towers()
        assert machine.used[FIRST] <= used


@pytest.mark.parametrize(
    ("flags", "places"),
    [
        ("-ngl 1", "cuda:0 cuda:0 cpu cpu"),
        ("--n-gpu-layers=0", "cpu cpu cpu cpu"),
        ("--gpu-layers -1 --n-cpu-moe 1", "cuda:0 cpu cuda:0 cuda:0"),
        ("-ngl 999 --cpu-moe --device cuda:1,cuda:0", "cuda:1 cpu cuda:0 cpu"),
        ("-ngl all --device cpu", "cpu cpu cpu cpu"),
    ],
)
def test_llama_cpps_flags(monkeypatch, flags, places):
    found, path = [], path_of("qwen3moe")

    def note(model, **_):
        pairs = [(block.attn_norm.weight, block.experts.gate_data) for block in model.blk]
        found.extend(str(x.device) for pair in pairs for x in pair)
        raise InvalidInputError("enough")

    monkeypatch.setattr("ailia_py.engine.Engine", note)
    with emulated_gpus(monkeypatch, PLENTY, PLENTY):
        execute(["run", "-m", str(path), *flags.split(), "hi"])
    assert " ".join(found) == places


@pytest.mark.parametrize("options", [{"cpu_moe": -1}, {"cpu_moe": "all"}, {"n_ctx": -1}])
def test_other_bad_values(options):
    with pytest.raises(InvalidInputError, match=f"^{next(iter(options))} must"):
        load_model(path_of("llama"), **options)


@pytest.mark.parametrize("value", ["half", -2, 1.5, True, "", "9" * 5000])
def test_what_is_no_count_of_layers(value):
    with pytest.raises(InvalidInputError, match="a count, auto or all"):
        load_model("nowhere.gguf", gpu_layers=value)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", ["llama", "gemma4", "qwen35moe"])
def test_a_split_on_real_cards(name):
    cards = ",".join(f"cuda:{index}" for index in range(torch.cuda.device_count()))
    expected = all_logits(load_model(path := path_of(name), "cpu", "float32"))
    depth = len(sizes_of(path).blocks)
    model = load_model(path, cards, "float32", gpu_layers=depth - 1, cpu_moe=1)
    assert (all_logits(model) - expected).norm() < 1e-3 * expected.norm()
    assert len(replies(load_model(path, cards, gpu_layers=depth - 1, cpu_moe=1))[1]) == 12


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_real_card_reads_the_table_in_host_memory():
    model = load_model(path_of("gemma4"), FIRST)
    expected, table = replies(model), model.per_layer_token_embd.weight
    data, before = table.cpu(), torch.cuda.memory_allocated(FIRST)
    hosted = in_host_memory(data, FIRST)
    assert hosted.device == FIRST and torch.cuda.memory_allocated(FIRST) <= before
    table.data = hosted
    assert replies(model) == expected


@SLOW
def test_a_split_model_applies_each_replys_adapter(monkeypatch):
    def chosen(model):
        engine, options = Engine(model, parallel=3, n_ctx=256), {"max_tokens": 3, "top_logprobs": 0}
        prompt = Prompt(PROMPT), Sampling(temperature=0)
        found = [engine.submit(*prompt, adapter=name, **options) for name in add_adapters(engine)]
        tokens = [list(engine.stream(each)) for each in found]
        return tokens, [p.chosen for each in found for p in each.logprobs]

    expected = chosen(load_model(path := path_of("gemma4"), "cpu"))
    with emulated_gpus(monkeypatch, PLENTY, PLENTY):
        assert_alike(chosen(load_model(path, "cuda:1,cuda:0", gpu_layers=3)), expected)
