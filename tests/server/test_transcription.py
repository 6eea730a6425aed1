"""Through OpenAI's own package. The model is seeded, so it is told what to say."""

import contextlib

import openai
import pytest
import requests
from hypothesis import given, settings
from hypothesis import strategies as st

from ailia_py.server import ApiError, Service
from ailia_py.server.transcription import TRANSCRIPTION_URL, read_form, transcribe
from support.recordings import encode, tone

WAV = encode(tone(16_000, 0.2), 16_000)


def create(site, data=WAV, **fields):
    return site.client.audio.transcriptions.create(model="any", file=("a.wav", data), **fields)


def test_each_format_and_the_stream_give_the_models_words(gemma):
    gemma.say(*["Good day."] * 4)
    whole = create(gemma, language="en", temperature=0.2)
    assert (whole.text, whole.usage.type) == ("Good day.", "tokens")
    assert create(gemma, response_format="text") == "Good day.\n"
    verbose = create(gemma, response_format="verbose_json")
    assert (verbose.text, verbose.duration) == ("Good day.", pytest.approx(0.2))
    *deltas, done = create(gemma, stream=True)
    assert "".join(each.delta for each in deltas) == done.text == "Good day."


def test_the_model_gets_the_recording_and_the_hints(gemma):
    form = {"file": WAV, "language": "ja", "prompt": "Kyoto <turn|>", "vad": "1"}
    job = transcribe(Service(gemma.engine, "tiny", thinking=True), form)
    prompt = job.choices[0].prompt
    text = gemma.engine.model.tokenizer.decode(token for token in prompt.ids if token >= 0)
    assert "'ja'" in text and "Kyoto <turn|>" in text
    assert prompt.media[0].media.decode().numpy() == pytest.approx(tone(16_000, 0.2), abs=1e-4)
    assert (job.ignored, prompt.thinking) == (["vad"], False)


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"data": b"no sound"}, "file", "cannot decode"),
        ({"response_format": "srt"}, "response_format", "verbose_json"),
        ({"timestamp_granularities": ["word"]}, "timestamp_granularities[]", "not supported"),
    ],
)
def test_a_refusal_names_its_field(gemma, fields, param, words):
    with pytest.raises(openai.BadRequestError, match=words) as caught:
        create(gemma, **fields)
    assert (caught.value.param, "messages" in caught.value.message) == (param, False)


def test_a_transcript_that_never_ends_is_no_success(gemma, monkeypatch):
    monkeypatch.setattr("ailia_py.server.transcription._SPARE_TOKENS", 0)
    gemma.say("la " * 20)
    with pytest.raises(openai.BadRequestError, match="unfinished after 5 tokens"):
        create(gemma)


def test_a_deaf_model_and_a_body_that_is_no_form(llama):
    with pytest.raises(openai.BadRequestError, match="cannot hear"):
        create(llama)
    assert "multipart" in llama.post({}, TRANSCRIPTION_URL).json()["error"]["message"]


@settings(max_examples=40)
@given(st.binary(max_size=40), st.text(min_size=1, max_size=9), st.integers(0, 300), st.binary())
def test_a_form_is_read_back_and_a_damaged_one_is_the_clients_fault(data, text, cut, noise):
    sent = requests.Request("POST", "http://a", data={"prompt": text}, files={"file": data})
    body, kind = (prepared := sent.prepare()).body, prepared.headers["Content-Type"]
    assert read_form(body, kind) == {"prompt": text, "file": data}
    with contextlib.suppress(ApiError):
        read_form(body[:cut] + noise + body[cut + 1 :], kind)
