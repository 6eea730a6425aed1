"""Batches and scores on SmolLM2-135M's trained weights. `-s` prints what docs/checks.md quotes."""

import time

import pytest
import torch

import ailia_py
from ailia_loaders.convert import convert

pytestmark = pytest.mark.slow

TOPICS = [
    "rain",
    "the moon",
    "a very old bridge over a river",
    "bread",
    "chess",
    "cats",
    "tea",
    "7",
]
CHATS = [[{"role": "user", "content": f"Write a few lines about {each}."}] for each in TOPICS]


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_batch_gives_the_single_calls_replies(smollm, temperature):
    model = ailia_py.load_model(smollm, "cpu")
    settings = {"max_tokens": 32, "sampling": ailia_py.Sampling(temperature=temperature)}
    ailia_py.generate(model, CHATS, max_tokens=3)  # compiles the kernels
    ailia_py.generate(model, CHATS[0], max_tokens=3)
    start = time.process_time()
    batch = [each.ids for each in ailia_py.generate(model, CHATS, **settings)]
    middle = time.process_time()
    alone = [ailia_py.generate(model, each, **settings).ids for each in CHATS]
    print(f"batch {middle - start:.1f} s, single calls {time.process_time() - middle:.1f} s of CPU")
    assert batch == alone


def test_scores_are_transformers(smollm, tmp_path):
    import transformers
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.txt", "model.safetensors"]
    folder = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=patterns)
    convert(folder, tmp_path / "model.gguf", "BF16")
    model = ailia_py.load_model(tmp_path / "model.gguf", "cpu", exact=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer, worst = transformers.AutoTokenizer.from_pretrained(folder), 0.0
    question = [{"role": "user", "content": "What is the capital of France?"}]
    header = tokenizer.apply_chat_template(question, tokenize=False, add_generation_prompt=True)
    cases = [  # the prompt, its text, the part of that which is not scored, and continuations
        (question, header, header, ["Paris.<|im_end|>", "東京 🙂"]),
        ("France's capital is ", "France's capital is ", "France's capital is", ["Paris", "12"]),
        ("She lives in Par", "She lives in Par", "She lives in", ["is now", "aguay"]),
    ]
    for prompt, text, given, endings in cases:
        start = len(tokenizer.encode(given))
        for ending, score in zip(endings, ailia_py.score(model, prompt, endings), strict=True):
            ids = tokenizer.encode(text + ending)
            with torch.no_grad():
                rows = theirs(torch.tensor([ids])).logits[0, start - 1 : -1].log_softmax(-1)
            assert score.ids == ids[start:]
            truth = rows[range(len(rows)), score.ids]
            worst = max(worst, float((torch.tensor(score.logprobs) - truth).abs().max()))
    print(f"largest difference of a token's log-probability: {worst:.1e}")
    assert worst < 2e-4
