"""llama.cpp reads what we write, so our converter and our loader cannot share a mistake."""

import copy

import pytest
import torch

from ailia_loaders.convert import FILE_TYPES
from ailia_loaders.gguf.file import GGUFFile
from support.tiny import tiny_gemma4, tiny_idefics3, tiny_llama

llama_cpp = pytest.importorskip("llama_cpp")

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
MODELS = {
    "llama": tiny_llama,
    "llama 3": lambda: tiny_llama(
        rope_parameters=LLAMA3_ROPE, tie_word_embeddings=True, head_dim=64
    ),
    "llama with biases and linear scaling": lambda: tiny_llama(
        attention_bias=True,
        mlp_bias=True,
        rope_parameters={"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0},
    ),
    "mistral": lambda: tiny_llama(model_type="mistral"),
    "idefics3": tiny_idefics3,
    "gemma4": tiny_gemma4,
    "gemma4 like the 31B": lambda: tiny_gemma4(
        vision=False,
        audio=False,
        attention_k_eq_v=True,
        num_global_key_value_heads=1,
        num_kv_shared_layers=0,
        hidden_size_per_layer_input=0,
        final_logit_softcapping=None,
    ),
}


def open_in_llama_cpp(path, **options):
    return llama_cpp.Llama(str(path), n_threads=1, n_threads_batch=1, verbose=False, **options)


def with_tabulated_gelu(model):
    """llama.cpp looks GELU up in a float16 table, which alone moves the logits by 1e-3."""
    model = copy.deepcopy(model)
    for module in model.modules():
        if "GELU" in type(module).__name__:
            module.register_forward_pre_hook(lambda _, inputs: inputs[0].half().float())
            module.register_forward_hook(lambda _, inputs, output: output.half().float())
    return model


@pytest.mark.parametrize("name", MODELS)
def test_logits_agree_with_transformers(name):
    tiny = MODELS[name]()
    ids = torch.randint(5, 450, (1, 40), generator=torch.Generator().manual_seed(0))
    model = open_in_llama_cpp(tiny.gguf(), n_ctx=64, logits_all=True, type_k=0, type_v=0)
    model.eval(ids[0].tolist())
    expected = with_tabulated_gelu(tiny.reference)(ids).logits[0]
    assert (torch.from_numpy(model.scores[:40]) - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("build", [tiny_llama, tiny_idefics3, tiny_gemma4])
def test_tokens_agree_with_tokenizers(build):
    tiny = build()
    text = "<|im_start|><|turn>The capital of 2024's Japan,\n\n世界 é!<image><|tool_call> is<turn|>"
    model = open_in_llama_cpp(tiny.gguf(), vocab_only=True)
    ids = model.tokenize(text.encode(), add_bos=False, special=True)
    assert ids == tiny.tokenizer.encode(text).ids


@pytest.mark.parametrize(
    ("build", "type"),
    [
        *((tiny_llama, type) for type in ("Q8_0", "Q6_K", "Q5_K_S", "Q4_K_S", "Q4_0", "F16")),
        (lambda: tiny_llama(hidden_size=96, head_dim=32, intermediate_size=48), "Q5_K_M"),
        (tiny_gemma4, "Q4_K_M"),
    ],
)
def test_types_are_those_of_llama_quantize(build, type, tmp_path):
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype, settings.nthread = FILE_TYPES[type].code, 1
    output = tmp_path / "theirs.gguf"
    assert llama_cpp.llama_model_quantize(bytes(build().gguf("BF16")), bytes(output), settings) == 0
    ours, theirs = (
        {name: tensor.type for name, tensor in GGUFFile(path).tensors.items()}
        for path in (build().gguf(type), output)
    )
    assert ours == theirs


@pytest.mark.parametrize(("build", "hears"), [(tiny_idefics3, False), (tiny_gemma4, True)])
def test_projectors_load(build, hears):
    mtmd = pytest.importorskip("llama_cpp.mtmd_cpp")
    model = open_in_llama_cpp(build().gguf(), n_ctx=64)
    settings = mtmd.mtmd_context_params_default()
    settings.n_threads, settings.warmup = 1, False
    projector = mtmd.mtmd_init_from_file(bytes(build().mmproj("F16")), model.model, settings)
    assert projector
    assert mtmd.mtmd_support_vision(projector)
    assert mtmd.mtmd_support_audio(projector) == hears
    mtmd.mtmd_free(projector)
