"""A full-size E2B on fake CUDA tensors, and its kernels compiled. Nothing here computes."""

import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torchaudio.functional
from gguf import GGMLQuantizationType as Type

pytest.importorskip("triton")
if torch.version.cuda is None:
    pytest.skip("fake CUDA tensors need a PyTorch built for CUDA", allow_module_level=True)

import seeded_models

from ailia_kernels import ops, selfcheck, targets
from ailia_kernels.cuda import graph
from ailia_py.engine import Sampler, Sampling
from ailia_py.engine.batch_sampling import BatchSampler, draw_with
from ailia_py.engine.cache import PagedCache, budget
from ailia_py.engine.runner import Chunk, Runner
from ailia_py.engine.speculation import Drafter
from ailia_py.models import read_model
from ailia_py.models.gemma4_assistant import Gemma4Assistant
from ailia_py.models.weights import Weights
from ailia_py.projectors import Projector
from support.fake_cuda import build, fake_file, fake_gpu, variants

E2B = seeded_models.SHAPES["E2B"]

pytestmark = pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")


def assistant_layout():
    shape = replace(E2B, width=256, mlp_widths=(2048,) * 4, period=4, heads=4, vocabulary=512)
    metadata, tensors = seeded_models.model_layout(shape)
    own = {key: value for key, value in metadata.items() if key.startswith("gemma4.")}
    own["gemma4.embedding_length_out"] = E2B.width
    own["gemma4.embedding_length_per_layer_input"] = 0
    unused = re.compile(r"per_layer|\.(attn_[kv]|attn_k_norm|inp_gate|proj|post_norm)\.")
    tensors = {name: tensor for name, tensor in tensors.items() if not unused.search(name)}
    metadata = {key.replace("gemma4.", "gemma4-assistant."): value for key, value in own.items()}
    tensors["token_embd.weight"] = (E2B.vocabulary, 256), Type.Q8_0
    tensors["nextn.pre_projection.weight"] = (256, 2 * E2B.width), Type.Q8_0
    tensors["nextn.post_projection.weight"] = (E2B.width, 256), Type.Q8_0
    return metadata | {"general.architecture": "gemma4-assistant"}, tensors


def trace_model(shape, mode):
    """Each stage's trace. `captured` holds those of the functions given to `capture`."""
    found = SimpleNamespace(captured=[])
    with pytest.MonkeyPatch.context() as patch, fake_gpu(patch) as trace:

        def capture(function, device, beside):
            graph._capturable.set(True)
            with trace() as traced:
                result = function()
            assert graph._capturable.get()
            found.captured.append(traced)
            return result, lambda: result

        patch.setattr(ops, "capture", capture)
        patch.setattr(budget, "_free_memory", lambda device: 1 << 40)
        model = read_model(fake_file(seeded_models.model_layout(shape)), "cuda", mode)
        runner = Runner(model, PagedCache(model, 4096, memory=1 << 30), queues=True)
        for name, tokens, wanted in (("prefill", 512, 1), ("verify", 4, 4), ("decode", 1, 1)):
            logits, _ = runner.run([Chunk(0, [5] * tokens, wanted)], may_replay=True)
            assert logits.is_cuda and logits.shape == (wanted, shape.vocabulary)
            setattr(found, name, found.captured.pop())
        sampler, mask = Sampler(Sampling()), torch.ones(shape.vocabulary, dtype=torch.bool)
        token = BatchSampler(runner).draw([sampler], logits, [mask], may_replay=True)
        found.masked_draw = found.captured.pop()
        runner.run_ahead([0], token, draw_with([sampler]))
        found.sampled_decode = found.captured.pop()
        assert token.is_cuda and runner.picked.is_cuda
        if shape is E2B:
            assistant = Gemma4Assistant(fake_file(assistant_layout()), model)
            sampler.draw = lambda _: 5
            hidden = torch.empty(shape.width, device="cuda")
            reply = SimpleNamespace(hidden=hidden, sequence=[5, 5], room=9, sampler=sampler)
            reply.is_plain = False
            assert len(Drafter(assistant, 2).draft(runner, reply, 0, 9, may_replay=True)) == 2
            [found.draft] = found.captured
    return found


@pytest.fixture(scope="module")
def e2b():
    return trace_model(E2B, "packed")


