"""Text to tokens and back. One body has both llama-server's fields and vLLM's."""

from typing import Any

from pydantic import ConfigDict, Field

from ailia_py.chat.templates.renderer import MAX_TEXT_LENGTH

from .errors import ApiError, blaming
from .requests import Object
from .service import Service
from .writer import Answer, Json

__all__ = ["DetokenizeRequest", "TokenizeRequest", "detokenize", "tokenize", "tokenizer_info"]

_FOR_TEXT = {"add_special", "add_special_tokens", "parse_special"}  # a chat's template decides


class TokenizeRequest(Object):
    """With `messages` in place of a text, the other fields are a chat's, and give its prompt."""

    model_config = ConfigDict(extra="allow")

    model: Any = None
    content: str | None = Field(None, max_length=MAX_TEXT_LENGTH, description="Gets no BOS.")
    prompt: str | None = Field(None, max_length=MAX_TEXT_LENGTH, description="Gets the BOS.")
    add_special: bool | None = Field(None, description="Whether to add the model's BOS.")
    add_special_tokens: bool | None = Field(None, description="The same.")
    parse_special: bool = Field(True, description="False takes special tokens for text.")
    with_pieces: bool = False
    return_token_strs: bool = False


class DetokenizeRequest(Object):
    model_config = ConfigDict(extra="allow")

    model: Any = None
    tokens: list[int] = Field(max_length=MAX_TEXT_LENGTH, fail_fast=True)


def tokenize(service: Service, body: Any) -> Answer:
    tokenizer, chat = service.engine.model.tokenizer, {}
    if isinstance(body, dict) and body.get("messages") is not None:
        chat = {key: each for key, each in body.items() if key not in TokenizeRequest.model_fields}
        body = {key: each for key, each in body.items() if key not in chat}
    request, ignored = service.read(TokenizeRequest, body)
    texts = [text for text in (request.content, request.prompt) if text is not None]
    if len(texts) + bool(chat) != 1:
        raise ApiError("give one of content, prompt and messages", "content")
    if chat:
        prompt, ignored = service.chat_prompt(chat)
        ignored += service.ignore(sorted(_FOR_TEXT & request.model_fields_set))
        ids = [max(token, -1) for token in prompt.ids]
    else:
        ids = tokenizer.encode(texts[0], request.parse_special)
        wishes = request.add_special, request.add_special_tokens, request.prompt is not None
        if next(wish for wish in wishes if wish is not None):
            ids = service.engine.chat.with_bos(ids)
    answer: Json = {"tokens": ids, "count": len(ids), "max_model_len": service.engine.n_ctx}
    if request.return_token_strs:
        answer["token_strs"] = [tokenizer.tokens[token] if token >= 0 else "" for token in ids]
    if request.with_pieces:
        pieces = (tokenizer.token_bytes(token, True) if token >= 0 else b"" for token in ids)
        answer["tokens"] = [
            {"id": token, "piece": _piece(data)} for token, data in zip(ids, pieces, strict=True)
        ]
    return Answer(answer, ignored)


def detokenize(service: Service, body: Any) -> Answer:
    """`content` keeps the space that SentencePiece puts first, as llama-server does."""
    request, ignored = service.read(DetokenizeRequest, body)
    tokenizer = service.engine.model.tokenizer
    with blaming("tokens"):
        data = b"".join(tokenizer.token_bytes(token, special=True) for token in request.tokens)
    prompt = tokenizer.decode(request.tokens, special=True)
    return Answer({"content": data.decode(errors="replace"), "prompt": prompt}, ignored)


def tokenizer_info(service: Service) -> Json:
    """What lm-eval reads, in place of loading a tokenizer of its own."""
    tokenizer = service.engine.model.tokenizer
    roles = {"bos_token": tokenizer.bos_id, "eos_token": tokenizer.eos_id}
    spelled = {name: None if id is None else tokenizer.tokens[id] for name, id in roles.items()}
    return spelled | {"chat_template": service.engine.chat.template}


def _piece(data: bytes) -> str | list[int]:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)
