"""`to_transformers` against transformers' own models, on the same seeded weights."""

import copy
import subprocess
import sys

import pytest
import torch

import ailia_py
from ailia_py.errors import ContextFullError, InvalidInputError, StateError, UnsupportedError
from support.tiny import tiny_gemma4, tiny_llama
from support.tiny_experts import tiny_mixture
from support.tiny_families import tiny_gemma2, tiny_gemma3, tiny_lfm2, tiny_phi4_mini
from support.tiny_gemma3n import tiny_gemma3n
from support.tiny_gpt_oss import tiny_gpt_oss
from support.tiny_llama_kin import tiny_granite, tiny_ministral3
from support.tiny_qwen3vl import their_inputs, tiny_qwen_vision
from support.tiny_qwen35 import tiny_qwen35

slow = pytest.mark.slow
FAMILIES = {
    "llama": tiny_llama,
    "gemma4": tiny_gemma4,
    "lfm2": tiny_lfm2,
    "gemma2": tiny_gemma2,
    "gemma3": tiny_gemma3,
    "gemma3n": tiny_gemma3n,
    "gpt-oss": tiny_gpt_oss,
    "granite": tiny_granite,
    "mistral3": tiny_ministral3,
    "qwen3moe": lambda: tiny_mixture(model_type="qwen3_moe"),
    "qwen35": tiny_qwen35,
    "qwen3vl": lambda: tiny_qwen_vision(architecture="qwen3vl"),
}
IDS = torch.randint(20, 500, (3, 14), generator=torch.Generator().manual_seed(1))
MASK = (torch.arange(14) >= torch.tensor([[0], [3], [11]])).long()  # padded on the left
SETTINGS = {"max_new_tokens": 5, "eos_token_id": None, "pad_token_id": 0, "suppress_tokens": None}


def default_on(*names):
    """Runs a test on every family; on all but these, in the slow tier."""
    cases = [
        pytest.param(build, id=name, marks=() if name in names else slow)
        for name, build in FAMILIES.items()
    ]
    return pytest.mark.parametrize("build", cases)


def view_of(tiny, type="F32", weights="float32", **settings):
    model = ailia_py.load_model(tiny.gguf(type), "cpu", weights, **settings)
    return ailia_py.to_transformers(model)[0]


@pytest.fixture
def view():
    return view_of(tiny_llama())


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def assert_close(ours, theirs):
    assert ours.shape == theirs.shape
    assert (ours - theirs).norm() <= 1e-4 * theirs.norm()


def alone(tiny, ids, mask):
    """transformers' logits for the real tokens, a row at a time."""
    rows = (row[real.bool()][None] for row, real in zip(ids, mask, strict=True))
    return torch.cat([tiny.reference(input_ids=row, use_cache=False).logits[0] for row in rows])


@default_on("gemma4", "lfm2")
def test_a_padded_batch_in_pieces_equals_each_row_alone(build):
    view, mask = view_of(build()), MASK.clone()
    mask[0, 6:8] = mask[1, -1] = 0  # in the middle, and on the right
    cache, pieces = None, []
    for start, end in [(0, 7), (7, 8), (8, 14)]:
        output = view(IDS[:, start:end], mask[:, :end], cache=cache)
        cache = output.cache
        pieces.append(output.logits)
    assert cache.get_seq_length() == 14
    assert_close(torch.cat(pieces, 1)[mask.bool()], alone(build(), IDS, mask))


@default_on("lfm2")
def test_beams_on_replayed_steps_equal_transformers(build):
    view, settings = view_of(build()), SETTINGS | {"num_beams": 2, "return_dict_in_generate": True}
    ours = view.generate(IDS, attention_mask=MASK, **settings)
    theirs = build().reference.generate(IDS, attention_mask=MASK, **settings)
    assert ours.sequences.tolist() == theirs.sequences.tolist()
    assert ours.cache.replayed is not None


@default_on("lfm2")
def test_a_cache_from_generate_goes_on_under_a_hook(build):
    view = view_of(build())
    result = view.generate(IDS, attention_mask=MASK, return_dict_in_generate=True, **SETTINGS)
    ids, mask = result.sequences, torch.nn.functional.pad(MASK, (0, 5), value=1)
    shapes, order = [], torch.tensor([2, 0, 0, 1])
    view.decoder.output_norm.register_forward_hook(lambda _, __, x: shapes.append(x.shape[:2]))
    cache = copy.deepcopy(result.cache)
    cache.batch_select_indices(order)
    logits = view(ids[order, -1:], mask[order], cache=cache).logits
    assert shapes == [(4, 1)]
    assert_close(logits[:, 0], alone(build(), ids, mask)[mask.sum(1).cumsum(0) - 1][order])


