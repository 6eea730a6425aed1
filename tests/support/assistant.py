"""A tiny seeded MTP assistant for `tiny_gemma4()`, as a transformers model and as a GGUF."""

import functools

import gguf
import transformers

from support.rewrite import rewrite
from support.tiny import GEMMA4, randomize, tiny_gemma4

LAYERS = ["sliding_attention", "full_attention"]
NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "model.layers": "blk",
    "pre_projection": "nextn.pre_projection",
    "post_projection": "nextn.post_projection",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "layer_scalar": "layer_output_scale.weight",
}


@functools.cache
def tiny_assistant():
    """The transformers model, and the path of its GGUF."""
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "layer_types": LAYERS,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": False,
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
        "final_logit_softcapping": None,
    }
    config = transformers.Gemma4AssistantConfig(
        text_config=GEMMA4 | sizes, backbone_hidden_size=256
    )
    model = randomize(transformers.Gemma4AssistantForCausalLM(config), seed=1)

    target = tiny_gemma4().gguf()
    reader = gguf.GGUFReader(target)
    inherited = {
        key: field.contents() for key, field in reader.fields.items() if key.startswith("gemma4.")
    }
    own = {key.removeprefix("gemma4."): value for key, value in inherited.items()} | {
        "block_count": 2,
        "nextn_predict_layers": 2,
        "embedding_length": 64,
        "embedding_length_out": 256,
        "embedding_length_per_layer_input": 0,
        "feed_forward_length": 128,
        "attention.head_count_kv": 2,
        "attention.shared_kv_layers": 2,
        "attention.sliding_window_pattern": [True, False],
        "final_logit_softcapping": None,
    }
    metadata = dict.fromkeys(inherited) | {
        f"gemma4-assistant.{key}": value for key, value in own.items()
    }
    metadata["general.architecture"] = "gemma4-assistant"
    tensors = {tensor.name: None for tensor in reader.tensors if tensor.name != "rope_freqs.weight"}
    for name, tensor in model.state_dict().items():
        for theirs, ours in NAMES.items():
            name = name.replace(theirs, ours)
        tensors[name] = tensor.numpy()
    del tensors["lm_head.weight"]
    return model, rewrite(target, target.with_name("assistant.gguf"), metadata, tensors)
