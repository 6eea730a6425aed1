"""Importance matrices and type mixes beside llama.cpp's programs, which must be on PATH."""

import shutil
import subprocess

import gguf
import pytest
import torch

from ailia_loaders.convert import check_type, choose_types, read_imatrix, requantize
from ailia_loaders.gguf.file import GGUFFile
from ailia_py.research.calibration import compute_imatrix
from support.calibration import MODELS, text
from support.tiny import tiny_llama

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("llama-imatrix"), reason="llama.cpp is not on PATH"),
]

TEXT = text(400)
TYPES = ("Q2_K", "Q3_K_S", "Q3_K_M", "Q3_K_L", "IQ4_XS", "IQ4_NL", "Q4_0", "Q5_0", "Q4_K_M")


def run(*command):
    done = subprocess.run([str(word) for word in command], capture_output=True, errors="replace")
    assert done.returncode == 0, done.stderr[-2000:]


def llama_imatrix(model, folder, form="gguf"):
    (folder / "text").write_text(TEXT, encoding="utf-8")
    path, exact = folder / f"theirs.{form}", ("-ctk", "f32", "-ctv", "f32", "-fa", "off")
    options = "-c", 64, "-b", 64, "--chunks", 3, "-t", 1, "--output-format", form
    run("llama-imatrix", "-m", model, "-f", folder / "text", "-o", path, *options, *exact)
    return path


def weights(path, name):
    tensor = GGUFFile(path).tensors[name]
    return torch.from_numpy(gguf.dequantize(tensor.data.numpy(), tensor.type)).view(tensor.shape)


@pytest.mark.parametrize(
    ("name", "form"),
    [(name, "gguf") for name in ("llama", "mixtral", "gemma4", "phi3", "lfm2")]
    + [("qwen3_moe", "dat")],
)
def test_values_are_those_of_llama_imatrix(name, form, tmp_path):
    model = MODELS[name]().gguf()
    theirs = read_imatrix(llama_imatrix(model, tmp_path, form))
    ours = compute_imatrix(model, TEXT, n_ctx=64, windows=3)
    assert ours.entries.keys() == theirs.entries.keys()
    assert theirs.chunk_count == 3
    for name, tensor in GGUFFile(model).tensors.items():
        if name in ours.entries:
            means = [each.importance(name, tensor.shape) for each in (ours, theirs)]
            assert (means[0] - means[1]).norm() < 2e-3 * means[1].norm(), name
            if form == "gguf":
                assert torch.equal(ours.entries[name].counts, theirs.entries[name].counts)


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_llama_quantize_reads_ours_as_it_does_its_own(name, tmp_path):
    model = MODELS[name]().gguf()
    compute_imatrix(model, TEXT, n_ctx=64, windows=3).save(tmp_path / "ours.gguf")
    tensor, made = f"blk.1.ffn_up{'_exps' * (name == 'mixtral')}.weight", []
    for imatrix in (tmp_path / "ours.gguf", llama_imatrix(model, tmp_path), None):
        options = ("--imatrix", imatrix) if imatrix else ()
        run("llama-quantize", *options, model, tmp_path / "q.gguf", "Q3_K_S", 1)
        made.append(weights(tmp_path / "q.gguf", tensor))
    assert (made[0] - made[1]).norm() < 0.1 * (made[2] - made[1]).norm()


def deep(**sizes):
    return tiny_llama(num_hidden_layers=16, intermediate_size=256, **sizes)


LAYOUTS = {
    "deep": deep,
    "narrow, with two queries to a key": lambda: deep(
        hidden_size=96, head_dim=32, num_attention_heads=4, tie_word_embeddings=True
    ),
    **{name: MODELS[name] for name in ("mixtral", "gemma4", "phi3", "lfm2", "qwen35")},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_types_are_those_of_llama_quantize(layout, tmp_path):
    model = LAYOUTS[layout]().gguf("BF16")
    shapes = {name: tensor.shape for name, tensor in GGUFFile(model).tensors.items()}
    compute_imatrix(model, TEXT, n_ctx=16, windows=1).save(imatrix := tmp_path / "imatrix.gguf")
    cases = [(type, False) for type in TYPES[:6]] + [(type, True) for type in TYPES[4:]]
    for type, weighted in cases if layout == "deep" else cases[:5]:
        options = ("--imatrix", imatrix) if weighted else ()
        run("llama-quantize", *options, model, tmp_path / "q.gguf", type, 1)
        theirs = {name: each.type for name, each in GGUFFile(tmp_path / "q.gguf").tensors.items()}
        assert choose_types(shapes, check_type(type), weighted) == theirs, (type, weighted)


@pytest.mark.parametrize("type", ["Q2_K", "Q3_K_M", "IQ4_XS", "IQ4_NL"])
def test_llama_cpp_decodes_the_new_types_as_the_gguf_package_does(type, tmp_path):
    ours, widened = tmp_path / "ours.gguf", tmp_path / "widened.gguf"
    requantize(tiny_llama().gguf(), ours, type)
    run("llama-quantize", "--allow-requantize", ours, widened, "F32", 1)
    name = "blk.1.ffn_up.weight"
    torch.testing.assert_close(weights(widened, name), weights(ours, name))