def test_outputs_equal_transformers(view):
    labels = IDS.masked_fill(MASK == 0, -100)
    labels[1, 3] = labels[2, 11] = -100  # which padding would have to predict
    settings = {"output_hidden_states": True, "output_attentions": True, "num_items_in_batch": 50}
    reference = copy.deepcopy(tiny_llama().reference)
    reference.set_attn_implementation("eager")
    ours, theirs = (m(IDS, MASK, labels=labels, **settings) for m in (view, reference))
    assert_close(ours.loss, theirs.loss)
    for own, other in zip(ours.hidden_states, theirs.hidden_states, strict=True):
        assert_close(own[MASK.bool()], other[MASK.bool()])
    for own, other in zip(ours.attentions, theirs.attentions, strict=True):
        assert_close(*(x.transpose(1, 2)[MASK.bool()] for x in (own, other)))
    assert_close(view.base_model(IDS, MASK).last_hidden_state, ours.hidden_states[-1])
    assert_close(view(IDS, MASK, logits_to_keep=2).logits, ours.logits[:, -2:])
    columns = torch.tensor([12, 11])
    assert_close(view(IDS, MASK, logits_to_keep=columns).logits, ours.logits[:, columns])
    assert isinstance(view(IDS, return_dict=False), tuple)
    assert view.num_parameters() == reference.num_parameters()


def test_position_ids_with_gaps_equal_transformers(view):
    settings = {"position_ids": torch.arange(14)[None] * 3, "attention_mask": torch.ones_like(IDS)}
    assert_close(view(IDS, **settings).logits, tiny_llama().reference(IDS, **settings).logits)


@default_on("gemma4", "lfm2")
def test_packed_sequences_do_not_see_each_other(build):
    view = view_of(build())
    positions = torch.cat([torch.arange(count) for count in MASK.sum(1)])[None]
    if any(layer.conv_taps for layer in view.decoder.config.layers):
        with pytest.raises(UnsupportedError, match="recurrent"):
            view(IDS[MASK.bool()][None], position_ids=positions)
    else:
        logits = view(IDS[MASK.bool()][None], position_ids=positions).logits[0]
        assert_close(logits, alone(build(), IDS, MASK))


@default_on()
def test_the_input_embeddings_are_what_inputs_embeds_takes(build):
    view = view_of(build())
    given = {"inputs_embeds": view.get_input_embeddings()(IDS), "attention_mask": MASK}
    if hasattr(view.decoder, "per_layer_token_embd"):
        with pytest.raises(InvalidInputError, match="input_ids beside"):
            view(**given)
        given["input_ids"] = IDS
    assert_close(view(**given).logits, view(IDS, MASK).logits)
    expected = view.generate(IDS, attention_mask=MASK, **SETTINGS)
    assert view.generate(**given, **SETTINGS)[:, -5:].tolist() == expected[:, -5:].tolist()


@pytest.mark.parametrize("build", [tiny_llama, pytest.param(tiny_gemma4, marks=slow)])
def test_a_dynamic_cache_of_the_callers_is_filled_and_cropped(build):
    from transformers import DynamicCache

    view, cache = view_of(build()), DynamicCache()
    whole = view(IDS, MASK, past_key_values=cache).logits
    cache.crop(-2)
    assert_close(view(IDS[:, -2:], MASK, cache=cache).logits, whole[:, -2:])


@slow
def test_drafts_are_cropped_from_replayed_steps(view):
    ids = IDS[:1, :5].repeat(1, 3)
    drafted = view.generate(ids, prompt_lookup_num_tokens=3, **SETTINGS)
    assert drafted.tolist() == view.generate(ids, **SETTINGS).tolist()


@pytest.mark.parametrize(
    "settings", [{"exact": True}, pytest.param({}, marks=slow)], ids=["exact", "default"]
)
@default_on("llama")
def test_greedy_generation_gives_the_engines_tokens(build, settings):
    view = view_of(build(), "Q4_K_M", "packed", **settings)
    reply = ailia_py.generate(view.decoder, IDS[0], max_tokens=5)
    ids = view.generate(IDS[:1], max_new_tokens=5)[0, 14:].tolist()
    assert reply.ids == [token for token in ids if token not in view.decoder.tokenizer.stop_ids]


