"""A checkpoint's tokenizer files as `tokenizer.*` metadata."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import tokenizers
from gguf import TokenType

from ailia_loaders.convert.checkpoint import Checkpoint, read_text
from ailia_loaders.convert.pre_tokenizers import adds_space_prefix, name_pre_tokenizer, steps
from ailia_loaders.errors import BrokenFileError, UnsupportedError
from ailia_loaders.tokenizer.vocabulary import ADDED_TOKEN_OPTIONS

__all__ = ["read_gemma4_vocabulary", "read_vocabulary"]

_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
# Some checkpoints forget to mark their control tokens as special.
_LOOKS_LIKE_CONTROL = re.compile(r"<\|.*\|>|<｜.*｜>")
# Gemma 4 writes these in its replies, and parsers must see them.
_GEMMA4_PRINTED = re.compile(
    r'<\|(channel|tool_call|tool_response)>|<(channel|tool_call|tool_response)\|>|<\|"\|>'
)
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "mask": "mask"}
_NO_SCORE = -1000.0
_UNTIDY = "Aa  Ａe\u0301é\t\n "  # each of SentencePiece's normalizers changes it


@dataclass
class _Token:
    text: str
    type: TokenType = TokenType.NORMAL
    score: float = _NO_SCORE
    options: tuple[str, ...] = ()  # those of an added token that are on


@dataclass
class _Vocabulary:
    tokens: dict[int, _Token]
    settings: dict[str, Any] = field(default_factory=dict)  # under `tokenizer.ggml.`


def read_vocabulary(checkpoint: Checkpoint) -> dict[str, Any]:
    """Byte-level BPE or SentencePiece, whichever the files define."""
    folder = checkpoint.folder
    if not (folder / "tokenizer.json").exists() and (folder / "tokenizer.model").exists():
        return _metadata(checkpoint, _read_sentencepiece_model(checkpoint))

    definition = _read_definition(checkpoint)
    vocabulary = _Vocabulary(_tokens(definition), {"add_bos_token": _prepends_token(definition)})
    model = definition["model"]
    if model["byte_fallback"]:
        vocabulary.settings |= {"model": "llama", "pre": "default"}
        vocabulary.settings["add_space_prefix"] = adds_space_prefix(steps(definition))
        _score_by_merges(vocabulary.tokens, model)
    else:
        vocabulary.settings |= {"model": "gpt2", "pre": name_pre_tokenizer(steps(definition))}
        vocabulary.settings["merges"] = [" ".join(pair) for pair in model["merges"]]
    return _metadata(checkpoint, vocabulary)


def read_gemma4_vocabulary(checkpoint: Checkpoint) -> dict[str, Any]:
    definition = _read_definition(checkpoint)
    if not definition["model"]["byte_fallback"] or adds_space_prefix(steps(definition)):
        raise UnsupportedError(f"tokenizer.json in {checkpoint.folder} is not of Gemma 4's kind")
    tokens = _tokens(definition)
    for token in tokens.values():
        if _GEMMA4_PRINTED.fullmatch(token.text):
            token.type = TokenType.USER_DEFINED
    merges = [" ".join(pair) for pair in definition["model"]["merges"]]
    settings = {"model": "gemma4", "merges": merges, "add_space_prefix": False}
    metadata = _metadata(checkpoint, _Vocabulary(tokens, settings))
    return metadata | {"tokenizer.ggml.add_bos_token": True}


def _read_definition(checkpoint: Checkpoint) -> dict[str, Any]:
    """tokenizer.json, checked by `tokenizers` and rewritten in its current layout."""
    path = checkpoint.folder / "tokenizer.json"
    text = read_text(path)
    try:
        definition = json.loads(tokenizers.Tokenizer.from_str(text).to_str())
    except Exception as error:  # the only class that tokenizers raises
        raise BrokenFileError(f"{path} is not a valid tokenizer: {error}") from error
    if (kind := definition["model"]["type"]) != "BPE":
        raise UnsupportedError(f"{path} defines a {kind} tokenizer; only BPE can be converted")
    return definition


def _tokens(definition: dict[str, Any]) -> dict[int, _Token]:
    model = definition["model"]
    tokens = {id: _Token(text) for text, id in model["vocab"].items()}
    tokens |= {added["id"]: _added_token(added) for added in definition["added_tokens"]}
    if model["byte_fallback"]:
        for token in tokens.values():
            if _BYTE.fullmatch(token.text):
                token.type = TokenType.BYTE
    return tokens


def _added_token(added: dict[str, Any]) -> _Token:
    control = added.get("special") or _LOOKS_LIKE_CONTROL.fullmatch(added["content"])
    type = TokenType.CONTROL if control else TokenType.USER_DEFINED
    return _Token(added["content"], type, options=tuple(filter(added.get, ADDED_TOKEN_OPTIONS)))


def _prepends_token(definition: dict[str, Any]) -> bool:
    processor = definition["post_processor"] or {}
    return any(
        step.get("type") == "TemplateProcessing" and "SpecialToken" in step["single"][0]
        for step in processor.get("processors", [processor])
    )


def _score_by_merges(tokens: dict[int, _Token], model: dict[str, Any]) -> None:
    """SentencePiece joins the pair that makes the best-scored token, so ranks serve as scores."""
    for token in tokens.values():
        token.score = -float(len(model["merges"]))
    for rank, (left, right) in reversed(list(enumerate(model["merges"]))):
        tokens[model["vocab"][left + right]].score = -float(rank)
    if model["unk_token"] in model["vocab"]:
        tokens[model["vocab"][model["unk_token"]]].type = TokenType.UNKNOWN


def _read_sentencepiece_model(checkpoint: Checkpoint) -> _Vocabulary:
    from sentencepiece import SentencePieceProcessor

    path = checkpoint.folder / "tokenizer.model"
    try:
        # Given the name, it would not find a file outside Windows's code page.
        (model := SentencePieceProcessor()).load_from_serialized_proto(path.read_bytes())
    except (OSError, RuntimeError) as error:
        raise BrokenFileError(f"{path} is not a SentencePiece model: {error}") from error
    if not _is_bpe(model):
        raise UnsupportedError(
            f"{path} is a unigram, word or character model; only BPE can be converted"
        )
    if model.normalize(_UNTIDY).removeprefix("▁") != _UNTIDY.replace(" ", "▁"):
        raise UnsupportedError(f"{path} normalizes text, which a SentencePiece GGUF cannot express")
    kinds = {
        TokenType.UNKNOWN: model.is_unknown,
        TokenType.CONTROL: model.is_control,
        TokenType.UNUSED: model.is_unused,
        TokenType.BYTE: model.is_byte,
    }
    tokens = {}
    for id in range(model.vocab_size()):
        type = next((type for type, holds in kinds.items() if holds(id)), TokenType.NORMAL)
        tokens[id] = _Token(model.id_to_piece(id), type, model.get_score(id))

    config = checkpoint.optional_json("tokenizer_config.json")
    try:
        for text, id in checkpoint.optional_json("added_tokens.json").items():
            tokens.setdefault(int(id), _added_token({"content": text}))
        for id, added in config.get("added_tokens_decoder", {}).items():
            if int(id) != model.unk_id():
                tokens[int(id)] = _added_token(added)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise BrokenFileError(f"the added tokens in {checkpoint.folder} are malformed") from error
    prefix = model.encode("a", out_type=str)[0].startswith("▁")
    settings = {"model": "llama", "pre": "default", "add_bos_token": True}
    settings["add_space_prefix"] = prefix and config.get("add_prefix_space") is not False
    return _Vocabulary(tokens, settings)


def _is_bpe(model: Any) -> bool:
    """The library does not tell the kind. Unigram and BPE can sample; only unigram ranks splits."""

    def can(method: Callable[..., object], **options: Any) -> bool:
        try:
            method("a", **options)
        except RuntimeError:
            return False
        return True

    samples = can(model.encode, enable_sampling=True, nbest_size=-1, alpha=0.1)
    return samples and not can(model.nbest_encode, nbest_size=2)


def _metadata(checkpoint: Checkpoint, vocabulary: _Vocabulary) -> dict[str, Any]:
    size = checkpoint.config.get_text_config().vocab_size
    # Gemma 3's text-only models share the tokenizer, but have no row for its image placeholder.
    ids = [id for id, token in vocabulary.tokens.items() if token.text != "<image_soft_token>"]
    if (needed := max(ids, default=0) + 1) > size:
        raise BrokenFileError(
            f"the tokenizer in {checkpoint.folder} has {needed} tokens, but the model only {size}"
        )
    # Embedding tables are often rounded up past the last token.
    tokens = [
        vocabulary.tokens.get(id) or _Token(f"[PAD{id}]", TokenType.UNUSED) for id in range(size)
    ]
    texts = [token.text for token in tokens]
    settings = vocabulary.settings | {"tokens": texts, "token_type": [int(t.type) for t in tokens]}
    if settings["model"] != "gpt2":
        settings["scores"] = [token.score for token in tokens]

    config = checkpoint.optional_json("tokenizer_config.json")
    special = _special_ids(checkpoint, config, texts)
    settings |= special | _other_end_ids(checkpoint, tokens, special.get("eos_token_id"))
    for key in ("add_bos_token", "add_eos_token"):
        if isinstance(config.get(key), bool):
            settings[key] = config[key]
    metadata = {f"tokenizer.ggml.{key}": value for key, value in settings.items()}
    for option in ADDED_TOKEN_OPTIONS:
        if ids := [id for id, token in enumerate(tokens) if option in token.options]:
            metadata[f"tokenizer.added_tokens.{option}"] = ids
    return metadata | _chat_templates(checkpoint, config)


def _special_ids(
    checkpoint: Checkpoint, config: dict[str, Any], texts: list[str]
) -> dict[str, int]:
    """By the tokenizer's own names for them where it has any, else by the model's ids."""
    names = checkpoint.optional_json("special_tokens_map.json") | config
    ids = {}
    for role, key in _ROLES.items():
        text = names.get(f"{role}_token")
        text = text.get("content") if isinstance(text, dict) else text
        id = getattr(checkpoint.config.get_text_config(), f"{role}_token_id", None)
        id = id[0] if isinstance(id, list) and id else id
        if text in texts:
            ids[f"{key}_token_id"] = texts.index(text)
        elif isinstance(id, int) and 0 <= id < len(texts):
            ids[f"{key}_token_id"] = id
    return ids


def _other_end_ids(checkpoint: Checkpoint, tokens: list[_Token], eos: int | None) -> dict[str, Any]:
    """Ollama's list of all end tokens, and the two keys that llama.cpp has for further ones."""

    def ids_in(name: str, *values: Any) -> list[int]:
        ids = [id for value in values for id in (value if isinstance(value, list) else [value])]
        if not all(id is None or type(id) is int for id in ids):
            raise BrokenFileError(f"eos_token_id in {checkpoint.folder / name} is not token ids")
        return [id for id in ids if id is not None and 0 <= id < len(tokens)]

    name = "generation_config.json"
    ids = ids_in(name, checkpoint.optional_json(name).get("eos_token_id"))
    # That file overrules config.json, whose id may be left from another vocabulary.
    stated = ids_in("config.json", *checkpoint.stated("eos_token_id"))
    ids += [id for id in stated if not ids or tokens[id].type == TokenType.CONTROL]
    if not (others := [id for id in dict.fromkeys(ids) if id != eos]):
        return {}
    keys: dict[str, Any] = dict(zip(("eot_token_id", "eom_token_id"), others, strict=False))
    return keys | {"eos_token_ids": others if eos is None else [eos, *others]}


def _chat_templates(checkpoint: Checkpoint, config: dict[str, Any]) -> dict[str, Any]:
    """A .jinja file wins, as it does in transformers."""
    found = config.get("chat_template")
    found = found or checkpoint.optional_json("chat_template.json").get("chat_template") or []
    templates = {}
    for entry in found if isinstance(found, list) else [{"name": "default", "template": found}]:
        match entry:
            case {"name": str(name), "template": str(text)}:
                templates[name] = text
            case _:
                raise BrokenFileError(
                    f"the chat_template in {checkpoint.folder} is neither text nor named texts"
                )
    if (path := checkpoint.folder / "chat_template.jinja").exists():
        templates["default"] = read_text(path)
    for path in sorted(checkpoint.folder.glob("additional_chat_templates/[!.]*.jinja")):
        templates[path.stem] = read_text(path)

    metadata: dict[str, Any] = {}
    if "default" in templates:
        metadata["tokenizer.chat_template"] = templates.pop("default")
    metadata["tokenizer.chat_templates"] = list(templates)
    return metadata | {f"tokenizer.chat_template.{name}": text for name, text in templates.items()}
