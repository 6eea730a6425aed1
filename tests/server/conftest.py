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
