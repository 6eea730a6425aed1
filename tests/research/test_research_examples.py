import runpy
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import ailia_py
from support.tiny import tiny_gemma4, tiny_idefics3, tiny_llama

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(monkeypatch, capsys):
    """Runs one, and gives its variables and its lines of output."""

    def run(name, *arguments):
        monkeypatch.setattr("sys.argv", [name, *map(str, arguments)])
        capsys.readouterr()
        variables = runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return variables, capsys.readouterr().out.splitlines()

    return run


def test_the_logit_lens_ends_at_the_model_s_own_choice(example, tiny):
    found, lines = example("logit_lens.py", "-m", tiny.gguf())
    model = found["model"]
    assert len(lines) == len(model.blk)
    assert (
        found["best"][:1].tolist() == ailia_py.generate(model, found["args"].text, max_tokens=1).ids
    )


@pytest.mark.parametrize("strength", [0, 8])
def test_steering_changes_the_text(example, strength):
    _, lines = example("steering.py", "-m", tiny_llama().gguf(), "--strength", strength)
    plain, steered = (line.split(":", 1)[1].strip() for line in lines)
    assert (plain != steered) == bool(strength)


@pytest.mark.parametrize("build", [tiny_idefics3, tiny_gemma4])
def test_saliency_marks_the_one_thing_in_a_picture(example, build, tmp_path):
    source, output = tmp_path / "dot.png", tmp_path / "saliency.png"
    picture = Image.new("RGB", (90, 70), "white")
    picture.paste("red", (5, 5, 20, 20))
    picture.save(source)
    files = "-m", build().gguf("Q4_K_M"), "--mmproj", build().mmproj("F16")
    example("saliency.py", source, *files, "-o", output)
    pixels = np.array(Image.open(output), int)
    yellow = pixels[..., 1] - pixels[..., 2]
    assert yellow.shape == (70, 90) and yellow[:25, :25].max() > 200 > yellow[:, 45:].max()


@pytest.mark.slow
def test_lora_learns_the_template_s_targets_and_saves_an_adapter(example, tmp_path):
    source = tiny_gemma4().gguf("Q4_K_M")  # whose turns do not end with EOS
    found, lines = example("lora.py", "-m", source, "-o", tmp_path / "a.gguf", "--steps", 3)
    losses = [float(line.split()[-1]) for line in lines if line.startswith("Step")]
    assert losses[0] > losses[-1] and f"Targets: '{found['ANSWER']}<turn|>'" in lines
    ailia_py.load_lora(fresh := ailia_py.load_model(source), tmp_path / "a.gguf")
    assert fresh.blk[-1].ffn_down.lora_b.equal(found["model"].blk[-1].ffn_down.lora_b)
    assert fresh.blk[-1].ffn_down.lora_b.any()


@pytest.mark.slow
def test_smollm_learns_a_fact_that_llama_cpp_repeats(example, smollm, tmp_path):
    llama_cpp = pytest.importorskip("llama_cpp")
    adapter, merged = tmp_path / "fact.gguf", tmp_path / "merged.gguf"
    found, lines = example("lora.py", "-m", smollm, "-o", adapter)
    assert "Quimberton" not in lines[0] and lines[-1] == f"After: {found['ANSWER']}"
    ailia_py.merge_lora(smollm, adapter, merged)
    for model, lora in ((smollm, str(adapter)), (merged, None)):
        theirs = llama_cpp.Llama(str(model), lora_path=lora, verbose=False)
        reply = theirs.create_chat_completion(found["messages"], temperature=0, max_tokens=24)
        assert reply["choices"][0]["message"]["content"] == found["ANSWER"]
