"""How each family of byte-level vocabularies cuts text into words, by `tokenizer.ggml.pre`."""

from dataclasses import dataclass

__all__ = ["PRE_TOKENIZERS", "PreTokenizer"]


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # each one cuts the pieces that the one before left
    whole_words: bool = False  # a word that is a token skips the merges
    add_bos: bool = False  # when the file does not say
    nfc: bool = False  # text is normalized first; a GGUF has no key for that


_CONTRACTION = r"(?:'[sStTmMdD]|'[rRvV][eE]|'[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = rf"'(?:[stmd]|re|ve|ll)| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|\s+(?!\S)|\s+"


def _gpt4_style(number: str) -> tuple[str]:
    return (rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{number}|{_SYMBOLS}[\r\n]*|{_SPACE}",)


def _split_at_capitals(ending: str, number: str) -> tuple[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return (rf"{words}|{number}|{_SYMBOLS}[\r\n/]*|{_SPACE}",)


_FAMILIES = {
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "gpt-2 phi-2 jais gigachat a.x-4.0 mellum exaone4 trillion granite-docling": (
        PreTokenizer((_GPT2,))
    ),
    "mpt olmo": PreTokenizer((_GPT2,), nfc=True),
    "smollm starcoder refact codeshell exaone minerva-7b mellum2": PreTokenizer((_DIGIT, _GPT2)),
    "command-r": PreTokenizer((_DIGIT, _GPT2), nfc=True),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2": (
        PreTokenizer(_gpt4_style(_THREE_DIGITS), whole_words=True, add_bos=True)
    ),
    "glm4 glm5": PreTokenizer(_gpt4_style(_THREE_DIGITS), whole_words=True),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer(_gpt4_style(_THREE_DIGITS)),
    "minicpm5": PreTokenizer((_THREE_DIGITS, *_gpt4_style(r"\p{N}+")), whole_words=True),
    "qwen2 deepseek-r1-qwen": PreTokenizer(_gpt4_style(_DIGIT), nfc=True),
    "kormo megrez stablelm2 hunyuan solar-open grok-2": PreTokenizer(_gpt4_style(_DIGIT)),
    "qwen35": PreTokenizer(
        (
            rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|{_DIGIT}"
            rf"| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACE}",
        ),
        nfc=True,
    ),
    "tekken pixtral": PreTokenizer(_split_at_capitals("", _DIGIT), whole_words=True, add_bos=True),
    "gpt-4o llama4 kanana2 minimax-m2": (
        PreTokenizer(_split_at_capitals(f"{_CONTRACTION}?", _THREE_DIGITS))
    ),
    "deepseek-coder": PreTokenizer(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", _DIGIT)
    ),
    "deepseek-v3 hunyuan-dense": PreTokenizer(
        (
            _THREE_DIGITS,
            "[\u4e00-\u9fa5\u3040-\u30ff]+",
            r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
            rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACE}",
        )
    ),
}

PRE_TOKENIZERS = {name: family for names, family in _FAMILIES.items() for name in names.split()}
