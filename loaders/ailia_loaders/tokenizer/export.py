"""What `Tokenizer` does around the merges, said in the parts of the `tokenizers` library."""

import re
import warnings
from typing import NamedTuple

import tokenizers
from gguf.vocab import bytes_to_unicode
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers

from ailia_loaders.tokenizer.vocabulary import Vocabulary

__all__ = ["Spelling", "exported"]


class Spelling(NamedTuple):
    model: str  # "gpt2", "llama" or "gemma4"
    nfc: bool
    space_prefix: bool


def exported(
    model: tokenizers.Tokenizer,
    vocabulary: Vocabulary,
    spelling: Spelling,
    markers: frozenset[int],
    rstrip: frozenset[int],
) -> tokenizers.Tokenizer:
    """`model`, which only merges, with added tokens, a normalizer and a decoder.

    The library cuts out the tokens that are not `normalized`, normalizes each text between them,
    and then cuts out the others. So markers begin a new text, and words do not.
    """
    words = vocabulary.user_defined - markers
    cut_first = markers | vocabulary.blanks if spelling.space_prefix else markers
    if spelling.space_prefix and vocabulary.blanks and (words or rstrip or vocabulary.lstrip):
        warnings.warn(
            "this vocabulary has a space prefix, added white space and added words or stripping "
            "markers, which the tokenizers library cannot combine; ids may differ where they meet",
            RuntimeWarning,
            stacklevel=2,
        )
    word_patterns = [
        re.escape(text) + r"(?!\w)" * (token in vocabulary.single_word)
        for token in sorted(words)
        if (text := vocabulary.tokens[token])
    ]
    if spelling.model == "gpt2":
        if spelling.nfc:
            model.normalizer = normalizers.NFC()
        model.decoder = _byte_level_decoder(vocabulary, markers | words)
    else:
        _spell_spaces(model, spelling, word_patterns)
    model.add_tokens(
        [
            AddedToken(
                vocabulary.tokens[token],
                single_word=token in words and token in vocabulary.single_word,
                lstrip=token in vocabulary.lstrip,
                rstrip=token in rstrip,
                normalized=token not in cut_first,
                special=token in vocabulary.control,
            )
            for token in sorted(markers | words | vocabulary.blanks)
        ]
    )
    return model


def _spell_spaces(model: tokenizers.Tokenizer, spelling: Spelling, words: list[str]) -> None:
    """`words` are patterns for the added words, before which no prefix goes."""
    # Not in the normalizer, which would respell the added words too.
    steps: list[pre_tokenizers.PreTokenizer] = [pre_tokenizers.Metaspace("▁", "never", False)]
    if spelling.model == "gemma4":
        steps.append(pre_tokenizers.Split(Regex("\n+"), "isolated"))
    model.pre_tokenizer = pre_tokenizers.Sequence(steps)
    decoding = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if spelling.space_prefix:
        prefixing: list[normalizers.Normalizer] = [normalizers.Prepend(" ")]
        if words:
            before_word = rf"\A (?={'|'.join(words)})"
            prefixing.append(normalizers.Replace(Regex(before_word), ""))
        model.normalizer = normalizers.Sequence(prefixing)
        decoding.append(decoders.Strip(" ", 1, 0))
    model.decoder = decoders.Sequence(decoding)


def _byte_level_decoder(vocabulary: Vocabulary, added: frozenset[int]) -> decoders.Decoder:
    """An added token is plain text, though its "é" is also the symbol for a byte."""
    symbols = bytes_to_unicode()
    alphabet = set(symbols.values())
    texts = (vocabulary.tokens[token] for token in sorted(added))
    respelled = [
        decoders.Replace(
            Regex(rf"\A{re.escape(text)}\z"), "".join(symbols[byte] for byte in text.encode())
        )
        for text in texts
        if not text.isascii() and alphabet.issuperset(text)
    ]
    byte_level = decoders.ByteLevel()
    return decoders.Sequence([*respelled, byte_level]) if respelled else byte_level
