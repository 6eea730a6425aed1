"""Each family's tiny model, through `convert`, against transformers and llama.cpp."""

import copy

import pytest
import torch

from ailia_loaders.gguf.file import GGUFFile
from ailia_py.engine import Engine, Sampling
from ailia_py.models import load_model
from support.blocks import error
from support.rewrite import rewrite
from support.tiny import tiny_llama
from support.tiny_families import (
    tiny_decoder,
    tiny_gemma2,
    tiny_gemma3,
    tiny_large_gemma4,
    tiny_phi4_mini,
)

IDS = torch.randint(5, 450, (1, 40), generator=torch.Generator().manual_seed(0))
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 100.0,
    "factor": 4.0,
    "original_max_position_embeddings": 256,
}
NARROW = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
DEEP = NARROW | {"num_key_value_heads": 1, "query_pre_attn_scalar": 16}


MODELS = {
    "llama 3": lambda: tiny_llama(rope_parameters=LLAMA3, tie_word_embeddings=True, head_dim=64),
    "mistral": lambda: tiny_llama(model_type="mistral", sliding_window=16),
    "qwen2": lambda: tiny_decoder(model_type="qwen2"),
    "qwen3": lambda: tiny_decoder(model_type="qwen3", head_dim=64, tie_word_embeddings=True),
    "qwen3 yarn": lambda: tiny_decoder(
        model_type="qwen3", head_dim=32, rope_parameters=YARN, max_position_embeddings=1024
    ),
    "phi3": lambda: tiny_decoder(model_type="phi3", sliding_window=16),
    "phi-4-mini": tiny_phi4_mini,
    "gemma2": tiny_gemma2,
    "gemma3": tiny_gemma3,
    "gemma3 text": lambda: tiny_gemma3(
        vision=False, num_hidden_layers=2, layer_types=["full_attention", "sliding_attention"]
    ),
    "gemma4 12B": lambda: tiny_large_gemma4(size="12B"),
    "gemma4 26B": lambda: tiny_large_gemma4(size="26B"),
    "gemma4 31B": lambda: tiny_large_gemma4(size="31B"),
}
# The 27B models scale attention differently, and are known by their depth.
WITH_27B = MODELS | {
    "gemma2 27B": lambda: tiny_gemma2(num_hidden_layers=46, **DEEP),
    "gemma3 27B": lambda: tiny_gemma3(vision=False, num_hidden_layers=62, **DEEP),
}


def generate(model, ids, count, **options):
    """Greedy tokens, and the log-probabilities of the whole vocabulary before each."""
    engine = Engine(model, chunk=13, threads=1, **options)
    size = model.config.vocabulary
    generation = engine.submit(
        engine.chat.raw_prompt(ids, add_bos=False),
        Sampling(temperature=0),
        max_tokens=count,
        stop_ids=(),
        top_logprobs=size,
    )
    tokens = list(engine.stream(generation))
    return tokens, torch.tensor([[p for _, p in sorted(row.top)] for row in generation.logprobs])


def centred(scores):
    """Logits and log-probabilities differ by a constant in each row."""
    return scores - scores.mean(-1, keepdim=True)


@pytest.mark.parametrize("name", WITH_27B)
def test_logits_match_transformers(name):
    tiny = WITH_27B[name]()
    model = load_model(tiny.gguf(), "cpu", "float32")
    expected = tiny.reference(IDS).logits
    assert error(model(IDS), expected) < 1e-3
    embeddings = model.embed(IDS).requires_grad_()  # which selects the blocks' plain form
    assert error(model(IDS, embeddings=embeddings).detach(), expected) < 1e-3


@pytest.mark.parametrize("name", MODELS)
def test_the_engine_matches_transformers(name):
    tiny, prompt = MODELS[name](), IDS[0, :30].tolist()
    tokens, logprobs = generate(load_model(tiny.gguf(), "cpu", "float32"), prompt, 6)
    expected = tiny.reference(torch.tensor([prompt + tokens[:-1]])).logits[0, -6:]
    assert error(centred(logprobs), centred(expected)) < 1e-3


@pytest.mark.parametrize("name", MODELS)
def test_packed_weights_run(name):
    path, prompt = MODELS[name]().gguf("Q8_0"), IDS[0, :30].tolist()
    tokens, logprobs = generate(load_model(path, "cpu"), prompt, 4)
    expected = load_model(path, "cpu", "float32")(torch.tensor([prompt + tokens[:-1]]))[0, -4:]
    assert error(centred(logprobs), centred(expected)) < 0.1


def open_in_llama_cpp(path):
    llama_cpp = pytest.importorskip("llama_cpp")
    settings = {"n_threads": 1, "n_threads_batch": 1, "type_k": 0, "type_v": 0}
    return llama_cpp.Llama(str(path), n_ctx=64, logits_all=True, verbose=False, **settings)


@pytest.mark.parametrize("name", WITH_27B)
def test_llama_cpp_reads_the_same_file_alike(name, monkeypatch):
    path = WITH_27B[name]().gguf()
    ids = IDS[:, :16] if name in ("mistral", "phi3") else IDS  # it ignores these two windows
    theirs = open_in_llama_cpp(path)
    theirs.eval(ids[0].tolist())
    # It looks GELU up in a float16 table, which alone moves the logits by 1e-3.
    exact = torch.nn.functional.gelu
    monkeypatch.setattr(
        torch.nn.functional, "gelu", lambda x, **how: exact(x.half().float(), **how).half().float()
    )
    model = load_model(path, "cpu", "float32")
    ours = model(ids, embeddings=model.embed(ids).requires_grad_())[0].detach()
    assert error(ours, theirs.scores[: ids.shape[1]]) < 1e-3


@pytest.mark.parametrize("name", ["phi3", "gemma3", "gemma4 26B"])
def test_types_are_those_of_llama_quantize(name, tmp_path):
    llama_cpp = pytest.importorskip("llama_cpp")
    tiny, output = MODELS[name](), tmp_path / "theirs.gguf"
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype, settings.nthread = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_K_M, 1
    assert llama_cpp.llama_model_quantize(bytes(tiny.gguf()), bytes(output), settings) == 0
    ours, theirs = (
        {name: tensor.type for name, tensor in GGUFFile(path).tensors.items()}
        for path in (tiny.gguf("Q4_K_M"), output)
    )
    assert ours == theirs


def test_longrope_follows_the_text_without_a_cache_and_n_ctx_with_one():
    tiny, prompt = tiny_phi4_mini(), IDS[0, :20].tolist()
    model, reference = load_model(tiny.gguf(), "cpu", "float32"), copy.deepcopy(tiny.reference)
    short, long = reference(IDS[:, :20]).logits[0], reference(IDS).logits[0, :20]
    assert error(short, long) > 0.1
    assert error(model(IDS[:, :20])[0], short) < 1e-3
    for n_ctx, expected in ((24, short), (25, long)):
        _, logprobs = generate(model, prompt, 1, n_ctx=n_ctx)
        assert error(centred(logprobs[0]), centred(expected[-1])) < 1e-3


def test_suppressed_tokens_are_never_sampled(tmp_path):
    path, prompt = MODELS["gemma4 12B"]().gguf(), IDS[0, :5].tolist()
    _, logprobs = generate(load_model(path, "cpu", "float32"), prompt, 1)
    best, second = logprobs[0].topk(2).indices.tolist()
    other = rewrite(path, tmp_path / "other.gguf", {"tokenizer.ggml.suppress_tokens": [best]})
    assert generate(load_model(other, "cpu", "float32"), prompt, 1)[0] == [second]
