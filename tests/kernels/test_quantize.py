import gguf
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from hypothesis import given
from hypothesis import strategies as st

from ailia_kernels.formats.quantize import quantize

# The number of steps between a type's lowest and highest level.
STEPS = {
    Type.Q4_0: 15,
    Type.Q4_1: 15,
    Type.Q5_0: 31,
    Type.Q5_1: 31,
    Type.Q8_0: 254,
    Type.Q4_K: 15,
    Type.Q5_K: 31,
    Type.Q6_K: 63,
}
each_type = pytest.mark.parametrize("type", STEPS, ids=lambda type: type.name)
seeds = st.integers(0, 2**32)


def noise(seed, rows=4, columns=512):
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(seed))


def round_trip(values, type):
    return torch.from_numpy(gguf.dequantize(quantize(values, type).numpy(), type))


def relative_error(values, restored):
    return ((restored - values).norm() / values.norm()).item()


@each_type
def test_zeros_stay_zero(type):
    assert not round_trip(torch.zeros(2, 256), type).any()


@each_type
@given(magnitude=st.floats(0.05, 60_000), sign=st.sampled_from([-1, 1]))
def test_a_constant_keeps_the_precision_of_its_scale(type, magnitude, sign):
    values = torch.full((1, 256), sign * magnitude)
    torch.testing.assert_close(round_trip(values, type), values, rtol=0.01, atol=0)


@each_type
@given(seed=seeds, exponent=st.floats(-3, 4), shift=st.floats(-1, 1))
def test_error_is_that_of_rounding_at_any_magnitude(type, seed, exponent, shift):
    values = (noise(seed) + shift) * 10**exponent
    step = 2 * values.view(-1, 32).abs().amax(1).square().mean().sqrt() / STEPS[type]
    error = (round_trip(values, type) - values).square().mean().sqrt()
    assert error < 1.15 * step / 12**0.5


@each_type
@given(seed=seeds, exponent=st.floats(-44, -3))
def test_tiny_values_lose_only_what_float16_scales_must(type, seed, exponent):
    values = noise(seed) * 10**exponent
    # One step, and what it costs on every step that a float16 scale is a multiple of 2⁻²⁴.
    limit = 2 * values.abs().max() / (STEPS[type] - 1) + STEPS[type] * 2**-25
    assert (round_trip(values, type) - values).abs().max() <= limit


@each_type
@given(seed=seeds, column=st.integers(0, 255), outlier=st.sampled_from([-65504, -50, 50, 65504]))
def test_an_outlier_is_kept_and_spoils_no_other_block(type, seed, column, outlier):
    clean = noise(seed)
    values = clean.clone()
    values[0, column] = outlier
    restored = round_trip(values, type)
    assert restored[0, column] == pytest.approx(outlier, rel=0.04)
    assert torch.equal(restored.flatten()[256:], round_trip(clean, type).flatten()[256:])


@each_type
def test_rows_do_not_depend_on_chunking_layout_or_dtype(type):
    values = noise(0, rows=768, columns=200).bfloat16().T
    packed = quantize(values, type)
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[type]
    assert packed.dtype == torch.uint8
    assert packed.shape == (200, 768 // block_size * block_bytes)
    assert torch.equal(packed[165:], quantize(values[165:].float().contiguous(), type))


@pytest.mark.parametrize("type", [Type.F32, Type.F16, Type.BF16], ids=lambda type: type.name)
def test_floats_are_rounded_as_gguf_rounds_them(type):
    values = noise(0, columns=7)
    assert quantize(values, type).numpy().tobytes() == gguf.quantize(values.numpy(), type).tobytes()


@pytest.mark.parametrize("type", [Type.F16, Type.Q8_0, Type.Q4_K], ids=lambda type: type.name)
@pytest.mark.parametrize("value", [float("nan"), float("inf"), -1e9])
def test_values_past_float16_are_refused(type, value):
    values = noise(0)
    values[3, 100] = value
    with pytest.raises(ValueError, match="cannot hold"):
        quantize(values, type)


def test_wrong_width_and_unknown_type_are_refused():
    with pytest.raises(ValueError, match="multiple of 256 columns, not 576"):
        quantize(torch.zeros(4, 576), Type.Q4_K)
    with pytest.raises(ValueError, match=r"IQ2_XS.*Q4_K"):
        quantize(torch.zeros(1, 256), Type.IQ2_XS)


@pytest.mark.parametrize("type", [Type.Q4_K, Type.Q5_K, Type.Q6_K], ids=lambda type: type.name)
@pytest.mark.parametrize("tails", [0.0, 0.5])
def test_k_error_is_within_two_percent_of_llama_cpp(type, tails, tmp_path):
    llama_cpp = pytest.importorskip("llama_cpp")
    from ailia_loaders.convert import TensorSource, check_type, write_gguf
    from ailia_loaders.gguf.file import GGUFFile
    from support.tiny import tiny_llama

    values = 0.05 * noise(0, 512, 256) * (tails * noise(1, 512, 256)).exp()
    name, ours, theirs = "blk.0.ffn_up.weight", tmp_path / "in.gguf", tmp_path / "out.gguf"
    metadata = GGUFFile(tiny_llama().gguf()).metadata
    write_gguf(ours, metadata, {name: TensorSource.of(values)}, {name: Type.F32})
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype, settings.nthread = check_type(type.name).code, 1
    assert llama_cpp.llama_model_quantize(bytes(ours), bytes(theirs), settings) == 0

    packed = GGUFFile(theirs).tensors[name].data.view(512, -1)
    reference = relative_error(values, torch.from_numpy(gguf.dequantize(packed.numpy(), type)))
    assert reference < 0.1
    assert relative_error(values, round_trip(values, type)) < 1.02 * reference
