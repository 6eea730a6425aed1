import copy
import gc
import json
import subprocess
import sys
import weakref
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import ailia_py
from ailia_py.chat import messages_from_json
from support.blocks import error
from support.tiny import tiny_gemma4


def loss_of(logits, ids):
    return F.cross_entropy(logits[0, :-1], ids[0, 1:])


def embedding_gradient(model, ids):
    embeddings = ailia_py.prepare_inputs(model, ids, requires_grad=True).embeddings
    loss_of(model(ids, embeddings=embeddings), ids).backward()
    return embeddings.grad.flatten()


class Allocations(TorchDispatchMode):
    """Watches every float tensor that is made, whoever keeps it."""

    def __init__(self):
        super().__init__()
        self.storages = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for each in result if isinstance(result, tuple | list) else [result]:
            if isinstance(each, torch.Tensor) and each.is_floating_point():
                self.storages.append(weakref.ref(each.untyped_storage()))
        return result

    def alive(self, model):
        """Their sizes in bytes, without views of the model's own."""
        own = {
            each.untyped_storage().data_ptr() for each in (*model.parameters(), *model.buffers())
        }
        found = {s.data_ptr(): s.nbytes() for ref in self.storages if (s := ref()) is not None}
        return [size for address, size in found.items() if address not in own]


def test_the_embedding_gradient_is_that_of_transformers(tiny, exact, ids):
    reference, seen = copy.deepcopy(tiny.reference), []

    def track(module, inputs, output):
        seen.append(output.requires_grad_())

    reference.get_input_embeddings().register_forward_hook(track)
    loss_of(reference(ids).logits, ids).backward()
    assert error(embedding_gradient(exact, ids), seen[0].grad.flatten()) < 1e-3


def test_the_gradient_through_packed_weights_is_the_float32_one(packed, ids):
    truth = embedding_gradient(ailia_py.load_model(packed.path, "cpu", "float32"), ids)
    assert F.cosine_similarity(embedding_gradient(packed, ids), truth, 0) > 0.98


def test_no_dequantized_weight_is_kept(packed, ids):
    smallest_matrix = packed.blk[0].attn_k.dequantize().nbytes
    with Allocations() as made:
        embeddings = ailia_py.prepare_inputs(packed, ids[:, :3], requires_grad=True).embeddings
        loss = packed(ids[:, :3], embeddings=embeddings).sum()
        assert 0 < max(made.alive(packed)) < smallest_matrix
        loss.backward(retain_graph=True)
        assert max(made.alive(packed)) < smallest_matrix
        kept = packed.blk[0].attn_k.dequantize()
        assert max(made.alive(packed)) == kept.nbytes  # so one would have been noticed


def test_gradients_of_pixels_and_waveforms_predict_the_change_of_the_loss(media_messages):
    model = ailia_py.load_model(tiny_gemma4().gguf(), "cpu", "float32")
    projector = ailia_py.load_projector(tiny_gemma4().mmproj(), "cpu", "float32", image_tokens=4)
    ids, embeddings, spans = ailia_py.prepare_inputs(
        model, media_messages, projector, requires_grad=True
    )
    model(ids, embeddings=embeddings)[0, -1, 50].backward()
    for span, tower in zip(spans, (projector.vision, projector.audio), strict=True):
        [piece], ends = span.pieces, []
        step = 0.01 * piece.grad / piece.grad.square().sum()  # should raise the logit by 0.01
        for moved in (piece.detach() + step, piece.detach() - step):
            changed = embeddings.detach().clone()
            changed[0, span.positions] = tower(moved)
            ends.append(float(model(ids, embeddings=changed)[0, -1, 50]))
        assert (ends[0] - ends[1]) / 2 == pytest.approx(0.01, rel=0.05)