@slow
@pytest.mark.parametrize("architecture", ["qwen3vl", "qwen35"])
@pytest.mark.parametrize("hooked", [False, True])
def test_generation_after_an_image_with_mrope(architecture, hooked, media_messages):
    tiny = tiny_qwen_vision(architecture=architecture)
    view, projector = view_of(tiny), ailia_py.load_projector(tiny.mmproj(), "cpu", "float32")
    messages = [{"role": "user", "content": media_messages[0]["content"][:2]}]
    inputs = ailia_py.prepare_inputs(view.decoder, messages, projector)
    if hooked:
        view.decoder.output_norm.register_forward_hook(lambda *_: None)
    settings = SETTINGS | {"output_logits": True, "return_dict_in_generate": True}
    ours = view.generate(inputs.ids, inputs_embeds=inputs.embeddings, **settings)
    given = their_inputs(tiny, inputs.ids[0].tolist(), [messages[0]["content"][0]["data"]])
    theirs = tiny.reference.generate(**given, **settings)
    assert_close(torch.stack(ours.logits), torch.stack(theirs.logits))


@slow
def test_a_cache_never_mixes_phis_two_rotaries():
    view = view_of(tiny_phi4_mini())
    short = view.decoder.short_context
    ids = torch.randint(20, 500, (1, short + 2))
    assert_close(view(ids).logits, tiny_phi4_mini().reference(ids).logits)
    packed = view(ids, position_ids=torch.arange(short + 2)[None] % short).logits
    assert_close(packed[:, :short], tiny_phi4_mini().reference(ids[:, :short]).logits)
    with pytest.raises(ContextFullError, match="another rotary"):
        view(ids[:, short:], cache=view(ids[:, :short]).cache)


@default_on("llama")
def test_checkpointing_keeps_the_gradients_and_leaves_no_hook(build):
    view = view_of(build()).train()
    weight = view.decoder.blk[0].attn_norm.weight.requires_grad_()
    with torch.enable_grad():
        [expected] = torch.autograd.grad(view(IDS, MASK, labels=IDS).loss, weight)
        view.activation_checkpointing_enable()
        calls = []
        with view.decoder.blk[0].attn_norm.register_forward_hook(lambda *_: calls.append(1)):
            view(IDS, MASK, labels=IDS).loss.backward()
    assert len(calls) == 2
    assert_close(weight.grad, expected)
    assert view.decoder.watcher.survey().fusable


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({}, InvalidInputError, "pass input_ids"),
        ({"input_ids": IDS + 1000}, InvalidInputError, "from 0 to"),
        ({"input_ids": -IDS}, InvalidInputError, "from 0 to"),
        ({"input_ids": IDS, "attention_mask": MASK[:, None, None]}, InvalidInputError, "3, 14"),
        ({"input_ids": IDS, "attention_mask": MASK * 2}, InvalidInputError, "only 1"),
        ({"input_ids": IDS, "position_ids": IDS[:2]}, InvalidInputError, "position_ids"),
        ({"input_ids": IDS, "labels": IDS.T}, InvalidInputError, "labels"),
        ({"input_ids": IDS, "pixel_values": IDS}, UnsupportedError, "prepare_inputs"),
        ({"input_ids": IDS, "cache": ()}, UnsupportedError, "DynamicCache"),
    ],
)
def test_bad_arguments_are_named(view, arguments, error, words):
    with pytest.raises(error, match=words):
        view(**arguments)


def test_what_cannot_work_is_refused(view, tmp_path):
    from transformers import DynamicCache

    with pytest.raises(UnsupportedError, match="cache_implementation"):
        view.generate(IDS, cache_implementation="static", **SETTINGS)
    with pytest.raises(UnsupportedError, match="vocabulary"):
        view.resize_token_embeddings(1000)
    with pytest.raises(StateError, match="save_model"):
        view.save_pretrained(tmp_path)
    with pytest.raises(StateError, match="nothing to train"), torch.enable_grad():
        view.train()(IDS, labels=IDS)
    recurrent = view_of(tiny_lfm2())
    with pytest.raises(StateError, match="cannot go back"):
        recurrent(IDS).cache.crop(-1)
    with pytest.raises(UnsupportedError, match="recurrent states"):
        recurrent(IDS, cache=DynamicCache())
    with pytest.raises(InvalidInputError, match="another model"):
        recurrent(IDS, cache=view(IDS).cache)


