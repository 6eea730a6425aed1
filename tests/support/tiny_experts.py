"""Tiny seeded mixtures of experts. See `support.tiny` for their use."""

import safetensors.torch
import transformers

from support import tiny_tokenizers
from support.tiny import LLAMA, Tiny, _cached, randomize
from support.tiny_qwen35 import QWEN35, randomize_qwen35

_ROUTED = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 96}
_SETTINGS = {
    "mixtral": LLAMA | {"num_local_experts": 8, "intermediate_size": 96},
    "qwen3_moe": LLAMA | _ROUTED | {"norm_topk_prob": True, "head_dim": 64},
    "qwen3_5_moe_text": {key: value for key, value in QWEN35.items() if key != "intermediate_size"}
    | _ROUTED
    | {"shared_expert_intermediate_size": 160},
}
MODEL_TYPES = list(_SETTINGS)


@_cached
def tiny_mixture(*, model_type, **overrides):
    """Its checkpoint has a tensor for each expert, as the published ones do."""
    config = transformers.AutoConfig.for_model(model_type, **_SETTINGS[model_type] | overrides)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    (randomize_qwen35 if "qwen3_5" in model_type else randomize)(model, 0)
    for name, weight in model.named_parameters():
        if ".experts." in name:
            weight *= weight.shape[1] ** 0.5  # `randomize` takes a whole matrix for a row
    tokenizer, template = tiny_tokenizers.byte_level_tokenizer(), tiny_tokenizers.CHATML_TEMPLATE
    return Tiny(model, tokenizer, template, bos_token="<|im_start|>", eos_token="<|im_end|>")


def change_tensors(folder, change):
    """Replace a checkpoint's tensors with what `change` makes of them."""
    path = folder / "model.safetensors"
    tensors = {name: x.clone() for name, x in change(safetensors.torch.load_file(path)).items()}
    safetensors.torch.save_file(tensors, path, {"format": "pt"})
