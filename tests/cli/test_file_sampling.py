"""`--sampling model`, from generation_config.json to the sampler."""

import json
import shutil
from dataclasses import replace

import gguf
import pytest

from ailia_loaders.convert import convert
from ailia_loaders.gguf.file import GGUFFile
from ailia_py.engine import Engine, Sampling
from support.rewrite import rewrite
from support.tiny import tiny_llama

SUGGESTED = {"temperature": 1.0, "top_k": 64, "top_p": 0.95, "min_p": 0.05}


@pytest.fixture(scope="module")
def suggesting(tmp_path_factory):
    folder = shutil.copytree(tiny_llama().folder, tmp_path_factory.mktemp("model") / "checkpoint")
    (folder / "generation_config.json").write_text(json.dumps(SUGGESTED | {"do_sample": True}))
    convert(folder, folder / "model.gguf", "F32")
    return folder / "model.gguf"


@pytest.fixture
def sampled(monkeypatch):
    """The settings of each reply, apart from its seed."""
    seen, submit = [], Engine.submit

    def watch(engine, prompt, sampling, **options):
        seen.append(replace(sampling, seed=Sampling().seed))
        return submit(engine, prompt, sampling, **options)

    monkeypatch.setattr(Engine, "submit", watch)
    return seen


def test_the_converter_writes_the_keys_that_llama_cpps_does(suggesting, tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "unwritten.gguf", "llama")
    gguf.Metadata.load(model_path=suggesting.parent).set_gguf_meta_model(writer)
    theirs = {key: each.value for key, each in writer.kv_data[0].items() if ".sampling." in key}
    ours = {key: each for key, each in GGUFFile(suggesting).metadata.items() if ".sampling." in key}
    assert (len(ours), ours) == (4, pytest.approx(theirs))


@pytest.mark.parametrize(
    ("flags", "expected", "line"),
    [
        ([], {}, "suggests --temperature 1 --top-k 64 --top-p 0.95 --min-p 0.05; --sampling model"),
        (["--sampling", "model"], SUGGESTED, "suggests: --temperature 1 --top-k 64"),
        (
            ["--sampling", "model", "--temperature", 0.4, "--repetition-penalty", 1.1],
            SUGGESTED | {"temperature": 0.4, "repetition_penalty": 1.1},
            "suggests: --top-k 64",
        ),
    ],
)
def test_whose_defaults_apply(cli, suggesting, sampled, flags, expected, line):
    outcome = cli("run", "-m", suggesting, "--weights", "float32", "--max-tokens", 1, "Hi", *flags)
    assert sampled == [Sampling(**expected)]
    assert line in outcome.err


def test_a_service_takes_them_too_and_a_request_has_the_last_word(
    cli, suggesting, sampled, tmp_path
):
    body = {"prompt": "Hi", "max_tokens": 1, "top_k": 3}
    (tmp_path / "in").write_text(
        json.dumps({"custom_id": 1, "url": "/v1/completions", "body": body})
    )
    flags = "-m", suggesting, "--weights", "float32", "--sampling", "model"
    assert cli("batch", tmp_path / "in", tmp_path / "out", *flags).status == 0
    assert sampled == [Sampling(**SUGGESTED | {"top_k": 3})]


def test_a_bad_value_matters_only_where_it_is_asked_for(cli, tmp_path):
    path = rewrite(tiny_llama().gguf(), tmp_path / "bad.gguf", {"general.sampling.top_p": 7.0})
    arguments = "run", "-m", path, "--weights", "float32", "--max-tokens", 1, "Hi"
    assert cli(*arguments).status == 0
    assert "general.sampling.top_p" in cli(*arguments, "--sampling", "model").complaint