@pytest.fixture(scope="module")
def encoders():
    shape = replace(E2B, vision=(768, 1), audio=(1024, 1))  # the blocks are all alike
    with pytest.MonkeyPatch.context() as patch, fake_gpu(patch) as trace:
        # This constant is made on the CPU, by code that reads its values.
        patch.setattr(torchaudio.functional, "melscale_fbanks", lambda *_: torch.empty(257, 128))
        file = fake_file(seeded_models.projector_layout(shape))
        projector = Projector(Weights(file, "packed", torch.device("cuda")))
        towers = projector.vision, projector.audio
        inputs = torch.empty(3, 480, 624, device="cuda"), torch.empty(48_000, device="cuda")
        traces = []
        for tower, x, tokens in zip(towers, inputs, (130, 75), strict=True):
            with trace() as traced:
                embeddings = tower(x)
            assert embeddings.is_cuda and embeddings.shape == (tokens, E2B.width)
            assert all(tensor.is_cuda for tensor in (*tower.parameters(), *tower.buffers()))
            traces.append(traced)
    return traces


def test_cuda_steps_stay_on_the_device(e2b):
    for trace in (e2b.prefill, e2b.verify, e2b.sampled_decode, e2b.masked_draw, e2b.draft):
        assert trace.launches and not trace.on_cpu


def test_cuda_bfloat16_steps_stay_on_the_device():
    found = trace_model(seeded_models.SHAPES["tiny"], "bfloat16")
    assert found.decode.launches and not found.prefill.on_cpu and not found.decode.on_cpu


def test_cuda_encoders_stay_on_the_device(encoders):
    vision, audio = encoders
    assert vision.launches and not vision.on_cpu
    assert audio.launches and audio.on_cpu == ["_to_copy.default"]  # the mel filters' upload


def test_cuda_decode_step_has_at_most_290_launches(e2b):
    print(len(e2b.decode), "launches, and", len(e2b.sampled_decode), "with the draw")
    assert len(e2b.decode.launches) >= 35 * 7
    assert len(e2b.decode) <= 290 and len(e2b.masked_draw) <= 24
    assert 2 <= len(e2b.sampled_decode) - len(e2b.decode) <= 8


def check_builds(traces, capability, may_spill=False):
    launches = [launch for trace in traces for launch in trace.launches]
    for name, variant in variants(launches, capability).items():
        built = build(variant)
        print(name.partition("[")[0], built.registers, built.spilled, built.shared)
        assert built.shared <= targets.Target(capability).shared_memory, name
        assert may_spill or not built.spilled, name


@pytest.mark.slow
def test_triton_decode_kernels_compile_without_spills(e2b):
    check_builds([e2b.decode], 90)


@pytest.mark.slow
def test_triton_prefill_kernels_compile(e2b):
    check_builds([e2b.prefill], 89, may_spill=True)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [89, 90])
def test_triton_draft_and_encoder_kernels_compile_without_spills(e2b, encoders, capability):
    check_builds([e2b.draft, *encoders], capability)


def test_triton_codebooks_and_grids_compile():
    """They have inline PTX, which the interpreter does not run."""
    make = selfcheck.Operands()
    operands = make.floats(1, 256), [make.matrix(Type.IQ3_XXS, 16, 256)]
    with pytest.MonkeyPatch.context() as patch, fake_gpu(patch) as trace:
        product = trace()
        ops.project(*selfcheck.moved(operands, torch.device("cuda")))
    assert product.launches
    check_builds([product], 89)


@pytest.mark.slow
def test_triton_kernels_of_every_type_and_of_bfloat16_models_compile():
    gpu, kinds = torch.device("cuda"), (selfcheck._products, selfcheck._rows, selfcheck._heads)
    cases = [case for kind in kinds for case in kind(selfcheck.Operands(), gpu)]
    with pytest.MonkeyPatch.context() as patch, fake_gpu(patch) as trace:
        doctor = trace()
        for operation, _, _, arguments in cases:
            getattr(ops, operation)(*selfcheck.moved(arguments, gpu))
    narrow = trace_model(seeded_models.SHAPES["tiny"], "bfloat16")
    check_builds([doctor, narrow.prefill, narrow.decode], 90, may_spill=True)
