"""A published Gemma 3 file, against transformers reading the same file."""

import os
from pathlib import Path

import pytest
import torch
import transformers

from ailia_py import load_model

CODES = "".join(f"Room {n} opens with {n * 3571 % 9000 + 1000}.\n" for n in range(1, 31))


@pytest.mark.skipif("GEMMA3_GGUF" not in os.environ, reason="set GEMMA3_GGUF to a 270M or 1B file")
@torch.no_grad()
def test_log_probabilities_match_transformers():
    path = Path(os.environ["GEMMA3_GGUF"])
    model = load_model(path, "cpu", "float32")
    ids = torch.tensor([[model.tokenizer.bos_id, *model.tokenizer.encode(CODES + CODES)]])
    assert ids.shape[1] > model.config.layers[0].scoring.window
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        path.parent, gguf_file=path.name, dtype=torch.float32
    )
    ours, theirs = (
        logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
        for logits in (model(ids), reference(ids).logits)
    )
    gap = float((ours - theirs).abs().max())
    print(f"{ids.shape[1]} tokens, loss {-ours.mean():.3f}, largest difference {gap:.1e}")
    assert gap < 1e-4
