"""Images on `qwen3vl` and `qwen35`: each path gives what one pass of transformers does."""

import base64
import ctypes
import json
import shutil
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

import ailia_py
from ailia_kernels import ops
from ailia_loaders.convert import check_model, check_projector, convert
from ailia_loaders.gguf.file import GGUFFile
from ailia_loaders.media import open_image
from ailia_py import Engine, KVCache, Sampling, load_model, load_projector, prepare_inputs
from ailia_py.chat import Message
from ailia_py.engine import scheduler
from ailia_py.errors import BrokenFileError, InvalidInputError, UnsupportedError
from ailia_py.models.mrope import SequencePositions, grid_ids
from ailia_py.projectors.qwen3vl import Qwen3VLPreprocessor
from support.blocks import error
from support.pictures import encode, noise
from support.rewrite import rewrite
from support.serving import serving
from support.stepping import watch_drafts
from support.tiny import tiny_idefics3, tiny_llama
from support.tiny_qwen3vl import their_inputs, their_logits, tiny_qwen_vision

# 3 x 7 tokens, 5 x 2, and 6 x 8 after shrinking, which reaches into a second page.
WIDE, TALL, LARGE = noise(230, 90), noise(70, 150, 1), noise(400, 300, 2)
TWO_IMAGES = ["Look", WIDE, " and", TALL, " What is the weather like today?"]
# Seeded models agree by chance alone, so the model and its drafts are steered to a few tokens.
STEERED = Sampling(temperature=0, logit_bias=dict.fromkeys([200, 201], 100.0))


def load(architecture):
    tiny = tiny_qwen_vision(architecture=architecture)
    model = load_model(tiny.gguf(), "cpu", "float32")
    projector = load_projector(tiny.mmproj(), "cpu", "float32")
    return SimpleNamespace(tiny=tiny, model=model, projector=projector)


@pytest.fixture(scope="module", params=["qwen3vl", "qwen35"])
def qwen(request):
    return load(request.param)


@pytest.fixture(scope="module")
def vl():
    return load("qwen3vl")


def user(parts):
    return Message("user", tuple(p if isinstance(p, str) else open_image(p) for p in parts))


def inputs_of(qwen, parts, **options):
    """Our inputs, and transformers' logits."""
    inputs = prepare_inputs(qwen.model, [user(parts)], qwen.projector, **options)
    images = [part for part in parts if not isinstance(part, str)]
    return inputs, their_logits(qwen.tiny, inputs.ids[0].tolist(), images)


def submit(engine, *messages, count=6):
    prompt = engine.prompt(messages)
    return engine.submit(prompt, STEERED, max_tokens=count, stop_ids=(), top_logprobs=5)


def finished(engine, generation):
    list(engine.stream(generation))
    return generation


def images_of(generation):
    return [placed.media.decode() for placed in generation.prompt.media]


def assert_is_cold(qwen, generation):
    ids = generation.prompt.ids
    cold = their_logits(qwen.tiny, ids + generation.tokens, images_of(generation))
    assert generation.finish == "length"
    for row, found in zip(cold[len(ids) - 1 : -1], generation.logprobs, strict=True):
        tokens, values = zip(*found.top, strict=True)
        expected = row.log_softmax(0)[list(tokens)]
        torch.testing.assert_close(torch.tensor(values), expected, atol=1e-4, rtol=0)


def test_the_encoder_matches_transformers(qwen):
    for image in (WIDE, TALL, LARGE, noise(20, 9)):
        theirs = their_inputs(qwen.tiny, [0], [image])
        found = qwen.tiny.reference.model.visual(theirs["pixel_values"], theirs["image_grid_thw"])
        parts = [found.pooler_output, *(getattr(found, "deepstack_features", None) or ())]
        assert error(qwen.projector.encode_image(image), torch.cat(parts, -1)) < 1e-5


def test_an_uncached_pass_matches_transformers(qwen):
    (ids, embeddings, _), expected = inputs_of(qwen, TWO_IMAGES)
    assert "Look<|vision_start|><|vision_end|> and" in qwen.tiny.tokenizer.decode(
        ids[ids >= 0].tolist(), skip_special_tokens=False
    )
    assert error(qwen.model(ids, embeddings=embeddings)[0], expected) < 1e-4
    text = ids[ids >= 0][None]
    assert error(qwen.model(text), qwen.tiny.reference(text).logits) < 1e-4


