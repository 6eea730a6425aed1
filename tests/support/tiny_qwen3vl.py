"""Tiny seeded Qwens that see, and what transformers computes for them. See `support.tiny`."""

import copy
import json

import torch
import transformers
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from support import tiny_tokenizers
from support.tiny import LLAMA, Tiny, _cached, randomize
from support.tiny_qwen35 import QWEN35, add_drafting, randomize_qwen35

MARKERS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>"]
VISION = {
    "depth": 3,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_heads": 2,
    "num_position_embeddings": 25,
    "out_hidden_size": 256,
}
EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
}
PROCESSOR = {
    "patch_size": 16,
    "image_mean": [0.4, 0.5, 0.6],
    "image_std": [0.3, 0.5, 0.4],
    "size": {"shortest_edge": 4 * 32**2, "longest_edge": 48 * 32**2},
}
TEMPLATE = """\
{%- for message in messages -%}
  {{- '<|im_start|>' + message.role + '\\n' -}}
  {%- if message.content is string -%}
    {{- message.content -}}
  {%- else -%}
    {%- for part in message.content -%}
      {{- part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' -}}
    {%- endfor -%}
  {%- endif -%}
  {{- '<|im_end|>\\n' -}}
{%- endfor -%}
{{- '<|im_start|>assistant\\n' if add_generation_prompt -}}"""


@_cached
def tiny_qwen_vision(*, architecture):
    """`qwen3vl` has DeepStack after two of three blocks, and `qwen35` drafts. Each has a `moe`."""
    tokenizer = tiny_tokenizers.byte_level_tokenizer(MARKERS)
    names = "vision_start_token_id", "vision_end_token_id", "image_token_id"
    ids = dict(zip(names, map(tokenizer.token_to_id, MARKERS), strict=True))
    if architecture.startswith("qwen35"):
        kind, text, vision, seeded = "qwen3_5", QWEN35, VISION, randomize_qwen35
    else:
        rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]}
        sizes = {"vocab_size": 528, "num_hidden_layers": 3, "head_dim": 32}
        kind, text, seeded = "qwen3_vl", LLAMA | sizes | {"rope_parameters": rope}, randomize
        vision = VISION | {"deepstack_visual_indexes": [0, 2]}
    if architecture.endswith("moe"):
        kind, text = f"{kind}_moe", text | EXPERTS
    config = transformers.AutoConfig.for_model(
        kind, text_config=copy.deepcopy(text), vision_config=dict(vision), **ids
    )
    model = seeded(transformers.AutoModelForImageTextToText.from_config(config), 0)
    for name, stack in model.named_parameters():
        stack *= stack.shape[1] ** 0.5 if ".experts." in name else 1  # as wide as any matrix's
    tiny = Tiny(model, tokenizer, TEMPLATE, bos_token="<|im_start|>", eos_token="<|im_end|>")
    (tiny.folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    return add_drafting(tiny, config.text_config) if architecture == "qwen35" else tiny


def their_inputs(tiny, ids, images):
    """transformers' arguments for `ids`, which are negative at the tokens of these PIL images."""
    ids = torch.tensor([ids])
    return {
        "input_ids": ids.masked_fill(ids < 0, tiny.reference.config.image_token_id),
        "mm_token_type_ids": (ids < 0).int(),
        **(Qwen2VLImageProcessorPil(**PROCESSOR)(images, return_tensors="pt") if images else {}),
    }


def their_logits(tiny, ids, images):
    return tiny.reference(**their_inputs(tiny, ids, images), use_cache=False).logits[0]
