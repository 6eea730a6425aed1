"""A tiny seeded Gemma 3n. See `support.tiny` for its use."""

import transformers

from support.tiny import Tiny, _cached, randomize
from support.tiny_families import GEMMA_SPECIAL, GEMMA_TEMPLATE, _gemma_tokenizer

GEMMA3N = {
    "hidden_size": 128,
    "intermediate_size": [256, 192, 256, 256, 256, 128],
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", "full_attention"] * 3,
    "num_kv_shared_layers": 2,
    "activation_sparsity_pattern": [0.95, 0.5, 0.0, 0.0, 0.8, 0.0],
    "sliding_window": 8,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "hidden_size_per_layer_input": 32,
    "laurel_rank": 32,
    "max_position_embeddings": 4096,
    "vocab_size": 800,
    "vocab_size_per_layer_input": 768,
}


@_cached
def tiny_gemma3n(**overrides):
    """Tokens from 768 on have no per-layer input, like the published models' markers of media."""
    config = transformers.Gemma3nTextConfig(**GEMMA3N | overrides)
    model = randomize(transformers.Gemma3nForCausalLM(config), 0)
    for layer in model.model.layers:
        layer.altup.modality_router.weight *= config.hidden_size / 2  # the width divides its input
        layer.altup.prediction_coefs.weight *= 0.3
    return Tiny(model, _gemma_tokenizer(), GEMMA_TEMPLATE, **GEMMA_SPECIAL)
