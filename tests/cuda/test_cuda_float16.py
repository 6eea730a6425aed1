"""A T4's float16 products, computed on the CPU with a published Gemma 3's activations."""

import os

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")

from ailia_kernels.cuda.half_products import half_products
from ailia_py import load_model

TEXT = "The harbour lights came on one by one, and the last ferry of the day left for the islands."


@pytest.mark.skipif("GEMMA3_GGUF" not in os.environ, reason="set GEMMA3_GGUF to a 270M or 1B file")
@torch.no_grad()
def test_cuda_float16_products_keep_a_trained_gemma_s_logits():
    model = load_model(os.environ["GEMMA3_GGUF"], "cpu", "float32")
    ids = torch.tensor([[model.tokenizer.bos_id, *model.tokenizer.encode(TEXT)]])
    linears = [each for each in model.blk.modules() if isinstance(each, torch.nn.Linear)]

    def logits(multiply):
        def replace_output(linear, inputs, _):
            return multiply(inputs[0][0], linear.weight)[None]

        hooks = [each.register_forward_hook(replace_output) for each in linears]
        found = model(ids)
        for hook in hooks:
            hook.remove()
        return found

    largest = []

    def exact(x, weight):
        y = F.linear(x, weight)
        largest.append(float(max(x.abs().max(), y.abs().max())))
        return y

    wanted, found = logits(exact), logits(lambda x, weight: half_products(x, [weight])[0])
    error = float((found - wanted).norm() / wanted.norm())
    print(f"{ids.shape[1]} tokens, largest operand {max(largest):.0f}, error {error:.1e}")
    assert error < 3e-3 and torch.equal(found.argmax(-1), wanted.argmax(-1))