@pytest.mark.parametrize("size", [(224, 96), (96, 256)])  # sizes that neither side changes
def test_llama_cpp_gives_the_same_logits_after_an_image(qwen, size):
    llama_cpp = pytest.importorskip("llama_cpp")
    mtmd = pytest.importorskip("llama_cpp.mtmd_cpp")
    picture, question = noise(*size), "What is the weather like today?"
    (ids, embeddings, _), _ = inputs_of(qwen, ["Look", picture, question])
    ours = qwen.model(ids, embeddings=embeddings)[0, -1]

    model = llama_cpp.Llama(str(qwen.tiny.gguf()), n_ctx=256, n_threads=1, verbose=False)
    settings = mtmd.mtmd_context_params_default()
    settings.n_threads, settings.warmup = 1, False
    context = mtmd.mtmd_init_from_file(bytes(qwen.tiny.mmproj()), model.model, settings)
    assert context
    pixels = (ctypes.c_uint8 * len(picture.tobytes())).from_buffer_copy(picture.tobytes())
    bitmaps = (mtmd.mtmd_bitmap_p_ctypes * 1)(mtmd.mtmd_bitmap_init(*size, pixels))
    marker = mtmd.mtmd_default_marker().decode()
    prompt = f"<|im_start|>user\nLook{marker}{question}<|im_end|>\n<|im_start|>assistant\n".encode()
    text = mtmd.mtmd_input_text(text=prompt, text_len=len(prompt), parse_special=True)
    chunks, end = mtmd.mtmd_input_chunks_init(), ctypes.pointer(llama_cpp.llama_pos())
    assert mtmd.mtmd_tokenize(context, chunks, ctypes.byref(text), bitmaps, 1) == 0
    assert mtmd.mtmd_helper_get_n_tokens(chunks) == ids.shape[1]
    assert mtmd.mtmd_helper_eval_chunks(context, model.ctx, chunks, 0, 0, 256, True, end) == 0
    theirs = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(model.ctx, -1), ours.shape)
    assert error(ours, theirs) < 2e-3
    mtmd.mtmd_input_chunks_free(chunks)
    mtmd.mtmd_bitmap_free(bitmaps[0])
    mtmd.mtmd_free(context)


@pytest.mark.parametrize("architecture", ["qwen3vlmoe", "qwen35moe"])
def test_mixtures_of_experts_see_too(architecture):
    qwen = load(architecture)
    engine = Engine(qwen.model, qwen.projector, chunk=20)
    assert_is_cold(qwen, finished(engine, submit(engine, user(TWO_IMAGES), count=2)))


def test_experts_that_are_stored_transposed_convert_alike(tmp_path):
    tiny = tiny_qwen_vision(architecture="qwen3vlmoe")
    path = shutil.copytree(tiny.folder, tmp_path / tiny.folder.name) / "model.safetensors"
    stored = safetensors.torch.load_file(tiny.folder / path.name)
    turned = {name: x.mT.contiguous() for name, x in stored.items() if ".experts." in name}
    assert turned
    safetensors.torch.save_file(stored | turned, path)
    convert(path.parent, tmp_path / "out.gguf", "F32")
    assert (tmp_path / "out.gguf").read_bytes() == tiny.gguf().read_bytes()


def test_a_padded_batch_matches_transformers(qwen):
    (long, wanted), (short, also) = inputs_of(qwen, TWO_IMAGES), inputs_of(qwen, [TALL, "Hi"])
    padding = torch.zeros(1, long.ids.shape[1] - short.ids.shape[1], dtype=torch.long)
    ids = torch.cat([long.ids, torch.cat([padding, short.ids], 1)])
    padded = torch.cat([qwen.model.embed(padding), short.embeddings], 1)
    logits = qwen.model(
        ids, embeddings=torch.cat([long.embeddings, padded]), attention_mask=ids != 0
    )
    assert error(logits[0], wanted) < 1e-4 and error(logits[1, padding.numel() :], also) < 1e-4


