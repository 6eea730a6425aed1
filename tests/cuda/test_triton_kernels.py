"""Each kernel against the reference: on a GPU, or as test_triton_interpreter.py runs this file."""

import os
import re

import pytest
import torch
from gguf import GGMLQuantizationType as Type
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("triton")

import seeded_models

from ailia_kernels import (
    FORMATS,
    LayerCache,
    Norm,
    Rotation,
    Scoring,
    SlotMapping,
    ops,
    reference,
    targets,
)
from ailia_kernels.cuda import arrivals, attention, half_products, launch, products, recurrence
from ailia_kernels.selfcheck import EXACT, HALF, Operands, compare, last_places, moved
from ailia_py import load_model
from ailia_py.chat import Prompt
from ailia_py.engine import Engine, Sampling
from support.interpreter import interpret, use_backend
from support.low_rank import ragged_case
from support.recurrence import conv_error, delta_error

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu" if INTERPRETED else "cuda")
BFLOAT16 = 8e-3
TYPES = [*FORMATS, *reference.FLOAT_TYPES]

pytestmark = [
    pytest.mark.skipif(not INTERPRETED and not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # numpy, on lanes that are masked out
]


@pytest.fixture(autouse=True)
def poisoned_outputs(monkeypatch):
    def new_empty(self, *size, original=torch.Tensor.new_empty, **options):
        tensor = original(self, *size, **options)
        return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", new_empty)
    if INTERPRETED:
        interpret(monkeypatch)


def error(operation, *arguments):
    return compare(operation, arguments, DEVICE)


def change_settings(patch, **changes):
    patch.setattr(products, "settings", lambda *key: launch.settings(*key) | changes)


def tolerance(tokens):
    return EXACT if tokens <= products.FEW_TOKENS else BFLOAT16


@pytest.mark.parametrize(
    ("types", "tokens", "activation", "terms"),
    [
        ((Type.Q4_0, Type.Q8_0, Type.Q5_0), 2, "clamped_swiglu", True),
        ((Type.MXFP4,) * 3, 37, "silu", True),
        ((Type.F16,) * 3, 9, "gelu", False),
        ((Type.F32,) * 3, 5, "silu", False),
    ],
)
def test_triton_experts(types, tokens, activation, terms):
    make = Operands()
    experts = make.experts(types, (3, 32, 32), activation, terms)
    scores = make.floats(tokens, 3) + torch.tensor([9, 0, 0])  # more than a block go to the first
    assert error("route", scores[:5], 2, 0.7, make.floats(3)) < EXACT
    bound = EXACT if Type.F32 in types else tolerance(tokens)
    assert (
        error("mix_experts", make.floats(tokens, 32), experts, reference.route(scores, 2)) < bound
    )


def ragged_columns(type):
    return 3 * FORMATS[type].block_size if type in FORMATS else 75


@pytest.mark.parametrize(("tokens", "words"), [(1, 2), (2, 1), (3, 4), (19, 2)])
@pytest.mark.parametrize("type", TYPES, ids=lambda type: type.name)
def test_triton_products(type, tokens, words, monkeypatch):
    change_settings(monkeypatch, WORDS=words)
    make, columns = Operands(), ragged_columns(type)
    x, weight = make.floats(tokens, columns), make.matrix(type, 21, columns)
    assert error("project", x, [weight], make.norm(columns)) < tolerance(tokens)


@settings(max_examples=6)
@given(
    st.lists(st.tuples(st.sampled_from(TYPES), st.integers(1, 20)), min_size=2, max_size=4),
    st.sampled_from([1, 5, 17]),
    st.sampled_from([None, Norm(None, 1e-6)]),
)
def test_triton_products_of_mixed_types(matrices, tokens, norm):
    make = Operands()
    weights = [make.matrix(type, rows, 256) for type, rows in matrices]
    assert error("project", make.floats(tokens, 256), weights, norm) < tolerance(tokens)


@pytest.mark.parametrize(("type", "tokens"), [(Type.Q4_0, 1), (Type.Q8_0, 140), (Type.BF16, 2)])
def test_triton_products_over_several_steps(type, tokens):
    make, columns = Operands(), 160 if tokens > 2 else 4320
    x = make.floats(tokens, columns + 1)[:, 1:]
    assert error("project", x, [make.matrix(type, 70 if tokens > 2 else 9, columns)]) < tolerance(
        tokens
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("tokens", "activation"), [(1, "gelu"), (3, "silu"), (18, "gelu")])
def test_triton_fused_products(tokens, activation, dtype):
    make = Operands()
    limit = tolerance(tokens) if dtype == torch.float32 else 2 * BFLOAT16  # both sides round
    x, values = make.floats(tokens, 256).to(dtype), make.floats(tokens, 2, 13).to(dtype)
    gate, up, dense = (make.matrix(type, 13, 256) for type in (Type.Q4_K, Type.Q5_0, Type.F32))
    assert error("gated_project", x, gate, up, activation, make.norm(256)) < limit
    assert error("capped_project", 40 * x, gate, 30.0) < limit
    assert error("capped_project", x, dense, 0) < limit
    x, dense, values = moved((x, dense, values), DEVICE)
    arguments = x, dense, values[:, 1], activation  # strided, as the per-layer inputs are
    wanted = reference.gate_values(*arguments).float()
    assert (ops.gate_values(*arguments) - wanted).norm() < limit * wanted.norm()


@pytest.mark.parametrize(("tokens", "columns"), [(1, 2304), (3, 768), (18, 512)])
def test_triton_splits_are_joined_before_what_follows(tokens, columns, monkeypatch):
    change_settings(monkeypatch, PROGRAMS=64, WORDS=2, num_warps=1)
    make, limit = Operands(), tolerance(tokens)
    x, norm = make.floats(tokens, columns), make.norm(columns)
    gate, up = (make.matrix(Type.Q4_0, 19, columns) for _ in range(2))
    assert error("gated_project", x, gate, up, "gelu", norm) < limit
    assert error("project", x, [make.matrix(Type.BF16, 3, columns), gate], norm) < limit
    residual, scale = make.floats(tokens, 19), torch.tensor([0.6])
    assert error("project_and_add", residual, x, gate, make.norm(19), scale) < limit
    assert not arrivals.counters(residual.to(DEVICE).device, 1).any()


@pytest.mark.parametrize(
    ("tokens", "type", "rows", "norm", "scale"),
    [
        (1, Type.BF16, 21, Norm(None, 1e-6), None),
        (1, Type.Q8_0, 21, None, torch.tensor([0.6])),
        (1, Type.Q8_0, 21, Norm(None, 1e-6), torch.arange(21.0)),
        (7, Type.Q8_0, 70, None, None),
        (7, Type.F32, 5, Norm(None, 1e-6), None),
    ],
)
def test_triton_product_with_residual(tokens, type, rows, norm, scale):
    make = Operands()
    operands = make.floats(tokens, rows), make.floats(tokens, 64), make.matrix(type, rows, 64)
    assert error("project_and_add", *operands, norm, scale) < tolerance(tokens)


@pytest.mark.parametrize("tokens", [6, 17])
def test_triton_products_without_bfloat16_do_not_overflow(tokens, monkeypatch):
    """As on a T4. Gemma's activations, and these products, are beyond float16's 65,504."""
    monkeypatch.setattr(targets.Target, "has_bfloat16", False)
    monkeypatch.setattr(half_products, "_SLICE_ELEMENTS", 16 * 256)
    make = Operands()
    x = make.floats(tokens, 256) * torch.logspace(-9, 9, tokens)[:, None]
    x[1], x[-2, 7] = 0, 3e10  # padding; an outlier
    gate, up = make.matrix(Type.Q4_K, 21, 256), make.matrix(Type.BF16, 21, 256)
    found = ops.project(*moved((x, [gate, up]), DEVICE))
    for ours, wanted in zip(found, reference.project(x, [gate, up]), strict=True):
        assert ((ours.cpu() - wanted).norm(dim=1) <= HALF * wanted.norm(dim=1)).all()
    large = 1e5 * make.floats(tokens, 256)
    assert error("gated_project", large, gate, up, "gelu", Norm(1e5 * make.floats(256), 0)) < HALF
    assert error("project_and_add", large[:, :21], large, gate, make.norm(21)) < HALF
    experts = make.experts((Type.Q8_0,) * 3, (2, 32, 32), "gelu")
    routing = reference.route(make.floats(5, 2), 1)
    assert error("mix_experts", large[:5, :32], experts, routing) < EXACT


@pytest.mark.parametrize("type", FORMATS, ids=lambda type: type.name)
def test_triton_lookup(type):
    table, ids = Operands().stored(type, 19, ragged_columns(type)), torch.tensor([18, 3])
    assert error("lookup", table, ids) < 1e-6
    assert error("lookup", reference.tile(table), ids) < 1e-6


def test_triton_lookup_outside_the_table_gives_nans():
    arguments = moved((Operands().stored(Type.Q8_0, 3, 32), torch.tensor([-1, 2, 3])), DEVICE)
    assert ops.lookup(*arguments).isnan().all(1).tolist() == [True, False, True]


def test_triton_lookup_past_four_gibibytes():
    rows, last = 800_000, Operands().stored(Type.Q5_K, 1, 8960)
    data = torch.empty(rows, last.data.shape[1], dtype=torch.uint8, device=DEVICE)  # never touched
    data[-1] = last.data[0]
    table = type(last)(data, last.type, (rows, 8960))
    found = ops.lookup(table, torch.tensor([rows - 1], device=DEVICE))
    torch.testing.assert_close(found.cpu(), reference.lookup(last, torch.tensor([0])))


@settings(max_examples=12)
@given(st.integers(1, 9), st.integers(1, 1600), st.booleans(), st.booleans(), st.booleans())
def test_triton_norms(rows, width, normed, weighted, scaled):
    make = Operands()
    x, residual = make.floats(2, 1, rows, width)
    norm = make.norm(width) if weighted else Norm(None, 1e-6)
    assert error("rms_norm", x, norm) < 1e-6
    assert error("rms_norm", x.bfloat16(), norm) < BFLOAT16
    scale = torch.tensor([0.6]) if scaled else None
    assert error("add_norm", residual, x, norm if normed else None, scale) < 1e-5


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize(
    ("size", "pairs", "interleaved", "parts"),
    [(64, 32, True, 3), (80, 12, False, 3), (96, 20, True, 3), (512, 256, False, 1)],
)
def test_triton_rotary_and_cache_write(size, pairs, interleaved, parts, normed):
    make, lengths = Operands(), [5, 9]
    heads = [make.floats(3, count, size) for count in (4, 2, 2)][:parts]
    norms = [make.norm(size), make.norm(size), Norm(None, 1e-6)] if normed else [None] * 3
    angles = make.floats(3, pairs)
    rotation = Rotation(angles.cos(), angles.sin(), interleaved)
    cache, places = make.cache([3, 8], 2, size), last_places(lengths, [2, 1])
    assert error("rotate_and_store", heads, norms[:parts], rotation, cache, places) < EXACT


@pytest.mark.parametrize("counts", [[1, 2], [9, 8]], ids=["decode", "prefill"])
def test_triton_kernels_on_pages(counts, monkeypatch):
    monkeypatch.setattr(attention, "_MOST_DECODED", 16)
    make, lengths, tokens = Operands(), [197, 66], sum(counts)
    cache, places = make.cache(lengths, 2, 64), last_places(lengths, counts)
    heads, angles = [make.floats(tokens, count, 64) for count in (4, 2, 2)], make.floats(tokens, 32)
    arguments = heads, [None] * 3, Rotation(angles.cos(), angles.sin()), cache, places
    assert compare("rotate_and_store", arguments, DEVICE, in_pages=True) < HALF
    for window in (0, 100):
        arguments = heads[0], cache, places, Scoring(0.125, window)
        assert compare("cached_attention", arguments, DEVICE, in_pages=True) < HALF


@pytest.mark.parametrize("counts", [[1, 0, 1], [11, 1, 7]], ids=["decode", "prefill"])
@pytest.mark.parametrize(
    ("size", "heads", "key_heads", "longest", "window", "cap", "dtype"),
    [
        (64, 6, 2, 150, 0, 0.0, torch.float32),
        (80, 1, 1, 1100, 0, 2.0, torch.float32),  # several steps a split, several of the join
        (128, 20, 1, 90, 0, 0.0, torch.bfloat16),
        (256, 8, 1, 200, 70, 0.0, torch.float32),
        (512, 2, 1, 70, 0, 0.0, torch.float32),
    ],
)
def test_triton_attention(size, heads, key_heads, longest, window, cap, dtype, counts):
    make, lengths = Operands(), [longest, 1, 9]
    cache, places = make.cache(lengths, key_heads, size), last_places(lengths, counts)
    if dtype == torch.bfloat16:
        cache = LayerCache(*(part.bfloat16() for part in cache))
    queries, scoring = (
        make.floats(sum(counts), heads, size).to(dtype),
        Scoring(size**-0.5, window, cap),
    )
    limit = HALF if dtype == torch.float32 else BFLOAT16
    assert error("cached_attention", queries, cache, places, scoring) < limit


def test_triton_kernels_with_the_settings_of_an_amd_card(monkeypatch):
    for fact in ("unpacks_ahead", "doubles_operands", "needs_small_tiles"):
        monkeypatch.setattr(targets.Target, fact, True)
    make = Operands()
    gate, up = (make.matrix(type, 13, 768) for type in (Type.Q4_K, Type.Q6_K))
    assert error("gated_project", make.floats(1, 768), gate, up, "gelu", make.norm(768)) < EXACT
    arguments = make.floats(1, 2, 512), make.cache([20], 1, 512), last_places([20], [1])
    assert error("cached_attention", *arguments, Scoring(512**-0.5)) < HALF


@pytest.mark.parametrize("counts", [[1, 1], [11, 7]], ids=["decode", "prefill"])
def test_triton_attention_counts_each_sink_once(counts, monkeypatch):
    monkeypatch.setattr(attention, "_MOST_DECODED", 16)
    make, lengths = Operands(), [300, 9]
    cache, places = make.cache(lengths, 2, 64), last_places(lengths, counts)
    queries, sinks = make.floats(sum(counts), 6, 64), torch.tensor([6.0, -30, 2, 0, 5, 9])
    assert error("cached_attention", queries, cache, places, Scoring(0.125), None, sinks) < HALF


@pytest.mark.parametrize(
    ("counts", "size", "pairs", "parts", "in_pages"),
    [
        ([1, 0], 256, 128, 3, True),
        ([3, 1], 80, 12, 3, False),  # drafts, on both sides of the end of a split
        ([2, 1], 64, 32, 1, True),
        ([4, 1], 32, 16, 3, False),
    ],
)
def test_triton_rotary_within_attention(counts, size, pairs, parts, in_pages):
    make, lengths, tokens = Operands(), [66, 1], sum(counts)
    cache, places = make.cache(lengths, 2, size), last_places(lengths, counts)
    if parts > 1:
        for part in cache:
            part[places.slots, :, places.positions] = torch.nan
    heads = [make.floats(tokens, count, size) for count in (6, 2, 2)][:parts]
    norms = [make.norm(size), make.norm(size), Norm(None, 1e-6)][:parts]
    angles = make.floats(tokens, pairs)
    rotation = Rotation(angles.cos(), angles.sin(), interleaved=size == 64)
    arguments = heads, norms, rotation, cache, places, Scoring(size**-0.5), make.floats(6)
    assert compare("rotary_attention", arguments, DEVICE, in_pages) < HALF


def test_triton_rotary_within_attention_writes_nothing_for_padding():
    make = Operands()
    cache, angles = moved((make.cache([5], 1, 32), make.floats(1, 16)), DEVICE)
    places = moved(SlotMapping(*torch.tensor([[-1], [0], [0]])), DEVICE)
    heads, before = moved(list(make.floats(3, 1, 1, 32)), DEVICE), cache.keys.nan_to_num()
    rotation = Rotation(angles.cos(), angles.sin())
    assert not ops.rotary_attention(heads, [None] * 3, rotation, cache, places, Scoring(1)).any()
    assert torch.equal(cache.keys.nan_to_num(), before)


def test_triton_attention_leaves_its_counters_ready():
    make = Operands()
    arguments = make.floats(1, 2, 64), make.cache([150], 1, 64), last_places([150], [1])
    arguments = (*moved(arguments, DEVICE), Scoring(0.1))
    assert torch.equal(ops.cached_attention(*arguments), ops.cached_attention(*arguments))


def write_llama(path):
    shape = seeded_models.SHAPES["tiny"]
    metadata, tensors = seeded_models.model_layout(shape)
    kept = {key: value for key, value in metadata.items() if key.startswith("tokenizer")}
    settings = {"block_count": 1, "context_length": 64, "embedding_length": 256}
    settings |= {"feed_forward_length": 256, "attention.layer_norm_rms_epsilon": 1e-5}
    settings |= {"attention.head_count": 4, "attention.head_count_kv": 1}
    kept |= {"general.architecture": "llama"} | {f"llama.{k}": v for k, v in settings.items()}
    used = r"(token_embd|output_norm|blk\.0\.(attn_(norm|q|k|v|output)|ffn_\w+))\.weight"
    tensors = {name: tensor for name, tensor in tensors.items() if re.fullmatch(used, name)}
    tensors["output.weight"] = (shape.vocabulary, shape.width), Type.Q6_K
    return seeded_models.write(path, (kept, tensors))


def write_gemma4(path):
    metadata, tensors = seeded_models.model_layout(seeded_models.SHAPES["tiny"])
    tensors["output.weight"] = (512, 256), Type.Q6_K  # a tied head only repeats the last token
    return seeded_models.write(path, (metadata, tensors))


@pytest.mark.parametrize("write", [write_gemma4, write_llama])
def test_triton_models_generate_the_reference_tokens(write, tmp_path, monkeypatch):
    def greedy(device):
        engine = Engine(load_model(path, device))
        prompt = Prompt(list(range(300, 318)))
        reply = engine.submit(prompt, Sampling(temperature=0), max_tokens=3, stop_ids=())
        return list(engine.stream(reply))

    path = write(tmp_path / "model.gguf")
    if INTERPRETED:  # its time goes by the program, so these are wide
        change_settings(monkeypatch, ROWS=256, TOKENS=32, PROGRAMS=1, num_warps=16)
    found = greedy(DEVICE)
    use_backend(monkeypatch, reference)
    assert found == greedy("cpu")
    assert len(set(found)) > 1


@settings(max_examples=12)
@given(
    st.sampled_from([3, 500, 64 * 70 + 9]),
    st.lists(
        st.tuples(
            st.sampled_from([1, 5, 40, 64]),
            st.sampled_from([0.0, 0.5, 0.9, 1.0]),
            st.sampled_from([0.0, 0.3, 1.0]),
            st.sampled_from([1e-30, 0.4, 3.0]),
            st.integers(1, 999).map(lambda n: n / 1000),
        ),
        min_size=1,
        max_size=3,
    ),
)
def test_triton_sampling(vocabulary, rows):
    logits = Operands().floats(len(rows), vocabulary) - 2
    logits[:, -20:] += 2  # several winners in one block, the ragged last
    logits[:, 1::3] = -torch.inf
    arguments = logits, torch.tensor(rows, dtype=torch.float64)
    assert ops.sample(*moved(arguments, DEVICE)).tolist() == reference.sample(*arguments).tolist()


def test_triton_sampling_of_ties_and_of_logits_that_are_not_numbers():
    logits = torch.zeros(5, 300)
    logits[2, 170], logits[3, 9], logits[4] = torch.nan, torch.inf, -torch.inf
    rows = [[4, 1, 0, 1, 0.0], [4, 1, 1, 1, 1 - 1e-16], *[[4, 1, 0.1, 1, 0.5]] * 3]
    arguments = logits, torch.tensor(rows, dtype=torch.float64)
    assert ops.sample(*moved(arguments, DEVICE)).tolist() == [0, 3, -1, -1, -1]
    assert reference.sample(*arguments)[2:].tolist() == [-1] * 3


@pytest.mark.parametrize(("runs", "padding", "taps"), [([1], 0, 2), ([2, 1, 6], 2, 4)])
def test_triton_convolution(runs, padding, taps):
    assert conv_error(ops.causal_conv, runs, padding, taps, 600, DEVICE) < 1e-5


@pytest.mark.parametrize(
    ("runs", "padding", "size", "alike"),
    [([1, 4], 2, 24, False), ([1, 40], 0, 40, True), ([15, 16, 17], 1, 8, False)],
)
def test_triton_delta_rule(runs, padding, size, alike, monkeypatch):
    monkeypatch.setattr(recurrence, "_MOST_SIDE_BY_SIDE", 2)
    assert delta_error(ops.delta_rule, runs, padding, size, alike, DEVICE) < 1e-5


@pytest.mark.parametrize(("tokens", "several"), [(2, False), (33, True)])
def test_adapters(tokens, several):
    case = ragged_case(tokens, 40, [70, 5], [3, 17] if several else [3], several)
    assert error("add_low_rank", *case) < 1e-5
    assert error("apply_gate", *Operands().floats(2, tokens, 20), "silu") < 1e-5
