import pytest

from ailia_py import load_model, load_projector
from support.serving import ScriptedEngine, serving
from support.tiny import tiny_gemma4, tiny_llama


@pytest.fixture(scope="session")
def llama_model():
    return load_model(tiny_llama().gguf(), "cpu", "float32")


@pytest.fixture(scope="module")
def llama(llama_model):
    """Text only; its tools are listed in the system prompt."""
    with serving(ScriptedEngine(llama_model, parallel=4, n_ctx=2048, threads=1)) as site:
        yield site


@pytest.fixture(scope="module")
def gemma():
    """With thoughts, images and audio."""
    tiny = tiny_gemma4()
    model = load_model(tiny.gguf(), "cpu", "float32")
    projector = load_projector(tiny.mmproj(), "cpu", "float32", image_tokens=16)
    with serving(ScriptedEngine(model, projector, parallel=2, threads=1)) as site:
        yield site


@pytest.fixture
def submitted(gemma, monkeypatch):
    """The generations that `gemma` starts."""
    generations, submit = [], gemma.engine.submit

    def watched(*arguments, **options):
        generations.append(submit(*arguments, **options))
        return generations[-1]

    gemma.say()
    monkeypatch.setattr(gemma.engine, "submit", watched)
    return generations


@pytest.fixture
def shown(gemma, submitted):
    """Gives the text of the last prompt that `gemma` got."""
    decode = gemma.engine.model.tokenizer.token_bytes
    return lambda: b"".join(
        decode(token, special=True) for token in submitted[-1].prompt.ids if token >= 0
    ).decode()