def test_a_window_counts_tokens_and_not_positions(vl, tmp_path):
    path = rewrite(vl.tiny.gguf(), tmp_path / "w.gguf", {"qwen3vl.attention.sliding_window": 9})
    model, ((ids, embeddings, _), _) = load_model(path, "cpu", "float32"), inputs_of(vl, TWO_IMAGES)
    stepped = model(ids, KVCache(model).step(ids.shape[1]), embeddings=embeddings)
    assert error(model(ids, embeddings=embeddings), stepped) < 1e-5


def test_gradients_reach_the_pixels_as_in_transformers(qwen):
    inputs, _ = inputs_of(qwen, [WIDE, "Hi"], requires_grad=True)
    with ailia_py.gradient_checkpointing(qwen.model):
        qwen.model(inputs.ids, embeddings=inputs.embeddings)[0, -1, 7].backward()
    theirs = their_inputs(qwen.tiny, inputs.ids[0].tolist(), [WIDE])
    theirs["pixel_values"].requires_grad_()
    qwen.tiny.reference(**theirs, use_cache=False).logits[0, -1, 7].backward()
    patches = theirs["pixel_values"].grad.view(3, 7, 2, 2, 3, 2, 16, 16).sum(5)
    expected = patches.permute(4, 0, 2, 5, 1, 3, 6).reshape(3, 96, 224)
    std = torch.tensor([0.3, 0.5, 0.4]).view(3, 1, 1)
    assert error(inputs.media[0].pieces[0].grad, expected / std) < 1e-4


def test_steps_by_hand_may_cut_images_and_be_copied_and_taken_back(qwen):
    model, cache = qwen.model, KVCache(qwen.model, slots=2)
    (ids, embeddings, media), expected = inputs_of(qwen, TWO_IMAGES)
    first, second, end = media[0].positions, media[1].positions, ids.shape[1]

    def check(start, stop, slot=0):
        given = embeddings[:, start:stop] if (ids[:, start:stop] < 0).any() else None
        logits = model(ids[:, start:stop], cache.step(stop - start, slot), embeddings=given)
        assert error(logits[0], expected[start:stop]) < 1e-4

    cuts = [0, first[0], first[9], first[10], first[-1] + 1, second[3]]
    for start, stop in pairwise(cuts):
        check(start, stop)
    cache.copy(0, 1, second[3])
    check(second[3], end - 2)
    cache.lengths[0] = 0
    text = torch.arange(5, 5 + end)[None]
    assert error(model(text, cache.step(end)), model(text)) < 1e-5
    for start, stop in ((second[3], end - 2), (end - 2, end - 1), (end - 1, end)):
        check(start, stop, slot=1)


@pytest.mark.parametrize("looking_ahead", [False, True])
def test_chunks_batches_and_edited_histories_are_cold(qwen, looking_ahead, monkeypatch):
    monkeypatch.setattr(scheduler, "_QUEUING_DEVICES", {"cpu"} if looking_ahead else set())
    engine = Engine(qwen.model, qwen.projector, parallel=3, chunk=20)
    opening = user([LARGE, " and", WIDE, "What is this?"])
    first = finished(engine, submit(engine, opening))
    turn = submit(engine, opening, Message("assistant", ("Rain.",)), user([TALL, "And this?"]))
    edited = submit(engine, user([LARGE, " and", TALL, "Why?"]))
    text = submit(engine, user(["What is the weather like today?"]), count=9)
    again = submit(engine, user([LARGE, " and", WIDE.transpose(2), "Why?"]))
    for generation in (first, turn, edited, text, again):
        assert_is_cold(qwen, finished(engine, generation))
    assert turn.cached_tokens > 48 + 21 and 48 < again.cached_tokens < 48 + 21


def test_equal_embeddings_in_another_grid_are_no_prefix(vl):
    engine = Engine(vl.model, vl.projector)
    with vl.projector.register_forward_hook(lambda _, __, rows: torch.ones_like(rows)):
        finished(engine, submit(engine, user([TALL, "Hi"])))
        turned = finished(engine, submit(engine, user([TALL.transpose(2), "Hi"])))
    assert turned.cached_tokens == turned.prompt.media[0].positions[2]  # where their rows part


