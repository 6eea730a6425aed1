"""The ailia contract, as tests of any library that exports its functions. See docs/api.md."""

import os
from pathlib import Path

import numpy as np
import pytest
import soundfile

from support import pictures
from support.c_client import Client, load_library

_OTHER_LIBRARY = os.environ.get("AILIA_LLM_LIBRARY")


def pytest_configure(config):
    config.addinivalue_line("markers", "choice: the vendor does not state this; it is our choice")


@pytest.fixture(scope="session", params=[_OTHER_LIBRARY] if _OTHER_LIBRARY else ["capi", "built"])
def library(request):
    return load_library(request.param)


def _model_file(part):
    if "AILIA_LLM_MODEL" not in os.environ and not _OTHER_LIBRARY:
        from support.talker import talker

        return getattr(talker(), part)
    if not (path := os.environ.get(variable := f"AILIA_LLM_{part.upper()}")):
        pytest.skip(f"{variable} is not set")
    return Path(path).absolute()


@pytest.fixture(scope="session")
def model():
    return _model_file("model")


@pytest.fixture(scope="session")
def projector():
    return _model_file("projector")


@pytest.fixture(scope="session")
def assistant():
    return _model_file("assistant")


@pytest.fixture(scope="session")
def image(tmp_path_factory):
    path = tmp_path_factory.mktemp("media") / "図 1.png"
    pictures.picture().resize((96, 72)).save(path)
    return path


@pytest.fixture(scope="session")
def sound(image):
    path = image.with_name("tone.wav")
    soundfile.write(path, 0.3 * np.sin(np.arange(8000) / 6), 16_000)
    return path


@pytest.fixture
def create(library):
    """Makes handles, and destroys them after the test."""
    clients = []
    yield lambda: clients.append(Client(library)) or clients[-1]
    for client in clients:
        client.Destroy()


@pytest.fixture
def new(create):
    """A handle with no model."""
    return create()


@pytest.fixture
def llm(create, model):
    """A handle with a model, decoding greedily."""
    client = create()
    return client.ok(client.open(model)).ok(client.sampling(temp=0))


@pytest.fixture
def vlm(llm, projector):
    return llm.ok(llm.open_projector(projector))