def test_checkpointing_gives_the_same_gradients_in_less_memory(packed, ids, adapt):
    parameters, results = adapt(packed, dropout=0.2), []
    packed.train()
    for context in (nullcontext(), ailia_py.gradient_checkpointing(packed)):
        torch.manual_seed(0)
        with context, Allocations() as made:
            loss = loss_of(packed(ids), ids)
        results.append((sum(made.alive(packed)), torch.autograd.grad(loss, parameters)))
    (plain_bytes, plain), (checkpointed_bytes, checkpointed) = results
    assert checkpointed_bytes < plain_bytes / 3
    assert max(map(error, checkpointed, plain)) < 1e-5
    assert not any("forward" in vars(block) for block in packed.blk)


def test_checkpointed_layers_pass_gradients_to_the_keys_that_they_share(ids, adapt):
    model = ailia_py.load_model(tiny_gemma4().gguf("Q4_K_M"), "cpu")
    parameters = adapt(model, ["blk.3.attn_k", "blk.3.attn_v"])
    assert model.config.layers[5].cache_layer == 3
    # Cut the residual stream after their owner: only the shared keys and values lead back.
    model.blk[3].register_forward_hook(lambda _, __, x: x.detach())
    plain = torch.autograd.grad(loss_of(model(ids), ids), parameters)
    with ailia_py.gradient_checkpointing(model):
        checkpointed = torch.autograd.grad(loss_of(model(ids), ids), parameters)
    assert all(each.any() for each in plain) and max(map(error, checkpointed, plain)) < 1e-5


def test_a_checkpointed_pass_that_is_dropped_frees_its_memory(packed, ids, adapt):
    adapt(packed)
    with ailia_py.gradient_checkpointing(packed), Allocations() as made:
        packed(ids)
    gc.collect()
    assert made.alive(packed) == []


def test_encoders_are_checkpointed_too(media_messages):
    projector = ailia_py.load_projector(tiny_gemma4().mmproj("Q8_0"), "cpu", image_tokens=4)
    media = messages_from_json(media_messages)[0].media
    for tower, item in zip((projector.vision, projector.audio), media, strict=True):
        piece = next(projector.preprocess(item)).requires_grad_()
        [plain] = torch.autograd.grad(tower(piece)[0, 0], piece)
        with ailia_py.gradient_checkpointing(tower):
            assert error(*torch.autograd.grad(tower(piece)[0, 0], piece), plain) < 1e-5


@pytest.mark.slow
def test_smollm_gradient_cosine(smollm):
    text = (
        "The lighthouse keeper climbed the stairs each evening, trimmed the wick and wound the "
        "clockwork. Ships far out at sea counted the flashes, and so knew which coast "
        "they had found."
    )
    models = [ailia_py.load_model(smollm, "cpu", weights) for weights in ("packed", "float32")]
    ids = ailia_py.prepare_inputs(models[0], text).ids
    cosine = float(F.cosine_similarity(*(embedding_gradient(each, ids) for each in models), 0))
    print(f"cosine {cosine:.4f} over {ids.numel()} tokens")
    assert cosine > 0.98


BACKWARD_PASS = """
import json, re, sys, torch, ailia_py
model = ailia_py.load_model(sys.argv[1], "cpu")
inputs = ailia_py.prepare_inputs(model, range(1000, 1256), requires_grad=True)
logits = model(inputs.ids, embeddings=inputs.embeddings)
torch.nn.functional.cross_entropy(logits[0, :-1], inputs.ids[0, 1:]).backward()
peak = 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
print(json.dumps([peak, float(inputs.embeddings.grad.norm())]))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_backward_pass_over_256_tokens_of_e2b_peaks_under_8_gb(shared, tmp_path):
    stand_in = tmp_path / "e2b.gguf"
    subprocess.run([sys.executable, shared / "gemma4/standin.py", "text", stand_in], check=True)
    command = [sys.executable, "-c", BACKWARD_PASS, stand_in]
    peak, norm = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    stand_in.unlink()
    print(f"peak {peak / 1e9:.2f} GB")
    assert peak < 8e9 and 0 < norm < float("inf")