def test_drafts_after_an_image_are_those_of_the_block_over_the_whole_text(monkeypatch):
    qwen, seen = load("qwen35"), []
    engine = Engine(qwen.model, qwen.projector, chunk=20)
    engine.load_assistant(qwen.model.path, 2)

    watch_drafts(monkeypatch, seen, "tokens")
    generation = finished(engine, submit(engine, user([WIDE, "Hi"]), count=8))
    assert_is_cold(qwen, generation)
    theirs, (reply, drafts, rows) = qwen.tiny.reference, seen[1]
    arguments = their_inputs(qwen.tiny, generation.prompt.ids + reply + drafts[:1], [WIDE])
    states = theirs.model(**arguments, use_cache=False, output_hidden_states=True)
    positions, _ = theirs.model.get_rope_index(**arguments)
    embeddings = states.hidden_states[0]
    hidden = torch.nn.functional.pad(states.last_hidden_state[:, :-2], (0, 0, 1, 0))
    for row in rows:
        count = hidden.shape[1]
        last = qwen.tiny.drafting(embeddings[:, :count], hidden, positions[..., :count])[:, -1:]
        assert error(row, theirs.lm_head(last[0, 0])) < 1e-4
        hidden = torch.cat([hidden, last], 1)
    assert len(rows) == 2


def test_packed_steps_after_an_image_are_replayed(qwen, monkeypatch):
    def capture(function, *others, original=ops.capture):
        result, replay = original(function, *others)
        replayed.append(replay is not function)
        return result, replay

    replayed, model = [], load_model(qwen.tiny.gguf("Q8_0"), "cpu")
    projector = load_projector(qwen.tiny.mmproj("Q8_0"), "cpu")
    assert error(projector.encode_image(WIDE), qwen.projector.encode_image(WIDE)) < 0.05

    def answer():
        engine = Engine(model, projector)
        finished(engine, submit(engine, user(["Hi"]), count=3))  # its capture serves the next reply
        return finished(engine, submit(engine, user(TWO_IMAGES))).logprobs

    monkeypatch.setattr(ops, "capture", capture)
    fast = answer()
    assert replayed and all(replayed)
    model.replayable = False
    assert answer() == fast


def test_the_server_answers_as_transformers_does(qwen):
    url = f"data:image/png;base64,{base64.b64encode(encode('PNG', WIDE)).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Hi"}]
    with serving(Engine(qwen.model, qwen.projector)) as site:
        messages = [{"role": "user", "content": content}]
        reply = site.chat(messages, max_tokens=1, temperature=0, logprobs=True)
    _, expected = inputs_of(qwen, [WIDE, "Hi"])
    assert reply.usage.prompt_tokens == len(expected)
    best = float(expected[-1].log_softmax(0).max())
    assert reply.choices[0].logprobs.content[0].logprob == pytest.approx(best, abs=1e-4)


def test_deepstack_features_move_with_their_block_and_pass_adapters(vl):
    model = load_model(vl.tiny.gguf(), "cpu", "float32")
    (ids, embeddings, _), expected = inputs_of(vl, TWO_IMAGES)
    parameters = ailia_py.attach_lora(model, rank=2)

    class Idle(torch.nn.Module):
        def forward(self, x, *_):
            return x

    model.blk.insert(0, Idle())
    with pytest.warns(RuntimeWarning, match="Idle"):
        logits = model(ids, embeddings=embeddings)[0]
    assert error(logits.detach(), expected) < 1e-4
    logits[-1, 7].backward()
    assert all(each.grad is not None for each in parameters)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.tuples(*[st.integers(1, 5)] * 3), max_size=4), st.data())
def test_positions_are_those_of_transformers_however_they_are_written(images, data):
    tiny = tiny_qwen_vision(architecture="qwen3vl")
    ids = [token for *grid, text in images for token in grid_ids(*grid) + [7] * text] + [7]
    grids = torch.tensor([[1, 2 * rows, 2 * columns] for rows, columns, _ in images])
    arguments = their_inputs(tiny, ids, [])
    expected, _ = tiny.reference.model.get_rope_index(**arguments, image_grid_thw=grids)
    cut = data.draw(st.integers(0, len(ids)))
    positions = SequencePositions([*ids[:cut], 7, *grid_ids(2, 3)])
    positions.write(cut, ids[cut:])
    assert positions.read(0, len(ids)) == expected[:, 0].tolist()


