"""A decoder's sizes and end tokens, under the names that transformers' users look for."""

from transformers import GenerationConfig, PreTrainedConfig

from ailia_py.models import Decoder

__all__ = ["AiliaConfig", "config_of", "generation_config_of"]


class AiliaConfig(PreTrainedConfig):
    """Describes a model. Of its values, only `use_cache` and `output_*` change what it computes."""

    model_type = "ailia"
    keys_to_ignore_at_inference = ["cache"]  # noqa: RUF012 - as transformers declares it

    use_cache: bool = True


def config_of(model: Decoder, padding_id: int | None) -> AiliaConfig:
    config, tokenizer = model.config, model.tokenizer
    layer = next((each for each in config.layers if each.key_heads), config.layers[0])
    return AiliaConfig(
        architectures=["AiliaForCausalLM"],
        gguf_architecture=config.architecture,
        vocab_size=config.vocabulary,
        hidden_size=config.width,
        intermediate_size=layer.mlp_width,
        num_hidden_layers=len(model.blk),
        num_attention_heads=layer.heads,
        num_key_value_heads=layer.key_heads,
        head_dim=layer.head_size,
        max_position_embeddings=config.context_length,
        rms_norm_eps=config.eps,
        # TRL computes the head itself, from these two.
        final_logit_softcapping=config.logit_cap or None,
        logit_scale=model.logit_scale,
        tie_word_embeddings=False,  # a change to one of two tied layers leaves the other alone
        bos_token_id=tokenizer.bos_id,
        eos_token_id=tokenizer.eos_id,
        pad_token_id=padding_id,
    )


def generation_config_of(model: Decoder, padding_id: int | None) -> GenerationConfig:
    """Greedy, and ending where the engine does."""
    tokenizer = model.tokenizer
    stops = sorted(tokenizer.stop_ids, key=lambda token: (token != tokenizer.eos_id, token))
    return GenerationConfig(
        bos_token_id=tokenizer.bos_id,
        eos_token_id=stops or None,
        pad_token_id=padding_id,
        suppress_tokens=sorted(tokenizer.suppressed_ids) or None,
    )
