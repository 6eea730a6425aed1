import pytest
import torch

import ailia_py
from ailia_py.errors import InvalidInputError, StateError
from support.blocks import error
from support.tiny import tiny_gemma4, tiny_idefics3

MESSAGES = [{"role": "user", "content": "Hello"}]


def test_ids_are_continued_as_transformers_continues_them(tiny, exact, ids):
    truth = tiny.reference.generate(ids, max_new_tokens=5, do_sample=False)[0, ids.shape[1] :]
    for form in (ids, ids[0], ids[0].tolist(), ids[0].numpy()):
        reply = ailia_py.generate(exact, form, max_tokens=5)
        assert (reply.ids, reply.finish) == (truth.tolist(), "length")


def test_a_stream_is_lazy_and_adds_up_to_the_whole_reply(packed):
    settings = {"max_tokens": 12, "sampling": ailia_py.Sampling(temperature=1, seed=3)}
    whole = ailia_py.generate(packed, MESSAGES, **settings)
    reply = ailia_py.generate(packed, MESSAGES, stream=True, **settings)
    assert (reply.ids, reply.finish) == ([], None)
    first = next(iter(reply))
    assert len(reply.ids) == 1
    assert first + "".join(reply) == reply.text == whole.text != ""
    assert reply.ids == whole.ids != ailia_py.generate(packed, MESSAGES, max_tokens=12).ids


def test_a_reply_joins_the_history(packed):
    reply = ailia_py.generate(packed, MESSAGES, max_tokens=4)
    mixed, plain = (
        ailia_py.prepare_inputs(packed, [*MESSAGES, answer, *MESSAGES]).ids
        for answer in (reply.message, {"role": "assistant", "content": reply.text})
    )
    assert torch.equal(mixed, plain)


def test_prepared_inputs_are_what_generation_reads(media_messages):
    model = ailia_py.load_model(tiny_gemma4().gguf(), "cpu", "float32")
    projector = ailia_py.load_projector(tiny_gemma4().mmproj(), "cpu", "float32", image_tokens=4)
    ids, embeddings, (image, audio) = ailia_py.prepare_inputs(model, media_messages, projector)
    assert (image.kind, audio.kind) == ("image", "audio") and not embeddings.requires_grad
    assert image.positions + audio.positions == (ids[0] < 0).nonzero()[:, 0].tolist()
    assert torch.equal(embeddings[0, image.positions], projector.vision(*image.pieces))
    with ailia_py.record(model) as passes:
        reply = ailia_py.generate(model, media_messages, projector, max_tokens=1)
    assert error(passes[0].hidden_states[0], embeddings) < 1e-6
    assert reply.ids == [int(model(ids, embeddings=embeddings)[0, -1].argmax())]


def test_a_tiled_image_has_a_piece_for_each_tile(media_messages):
    media_messages[0]["content"].pop()
    model = ailia_py.load_model(tiny_idefics3().gguf(), "cpu")
    projector = ailia_py.load_projector(tiny_idefics3().mmproj(), "cpu", image_tokens=20)
    [span] = ailia_py.prepare_inputs(model, media_messages, projector).media
    assert (len(span.pieces), len(span.positions)) == (5, 20)
    with pytest.raises(StateError, match="projector"):
        ailia_py.prepare_inputs(model, media_messages)


@pytest.mark.parametrize(
    ("prompt", "settings", "cause"),
    [
        ([], {}, "empty"),
        ([5, 100_000], {}, "100000 is not in the vocabulary"),
        (torch.ones(2, 3, dtype=torch.long), {}, r"\[1, tokens\]"),
        (torch.ones(3), {}, "integers"),
        (MESSAGES[0], {}, "list of messages"),
        (None, {}, "list of messages"),
        ([*MESSAGES, "Hello"], {}, "must be an object"),
        ("Hello", {"thinking": True}, "need messages"),
    ],
)
def test_a_bad_prompt_names_its_cause(prompt, settings, cause):
    model = ailia_py.load_model(tiny_idefics3().gguf(), "cpu")
    with pytest.raises(InvalidInputError, match=cause):
        ailia_py.generate(model, prompt, stream=True, **settings)
