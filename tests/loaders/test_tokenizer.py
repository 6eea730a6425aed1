import copy
import json
import lzma
import os
import pickle
from functools import cache
from pathlib import Path

import gguf
import pytest
import tokenizers
from gguf import TokenType
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ailia_loaders.errors import BrokenFileError, InvalidInputError, UnsupportedError
from ailia_loaders.gguf.file import GGUFFile
from ailia_loaders.tokenizer import Tokenizer, merging
from ailia_loaders.tokenizer.pre_tokenizers import PRE_TOKENIZERS

WORDS = ["the", "then", "other", "Hello", "It's", " ", "   ", "\n", "\n\n", "\t", "12345", "わん"]
WORDS += ["<", ">", "</b>", "s", "call", "é", "🫠", "...", "\r\n", "<0x41>"]
CORPUS = [a + " " + b + a for a in WORDS[:-4] for b in WORDS[:-4]] + ["<s> <call>"] * 50
ADDED = {"<unk>": TokenType.UNKNOWN, "<s>": TokenType.CONTROL, "</s>": TokenType.CONTROL}
ADDED |= {"<call>": TokenType.USER_DEFINED, "<|endoftext|>": TokenType.CONTROL}
MODELS = ["gemma4", "gpt2", "llama"]

# No "▁", which two of the models cannot tell from a space.
CHARACTERS = st.characters(codec="utf-8", exclude_characters="▁")
TEXTS = st.lists(st.sampled_from([*WORDS, *ADDED]) | CHARACTERS, max_size=20).map("".join)
KNOWN_TEXTS = st.lists(st.sampled_from([*WORDS, *ADDED]), max_size=20).map("".join)


@cache
def train(byte_level):
    model = tokenizers.Tokenizer(tokenizers.models.BPE())
    alphabet, corpus = [], [line.replace(" ", "▁") for line in CORPUS]
    if byte_level:
        model.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
        alphabet, corpus = model.pre_tokenizer.alphabet(), CORPUS
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=len(alphabet) + 250, initial_alphabet=alphabet, show_progress=False
    )
    model.train_from_iterator(corpus, trainer)
    return json.loads(model.to_str())["model"]


