"""A model's vocabulary and chat templates, as a transformers tokenizer."""

from transformers import PreTrainedTokenizerBase, TokenizersBackend

from ailia_loaders.tokenizer import Tokenizer
from ailia_py.chat import ChatFormat
from ailia_py.models import Decoder

__all__ = ["transformers_tokenizer"]


def transformers_tokenizer(model: Decoder) -> PreTrainedTokenizerBase:
    """It pads with the file's padding token, or else with the end token."""
    ours = model.tokenizer
    padding = ours.eos_id if ours.padding_id is None else ours.padding_id
    roles = {"bos_token": ours.bos_id, "eos_token": ours.eos_id, "pad_token": padding}
    return TokenizersBackend(
        tokenizer_object=ours.to_tokenizers(),
        add_bos_token=bool(ChatFormat(ours).with_bos([])),
        chat_template=_chat_templates(ours),
        model_max_length=model.config.context_length,
        model_input_names=["input_ids", "attention_mask"],
        **{role: ours.tokens[token] for role, token in roles.items() if token is not None},
    )


def _chat_templates(tokenizer: Tokenizer) -> str | dict[str, str] | None:
    named = {"default": tokenizer.chat_template, **tokenizer.chat_templates}
    templates = {name: _with_bos(source, tokenizer) for name, source in named.items() if source}
    return templates if templates.keys() - {"default"} else templates.get("default")


def _with_bos(template: str, tokenizer: Tokenizer) -> str:
    """llama.cpp's converter may leave the first token to the tokenizer; transformers does not."""
    if not tokenizer.add_bos or tokenizer.bos_id is None:
        return template
    written = "bos_token" in template or tokenizer.tokens[tokenizer.bos_id] in template
    return template if written else "{{ bos_token }}" + template
