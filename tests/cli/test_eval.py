import json
import runpy
import shutil
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
from PIL import Image

from ailia_py import load_model
from ailia_py.cli import execute
from ailia_py.errors import BrokenFileError
from ailia_py.research import evaluation
from ailia_py.research.evaluation import evaluate
from support.tiny import tiny_gemma4, tiny_llama

TEXT = topics["execmodel"][:900]


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "text.txt").write_text(TEXT, "utf-8")
    return path


def scored(tiny, windows):
    """By transformers, for places 16 to 30: log-probabilities, and the first block's output."""
    output = tiny.reference(windows, output_hidden_states=True)
    return output.logits[:, 16:-1].log_softmax(-1), output.hidden_states[1][:, 16:-1]


@pytest.mark.parametrize("build", [tiny_llama, tiny_gemma4])
def test_every_measure_equals_one_made_with_transformers(build, monkeypatch):
    tinies = build(), build(seed=1)
    model, other = (load_model(tiny.gguf(), "cpu", "float32") for tiny in tinies)
    monkeypatch.setattr(evaluation, "_MOST_LOGITS", 6 * model.config.vocabulary)
    rows = []
    model.output.register_forward_hook(lambda _, __, logits: rows.append(logits.shape[1]))
    result = evaluate(model, TEXT, other, n_ctx=32, windows=3)
    assert sorted(rows)[-4] <= 7  # only the three first halves are longer

    bos = [model.tokenizer.bos_id] * model.tokenizer.add_bos
    windows = torch.tensor([*bos, *model.tokenizer.encode(TEXT)][:96]).view(3, 32)
    if bos:
        windows[:, 0] = bos[0]
    (ours, our_block), (theirs, their_block) = (scored(tiny, windows) for tiny in tinies)
    perplexities = [
        (-x.gather(2, windows[:, 17:, None]).mean()).exp().item() for x in (ours, theirs)
    ]
    kl = torch.nn.functional.kl_div(ours, theirs, reduction="none", log_target=True).sum(-1).numpy()
    found = result.against
    assert result.scored_tokens == 45
    assert [result.perplexity.value, found.perplexity.value] == pytest.approx(perplexities, 1e-3)
    assert found.kl_divergence == pytest.approx((kl.mean(), kl.std(ddof=1) / 45**0.5), 1e-3)
    assert found.kl_percentiles[50] == pytest.approx(sorted(kl.flat)[22], 1e-3)
    same = (ours.argmax(-1) == theirs.argmax(-1)).float().mean().item()
    assert found.top_token_agreement.value == pytest.approx(same)
    error = float(our_block.dist(their_block) / their_block.norm())
    assert found.layer_errors[0] == pytest.approx(error, 1e-3)


def test_a_model_agrees_with_itself_and_damage_is_named():
    model = load_model(tiny_llama().gguf(), "cpu", "float32")
    found = evaluate(model, TEXT, model, n_ctx=16, windows=2).against
    assert (found.kl_divergence.value, found.top_token_agreement.value) == (0, 1)
    assert found.layer_errors == [0, 0]
    model.output_norm.weight[0] = torch.nan
    with pytest.raises(BrokenFileError, match="not numbers"):
        evaluate(model, TEXT, n_ctx=16)


def test_table_json_and_plot(cli, text, tmp_path):
    models = "-m", tiny_llama().gguf("Q4_0"), "--against", tiny_llama().gguf()
    outputs = "--json", tmp_path / "r.json", "--plot", tmp_path / "r.PNG"
    outcome = cli("eval", *models, "--text", text, "--n-ctx", 64, "--chunks", 2, *outputs)
    report = json.loads((tmp_path / "r.json").read_text())
    against = report["against"]
    assert 0 < against["kl_divergence"] < 0.2 and 0.3 < against["top_token_agreement"] < 1
    assert f"{report['perplexity']:.4f} +/- {report['perplexity_error']:.4f}" in outcome.out
    assert f"{against['layer_errors'][1]:.3%}" in outcome.out
    assert Image.open(tmp_path / "r.PNG").format == "PNG"


def test_a_text_scores_the_same_however_it_was_saved(cli, text):
    reports = set()
    for encoding, newline in (("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")):
        text.write_text(TEXT, encoding, newline=newline)
        options = "--text", text, "--n-ctx", 128, "--json", "-"
        reports.add(json.loads(cli("eval", "-m", tiny_llama().gguf(), *options).out)["perplexity"])
    assert len(reports) == 1


def test_bad_input_names_its_cause_and_leaves_nothing(cli, text, tmp_path, monkeypatch):
    model = shutil.copy(tiny_llama().gguf(), tmp_path / "m.gguf")
    command = "eval", "-m", model, "--text", text, "--json", tmp_path / "r.json"
    assert "too short" in cli(*command, "--n-ctx", 2000).complaint
    assert "vocabularies" in cli(*command, "--against", tiny_gemma4().gguf()).complaint
    assert ".svg" in cli(*command, "--plot", tmp_path / "r.doc").complaint
    for output in (model, text):
        assert "input" in cli(*command, "--json", output).complaint
    monkeypatch.delitem(sys.modules, "ailia_py.research.evaluation_plot")
    monkeypatch.setitem(sys.modules, "matplotlib.axes", None)
    assert "pip install matplotlib" in cli(*command, "--plot", tmp_path / "r.png").complaint
    text.write_text("これは" * 999, "shift_jis")
    assert "save it as UTF-8" in cli(*command).complaint
    assert sorted(tmp_path.iterdir()) == [model, text]


def test_the_example_that_compares_types(monkeypatch, capsys):
    arguments = [str(tiny_llama().gguf()), "--types", "Q8_0", "Q4_0", "--windows", "1"]
    monkeypatch.setattr("sys.argv", ["compare_types.py", *arguments])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "compare_types.py"))
    _, fine, coarse, _ = (line.split() for line in capsys.readouterr().out.splitlines())
    assert (fine[0], coarse[0]) == ("Q8_0", "Q4_0")
    assert float(fine[1]) > float(coarse[1]) and float(fine[3]) < float(coarse[3])


@pytest.mark.filterwarnings("error:a hook or a gradient is used")
def test_a_comparison_does_not_warn_of_its_own_hooks(text, capsys):
    path = str(tiny_llama().gguf())
    options = ["--text", str(text), "-c", "16", "--chunks", "1", "--device", "cpu"]
    assert not execute(["eval", "-m", path, "--against", path, *options])
    assert "Relative error" in capsys.readouterr().out
