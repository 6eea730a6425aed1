"""Full-size Gemma 4 E2B files with seeded weights, against recorded logits."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from ailia_loaders.media import open_media
from ailia_py import Engine, KVCache, load_model, load_projector
from ailia_py.chat import message_from_struct
from support.blocks import error

MEDIA = {
    "image": ("shapes.png", "<__media__>Describe this image."),
    "audio": ("speech.wav", "Transcribe this.<__media__>"),
}
MODES = ["float32", "packed"]
VARIANTS = ["stock_Q4_K_M", "bartowski_Q4_K_M", "google_qat_Q4_0", "ggml_org_Q4_0", "ggml_org_Q8_0"]


def write(shared, path, *arguments):
    subprocess.run([sys.executable, shared / "gemma4/standin.py", *arguments, path], check=True)
    return path


@pytest.fixture(scope="module")
def files(shared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand-in")
    paths = [write(shared, folder / f"{part}.gguf", part) for part in ("text", "mmproj")]
    yield paths
    for path in paths:
        path.unlink()


@pytest.fixture(scope="module", params=["packed", "float32"])
def engine(request, files):
    model, projector = files
    return Engine(
        load_model(model, None, request.param), load_projector(projector, None, request.param)
    )


@pytest.mark.slow
def test_text_logits(shared, engine):
    recorded, model = np.load(shared / "gemma4/reference/text.npz"), engine.model
    ids = torch.tensor(recorded["ids"]).long()[None]
    step = KVCache(model).step(ids.shape[1])
    step.wanted = torch.tensor(recorded["rows"], device=model.device).long()
    found = error(model(ids, step)[0, :, ::64].cpu(), recorded["transformers"])
    print(f"{model.weight_mode}, text: {found:.2g}")
    assert found < (0.10 if model.weight_mode == "packed" else 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", MEDIA)
def test_media_logits(shared, engine, kind):
    recorded, model = np.load(shared / f"gemma4/reference/{kind}.npz"), engine.model
    name, content = MEDIA[kind]
    media = open_media(kind, shared / "gemma4/reference" / name)
    prompt = engine.prompt([message_from_struct("user", content, [media])])
    assert prompt.ids == recorded["ids"].tolist()
    ids = torch.tensor([prompt.ids], device=model.device)
    embeddings = model.embed(ids, engine.projector.encode(media))
    logits = model(ids, KVCache(model).step(ids.shape[1], last_only=True), embeddings=embeddings)
    found = error(logits[0, 0, ::64].cpu(), recorded["llama_cpp"].reshape(-1))
    print(f"{model.weight_mode}, {kind}: {found:.2g}")
    assert found < (0.18 if model.weight_mode == "packed" else 0.12)


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_other_publishers_are_no_further_from_float32_than_in_llama_cpp(shared, tmp_path, variant):
    """Both sides round activations, so neither is the other's truth."""
    llama_cpp = pytest.importorskip("llama_cpp")
    path = write(shared, tmp_path / "variant.gguf", "--variant", variant, "text")
    ids = np.load(shared / "gemma4/reference/text.npz")["ids"][:16].tolist()
    truth, packed = (load_model(path, "cpu", mode)(torch.tensor([ids]))[0] for mode in MODES)
    peer = llama_cpp.Llama(str(path), n_ctx=32, logits_all=True, verbose=False)
    peer.eval(ids)
    ours, theirs = error(packed, truth), error(peer.scores[:16], truth)
    path.unlink()
    print(f"{variant}: {ours:.2g}, llama.cpp {theirs:.2g}")
    assert ours < 1.25 * theirs
    assert theirs < 0.5  # unrelated logits would be 1.4 apart
