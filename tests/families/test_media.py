"""Gemma 3 and the larger Gemma 4 models with images and sounds, against transformers."""

import ctypes

import numpy as np
import pytest
import torch
import transformers
from transformers.models.gemma4_unified import modeling_gemma4_unified

from ailia_loaders.media import open_audio, open_image
from ailia_py.chat import Message
from ailia_py.engine import Engine, Sampling
from ailia_py.errors import InvalidInputError
from ailia_py.models import load_model
from ailia_py.projectors import load_projector
from support.blocks import error
from support.pictures import noise
from support.tiny_families import tiny_gemma3, tiny_large_gemma4

PICTURES = [noise(200, 130), noise(90, 140, seed=1), noise(200, 130, seed=2)]
SOUND = np.random.default_rng(0).normal(0, 0.2, 7000).astype(np.float32)
SIZES = ["gemma3", "12B", "26B", "31B"]


def tiny_of(size):
    return tiny_gemma3() if size == "gemma3" else tiny_large_gemma4(size=size)


def engine_of(size, **options):
    tiny = tiny_of(size)
    projector = load_projector(tiny.mmproj(), "cpu", "float32", image_tokens=70)
    return Engine(load_model(tiny.gguf(), "cpu", "float32"), projector, threads=1, **options)


def prompt_of(engine, pictures, sound=False):
    parts = [open_image(pictures[0]), "and", open_image(pictures[1]), "What is this?"]
    return engine.prompt([Message("user", (*[open_audio((SOUND, 16000))] * sound, *parts))])


def image_inputs(size, pictures):
    if size == "gemma3":
        processor = transformers.Gemma3ImageProcessorPil.from_pretrained(tiny_gemma3().folder)
        return {"pixel_values": processor(pictures, return_tensors="pt")["pixel_values"]}
    inputs = transformers.Gemma4ImageProcessorPil(max_soft_tokens=70)(pictures, return_tensors="pt")
    pixels, places = inputs["pixel_values"], inputs["image_position_ids"]
    if size == "12B":
        pixels, places = zip(*map(merged_patches, pixels, places), strict=True)
        pixels, places = torch.stack(pixels), torch.stack(places)
    return {"pixel_values": pixels, "image_position_ids": places}


def merged_patches(pixels, places):
    """Nine patches of 16 pixels to one of 48, as transformers' processor of the 12B does."""
    real = (places >= 0).all(-1)
    columns, rows = (places.max(0).values + 1) // 3
    squares = pixels[real].view(rows, 3, columns, 3, 16, 16, 3).permute(0, 2, 1, 4, 3, 5, 6)
    grid = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(-1)
    spare = (0, 0, 0, 70 - len(grid))
    pad = torch.nn.functional.pad
    return pad(squares.reshape(len(grid), -1), spare), pad(grid, spare, value=-1)


def reference_logits(size, prompt, pictures):
    reference = tiny_of(size).reference
    ids, kinds = torch.tensor([prompt.ids]), torch.zeros(1, len(prompt.ids), dtype=torch.long)
    inputs = image_inputs(size, pictures)
    for placed in prompt.media:
        ids[0, placed.positions] = getattr(reference.config, f"{placed.media.kind}_token_id")
        kinds[0, placed.positions] = int(placed.media.kind == "image")
        if placed.media.kind == "audio":
            extractor = transformers.Gemma4UnifiedAudioFeatureExtractor()
            inputs |= extractor([SOUND], return_tensors="pt")
    if size == "12B":
        # The masks that its `generate` uses. Its bare `forward` also opens the global layers.
        blocks = modeling_gemma4_unified.get_block_sequence_ids_for_mask(kinds, "cpu")
        inputs["attention_mask"] = modeling_gemma4_unified.create_masks_for_vision_model(
            reference.config.text_config, torch.zeros(*ids.shape, 1), None, None, None, blocks
        )
    inputs["token_type_ids" if size == "gemma3" else "mm_token_type_ids"] = kinds
    return reference(ids, **inputs).logits[0]


def first_logits(engine, prompt):
    """Less their mean, and the number of tokens that were reused."""
    size = engine.model.config.vocabulary
    reply = engine.submit(prompt, Sampling(), max_tokens=1, stop_ids=(), top_logprobs=size)
    list(engine.stream(reply))
    logprobs = torch.tensor([value for _, value in sorted(reply.logprobs[0].top)])
    return logprobs - logprobs.mean(), reply.cached_tokens