@slow
@pytest.mark.parametrize(
    "settings",
    [
        {"use_cache": False},
        {"prefill_chunk_size": 4},
        {"output_hidden_states": True, "output_attentions": True},
        {"do_sample": True, "top_k": 5, "num_return_sequences": 2},
        {"repetition_penalty": 1.5},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_other_ways_to_generate_equal_transformers(view, settings):
    found = []
    for model in (view, copy.deepcopy(tiny_llama().reference)):
        torch.manual_seed(0)
        with torch.inference_mode():
            options = SETTINGS | settings | {"return_dict_in_generate": True}
            found.append(model.generate(IDS, attention_mask=MASK, **options).sequences.tolist())
    assert found[0] == found[1]


@slow
def test_a_view_drafts_for_another_and_a_reply_is_continued(view):
    expected = view.generate(IDS[:1], **SETTINGS | {"max_new_tokens": 30})
    assistant = view_of(tiny_llama(), "Q4_K_M", "packed")
    drafted = view.generate(IDS[:1], assistant_model=assistant, **SETTINGS | {"max_new_tokens": 30})
    assert drafted.tolist() == expected.tolist()
    first = view.generate(IDS[:1], return_dict_in_generate=True, **SETTINGS)
    second = view.generate(first.sequences, cache=first.cache, **SETTINGS)
    assert second.tolist() == expected[:, :24].tolist()


@slow
@pytest.mark.parametrize("weights", ["packed", "bfloat16"])
def test_an_attached_adapter_generates_as_in_the_engine(weights, adapt):
    view = view_of(tiny_llama(), "Q4_K_M", weights)
    adapt(view.decoder)
    result = view.generate(IDS[:1], return_dict_in_generate=True, **SETTINGS)
    assert result.cache.replayed is not None
    reply = ailia_py.generate(view.decoder, IDS[0], max_tokens=5)
    assert result.sequences[0, 14:].tolist() == reply.ids


@slow
def test_transforms_and_the_compiler_follow_an_exact_view():
    view = view_of(tiny_llama(), "Q4_K_M", "packed", exact=True)
    x = view.get_input_embeddings()(IDS)
    with torch.enable_grad():
        found = torch.func.grad(lambda x: view(inputs_embeds=x, labels=IDS).loss)(x)
        view(inputs_embeds=x.requires_grad_(), labels=IDS).loss.backward()
    assert_close(found, x.grad)
    compiled = torch.compile(view.decoder, backend="aot_eager", fullgraph=True)
    assert_close(compiled(IDS), view(IDS).logits)


@slow
def test_only_the_view_imports_transformers():
    program = (
        "import sys, ailia_py; ailia_py.to_transformers; "
        "ailia_py.generate(ailia_py.load_model(sys.argv[1], 'cpu'), 'Hello', max_tokens=1); "
        "sys.exit('transformers' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, tiny_llama().gguf()], check=True)


@default_on("lfm2")
def test_gradients_reach_earlier_tokens_through_the_cache(build):
    view = view_of(build())
    x = view.get_input_embeddings()(IDS).requires_grad_()
    with torch.enable_grad():
        whole = view(IDS, inputs_embeds=x).logits[:, 9:]
        rest = view(IDS[:, 9:], cache=view(IDS[:, :9], inputs_embeds=x[:, :9]).cache).logits
        found, expected = (torch.autograd.grad(y.square().sum(), x)[0] for y in (rest, whole))
    assert_close(found[:, :9], expected[:, :9])


def test_a_head_assigned_to_lm_head_is_used(view):
    states = view.base_model(IDS).last_hidden_state
    view.lm_head = head = torch.nn.Linear(view.config.hidden_size, view.config.vocab_size)
    assert_close(view(IDS).logits, head(states))


def test_mixing_up_the_two_models_or_the_inputs_is_named(view):
    for call in (ailia_py.generate, ailia_py.prepare_inputs, lambda m, _: ailia_py.Engine(m)):
        with pytest.raises(AttributeError, match=r"use model\.decoder"):
            call(view, "Hello")
    with pytest.raises(InvalidInputError, match="return_tensors"):
        view(IDS.tolist())


def test_vmap_runs_over_ids():
    view = view_of(tiny_llama(), "Q4_K_M", "packed", exact=True)
    assert_close(torch.func.vmap(lambda ids: view(ids[None]).logits[0])(IDS), view(IDS).logits)


def test_penalties_and_stop_strings_pass_over_media():
    decoder = ailia_py.load_model(tiny_llama().gguf(), "cpu", "float32")
    view, tokenizer = ailia_py.to_transformers(decoder)
    plain = IDS[:1].clone()
    plain[0, -4:-1] = plain[0, -5]
    media = plain.index_fill(1, torch.arange(10, 13), -1)
    settings = SETTINGS | {"repetition_penalty": 5.0, "stop_strings": "zz", "tokenizer": tokenizer}
    ours = view.generate(media, inputs_embeds=decoder.embed(plain), **settings)
    theirs = tiny_llama().reference.generate(plain, **settings)
    assert ours[0].tolist() == media[0].tolist() + theirs[0, 14:].tolist()
