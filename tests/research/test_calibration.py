import gc
import warnings
import weakref

import pytest
import torch

from ailia_loaders.convert import convert, requantize
from ailia_loaders.gguf.file import GGUFFile
from ailia_py import load_model
from ailia_py.cli import execute
from ailia_py.errors import BrokenFileError, InvalidInputError
from ailia_py.models import ARCHITECTURES
from ailia_py.research.calibration import calibrate, compute_imatrix, importance, quantizing
from ailia_py.research.calibration.blockwise import BlockwiseModel
from ailia_py.research.calibration.statistics import Moments, Squares
from ailia_py.research.evaluation import evaluate, text_windows
from support.calibration import MODELS, text
from support.emulated_gpus import emulated_gpus
from support.rewrite import fused_qkv, rewrite, tensors_of
from support.tiny import tiny_llama
from support.tiny_experts import tiny_mixture
from support.tiny_gpt_oss import tiny_gpt_oss

TEXT = text(400)
SHORT = {"n_ctx": 32, "windows": 3}


def layout(path):
    return [(name, each.type, each.n_bytes) for name, each in GGUFFile(path).tensors.items()]


def divergence(path, original):
    model = load_model(path, "cpu", "float32")
    return evaluate(model, text(400, 1), original, n_ctx=64, windows=4).against.kl_divergence.value


def test_the_sums_are_those_of_transformers_inputs(monkeypatch):
    monkeypatch.setattr(importance, "TOKENS_AT_ONCE", 64)
    tiny, seen = tiny_llama(), {}
    matrix = compute_imatrix(tiny.gguf(), TEXT, head=True, **SHORT)
    last = tiny.reference.model.layers[1]
    layers = {
        "blk.1.attn_k.weight": last.self_attn.k_proj,
        "blk.1.attn_output.weight": last.self_attn.o_proj,
        "blk.1.ffn_up.weight": last.mlp.up_proj,
        "blk.1.ffn_down.weight": last.mlp.down_proj,
        "output.weight": tiny.reference.lm_head,
    }
    hooks = [each.register_forward_pre_hook(seen.__setitem__) for each in layers.values()]
    tiny.reference(text_windows([load_model(tiny.gguf(), "cpu")], TEXT, 32, 3))
    for hook in hooks:
        hook.remove()
    assert (len(matrix.entries), matrix.chunk_count, matrix.chunk_size) == (15, 3, 32)
    for name, layer in layers.items():
        sums, counts = matrix.entries[name]
        torch.testing.assert_close(sums[0], seen[layer][0].square().sum((0, 1)), rtol=1e-3, atol=0)
        assert counts.tolist() == [96]


def test_a_blocks_weights_are_freed_without_the_collector():
    model, held = BlockwiseModel(GGUFFile(tiny_llama().gguf()), torch.device("cpu")), []

    def note():
        held.append(weakref.ref(model.decoder.blk[len(held)].ffn_up.weight))

    gc.disable()
    try:
        for _ in model.observe(torch.arange(8)[None], Squares, note):
            assert held[-1]() is None
    finally:
        gc.enable()


def test_moments_are_those_of_all_rows_however_they_come():
    rows, moments = torch.randn(900, 544, generator=torch.Generator().manual_seed(0)), Moments()
    for part in rows.split(200):
        moments.add(part)
    estimate, measured = moments.estimate(), rows.T @ rows / 900
    off_diagonal = ~torch.eye(544, dtype=torch.bool)
    kept = estimate[0, 1] / measured[0, 1]
    torch.testing.assert_close(estimate[off_diagonal], kept * measured[off_diagonal])
    assert 0.3 < kept < 0.9 and (estimate.diagonal() > measured.diagonal()).all()


def test_inputs_that_are_all_zero_still_have_a_factor():
    moments = Moments()
    moments.add(torch.zeros(4, 32))
    assert torch.linalg.cholesky(moments.estimate()).isfinite().all()


