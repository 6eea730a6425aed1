import pytest
import torch

import ailia_py
from support.tiny import tiny_gemma4, tiny_llama


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


@pytest.fixture
def ids():
    """Longer than the tiny Gemma's sliding window."""
    return torch.randint(20, 500, (1, 14), generator=torch.Generator().manual_seed(1))


@pytest.fixture(params=[tiny_llama, tiny_gemma4], ids=["llama", "gemma4"])
def tiny(request):
    return request.param()


@pytest.fixture
def packed(tiny):
    return ailia_py.load_model(tiny.gguf("Q4_K_M"), "cpu")


@pytest.fixture
def exact(tiny):
    return ailia_py.load_model(tiny.gguf(), "cpu", "float32")


@pytest.fixture
def media_messages():
    from PIL import Image

    noise = torch.Generator().manual_seed(2)
    picture = Image.fromarray(torch.randint(256, (50, 60, 3), generator=noise).byte().numpy())
    sound = (torch.randn(4000, generator=noise) * 0.1).numpy()
    content = [
        {"type": "image", "data": picture},
        {"type": "text", "text": "Describe these."},
        {"type": "audio", "data": (sound, 16_000)},
    ]
    return [{"role": "user", "content": content}]


@pytest.fixture
def adapt():
    """Attaches adapters that, unlike new ones, change the model."""

    def attach(model, targets=None, **settings):
        parameters = ailia_py.attach_lora(model, targets, **settings)
        with torch.no_grad():
            for b in parameters[1::2]:
                b.normal_(0, 0.05)
        return parameters

    return attach
