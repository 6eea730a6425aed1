"""The full-size Gemma 4 E2B projector, with seeded weights, against llama.cpp's embeddings."""

import subprocess
import sys

import numpy as np
import pytest

from ailia_py.projectors import load_projector


@pytest.fixture(scope="module")
def mmproj(shared, tmp_path_factory):
    path = tmp_path_factory.mktemp("stand-in") / "mmproj.gguf"
    subprocess.run([sys.executable, shared / "gemma4/standin.py", "mmproj", path], check=True)
    yield path
    path.unlink()  # a gigabyte


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "weights", "tolerance"),
    [
        ("image", "float32", 0.01),
        ("image", "packed", 0.03),
        ("audio", "float32", 0.02),
        ("audio", "packed", 0.03),
    ],
)
def test_embeddings(shared, mmproj, kind, weights, tolerance):
    folder = shared / "gemma4/reference"
    reference = np.load(folder / f"{kind}.npz")["embeddings"].astype(np.float32)
    encode = getattr(load_projector(mmproj, "cpu", weights), f"encode_{kind}")
    ours = encode(folder / {"image": "shapes.png", "audio": "speech.wav"}[kind]).numpy()
    assert ours.shape == reference.shape
    assert np.linalg.norm(ours - reference) < tolerance * np.linalg.norm(reference)
