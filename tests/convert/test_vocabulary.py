import json

import pytest
import sentencepiece
import transformers
from gguf import TokenType
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers, processors
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.tokenization_utils_base import generate_merges

from ailia_loaders.convert import convert
from ailia_loaders.convert.checkpoint import Checkpoint
from ailia_loaders.convert.vocabulary import read_gemma4_vocabulary, read_vocabulary
from ailia_loaders.errors import BrokenFileError, UnsupportedError
from ailia_loaders.gguf.file import GGUFFile
from ailia_loaders.tokenizer import Tokenizer as OurTokenizer
from support.tiny import tiny_gemma4, tiny_llama
from support.tiny_tokenizers import CORPUS


def vocabulary_with(folder, **parts):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    tokenizer.save(str(folder / "tokenizer.json"))
    return read_vocabulary(Checkpoint(folder))


def split_by(pattern):
    bytes_only = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), bytes_only])


def test_pre_tokenizers_are_recognised_from_transformers_definitions(copy_of):
    folder = copy_of(tiny_llama())
    assert vocabulary_with(folder)["tokenizer.ggml.pre"] == "smollm"
    llama3 = split_by(TikTokenConverter().pattern)
    assert vocabulary_with(folder, pre_tokenizer=llama3)["tokenizer.ggml.pre"] == "llama-bpe"
    letters = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]%s[\p{Ll}\p{Lm}\p{Lo}\p{M}]%s"
    words = "".join(letters % tuple(x) + "(?i:'s|'t|'re|'ve|'m|'ll|'d)?|" for x in ("*+", "+*"))
    o200k = split_by(words + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+")
    assert vocabulary_with(folder, pre_tokenizer=o200k)["tokenizer.ggml.pre"] == "gpt-4o"
    for name, kind in (("gpt-2", "GPT2Tokenizer"), ("qwen2", "Qwen2Tokenizer")):
        backend = getattr(transformers, kind)().backend_tokenizer
        parts = {"pre_tokenizer": backend.pre_tokenizer, "normalizer": backend.normalizer}
        assert vocabulary_with(folder, **parts)["tokenizer.ggml.pre"] == name


@pytest.mark.parametrize(
    "parts",
    [
        {"pre_tokenizer": split_by(r"\w+")},
        {"pre_tokenizer": pre_tokenizers.ByteLevel(add_prefix_space=True)},
        {"normalizer": normalizers.Lowercase()},
    ],
)
def test_an_unknown_pre_tokenizer_is_never_guessed(copy_of, parts):
    with pytest.raises(UnsupportedError, match=r"unknown pre-tokenizer.*smollm"):
        vocabulary_with(copy_of(tiny_llama()), **parts)


def test_bos_is_added_if_the_post_processor_adds_it(copy_of):
    folder = copy_of(tiny_llama())
    assert vocabulary_with(folder)["tokenizer.ggml.add_bos_token"] is False
    template = processors.TemplateProcessing("<|im_start|> $A", None, [("<|im_start|>", 1)])
    chain = processors.Sequence([processors.ByteLevel(), template])
    assert vocabulary_with(folder, post_processor=chain)["tokenizer.ggml.add_bos_token"] is True


def test_the_vocabulary_is_padded_to_the_model_but_never_cut(copy_of):
    folder = copy_of(tiny_llama(), vocab_size=514)
    metadata = vocabulary_with(folder)
    assert metadata["tokenizer.ggml.tokens"][512:] == ["[PAD512]", "[PAD513]"]
    assert metadata["tokenizer.ggml.token_type"][511:513] == [TokenType.NORMAL, TokenType.UNUSED]
    tiny_gemma4().tokenizer.save(str(folder / "tokenizer.json"))
    with pytest.raises(BrokenFileError, match="768 tokens, but the model only 514"):
        vocabulary_with(folder)


def test_chat_templates_are_found_wherever_transformers_keeps_them(copy_of):
    folder = copy_of(tiny_llama())
    (folder / "chat_template.jinja").unlink()
    assert "tokenizer.chat_template" not in vocabulary_with(folder)
    (folder / "chat_template.json").write_text('{"chat_template": "processor"}')
    assert vocabulary_with(folder)["tokenizer.chat_template"] == "processor"
    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    assert vocabulary_with(folder)["tokenizer.chat_template"] == "plain"
    assert vocabulary_with(folder)["tokenizer.chat_template.tool_use"] == "tools"
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "rag.jinja").write_text("documents")
    templates = OurTokenizer(vocabulary_with(folder)).chat_templates
    assert templates == {"tool_use": "tools", "rag": "documents"}
    (folder / "chat_template.jinja").write_text("newest")
    assert vocabulary_with(folder)["tokenizer.chat_template"] == "newest"


@pytest.mark.parametrize(
    ("config", "generation", "expected"),
    [
        (2, [2, 1, 300, 301], {1, 300, 301}),
        (2, 300, {300}),
        ([2, 300], None, {300}),
        ([1, 300], [2], {1}),  # config.json is overruled, but for its control tokens
        (2, [2, 9999], set()),
    ],
)
def test_every_end_token_of_a_checkpoint_stops(copy_of, tmp_path, config, generation, expected):
    folder = copy_of(tiny_llama(), eos_token_id=config)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": generation}))
    convert(folder, tmp_path / "out.gguf", "F32")
    tokenizer = OurTokenizer(GGUFFile(tmp_path / "out.gguf").metadata)
    assert (tokenizer.eos_id, tokenizer.stop_ids) == (2, {0, 2} | expected)


