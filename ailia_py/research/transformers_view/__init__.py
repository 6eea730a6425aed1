"""A loaded model as transformers' `PreTrainedModel`. Only using it imports transformers."""

from typing import TYPE_CHECKING

from ailia_py.errors import InvalidInputError
from ailia_py.models import Decoder

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from .modeling import AiliaForCausalLM

__all__ = ["to_transformers"]


def to_transformers(model: Decoder) -> tuple["AiliaForCausalLM", "PreTrainedTokenizerBase"]:
    """A transformers model whose `decoder` is `model`, and a tokenizer with its vocabulary.

    No weight is copied, so a hook, an adapter or an edit on either model is on both.
    The packed layers of `model` become subclasses of `nn.Linear` and `nn.Embedding`, and their
    `weight` reads as floats from then on.
    """
    if not isinstance(model, Decoder):
        raise InvalidInputError(
            f"to_transformers takes what load_model returns, not a {type(model).__name__}"
        )
    from .modeling import AiliaForCausalLM
    from .tokenization import transformers_tokenizer

    tokenizer = transformers_tokenizer(model)
    return AiliaForCausalLM(model, tokenizer.pad_token_id), tokenizer