@pytest.mark.parametrize("size", SIZES)
def test_images_are_seen_whole_and_sounds_in_order(size):
    engine = engine_of(size)
    model, prompt = engine.model, prompt_of(engine, PICTURES, sound=size == "12B")
    ids = torch.tensor([prompt.ids])
    media = torch.cat([engine.projector.encode(placed.media) for placed in prompt.media])
    expected = reference_logits(size, prompt, PICTURES[:2])
    assert error(model(ids, embeddings=model.embed(ids, media))[0], expected) < 1e-3

    last = expected[-1] - expected[-1].mean()
    for chunk in (1, 7, 512):
        assert error(first_logits(engine_of(size, chunk=chunk), prompt)[0], last) < 1e-3
    model.blk[0].register_forward_hook(lambda *_: None)
    assert error(first_logits(engine, prompt)[0], last) < 1e-3


@pytest.mark.parametrize("size", ["gemma3", "31B"])
def test_a_reused_prefix_stops_before_a_changed_image(size):
    engine, changed = engine_of(size), [PICTURES[0], PICTURES[2]]
    first_logits(engine, prompt_of(engine, PICTURES))
    prompt = prompt_of(engine, changed)
    logits, reused = first_logits(engine, prompt)
    expected = reference_logits(size, prompt, changed)[-1]
    assert reused == prompt.media[1].positions[0] - 1
    assert error(logits, expected - expected.mean()) < 1e-3


def test_prompts_that_share_a_step_keep_their_images_apart():
    engine = engine_of("gemma3", parallel=2, chunk=40)
    prompts = [prompt_of(engine, PICTURES), prompt_of(engine, PICTURES[::-1])]
    replies = [engine.submit(each, max_tokens=1, stop_ids=(), top_logprobs=1) for each in prompts]
    for reply, prompt, pictures in zip(replies, prompts, (PICTURES, PICTURES[::-1]), strict=True):
        list(engine.stream(reply))
        expected = reference_logits("gemma3", prompt, pictures[:2])[-1].log_softmax(0).max()
        assert reply.logprobs[0].top[0][1] == pytest.approx(float(expected), abs=1e-3)


@pytest.mark.parametrize("weights", ["packed", "bfloat16"])
@pytest.mark.parametrize("size", ["gemma3", "12B"])
def test_quantized_projectors(size, weights):
    exact = load_projector(tiny_of(size).mmproj(), "cpu", "float32")
    narrow = load_projector(tiny_of(size).mmproj("Q8_0"), "cpu", weights)
    for media in [open_image(PICTURES[0]), *[open_audio((SOUND, 16000))] * exact.has_audio]:
        assert error(narrow.encode(media), exact.encode(media)) < 0.03


def test_gemma3_has_one_image_size():
    with pytest.raises(InvalidInputError, match="always gives 16"):
        load_projector(tiny_gemma3().mmproj(), "cpu", image_tokens=15)


@pytest.mark.parametrize("size", ["gemma3", "12B", "31B"])
def test_llama_cpp_gives_the_same_embeddings(size):
    llama_cpp = pytest.importorskip("llama_cpp")
    mtmd = pytest.importorskip("llama_cpp.mtmd_cpp")
    tiny = tiny_of(size)
    model = llama_cpp.Llama(str(tiny.gguf()), n_ctx=64, n_threads=1, verbose=False)
    settings = mtmd.mtmd_context_params_default()
    settings.n_threads, settings.warmup = 1, False
    context = mtmd.mtmd_init_from_file(bytes(tiny.mmproj()), model.model, settings)
    assert context
    ours = load_projector(tiny.mmproj(), "cpu", "float32")
    picture = (
        noise(128, 128) if size == "gemma3" else noise(480, 336)
    )  # sizes that stay as they are
    pixels = (ctypes.c_uint8 * len(picture.tobytes())).from_buffer_copy(picture.tobytes())
    cases = [(ours.encode_image(picture), mtmd.mtmd_bitmap_init(*picture.size, pixels))]
    if ours.has_audio:
        samples = SOUND.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        sound = mtmd.mtmd_bitmap_init_from_audio(len(SOUND), samples)
        cases.append((ours.encode_audio((SOUND, 16000)), sound))
    for embeddings, bitmap in cases:
        chunks, marker = mtmd.mtmd_input_chunks_init(), mtmd.mtmd_default_marker()
        text = mtmd.mtmd_input_text(text=marker, text_len=len(marker), parse_special=True)
        bitmaps = (mtmd.mtmd_bitmap_p_ctypes * 1)(bitmap)
        assert mtmd.mtmd_tokenize(context, chunks, ctypes.byref(text), bitmaps, 1) == 0
        chunk = mtmd.mtmd_input_chunks_get(chunks, 1)
        assert mtmd.mtmd_input_chunk_get_n_tokens(chunk) == len(embeddings)
        assert mtmd.mtmd_encode_chunk(context, chunk) == 0
        theirs = np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(context), embeddings.shape)
        assert error(embeddings, theirs) < 1e-3
        mtmd.mtmd_input_chunks_free(chunks)
        mtmd.mtmd_bitmap_free(bitmap)
    mtmd.mtmd_free(context)