def test_an_end_token_that_is_no_id_is_refused(copy_of):
    folder = copy_of(tiny_llama())
    (folder / "generation_config.json").write_text('{"eos_token_id": [2, "</s>"]}')
    with pytest.raises(BrokenFileError, match=r"eos_token_id in .*generation_config\.json"):
        vocabulary_with(folder)


def test_gemma4_token_types():
    metadata = GGUFFile(tiny_gemma4().gguf()).metadata
    types = metadata["tokenizer.ggml.token_type"]

    def ids_of(wanted):
        return [id for id, type in enumerate(types) if type == wanted]

    assert ids_of(TokenType.USER_DEFINED) == [48, 49, 50, 51, 52, 100, 101]
    assert ids_of(TokenType.CONTROL) == [0, 1, 2, 3, 4, 46, 47, 98, 105, 106, *range(761, 768)]
    assert ids_of(TokenType.BYTE) == list(range(238, 494))
    assert "tokenizer.ggml.pre" not in metadata


def train_sentencepiece(folder, **options):
    """Makes `tokenizer.model` the folder's only tokenizer file."""
    (folder / "tokenizer_config.json").unlink()
    (folder / "tokenizer.json").unlink()
    plain = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    plain["model_type"] = "bpe"
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(CORPUS.splitlines()),
            model_writer=file,
            vocab_size=500,
            byte_fallback=True,
            minloglevel=2,
            **plain | options,
        )
    return sentencepiece.SentencePieceProcessor(
        model_proto=(folder / "tokenizer.model").read_bytes()
    )


def as_fast_tokenizer(original):
    ids = {original.id_to_piece(id): id for id in range(500)}
    scores = {text: original.get_score(id) for text, id in ids.items()}
    fast = transformers.LlamaTokenizer(vocab=ids, merges=generate_merges(ids, scores))
    return fast.backend_tokenizer


@pytest.mark.parametrize(
    "options", [{"normalization_rule_name": "nfkc"}, {"remove_extra_whitespaces": True}]
)
def test_a_sentencepiece_normalizer_is_refused(copy_of, options):
    folder = copy_of(tiny_llama())
    train_sentencepiece(folder, **options)
    with pytest.raises(UnsupportedError, match=r"tokenizer\.model normalizes text"):
        read_vocabulary(Checkpoint(folder))


@pytest.mark.parametrize("kind", ["unigram", "char"])
def test_a_sentencepiece_model_that_does_not_merge_is_refused(copy_of, kind):
    folder = copy_of(tiny_llama())
    train_sentencepiece(folder, model_type=kind, hard_vocab_limit=False)
    with pytest.raises(UnsupportedError, match="only BPE"):
        read_vocabulary(Checkpoint(folder))


def test_gemma4_with_another_normalizer_is_refused(copy_of):
    folder = copy_of(tiny_gemma4())
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFKC(), tokenizer.normalizer])
    tokenizer.save(str(folder / "tokenizer.json"))
    with pytest.raises(UnsupportedError, match="NFKC"):
        read_gemma4_vocabulary(Checkpoint(folder))


@pytest.mark.parametrize("kind", ["smollm", "minicpm5", "sentencepiece"])
def test_added_words_get_the_ids_of_transformers(copy_of, kind):
    folder = copy_of(tiny_llama(), vocab_size=520)
    theirs = Tokenizer.from_file(str(folder / "tokenizer.json"))
    added = ["Zed", "New York", AddedToken("ibu", single_word=True)]
    added += [AddedToken("<left>", lstrip=True), AddedToken("<right>", rstrip=True)]
    if kind == "sentencepiece":
        theirs = as_fast_tokenizer(train_sentencepiece(folder))
    else:
        added.append(AddedToken("an", single_word=True))  # which is also a part of "and"
    if kind == "minicpm5":
        digits = pre_tokenizers.Split(Regex(r"\p{N}{1,3}"), "isolated")
        rest = split_by(TikTokenConverter().pattern.replace("{1,3}", "+"))
        theirs.pre_tokenizer = pre_tokenizers.Sequence([digits, rest[0], rest[1]])
    theirs.add_tokens(added)
    theirs.save(str(folder / "tokenizer.json"))
    ours = OurTokenizer(read_vocabulary(Checkpoint(folder)))
    pieces = [*map(str, added), "the", "d", " ", "\n", "12345", "."]

    # SentencePiece's own rule for a space at the very start is not that of transformers.
    @given(st.lists(st.sampled_from(pieces), max_size=8).map("".join).map(str.lstrip))
    @example("Zed the ibu ibuthe and an <left> <right> the  12345")
    def check(text):
        assert ours.encode(text) == theirs.encode(text, add_special_tokens=False).ids

    check()


@pytest.mark.parametrize("kept", ["tokenizer.model", "tokenizer.json"])
def test_sentencepiece_tokenizes_in_llama_cpp_as_it_does_itself(copy_of, tmp_path, kept):
    llama_cpp = pytest.importorskip("llama_cpp")
    folder = copy_of(tiny_llama())
    original = train_sentencepiece(folder)
    if kept == "tokenizer.json":
        as_fast_tokenizer(original).save(str(folder / "tokenizer.json"))
        (folder / "tokenizer.model").unlink()
    convert(folder, tmp_path / "out.gguf", "F16")
    model = llama_cpp.Llama(str(tmp_path / "out.gguf"), vocab_only=True, verbose=False)

    @given(st.lists(st.sampled_from([*CORPUS.split(), " ", " ", "\n", "é"])).map("".join))
    def check(text):
        assert model.tokenize(text.encode(), add_bos=False) == original.encode(text)

    check()
