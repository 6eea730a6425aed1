"""What is particular to each family's checkpoint: stored names, tokenizers and refusals."""

import json
import re
import shutil

import pytest
import safetensors.torch
import torch
from tokenizers import Regex, Tokenizer, pre_tokenizers

from ailia_loaders.convert import convert, convert_projector
from ailia_loaders.errors import UnsupportedError
from ailia_loaders.gguf.file import GGUFFile
from ailia_py.models import load_model
from support.rewrite import rewrite
from support.tiny_families import tiny_decoder, tiny_gemma2, tiny_gemma3

TEXT = "<start_of_turn>user\nThe  capital's 12345 of CamelCase isn't,\n\n世界 é!<end_of_turn>\n"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
ENDING = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD, SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
PHI4_PATTERNS = {
    "dbrx": rf"{ENDING}|{LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}",
    "gpt-4o": rf"{LEAD}{UPPER}*{LOWER}+{ENDING}?|{LEAD}{UPPER}+{LOWER}*{ENDING}?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}",
}


def qwen2():
    return tiny_decoder(model_type="qwen2")


def copied(tiny, tmp_path, **settings):
    folder = shutil.copytree(tiny.folder, tmp_path / "copy")
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    return folder


@pytest.mark.parametrize("layout", ["published", "in memory"])
def test_gemma3_converts_under_either_set_of_names(layout, tmp_path):
    tiny = tiny_gemma3()
    folder, weights = copied(tiny, tmp_path), {}
    for name, tensor in tiny.reference.model.state_dict(prefix="model.").items():
        if layout == "published":
            name = re.sub("^language_model", r"\g<0>.model", name.removeprefix("model."))
            name = re.sub("^vision_tower", r"\g<0>.vision_model", name)
        weights[name] = tensor
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    for converter, expected in ((convert, tiny.gguf()), (convert_projector, tiny.mmproj())):
        converter(folder, tmp_path / "out.gguf", "F32")
        ours, theirs = GGUFFile(tmp_path / "out.gguf").tensors, GGUFFile(expected).tensors
        assert ours.keys() == theirs.keys()
        assert all(torch.equal(ours[name].data, theirs[name].data) for name in ours)


def test_gemma_tokens_are_those_of_tokenizers():
    tiny = tiny_gemma2()  # its tokenizer has an image placeholder past the last embedding
    tokenizer = load_model(tiny.gguf(), "cpu").tokenizer
    assert tokenizer.encode(TEXT) == tiny.tokenizer.encode(TEXT).ids
    assert tokenizer.token_id("<end_of_turn>") in tokenizer.stop_ids


@pytest.mark.parametrize("name", PHI4_PATTERNS)
def test_phi4_tokens_are_those_of_tokenizers(name, tmp_path):
    folder = copied(qwen2(), tmp_path)
    theirs = Tokenizer.from_file(str(folder / "tokenizer.json"))
    theirs.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(PHI4_PATTERNS[name]), "removed", invert=True),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    theirs.save(str(folder / "tokenizer.json"))
    convert(folder, output := tmp_path / "out.gguf", "F32")
    assert GGUFFile(output).metadata["tokenizer.ggml.pre"] == name
    assert load_model(output, "cpu").tokenizer.encode(TEXT) == theirs.encode(TEXT).ids


@pytest.mark.parametrize(
    ("build", "settings", "cause"),
    [
        (qwen2, {"use_sliding_window": True, "sliding_window": 8}, "use_sliding_window"),
        (qwen2, {"rope_parameters": YARN | {"beta_fast": 8}}, "beta_fast = 8"),
        (tiny_gemma2, {"query_pre_attn_scalar": 7}, "query_pre_attn_scalar = 7; only 32"),
        (tiny_gemma2, {"attn_logit_softcapping": None}, "soft caps"),
    ],
)
def test_settings_that_a_gguf_cannot_hold_are_refused(build, settings, cause, tmp_path):
    with pytest.raises(UnsupportedError, match=cause):
        convert(copied(build(), tmp_path, **settings), tmp_path / "out.gguf")


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({"qwen2.rope.scaling.type": "novel"}, "'novel'.*yarn"),
        ({"qwen2.expert_count": 8}, "qwen2 models with experts"),
        ({"general.architecture": "deepseek2"}, "'deepseek2'.*qwen2, qwen3"),
    ],
)
def test_files_that_would_run_wrongly_are_refused(metadata, cause, tmp_path):
    with pytest.raises(UnsupportedError, match=cause):
        load_model(rewrite(qwen2().gguf(), tmp_path / "other.gguf", metadata), "cpu")
