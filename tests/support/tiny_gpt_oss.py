"""A tiny seeded gpt-oss, in floats or in MXFP4. See `support.tiny` for its use."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from support import tiny_tokenizers
from support.constrained import HARMONY_MARKERS, HARMONY_TEMPLATE
from support.tiny import LLAMA, Tiny, _cached, randomize

YARN = {
    "rope_type": "yarn",
    "rope_theta": 150_000.0,
    "factor": 32.0,
    "original_max_position_embeddings": 4096,
    "truncate": False,
}
GPT_OSS = LLAMA | {
    "hidden_size": 96,
    "intermediate_size": 64,
    "num_hidden_layers": 3,
    "head_dim": 64,
    "num_attention_heads": 6,
    "num_local_experts": 6,
    "num_experts_per_tok": 2,
    "sliding_window": 8,
    "max_position_embeddings": 131_072,
    "rope_parameters": YARN,
}


@_cached
def tiny_gpt_oss(*, mxfp4=False, **overrides):
    """Its experts' products are large enough for the activation to clamp some."""
    config = transformers.GptOssConfig(**GPT_OSS | overrides, experts_implementation="eager")
    model, packed = randomize(transformers.GptOssForCausalLM(config), 0), {}
    torch.manual_seed(0)
    for name, tensor in model.named_parameters():
        if name.endswith("sinks"):
            tensor.normal_(1, 2)
        elif name.endswith("_proj"):
            count, columns, rows = tensor.shape
            blocks = torch.randint(256, (count, rows, columns // 32, 16), dtype=torch.uint8)
            least = 123 if "gate_up" in name else 117
            scales = torch.randint(least, least + 3, blocks.shape[:-1], dtype=torch.uint8)
            tensor.copy_(convert_moe_packed_tensors(blocks, scales))
            packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    tokenizer = tiny_tokenizers.byte_level_tokenizer(HARMONY_MARKERS)
    tiny = Tiny(model, tokenizer, HARMONY_TEMPLATE, bos_token="<|start|>", eos_token="<|return|>")
    if mxfp4:
        weights, settings = tiny.folder / "model.safetensors", tiny.folder / "config.json"
        kept = {x: y.clone() for x, y in load_file(weights).items() if not x.endswith("_proj")}
        save_file(kept | packed, weights)
        quantized = {"quantization_config": {"quant_method": "mxfp4"}}
        settings.write_text(json.dumps(json.loads(settings.read_text()) | quantized))
    return tiny