def metadata(model, extra_tokens=(), **keys):
    trained = train(byte_level=model == "gpt2")
    types = dict(ADDED)
    if model != "gpt2":
        types |= {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
    types |= {token: TokenType.NORMAL for token in trained["vocab"] if token not in types}
    types |= extra_tokens
    values = {
        "model": model,
        "tokens": list(types),
        "token_type": list(map(int, types.values())),
        "scores": [-float(rank) for rank in range(len(types))],
        "merges": [" ".join(pair) for pair in trained["merges"]],
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    keys = {f"tokenizer.ggml.{key}": value for key, value in (values | keys).items()}
    return keys | {"tokenizer.chat_template": "<call>"}


def llama_cpp_encoder(path, keys):
    llama_cpp = pytest.importorskip("llama_cpp")
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in keys.items():
        kind = gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if key.endswith("_id") else kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    parameters = llama_cpp.llama_model_default_params()
    parameters.vocab_only = True
    model = llama_cpp._internals.LlamaModel(path_model=str(path), params=parameters, verbose=False)
    return lambda text, special: model.tokenize(text.encode(), add_bos=False, special=special)


@pytest.fixture(params=["small models", "whole model"])
def either_path(request, monkeypatch):
    cost = 10**12 if request.param == "small models" else 0
    monkeypatch.setattr(merging, "_WHOLE_MODEL_COST_PER_TOKEN", cost)


ONE_OF_EACH_FAMILY = {family: name for name, family in reversed(PRE_TOKENIZERS.items())}.values()


@pytest.mark.parametrize(
    "keys",
    [
        {
            "model": "gemma4",  # these two are typed as in the real vocabulary
            "extra_tokens": {"<|tool_response>": TokenType.USER_DEFINED, "</s>": TokenType.NORMAL},
        },
        {"model": "llama"},
        {"model": "llama", "name": "Phi3"},
        {
            "model": "llama",
            "add_space_prefix": False,
            "extra_tokens": dict.fromkeys(["  ", "\n", "\n\n"], TokenType.USER_DEFINED),
        },
        *({"model": "gpt2", "pre": name} for name in ONE_OF_EACH_FAMILY),
    ],
    ids=lambda keys: keys.get("pre") or keys.get("name") or keys["model"],
)
# llama_cpp's logger fails on a log line that is cut inside a character.
@pytest.mark.filterwarnings("ignore:.*llama_log_callback:pytest.PytestUnraisableExceptionWarning")
def test_ids_equal_llama_cpp(tmp_path, either_path, keys):
    keys = metadata(**keys) | {"general.name": keys.get("name", "tiny")}
    theirs, ours = llama_cpp_encoder(tmp_path / "vocabulary.gguf", keys), Tokenizer(keys)

    @settings(max_examples=25)
    @given(KNOWN_TEXTS)
    def check(text):
        assert ours.encode(text) == theirs(text, special=True)

    check()


@pytest.mark.parametrize("name", PRE_TOKENIZERS)
def test_no_pre_tokenizer_loses_text(name):
    tokenizer = Tokenizer(metadata("gpt2", pre=name))
    assert tokenizer.decode(tokenizer.encode("".join(WORDS))) == "".join(WORDS)


@pytest.mark.parametrize("model", MODELS)
def test_small_models_give_the_ids_of_the_whole_one(monkeypatch, model):
    monkeypatch.setattr(merging, "_WHOLE_MODEL_COST_PER_TOKEN", 10**12)
    small = Tokenizer(metadata(model, pre="llama-bpe"))
    monkeypatch.setattr(merging, "_WHOLE_MODEL_COST_PER_TOKEN", 0)
    whole = Tokenizer(metadata(model, pre="llama-bpe"))

    @given(TEXTS, st.booleans())
    def check(text, special):
        assert small.encode(text, special) == whole.encode(text, special)

    check()
    assert small._merger._whole is None and whole._merger._whole is not None


@pytest.mark.parametrize("model", MODELS)
@given(text=TEXTS)
def test_plain_text_round_trips_and_never_becomes_an_added_token(model, text):
    tokenizer = Tokenizer(metadata(model))
    ids = tokenizer.encode_segments([(text, False)])
    assert not tokenizer.added_ids.intersection(ids)
    assert tokenizer.decode(ids) == text


@pytest.mark.parametrize("model", MODELS)
@given(texts=st.lists(TEXTS, max_size=5), data=st.data())
def test_segments_merge_as_one_text(model, texts, data):
    tokenizer = Tokenizer(metadata(model))
    runs = [(text, "<" in text or ">" in text or data.draw(st.booleans())) for text in texts]
    joined = "".join(texts)
    if all(joined.count(token) == sum(text.count(token) for text in texts) for token in ADDED):
        assert tokenizer.encode_segments(runs) == tokenizer.encode(joined)


def test_added_tokens():
    tokenizer = Tokenizer(metadata("gemma4"))
    assert tokenizer.encode("<s><call>") == [1, 3]
    assert tokenizer.encode("<s><call>", special=False)[-1] == 3
    assert 1 not in tokenizer.encode("<s><call>", special=False)
    assert tokenizer.encode_segments([("<ca", True), ("", False), ("ll>", True)]) == [3]
    assert 3 not in tokenizer.encode_segments([("<ca", True), ("ll>", False)])
    assert tokenizer.decode([1, 3]) == "<call>"
    assert tokenizer.decode([1, 3], special=True) == "<s><call>"
    assert (tokenizer.token_id("<call>"), tokenizer.token_id("absent")) == (3, None)


@pytest.mark.parametrize("model", ["gemma4", "gpt2"])
def test_a_character_arrives_as_bytes_across_tokens(model):
    tokenizer = Tokenizer(metadata(model))
    pieces = [tokenizer.token_bytes(i) for i in tokenizer.encode("𓀀")]
    assert pieces == [bytes([byte]) for byte in "𓀀".encode()]


def test_white_space_tokens_are_text_even_in_a_plain_run():
    tokenizer = Tokenizer(metadata("gpt2", {"   ": TokenType.USER_DEFINED}))
    assert tokenizer.encode_segments([("   ", False)]) == [tokenizer.token_id("   ")]
    assert tokenizer.token_id("   ") not in tokenizer.added_ids


def test_phi3_markers_swallow_white_space():
    keys = metadata("llama", {"Zed": TokenType.USER_DEFINED})
    tokenizer = Tokenizer(keys | {"general.name": "Phi-3 mini"})
    assert tokenizer.encode("Zed\nthe") != tokenizer.encode("Zedthe")
    assert tokenizer.encode("<call>\n the") == tokenizer.encode("<call>the")
    assert tokenizer.encode("<s>\n the") != tokenizer.encode("<s>the")


def test_stop_tokens_and_bos():
    stops = dict.fromkeys(["<eos>", "<turn|>", "<|tool_response>"], TokenType.NORMAL)
    keys = metadata("gemma4", stops | {"</s>": TokenType.NORMAL}, add_bos_token=False)
    gemma = Tokenizer(keys | {"tokenizer.ggml.eos_token_id": 2**32 - 1})
    assert {gemma.tokens[i] for i in gemma.stop_ids} == set(stops)
    assert gemma.decode([*gemma.stop_ids, 2]) == "</s>"
    assert gemma.add_bos and gemma.eos_id is None

    other = Tokenizer(metadata("gpt2", {"<|im_end|>": TokenType.NORMAL}, eot_token_id=3))
    assert other.stop_ids == {2, 3, 4, other.token_id("<|im_end|>")}
    assert not other.add_bos
    assert Tokenizer(metadata("gpt2", pre="llama-bpe")).add_bos
    assert not Tokenizer(metadata("llama", add_bos_token=False)).add_bos


@pytest.mark.parametrize(
    ("model", "kind", "bos", "end", "stops"),
    [
        ("llama", TokenType.USER_DEFINED, "<bos>", "<eos>", False),  # Gemma 3
        ("gpt2", TokenType.NORMAL, "<bos>", "<|im_end|>", False),  # Qwen
        ("llama", TokenType.CONTROL, "<s>", "<|im_end|>", True),  # a fine-tune of Llama 2
        ("llama", TokenType.USER_DEFINED, "<s>", "<|end|>", True),  # Phi-3
    ],
)
def test_a_closing_s_tag_ends_a_reply_only_where_it_is_no_html(model, kind, bos, end, stops):
    keys = metadata(model, {"</s>": kind, bos: TokenType.CONTROL, end: TokenType.CONTROL})
    for role, text in ("bos", bos), ("eos", end):
        keys[f"tokenizer.ggml.{role}_token_id"] = keys["tokenizer.ggml.tokens"].index(text)
    tokenizer = Tokenizer(keys)
    tag = tokenizer.token_id("</s>")
    assert (tag in tokenizer.stop_ids, tag in tokenizer.marker_ids) == (stops, stops)
    assert tokenizer.decode([tag]) == ("" if stops else "</s>")


@pytest.mark.parametrize("text", ["[EOS]", "[PAD]", "<REPO>", "<eos>"])
def test_an_added_word_is_no_end_token_by_its_spelling_alone(text):
    def stops(kind, template=""):
        keys = metadata("gpt2", {text: kind}) | {"tokenizer.chat_template": template}
        tokenizer = Tokenizer(keys)
        return tokenizer.token_id(text) in tokenizer.stop_ids

    assert not stops(TokenType.USER_DEFINED)
    assert stops(TokenType.CONTROL) and stops(TokenType.USER_DEFINED, f"{{{{ said }}}}{text}")


def test_every_listed_end_token_stops():
    assert Tokenizer(metadata("gpt2", eos_token_ids=[2, 3, 9, -1])).stop_ids == {2, 3, 4, 9}


LLAMA3 = {"<|begin_of_text|>": TokenType.CONTROL}


@pytest.mark.parametrize(
    ("architecture", "ordinary", "changed"),
    [
        ("gemma4", {"model": "gemma4"}, {"model": "llama", "pre": "gemma4"}),
        ("gemma3", {"model": "llama", "add_space_prefix": False}, {"model": "llama"}),
        ("llama", {"model": "gpt2", "pre": "llama-bpe"}, {"model": "gpt2", "extra_tokens": LLAMA3}),
        ("qwen2", {"model": "gpt2", "pre": "qwen2"}, {"model": "gpt2"}),
    ],
)
def test_ollamas_files_give_the_ordinary_ids(architecture, ordinary, changed):
    expected = Tokenizer(metadata(**ordinary))
    found = Tokenizer(metadata(**changed) | {"general.architecture": architecture})
    text = "".join(a + " " + b for a in WORDS for b in WORDS)
    assert (found.encode(text), found.add_bos) == (expected.encode(text), expected.add_bos)


@pytest.mark.parametrize(
    ("pre", "kind"),
    [
        ("qwen2", "Qwen2Tokenizer"),
        ("qwen35", "Qwen3_5Tokenizer"),
        ("olmo", "GPTNeoXTokenizer"),
        ("command-r", "CohereTokenizer"),
        ("gpt-2", "GPT2Tokenizer"),  # which does not normalize
    ],
)
def test_decomposed_text_gives_the_ids_of_transformers(pre, kind):
    import transformers

    keys = metadata("gpt2", {"Zoé": TokenType.USER_DEFINED}, pre=pre)
    ids = {text: id for id, text in enumerate(keys["tokenizer.ggml.tokens"])}
    merges = [tuple(pair.split(" ")) for pair in keys["tokenizer.ggml.merges"]]
    theirs, ours = getattr(transformers, kind)(vocab=ids, merges=merges), Tokenizer(keys)
    theirs.add_tokens(["Zoé"])
    theirs.add_tokens(["<s>"], special_tokens=True)
    pieces = ["the", " ", "Zoe", "é", "\u0301", "か", "\u3099", "\u1112\u1161", "<s>", "\u0338"]

    @given(st.lists(st.sampled_from(pieces), max_size=8).map("".join))
    @example("Zoe\u0301 か\u3099<s>\u0338")
    def check(text):
        assert ours.encode(text) == theirs.encode(text, add_special_tokens=False)

    check()
    assert ours.encode_segments([("e", True), ("\u0301", False)]) == ours.encode("e\u0301")


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("unit", ["the", " ", "\n", "わ", "<"])
def test_a_long_run_round_trips(model, unit):
    tokenizer = Tokenizer(metadata(model, pre="gpt-4o"))
    text = unit * (100_000 // len(unit.encode()))
    assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize("model", MODELS)
def test_copies_and_pickles(either_path, model):
    tokenizer = Tokenizer(metadata(model))
    ids = tokenizer.encode("<s>then the other")
    for twin in copy.deepcopy(tokenizer), pickle.loads(pickle.dumps(tokenizer)):
        assert twin.encode("<s>then the other") == ids


def test_bad_arguments():
    tokenizer = Tokenizer(metadata("gemma4"))
    with pytest.raises(InvalidInputError, match=r"lone surrogate, U\+D83D, at character 1"):
        tokenizer.encode("a\ud83d")
    with pytest.raises(InvalidInputError, match="lone surrogate"):
        tokenizer.encode_segments([("\udc80", False)])
    with pytest.raises(InvalidInputError, match="not bytes"):
        tokenizer.encode(b"a")
    for token_id in -1, len(tokenizer):
        with pytest.raises(InvalidInputError, match="outside the vocabulary"):
            tokenizer.decode([token_id])


def test_unknown_kinds_list_the_supported_ones():
    with pytest.raises(UnsupportedError, match="'bert'; supported: gemma4, gpt2, llama"):
        Tokenizer(metadata("bert"))
    with pytest.raises(UnsupportedError, match=r"'novel'; supported: .*qwen2"):
        Tokenizer(metadata("gpt2", pre="novel"))


@pytest.mark.parametrize("key", ["normalizer.lowercase", "remove_extra_whitespaces"])
def test_a_normalizer_that_we_lack_is_refused(key):
    Tokenizer(metadata("llama", **{key: False}))
    with pytest.raises(UnsupportedError, match=key):
        Tokenizer(metadata("llama", **{key: True}))


SCALARS = st.integers(-(2**63), 2**64 - 1) | st.text(max_size=3) | st.floats() | st.booleans()


@settings(max_examples=200)
@given(st.sampled_from(MODELS), st.data())
def test_damaged_metadata_gives_only_our_errors(model, data):
    keys = metadata(model, pre="default", add_bos_token=True, unknown_token_id=0)
    key = data.draw(st.sampled_from(list(keys)))
    value = keys.pop(key)
    if isinstance(value, list) and data.draw(st.booleans()):
        value[data.draw(st.integers(0, len(value) - 1))] = data.draw(SCALARS)
        keys[key] = value
    elif data.draw(st.booleans()):
        keys[key] = data.draw(SCALARS | st.lists(SCALARS, max_size=3))
    try:
        tokenizer = Tokenizer(keys)
    except (BrokenFileError, UnsupportedError):
        return
    assert isinstance(tokenizer.decode(tokenizer.encode("".join(WORDS))), str)


@pytest.mark.parametrize(
    "name",
    [
        *("gemma-4", "llama-spm", "phi-3", "llama-bpe", "gpt-2", "qwen2", "qwen35", "falcon"),
        *("mpt", "starcoder", "refact", "command-r", "deepseek-coder"),
    ],
)
def test_llama_cpp_vectors(name):
    if "LLAMA_CPP_MODELS" not in os.environ:
        pytest.skip("LLAMA_CPP_MODELS does not name the models/ folder of llama.cpp's source")
    path = Path(os.environ["LLAMA_CPP_MODELS"]) / f"ggml-vocab-{name}.gguf"
    tokenizer = Tokenizer(GGUFFile(path).metadata)
    separator = "\n__ggml_vocab_test__\n"
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(separator).split(separator)
    for text, ids in zip(texts, Path(f"{path}.out").read_text().splitlines(), strict=True):
        if tokenizer.normalize(text) == text:  # llama.cpp leaves out the NFC of transformers
            assert tokenizer.encode(text, special=False) == list(map(int, ids.split()))


def test_gemma4_reference_ids(shared):
    vocabulary = json.loads(lzma.decompress((shared / "gemma4/vocabulary.json.xz").read_bytes()))
    keys = vocabulary | {"model": "gemma4", "eos_token_id": 106}
    tokenizer = Tokenizer({f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    assert tokenizer.stop_ids == {1, 50, 106}
    for case in json.loads((shared / "gemma4/reference/tokens.json").read_bytes()):
        assert tokenizer.encode(case["text"]) == case["ids"]
        assert tokenizer.decode(case["ids"], special=True) == case["text"].replace("▁", " ")


def assert_exported_agrees(ours, exported, text):
    encoding = exported.encode(text)
    assert encoding.ids == ours.encode(text)
    assert exported.decode(encoding.ids, False) == ours.decode(encoding.ids, special=True)
    assert exported.decode(encoding.ids) == ours.decode(encoding.ids)


EXPORTED_WORDS = dict.fromkeys(["café", "her", "a b", "<|user|>"], TokenType.USER_DEFINED)
EXPORTED_BLANKS = dict.fromkeys(["  ", "\n\n", "\t"], TokenType.USER_DEFINED)
EXPORTED = {
    "gemma4": {"model": "gemma4", "extra_tokens": EXPORTED_WORDS | EXPORTED_BLANKS},
    "llama": {"model": "llama", "extra_tokens": EXPORTED_WORDS},
    "qwen2": {"model": "gpt2", "pre": "qwen2", "extra_tokens": EXPORTED_WORDS | EXPORTED_BLANKS},
}
MORE_EXPORTED = {
    "phi3": {"model": "llama", "name": "Phi3", "extra_tokens": EXPORTED_WORDS},
    "blanks": {"model": "llama", "extra_tokens": EXPORTED_BLANKS},
    "gemma3": EXPORTED["gemma4"] | {"model": "llama", "add_space_prefix": False},
    **{f"pre={name}": {"model": "gpt2", "pre": name} for name in ONE_OF_EACH_FAMILY},
}


@pytest.mark.parametrize("options", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "kind", [*EXPORTED, *(pytest.param(each, marks=pytest.mark.slow) for each in MORE_EXPORTED)]
)
def test_the_exported_tokenizer_gives_our_ids_and_texts(kind, options):
    keys = (EXPORTED | MORE_EXPORTED)[kind]
    keys = metadata(**keys) | {"general.name": keys.get("name", "tiny")}
    if options and kind != "blanks":
        last = len(keys["tokenizer.ggml.tokens"]) - 1
        added = {"lstrip": [1], "rstrip": [3], "single_word": [*range(last - 6, last)]}
        keys |= {f"tokenizer.added_tokens.{name}": ids for name, ids in added.items()}
    ours = Tokenizer(keys)
    exported = tokenizers.Tokenizer.from_str(ours.to_tokenizers().to_str())
    assert exported.get_vocab() == {text: token for token, text in enumerate(ours.tokens)}
    pieces = st.sampled_from([*WORDS, *ADDED, *EXPORTED_WORDS, "cafe\u0301"]) | CHARACTERS

    @settings(max_examples=100 if options else 25)
    @given(st.lists(pieces, max_size=12).map("".join))
    def check(text):
        assert_exported_agrees(ours, exported, text)

    check()


def test_a_vocabulary_that_cannot_be_exported_exactly_says_so():
    with pytest.warns(RuntimeWarning, match="ids may differ"):
        Tokenizer(metadata("llama", EXPORTED_WORDS | EXPORTED_BLANKS)).to_tokenizers()


@pytest.mark.slow
def test_the_exported_gemma4_vocabulary(shared):
    vocabulary = json.loads(lzma.decompress((shared / "gemma4/vocabulary.json.xz").read_bytes()))
    keys = vocabulary | {"model": "gemma4", "eos_token_id": 106}
    ours = Tokenizer({f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    exported = ours.to_tokenizers()
    cases = json.loads((shared / "gemma4/reference/tokens.json").read_bytes())
    runs = [f"a{blank * count}b" for blank in "\n \t" for count in range(1, 70)]
    for text in [*(case["text"] for case in cases), *runs, Path(__file__).read_text("utf-8")]:
        assert_exported_agrees(ours, exported, text)