@settings(max_examples=100, deadline=None, derandomize=True)
@given(*[st.integers(1, 600) | st.integers(1, 250_000)] * 2, st.none() | st.integers(1, 16384))
def test_images_are_sized_as_in_transformers_and_within_the_budget(width, height, budget):
    file = GGUFFile(tiny_qwen_vision(architecture="qwen3vl").mmproj())
    columns, rows = Qwen3VLPreprocessor(file, budget).grid(width, height)
    most = budget or 48
    assert min(columns, rows) >= 1 and columns * rows <= most
    if max(width, height) <= 200 * min(width, height):
        size = smart_resize(height, width, 32, min(4, most) * 32**2, most * 32**2)
        assert (32 * rows, 32 * columns) == size or size[0] * size[1] > most * 32**2


def test_a_file_that_states_no_range_has_that_of_llama_cpp(vl, tmp_path):
    keys = dict.fromkeys(["clip.vision.image_min_pixels", "clip.vision.image_max_pixels"])
    file = GGUFFile(rewrite(vl.tiny.mmproj(), tmp_path / "mmproj.gguf", keys))
    grids = map(Qwen3VLPreprocessor(file, None).grid, (20, 640, 9000), (10, 480, 9000))
    assert list(grids) == [(4, 2), (20, 15), (64, 64)]


def test_an_image_without_its_grid_is_refused(qwen):
    (ids, embeddings, _), _ = inputs_of(qwen, [WIDE])
    with pytest.raises(InvalidInputError, match="row and column"):
        qwen.model(ids.clamp(min=-1), embeddings=embeddings)
    step = replace(KVCache(qwen.model).step(ids.shape[1]), sequence=None)
    with pytest.raises(InvalidInputError, match="needs `positions`"):
        qwen.model(ids, step, embeddings=embeddings)
    engine = Engine(qwen.model, qwen.projector)
    prompt = engine.prompt([user([WIDE])])
    with pytest.raises(InvalidInputError, match="projector's layout"):
        engine.submit(replace(prompt, ids=ids[0].clamp(min=-1).tolist()))


def test_projectors_of_other_models_are_refused(vl):
    qwen35, llama = load("qwen35"), load_model(tiny_llama().gguf(), "cpu")
    for model, projector, cause in (
        (vl.model, qwen35.projector, "0 DeepStack layers"),
        (qwen35.model, vl.projector, "2 DeepStack layers"),
        (llama, qwen35.projector, "M-RoPE"),
        (qwen35.model, load_projector(tiny_idefics3().mmproj(), "cpu"), "M-RoPE"),
    ):
        with pytest.raises(InvalidInputError, match=cause):
            Engine(model, projector)


@pytest.mark.parametrize(
    ("metadata", "tensors", "kind", "cause"),
    [
        ({"qwen3vl.rope.dimension_sections": [6, 5, 4, 1]}, {}, BrokenFileError, "three counts"),
        ({"qwen3vl.n_deepstack_layers": 4}, {}, BrokenFileError, "4, of 3 blocks"),
        ({"clip.vision.spatial_merge_size": 4}, {}, UnsupportedError, "spatial_merge_size"),
        ({"clip.vision.is_deepstack_layers": [True]}, {}, BrokenFileError, "3 booleans"),
        ({"clip.vision.is_deepstack_layers": None}, {}, UnsupportedError, "v.deepstack"),
        ({}, {"v.position_embd.weight": np.ones((24, 64))}, BrokenFileError, "no square"),
    ],
)
def test_files_that_would_run_wrongly_are_refused(vl, metadata, tensors, kind, cause, tmp_path):
    is_model = any(key.startswith("qwen3vl.") for key in metadata)
    source, load = (
        (vl.tiny.gguf("Q8_0"), load_model) if is_model else (vl.tiny.mmproj(), load_projector)
    )
    with pytest.raises(kind, match=cause):
        load(rewrite(source, tmp_path / "other.gguf", metadata, tensors), "cpu")


@pytest.mark.parametrize(
    "setting", [{"temporal_patch_size": 1}, {"deepstack_visual_indexes": [0, 3]}]
)
def test_checkpoints_that_a_gguf_cannot_hold_are_refused(vl, setting, tmp_path):
    folder = shutil.copytree(vl.tiny.folder, tmp_path / "copy")
    check_model(folder)
    check_projector(folder)
    config = json.loads((folder / "config.json").read_text())
    config["vision_config"] |= setting
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(UnsupportedError, match=next(iter(setting))):
        check_projector(folder)
