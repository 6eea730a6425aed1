import json

import numpy as np
import pytest

from ailia_py import attach_lora, load_model, save_lora
from support.assistant import tiny_assistant
from support.rewrite import rewrite
from support.tiny import tiny_gemma4, tiny_llama
from support.tiny_families import tiny_lfm2


def row(outcome, start):
    [line] = (line for line in outcome.out.splitlines() if line.startswith(start))
    return line.removeprefix(start).split()


def test_the_tables(cli, tmp_path):
    name = "[red]x[/blue]\x1b[2J"
    path = rewrite(tiny_llama().gguf("Q4_0"), tmp_path / "m.gguf", {"general.name": name})
    outcome = cli("inspect", path)
    assert row(outcome, "general.name") == ["[red]x[/blue]\\x1b[2J"]
    assert row(outcome, "tokenizer.ggml.tokens")[-2:] == ["(512", "items)"]
    assert row(outcome, "blk.*.ffn_up.weight") == ["512", "x", "256", "Q4_0", "2", "144", "KiB"]
    assert row(outcome, "Supported") == ["yes"]
    assert row(cli("inspect", path, "--tensors"), "blk.1.ffn_up.weight")[-2:] == ["72", "KiB"]


@pytest.mark.parametrize("mode", ["packed", "float32"])
def test_the_memory_is_what_a_loaded_model_holds(cli, mode):
    path = tiny_gemma4().gguf("Q8_0")
    report = json.loads(cli("inspect", path, "--json").out)
    held = sum(weight.nbytes for weight in load_model(path, "cpu", mode).parameters())
    assert report["mapped_bytes"] > 0
    assert report["weight_bytes"][mode] + report["mapped_bytes"] == pytest.approx(held, rel=1e-3)


def test_recurrent_layers_keep_a_state_and_no_keys(cli):
    outcome = cli("inspect", tiny_lfm2().gguf())
    assert row(outcome, "Cache")[:2] == ["512", "bytes"] and row(outcome, "Supported") == ["yes"]
    assert row(outcome, "Recurrent state") == ["6", "KiB", "a", "sequence"]


def test_projectors_and_assistants(cli):
    outcome = cli("inspect", tiny_gemma4().mmproj())
    assert "projector for images and audio" in outcome.out and row(outcome, "Supported") == ["yes"]
    outcome = cli("inspect", tiny_assistant()[1])
    assert "assistant for gemma4 models 256" in outcome.out and row(outcome, "Supported") == ["yes"]


@pytest.mark.parametrize(
    ("metadata", "tensors", "cause"),
    [
        ({"general.architecture": "mamba"}, {}, "'mamba'"),
        ({"tokenizer.ggml.pre": "novel"}, {}, "'novel'"),
        ({"llama.feed_forward_length": 64}, {}, "shape"),
        ({}, {"blk.1.attn_k.weight": None}, "lacks the tensor blk.1.attn_k.weight"),
        ({"general.architecture": "clip"}, {}, "neither a vision nor an audio"),
    ],
)
def test_a_file_that_would_not_load_says_why(cli, tmp_path, metadata, tensors, cause):
    outcome = cli("inspect", rewrite(tiny_llama().gguf(), tmp_path / "m.gguf", metadata, tensors))
    verdict = " ".join(row(outcome, "Supported"))
    assert outcome.status == 0 and verdict.startswith("no:") and cause in verdict


def test_a_cut_off_file(cli, tmp_path):
    (tmp_path / "m.gguf").write_bytes(tiny_llama().gguf().read_bytes()[:100_000])
    assert "cut off" in cli("inspect", tmp_path / "m.gguf").complaint


@pytest.mark.parametrize("extra", ["key", "tensor"])
@pytest.mark.parametrize("prefix", ["llama", "clip", "gemma4-assistant", "adapter"])
def test_what_loading_would_leave_unread_is_not_supported(cli, tmp_path, prefix, extra):
    if prefix == "adapter":
        attach_lora(model := load_model(tiny_llama().gguf(), "cpu", "float32"), ["attn_q"])
        save_lora(model, source := tmp_path / "adapter.gguf")
    elif prefix == "gemma4-assistant":
        source = tiny_assistant()[1]
    else:
        source = tiny_gemma4().mmproj() if prefix == "clip" else tiny_llama().gguf()
    assert row(cli("inspect", source), "Supported") == ["yes"]
    more = ({f"{prefix}.novel": 2}, {}) if extra == "key" else ({}, {"novel.weight": np.ones(4)})
    verdict = row(cli("inspect", rewrite(source, tmp_path / "m.gguf", *more)), "Supported")
    assert verdict[0] == "no:" and "novel" in " ".join(verdict)
