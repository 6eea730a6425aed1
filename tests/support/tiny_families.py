"""Tiny seeded transformers models of the other families. See `support.tiny` for their use."""

import json

import transformers
from tokenizers import AddedToken, Tokenizer, pre_tokenizers

from support import tiny_tokenizers
from support.tiny import GEMMA4, GEMMA4_VISION, IDEFICS3_VISION, LLAMA, Tiny, _cached, randomize

GEMMA_TEMPLATE = """\
{{- bos_token -}}
{%- for message in messages -%}
  {{- '<start_of_turn>' + ('model' if message.role == 'assistant' else message.role) + '\\n' -}}
  {%- if message.content is string -%}{{- message.content -}}
  {%- else -%}
    {%- for part in message.content -%}
      {{- part.text if part.type == 'text' else '<start_of_image>' -}}
    {%- endfor -%}
  {%- endif -%}
  {{- '<end_of_turn>\\n' -}}
{%- endfor -%}
{{- '<start_of_turn>model\\n' -}}"""
GEMMA_SPECIAL = {f"{role}_token": f"<{role}>" for role in ("bos", "eos", "pad", "unk")}
GEMMA = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "query_pre_attn_scalar": 32,
    "sliding_window": 8,
    "max_position_embeddings": 4096,
    "vocab_size": 768,
}
GEMMA3 = GEMMA | {
    "num_hidden_layers": 6,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 5e3},
    },
}
LARGE_GEMMA4 = GEMMA4 | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 0,
    "use_double_wide_mlp": False,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "use_bidirectional_attention": "vision",
}
EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 96,
}


def _causal_lm(model_type, settings):
    config = transformers.AutoConfig.for_model(model_type, **settings)
    # The default attention leaves Gemma 2's cap out.
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")


@_cached
def tiny_decoder(*, model_type, **overrides):
    """A "qwen2", "qwen3" or "phi3" of `tiny_llama`'s sizes, with ChatML."""
    model = randomize(_causal_lm(model_type, LLAMA | overrides), 0)
    # llama.cpp looks for these three in any model whose name has "phi3" in it.
    tokenizer = tiny_tokenizers.byte_level_tokenizer(("<unk>", "<s>", "</s>"))
    template = tiny_tokenizers.CHATML_TEMPLATE
    return Tiny(model, tokenizer, template, bos_token="<|im_start|>", eos_token="<|im_end|>")


def tiny_phi4_mini():
    """Three quarters of each head turn, and the long factors apply past 24 tokens."""
    rope = {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.75,
        "short_factor": [1 + i / 10 for i in range(12)],
        "long_factor": [1.0 + 2 * i for i in range(12)],
    }
    return tiny_decoder(
        model_type="phi3",
        rope_parameters=rope,
        original_max_position_embeddings=24,
        tie_word_embeddings=True,
    )


@_cached
def tiny_lfm2(**overrides):
    """Two convolutions, attention, and one of each more. The MLP's 700 become 512."""
    settings = {key: value for key, value in LLAMA.items() if key != "rms_norm_eps"} | {
        "num_hidden_layers": 5,
        "full_attn_idxs": [2, 4],
        "intermediate_size": 700,
        "norm_eps": 1e-4,
    }
    model = randomize(_causal_lm("lfm2", settings | overrides), 0)
    tokenizer = tiny_tokenizers.byte_level_tokenizer()
    template = tiny_tokenizers.CHATML_TEMPLATE
    return Tiny(model, tokenizer, template, bos_token="<|im_start|>", eos_token="<|im_end|>")


def _gemma_tokenizer():
    """Gemma 4's tiny one under Gemma 3's markers; the image placeholder is token 768."""
    text = tiny_tokenizers.gemma4_tokenizer().to_str()
    renamed = {"<|turn>": "<start_of_turn>", "<turn|>": "<end_of_turn>", "</s>": "<unused212>"}
    renamed |= {"<|image>": "<start_of_image>", "<image|>": "<end_of_image>"}
    for old, new in renamed.items():
        text = text.replace(old, new)
    tokenizer = Tokenizer.from_str(text)
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    tokenizer.add_tokens([AddedToken("<image_soft_token>", special=True)])
    return tokenizer


def _gemma(model):
    randomize(model, 0)
    for name, module in model.named_modules():
        if name.endswith("k_norm"):
            module.weight *= 6  # `randomize` shrinks these for Gemma 4's unscaled attention
        if type(module).__name__.endswith("RMSNorm"):
            module.weight -= 1  # they multiply by 1 + weight
    return Tiny(model, _gemma_tokenizer(), GEMMA_TEMPLATE, **GEMMA_SPECIAL)


@_cached
def tiny_gemma2(**overrides):
    """With caps low enough to matter."""
    caps = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 8.0}
    return _gemma(_causal_lm("gemma2", GEMMA | caps | {"num_hidden_layers": 4} | overrides))


@_cached
def tiny_gemma3(*, vision=True, **overrides):
    """An image is 128 pixels square and 16 tokens, twice the window."""
    if not vision:
        return _gemma(_causal_lm("gemma3_text", GEMMA3 | overrides))
    id_of = _gemma_tokenizer().token_to_id
    config = transformers.Gemma3Config(
        text_config=GEMMA3 | {"vocab_size": 800} | overrides,
        vision_config=IDEFICS3_VISION | {"image_size": 128, "vision_use_head": False},
        mm_tokens_per_image=16,
        boi_token_index=id_of("<start_of_image>"),
        eoi_token_index=id_of("<end_of_image>"),
        image_token_index=id_of("<image_soft_token>"),
    )
    tiny = _gemma(transformers.Gemma3ForConditionalGeneration(config))
    settings = {"image_mean": [0.5, 0.4, 0.6], "image_std": [0.5, 0.3, 0.4]}
    settings["size"] = {"height": 128, "width": 128}
    (tiny.folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return tiny


@_cached
def tiny_large_gemma4(*, size, **overrides):
    """Built like the "12B", the "26B" or the "31B", with their encoders."""
    tokenizer = tiny_tokenizers.gemma4_tokenizer()
    names = ("boi", "boa", "image", "audio", "eoi", "eoa", "video")
    ids = map(tokenizer.token_to_id, tiny_tokenizers.GEMMA4_MEDIA_TOKENS)
    media = {f"{name}_token_id": id for name, id in zip(names, ids, strict=True)}
    media["eoa_token_index"] = media.pop("eoa_token_id")
    text = LARGE_GEMMA4 | (EXPERTS if size == "26B" else {}) | overrides
    if size == "12B":
        vision = {"mm_embed_dim": 96, "output_proj_dims": 96}
        config = transformers.Gemma4UnifiedConfig(
            text_config=text, vision_config=vision, audio_config={}, **media
        )
        model = transformers.Gemma4UnifiedForConditionalGeneration(config)
    else:
        vision = GEMMA4_VISION | {"use_clipped_linears": False, "standardize": True}
        config = transformers.Gemma4Config(
            text_config=text, vision_config=vision, audio_config=None, **media
        )
        model = transformers.Gemma4ForConditionalGeneration(config)
    randomize(model, 0)
    for name, weight in model.named_parameters():
        if ".experts." in name or name.endswith(("router.proj.weight", "pos_embedding")):
            weight *= 10  # `randomize` leaves these too small to matter
    return Tiny(model, tokenizer, tiny_tokenizers.GEMMA4_TEMPLATE, **GEMMA_SPECIAL)