def test_the_commands_lower_the_divergence_at_the_same_size(tmp_path, capsys):
    source, paths = tiny_llama().gguf(), [tmp_path / f"{name}.gguf" for name in "iwc"]
    (tmp_path / "text").write_bytes(b"\xef\xbb\xbf" + TEXT.encode() + b"\r\n")
    short, type = ("-c", 64, "--chunks", 6), ("--type", "q3_k_s")
    for command in (
        ("imatrix", "-m", source, "-f", tmp_path / "text", "-o", paths[0], *short),
        ("convert", source, "-o", paths[1], *type, "--imatrix", paths[0]),
        ("convert", source, "-o", paths[2], *type, "--calibrate", tmp_path / "text", *short),
    ):
        assert execute([str(word) for word in command]) == 0
    assert "Calibrated on 384 tokens" in capsys.readouterr().err
    assert len(list(tmp_path.iterdir())) == 4
    assert layout(paths[1]) == layout(paths[2])
    assert GGUFFile(paths[1]).metadata["quantize.imatrix.dataset"] == "text"
    original = load_model(source, "cpu", "float32")
    assert divergence(paths[2], original) < 0.6 * divergence(paths[1], original)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"text": "Too short."}, "too short"),
        ({"type": "Q8_0"}, "nothing to calibrate"),
        ({"type": "Q3_K_XL"}, "unknown type"),
    ],
)
def test_a_refusal_leaves_nothing(arguments, cause, tmp_path):
    outputs = {tmp_path / "q.gguf": arguments.get("type", "Q4_K_M")}
    with pytest.raises(InvalidInputError, match=cause):
        calibrate(tiny_llama().gguf(), arguments.get("text", TEXT), outputs, **SHORT)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("convert MODEL -o OUT --imatrix TEXT --calibrate TEXT", "give one of them"),
        ("convert MODEL -o OUT --chunks 2", "need --calibrate"),
        ("convert MODEL -o OUT --imatrix TEXT", "not an importance matrix"),
        ("convert MODEL -o TEXT --calibrate TEXT", "one of the input files"),
        ("imatrix -m MODEL -f TEXT -o TEXT", "one of the input files"),
        ("imatrix -m MODEL -f TEXT -o MODEL", "one of the input files"),
    ],
)
def test_a_wrong_command_names_its_cause(line, cause, tmp_path, capsys):
    paths = {"MODEL": tiny_llama().gguf(), "OUT": tmp_path / "q.gguf", "TEXT": tmp_path / "text"}
    paths["TEXT"].write_text(TEXT, encoding="utf-8")
    assert execute([str(paths.get(word, word)) for word in line.split()]) == 1
    assert cause in capsys.readouterr().err
    assert [path.read_text(encoding="utf-8") for path in tmp_path.iterdir()] == [TEXT]


def test_an_importance_matrix_replaces_its_own_kind_but_no_model(tmp_path, capsys):
    source, output = tiny_llama().gguf(), tmp_path / "out.gguf"
    (tmp_path / "text").write_text(TEXT, encoding="utf-8")
    words = "imatrix", "-m", source, "-f", tmp_path / "text", "-o", output, "-c", 8, "--chunks", 1
    line = [str(word) for word in words]
    output.write_bytes(b"an older .dat")
    assert [execute(line), execute(line)] == [0, 0]
    output.write_bytes(model := source.read_bytes())
    assert execute(line) == 1 and "is a model" in capsys.readouterr().err
    assert output.read_bytes() == model


def test_the_source_is_never_replaced():
    with pytest.raises(InvalidInputError, match="one of the input files"):
        calibrate(tiny_llama().gguf(), TEXT, {tiny_llama().gguf(): "Q4_K_M"})


@pytest.mark.slow
def test_the_models_cover_every_architecture():
    files = (GGUFFile(build().gguf()) for build in MODELS.values())
    assert {file.metadata["general.architecture"] for file in files} == set(ARCHITECTURES)


@pytest.mark.slow
@pytest.mark.filterwarnings(
    "ignore:no token reached", "ignore:no text passes", "ignore:.*has nothing for"
)
@pytest.mark.parametrize("name", MODELS)
def test_every_architecture_runs_as_a_whole_model_does_and_gains(name, tmp_path):
    source, seen = MODELS[name]().gguf(), []
    original = load_model(source, "cpu", "float32")
    matrix = compute_imatrix(source, TEXT, head=True, **SHORT)
    with original.output.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        original(text_windows([original], TEXT, 32, 3))
    head = matrix.entries.get("output.weight") or matrix.entries["token_embd.weight"]
    torch.testing.assert_close(head.sums[0], seen[0].square().sum((0, 1)), rtol=1e-3, atol=0)

    paths = tmp_path / "weighted.gguf", tmp_path / "calibrated.gguf"
    matrix = calibrate(source, TEXT, {paths[1]: "Q3_K_S"}, n_ctx=64, windows=8)
    requantize(source, paths[0], "Q3_K_S", imatrix=matrix)
    assert layout(paths[0]) == layout(paths[1])
    assert divergence(paths[1], original) < divergence(paths[0], original)


