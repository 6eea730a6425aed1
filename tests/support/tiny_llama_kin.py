"""Tiny seeded SmolLM3, Granite and Mistral 3 models. See `support.tiny` for their use."""

import transformers

from support import tiny_tokenizers
from support.tiny import LLAMA, Tiny, _cached, randomize, tiny_llama

GRANITE = {
    "attention_multiplier": 0.11,
    "embedding_multiplier": 12.0,
    "logits_scaling": 2.5,
    "residual_multiplier": 0.22,
    "tie_word_embeddings": True,
}
# 40 tokens are past the original context twice, and the betas move both ends of the ramp.
MINISTRAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 100.0,
    "factor": 16.0,
    "original_max_position_embeddings": 16,
    "beta_fast": 1.5,
    "beta_slow": 0.2,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.3,
}


def tiny_smollm3(**overrides):
    """The fourth of its five layers has no rotary."""
    return tiny_llama(model_type="smollm3", **{"num_hidden_layers": 5} | overrides)


def tiny_granite(**overrides):
    return tiny_llama(model_type="granite", **GRANITE | overrides)


def tiny_granite4(**overrides):
    """Laid out like Granite 4.0 Micro: a hybrid with no Mamba layer and no experts."""
    dense = {
        "layer_types": ["attention"] * 2,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "shared_intermediate_size": 256,
        "position_embedding_type": "rope",
    }
    return tiny_llama(model_type="granitemoehybrid", **GRANITE | dense | overrides)


def tiny_ministral3(**rope):
    settings = {"head_dim": 64, "max_position_embeddings": 256}
    return tiny_llama(model_type="ministral3", rope_parameters=MINISTRAL_ROPE | rope, **settings)


@_cached
def tiny_mistral_small():
    """Like Mistral Small 3.1: a plain Mistral beside a Pixtral tower."""
    config = transformers.Mistral3Config(
        text_config=LLAMA | {"model_type": "mistral", "sliding_window": None},
        vision_config={"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1},
        image_token_index=511,
        tie_word_embeddings=False,
    )
    model = randomize(transformers.Mistral3ForConditionalGeneration(config), 0)
    tokenizer, template = tiny_tokenizers.byte_level_tokenizer(), tiny_tokenizers.CHATML_TEMPLATE
    return Tiny(model, tokenizer, template, bos_token="<|im_start|>", eos_token="<|im_end|>")
