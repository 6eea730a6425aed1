"""The operations that models call. Each picks its kernel from the device and the weight type.

`reference.py` documents their arguments, and runs whatever a device has no kernel for.

    matmul (mul_mat)           project, linear; capped_project for the LM head
    gated MLP (SwiGLU, GeGLU)  gated_project, gate_values; apply_gate after the matmuls
    LoRA (shrink, expand)      add_low_rank
    experts (mul_mat_id)       route, mix_experts
    embedding (get_rows)       lookup
    RMSNorm                    rms_norm; add_norm with the residual; project_and_add after a matmul
    rope and KV cache write    rotate_and_store
    attention                  cached_attention; rotary_attention with the rope and the write
    recurrent layers           causal_conv, delta_rule
    image and audio encoders   encoder_linear, encoder_attention, activate
    repacking of weights       tile
    graph capture and replay   capture, captured_shape
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, wraps
from importlib import import_module
from importlib.util import find_spec
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from . import reference, targets
from .operands import LayerKV, Norm, Packed, Rotation, Scoring, SlotMapping, Weight

P = ParamSpec("P")
R = TypeVar("R")

_BACKENDS = {"cpu": "ailia_kernels.cpu"}
if find_spec("triton"):  # PyTorch brings it on Linux only
    _BACKENDS["cuda"] = "ailia_kernels.cuda"


@cache
def _implementation(name: str, device_type: str) -> Callable[..., Any]:
    backend = import_module(_BACKENDS[device_type]) if device_type in _BACKENDS else reference
    return getattr(backend, name, None) or getattr(reference, name)


def _dispatch(definition: Callable[P, R], parts: Callable[..., R] | None = None) -> Callable[P, R]:
    """`parts` runs a fused operation as the back end's other ones, if it has no kernel for it."""

    @wraps(definition)
    def operation(*args: P.args, **kwargs: P.kwargs) -> R:
        first: Any = args[0][0] if isinstance(args[0], list | tuple) else args[0]
        device = first.data.device if isinstance(first, Packed) else first.device
        found = _implementation(definition.__name__, device.type)
        return (parts if parts and found is definition else found)(*args, **kwargs)

    return operation


def _project_then_add(
    residual: Tensor,
    x: Tensor,
    weight: Weight,
    norm: Norm | None = None,
    scale: Tensor | None = None,
) -> Tensor:
    return add_norm(residual, project(x, [weight])[0], norm, scale)


def _rotate_then_attend(
    heads: Sequence[Tensor],
    norms: Sequence[Norm | None],
    rotation: Rotation,
    cache: LayerKV,
    places: SlotMapping,
    scoring: Scoring,
    sinks: Tensor | None = None,
) -> Tensor:
    queries = rotate_and_store(heads, norms, rotation, cache, places)
    return cached_attention(queries, cache, places, scoring, None, sinks)


tile = _dispatch(reference.tile)
lookup = _dispatch(reference.lookup)
rms_norm = _dispatch(reference.rms_norm)
project = _dispatch(reference.project)
gated_project = _dispatch(reference.gated_project)
gate_values = _dispatch(reference.gate_values)
apply_gate = _dispatch(reference.apply_gate)  # it may overwrite the gates
add_low_rank = _dispatch(reference.add_low_rank)
capped_project = _dispatch(reference.capped_project)
route = _dispatch(reference.route)
mix_experts = _dispatch(reference.mix_experts)
add_norm = _dispatch(reference.add_norm)
project_and_add = _dispatch(reference.project_and_add, _project_then_add)
rotate_and_store = _dispatch(reference.rotate_and_store)
cached_attention = _dispatch(reference.cached_attention)
rotary_attention = _dispatch(reference.rotary_attention, _rotate_then_attend)
causal_conv = _dispatch(reference.causal_conv)
delta_rule = _dispatch(reference.delta_rule)
encoder_linear = _dispatch(reference.encoder_linear)
encoder_attention = _dispatch(reference.encoder_attention)
activate = _dispatch(reference.activate)  # it may overwrite its input
sample = _dispatch(reference.sample)


def captured_shape(tokens: int, wanted: int, device: torch.device) -> tuple[int, int] | None:
    """What to pad a step's tokens, and its rows of logits, to. None if capturing does not pay."""
    return _implementation("captured_shape", device.type)(tokens, wanted)


def capture(
    function: Callable[[], R], device: torch.device, beside: Iterable[Callable[[], object]] = ()
) -> tuple[R, Callable[[], R]]:
    """Run a step of fixed shapes. Return its result, and a fast way to run it again.

    A replay reads the tensors that the function read, and overwrites the result. It may share
    memory with the replays in `beside`; running one of them then spoils the others' results.
    """
    return _implementation("capture", device.type)(function, beside)


def forbid_capture(device: torch.device) -> None:
    """Keep the step that is running from being replayed, since it reads values on the host."""
    _implementation("forbid_capture", device.type)()


def dequantize(weight: Packed, dtype: torch.dtype = torch.float32) -> Tensor:
    """The whole of `weight` as a matrix of `dtype`, made a slice at a time to bound memory."""
    matrix = torch.empty(weight.shape, dtype=dtype, device=weight.data.device)
    start = 0
    for rows in reference.row_slices(weight):
        matrix[start : start + len(rows)] = lookup(weight, rows)
        start += len(rows)
    return matrix


class _FrozenLinear(torch.autograd.Function):
    """Keeps only the weight as it is stored; the backward pass dequantizes it slice by slice."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Weight) -> Tensor:
        ctx.weight = weight
        return project(x, [weight])[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        weight = ctx.weight
        if isinstance(weight, Tensor):
            return gradient @ weight.to(gradient.dtype), None
        total = gradient.new_zeros(len(gradient), weight.shape[1])
        for rows in reference.row_slices(weight):
            total = total + gradient[:, rows] @ lookup(weight, rows).to(gradient.dtype)
        return total, None


def linear(x: Tensor, weight: Weight) -> Tensor:
    """Matmul of `x` [..., in] with a frozen `weight` [out, in], differentiable in `x`."""
    rows = x.reshape(-1, x.shape[-1])
    if x.requires_grad and torch.is_grad_enabled():
        product = _FrozenLinear.apply(rows, weight).clone()  # so that callers may work in place
    else:
        product = project(rows, [weight])[0]
    return product.reshape(*x.shape[:-1], weight.shape[0])


def fast_bfloat16(device: torch.device) -> bool:
    """Whether PyTorch's bfloat16 matmul beats its float32 one on `device`."""
    if device.type != "cpu":
        return device.type == "cuda" and targets.of(device).has_bfloat16
    return _implementation("fast_bfloat16", "cpu")()


def fast_int16(device: torch.device) -> bool:
    """Whether `encoder_linear` and `encoder_attention` beat PyTorch's products on `device`."""
    return device.type == "cpu" and _implementation("fast_int16", "cpu")()
