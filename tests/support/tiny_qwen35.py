"""A tiny seeded Qwen 3.5, with a drafting block. See `support.tiny` for its use."""

import numpy as np
import safetensors.torch
import torch
import transformers
from torch import nn
from transformers.models.qwen3_5 import modeling_qwen3_5 as theirs

from support import tiny_tokenizers
from support.rewrite import tensors_of
from support.tiny import LLAMA, Tiny, _cached, randomize

QWEN35 = LLAMA | {
    "vocab_size": 528,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "head_dim": 64,
    "rms_norm_eps": 1e-6,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 5e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
# Like the published one, it opens the reply's thought itself, and drops those of earlier turns.
TEMPLATE = """\
{%- for message in messages -%}
  {{- '<|im_start|>' + message.role + '\\n' -}}
  {{- message.content.split('</think>')[-1] | trim + '<|im_end|>\\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
  {{- '<|im_start|>assistant\\n<think>\\n' + ('' if enable_thinking else '\\n</think>\\n\\n') -}}
{%- endif -%}"""


class Drafting(nn.Module):
    """The checkpoint's `mtp`, which transformers does not build, from transformers' parts."""

    def __init__(self, config):
        super().__init__()
        self.config, width = config, config.hidden_size
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (
            theirs.Qwen3_5RMSNorm(width, config.rms_norm_eps) for _ in range(3)
        )
        self.fc = nn.Linear(2 * width, width, bias=False)
        attending = config.layer_types.index("full_attention")
        self.layers = nn.ModuleList([theirs.Qwen3_5DecoderLayer(config, attending)])
        self.rotary = theirs.Qwen3_5TextRotaryEmbedding(config)

    def forward(self, embeddings, hidden, positions=None):
        both = self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(hidden)
        x, count = self.fc(torch.cat(both, -1)), embeddings.shape[1]
        angles = self.rotary(x, torch.arange(count)[None, None] if positions is None else positions)
        mask = torch.full((1, 1, count, count), -torch.inf).triu(1)
        return self.norm(self.layers[0](x, position_embeddings=angles, attention_mask=mask))


def randomize_qwen35(model, seed=0):
    """`randomize`, with norms near 1 and heads that remember from one token to hundreds."""
    randomize(model, seed)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.copy_(torch.linspace(-5, 1.5, len(weight)))
        elif "norm" in name and "linear_attn" not in name and "visual" not in name:
            weight -= 1  # they multiply by 1 + weight
    return model


@_cached
def tiny_qwen35(*, drafting=True, multimodal=False, **overrides):
    """Six value heads over two key heads. With `drafting`, `.drafting` is that block."""
    config = transformers.AutoConfig.for_model("qwen3_5_text", **QWEN35 | overrides)
    if multimodal:
        vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
        whole = transformers.Qwen3_5Config(text_config=config, vision_config=vision)
        model = transformers.Qwen3_5ForConditionalGeneration(whole)
    else:
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    tokenizer = tiny_tokenizers.byte_level_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    special = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
    tiny = Tiny(randomize_qwen35(model), tokenizer, TEMPLATE, **special)
    return add_drafting(tiny, config) if drafting else tiny


def add_drafting(tiny, config):
    tiny.drafting = randomize_qwen35(Drafting(config), seed=1)
    path = tiny.folder / "model.safetensors"
    tensors = {name: x.clone() for name, x in safetensors.torch.load_file(path).items()}
    tensors |= tiny.drafting.state_dict(prefix="mtp.")
    safetensors.torch.save_file(tensors, path, {"format": "pt"})
    return tiny


def merged_layout(path):
    """The `tensors` for `rewrite` that merge the delta nets' pairs, as newer converters do."""
    stored, changes = tensors_of(path), {}
    pairs = ("attn_qkv", "attn_gate", "attn_qkv_gate"), ("ssm_beta", "ssm_alpha", "ssm_beta_alpha")
    for block in (name.removesuffix("ssm_a") for name in stored if name.endswith("ssm_a")):
        for roles in pairs:
            first, second, both = (f"{block}{role}.weight" for role in roles)
            rows = np.concatenate([stored[first][0], stored[second][0]])
            changes |= {first: None, second: None, both: (rows, stored[first][1])}
    return changes