@pytest.mark.slow
def test_a_checkpoint_and_several_outputs_give_the_same_files(tmp_path):
    a, b, alone = (tmp_path / f"{name}.gguf" for name in ("a", "b", "alone"))
    calibrate(tiny_llama().folder, TEXT, {a: "Q4_K_M", b: "Q3_K_M"}, {"attn_k": "Q8_0"}, **SHORT)
    calibrate(tiny_llama().gguf(), TEXT, {alone: "Q3_K_M"}, {"attn_k": "Q8_0"}, **SHORT)
    assert b.read_bytes() == alone.read_bytes() != a.read_bytes()
    assert GGUFFile(a).tensors["blk.0.attn_k.weight"].type.name == "Q8_0"
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.slow
def test_stacked_projections_are_calibrated_under_their_stored_name(tmp_path):
    source = tiny_llama().gguf()
    fused = rewrite(source, tmp_path / "fused.gguf", tensors=fused_qkv(source))
    matrix = calibrate(fused, TEXT, {tmp_path / "q.gguf": "Q3_K_S"}, **SHORT)
    apart = compute_imatrix(source, TEXT, **SHORT).entries["blk.1.attn_v.weight"]
    torch.testing.assert_close(matrix.entries["blk.1.attn_qkv.weight"], apart)


@pytest.mark.slow
def test_experts_that_no_token_reaches_are_rounded_plainly_and_told(tmp_path):
    source, name = tiny_mixture(model_type="mixtral").gguf(), "blk.0.ffn_up_exps.weight"
    with pytest.warns(RuntimeWarning, match="no token reached"):
        matrix = calibrate(source, " of" * 40, {tmp_path / "c.gguf": "Q3_K_S"}, n_ctx=8, windows=1)
    requantize(source, tmp_path / "p.gguf", "Q3_K_S")
    ours, plain = (GGUFFile(tmp_path / f"{n}.gguf").tensors[name].data.view(8, -1) for n in "cp")
    assert torch.equal((ours == plain).all(1), matrix.entries[name].counts == 0)
    assert matrix.entries[name].counts.sum() == 8 * 2


@pytest.mark.slow
def test_mxfp4_experts_keep_their_bytes(tmp_path):
    folder, paths = tiny_gpt_oss(mxfp4=True).folder, (tmp_path / "c.gguf", tmp_path / "p.gguf")
    calibrate(folder, TEXT, {paths[0]: "Q4_K_M"}, **SHORT)
    convert(folder, paths[1], "Q4_K_M")
    assert layout(paths[0]) == layout(paths[1])
    assert torch.equal(*(GGUFFile(p).tensors["blk.0.ffn_up_exps.weight"].data for p in paths))


@pytest.mark.slow
def test_a_long_text_is_thinned_and_that_is_told(tmp_path, monkeypatch):
    monkeypatch.setattr(quantizing, "TOKENS_AT_ONCE", 64)
    with pytest.warns(RuntimeWarning, match="on 2 of the text's"):
        matrix = calibrate(tiny_llama().gguf(), TEXT, {tmp_path / "q.gguf": "Q4_0"}, n_ctx=32)
    assert matrix.chunk_count == 2


@pytest.mark.slow
def test_damaged_weights_are_named(tmp_path):
    name = "blk.0.attn_v.weight"
    values = tensors_of(tiny_llama().gguf())[name][0]
    values[0, 0] = float("nan")
    source = rewrite(tiny_llama().gguf(), tmp_path / "nan.gguf", tensors={name: values})
    with pytest.raises(BrokenFileError, match=r"attn_output\.weight are not numbers"):
        calibrate(source, TEXT, {tmp_path / "q.gguf": "Q4_K_M"}, **SHORT)
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.slow
def test_an_emulated_gpu_mixes_no_devices(tmp_path, monkeypatch):
    source, paths = tiny_llama().gguf(), (tmp_path / "cpu.gguf", tmp_path / "gpu.gguf")
    calibrate(source, TEXT, {paths[0]: "IQ4_XS"}, device="cpu", **SHORT)
    with emulated_gpus(monkeypatch, 8 << 30), warnings.catch_warnings(action="error"):
        calibrate(source, TEXT, {paths[1]: "IQ4_XS"}, device="cuda", **SHORT)
    assert paths[0].read_bytes() == paths[1].read_bytes()
