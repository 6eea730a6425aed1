"""The kernels, compiled for each kind of card. `pytest -s` prints what they need and cost."""

import math
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from gguf import GGMLQuantizationType as Type

pytest.importorskip("triton")
if torch.version.cuda is None:
    pytest.skip("fake CUDA tensors need a PyTorch built for CUDA", allow_module_level=True)

import seeded_models
import seeded_moe

from ailia_kernels import Norm, Packed, cuda, ops, targets
from ailia_kernels.cuda import expert_kernels, low_rank, recurrence
from ailia_kernels.targets import Target
from ailia_py.engine.cache import PagedCache, budget
from ailia_py.engine.runner import Chunk, Runner
from ailia_py.models import read_model
from ailia_py.research.lora import Factors, attach_factors, linear_layers
from support import machine_code
from support.fake_cuda import build, fake_file, fake_gpu, variants

ARCHES = [75, 89, 90, 100, 120, "gfx942", "gfx1100"]
E2B = seeded_models.SHAPES["E2B"]
KERNEL = re.compile(r"@triton\.jit.*\ndef (\w+_kernel)\(")
SLOW = pytest.mark.slow

pytestmark = pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")


@pytest.mark.parametrize(
    ("arch", "runs"),
    [(61, False), (70, False), ("gfx906", False), ("gfx1030", False)]
    + [(arch, True) for arch in (80, *ARCHES)],
)
def test_cuda_targets_say_why_they_cannot_run(arch, runs):
    assert (Target(arch).problem is None) == runs


def test_cuda_targets_are_read_from_the_device(monkeypatch):
    gpu, properties = torch.device("cuda"), type("", (), {"gcnArchName": "gfx942:sramecc+:xnack-"})
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (12, 0))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    assert targets.of.__wrapped__(gpu) == Target(120)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert targets.of.__wrapped__(gpu) == Target("gfx942")


def product_launch(arch, name, tokens):
    """The launch of one of E2B's products, in Q4_K."""

    def floats(*shape):
        return torch.empty(shape, device="cuda")

    def matrix(rows, columns):
        data = torch.empty(rows // 16, columns * 9, dtype=torch.uint8, device="cuda")
        return Packed(data, Type.Q4_K, (rows, columns), 16)

    width, mlp = E2B.width, E2B.mlp_widths[-1]
    with pytest.MonkeyPatch.context() as patch, fake_gpu(patch, arch) as trace:
        x, norm, traced = floats(tokens, width), Norm(floats(width), 1e-6), trace()
        if name == "qkv":
            ops.project(x, [matrix(rows, width) for rows in (2048, 256, 256)], norm)
        elif name == "gate_up":
            ops.gated_project(x, matrix(mlp, width), matrix(mlp, width), "gelu", norm)
        elif name == "head":
            ops.capped_project(x, matrix(E2B.vocabulary, width), 30.0)
        else:
            columns = {"output": 2048, "down": mlp}[name]
            ops.project_and_add(x, floats(tokens, columns), matrix(width, columns), norm)
    [launch] = [each for each in traced.launches if each.kernel.__name__ == "product_kernel"]
    return launch


def weights_a_step(options):
    """Those that one thread multiplies in one turn of its loop, of each matrix."""
    if options["METHOD"] == "matvec":
        return 4 * 4 * 4 * options["WORDS"]  # rows, groups, codes of a word
    threads = 32 if options["METHOD"] == "exact_matmul" else options["THREADS"]
    return options["ROWS"] * 128 // threads


@pytest.mark.parametrize("arch", [89, pytest.param(90, marks=SLOW)])
@pytest.mark.parametrize(
    ("tokens", "most"),
    [(1, 5), *(pytest.param(*each, marks=SLOW) for each in ((4, 6), (16, 9), (64, 10)))],
)
@pytest.mark.parametrize(
    "name",
    ["gate_up", *(pytest.param(name, marks=SLOW) for name in ("qkv", "output", "down", "head"))],
)
def test_triton_instructions_a_weight(name, tokens, most, arch):
    """In the SASS of the loop over the columns."""
    launch = product_launch(arch, name, tokens)
    [kernel] = map(build, variants([launch], arch).values())
    loop = machine_code.longest_loop(kernel.code)
    count = len(loop) / weights_a_step(launch.options) / (2 if name == "gate_up" else 1)
    programs = math.prod(launch.grid)
    print(f"sm_{arch}, {name}, {tokens} tokens: {count:.2f} a weight, {programs} programs")
    assert 2 < count <= most and programs >= 132  # an H100's multiprocessors
    assert any(re.match("HG?MMA", instruction) for instruction in loop) == (tokens > 1)
    assert launch.options["TOKENS"] >= tokens  # or each weight would be unpacked again
    if tokens == 1:  # words of codes and inputs come 16 bytes at a time, and a tile's scales 8
        loads = {each.split()[0] for each in loop if re.match("LD[GSL]", each)}
        assert loads == {"LDG.E.128", "LDG.E.64"} and launch.options["ROWS"] >= 16


def gemma4_layout():
    """Each kind of layer, with and without a cache of its own."""
    widths = (E2B.mlp_widths[0],) * 2 + (E2B.mlp_widths[-1],) * 2
    return seeded_models.model_layout(replace(E2B, mlp_widths=widths, period=2, shared_layers=2))


LAYOUTS = {
    "gemma4": gemma4_layout,
    "experts": lambda: seeded_moe.model_layout(seeded_moe.Shape(layers=1, vocabulary=512)),
    "qwen35": lambda: seeded_models.qwen35_layout(depth=4, vocabulary=512),
    "adapters": gemma4_layout,
}
# The rest are like Gemma's.
OWN_KERNELS = expert_kernels.__name__, recurrence.__name__, low_rank.__name__, "gate_kernel"
STEPS = {"gemma4": (1, 2, 4, 16, 32, 64, 512), "experts": (1, 64, 512), "qwen35": (1, 512)}
STEPS["adapters"] = 1, 64
MOST_DECODED = 64


def adapt(model, runner):
    """With an adapter that is attached, and one that the first slot has chosen."""
    layers = {name: each for name, each in linear_layers(model).items() if "blk.0" in name}
    factors = {
        name: Factors(torch.empty(16, each.in_features), torch.empty(each.out_features, 16), 1)
        for name, each in layers.items()
    }
    for parameter in attach_factors(model, factors):
        parameter.requires_grad_(False)
    runner._adapters.add("chosen", factors)
    runner.cache.adapters[0] = 1


def traces(arch, family):
    """That of each step, by its tokens. A step that decodes needs all its logits."""
    found = {}
    with pytest.MonkeyPatch.context() as patch, fake_gpu(patch, arch) as trace:
        patch.setattr(budget, "_free_memory", lambda device: 1 << 40)
        model = read_model(fake_file(LAYOUTS[family]()), "cuda")
        runner = Runner(model, PagedCache(model, 4096, memory=1 << 30))
        if family == "adapters":
            adapt(model, runner)
        for tokens in STEPS[family]:
            wanted = tokens if tokens <= MOST_DECODED else 1
            with trace() as found[tokens]:
                logits, _ = runner.run([Chunk(0, [5] * tokens, wanted)], may_replay=False)
                ops.sample(logits, torch.empty(wanted, 5, dtype=torch.float64, device="cuda"))
    return found


def distinct_launches(arch):
    """Each variant of a kernel once, with the tokens of the smallest step that needs it."""
    found = {}
    for family in LAYOUTS:
        for tokens, trace in traces(arch, family).items():
            for launch in trace.launches:
                if family == "gemma4" or {launch.kernel.__module__, launch.kernel.__name__} & {
                    *OWN_KERNELS
                }:
                    [(key, variant)] = variants([launch], arch).items()
                    found.setdefault(key, (tokens, launch, variant))
    return list(found.values())


def kernel_names():
    sources = Path(cuda.__file__).parent.glob("*.py")
    return {name for path in sources for name in KERNEL.findall(path.read_text("utf-8"))}


@SLOW
@pytest.mark.parametrize("arch", ARCHES)
def test_triton_kernels_compile_and_those_that_decode_do_not_spill(arch):
    faults, names, target = [], set(), Target(arch)
    for tokens, launch, variant in distinct_launches(arch):
        kernel, name = build(variant), launch.kernel.__name__
        names.add(name)
        types = "+".join(each for each in launch.arguments if isinstance(each, str))
        line = f"{arch}, {tokens} tokens, {name} {types} {launch.options}: {kernel.registers}"
        print(line := f"{line} registers, {kernel.spilled} bytes spilled, {kernel.shared} shared")
        if kernel.shared > target.shared_memory or (kernel.spilled and tokens <= MOST_DECODED):
            faults.append(line)
    assert not faults, "\n".join(faults)
    assert kernel_names() - names == ({"expand_kernel"} if target.has_bfloat16 else set())


@pytest.mark.parametrize("arch", [75, "gfx942"])
def test_triton_products_compile_without_bfloat16_and_without_ptx(arch):
    [kernel] = map(build, variants([product_launch(arch, "down", 1)], arch).values())
    assert kernel.registers and not kernel.spilled


@SLOW
def test_cuda_steps_on_a_t4_multiply_nothing_in_bfloat16():
    steps = traces(75, "gemma4")
    for tokens, trace in steps.items():
        assert trace.product_types == ({torch.float16} if tokens > 16 else set())
        assert {each.options.get("METHOD") for each in trace.launches} <= {"matvec", None}
        assert set(trace.on_cpu) == {"_to_copy.default"}  # the upload of the step's table


@SLOW
def test_triton_kernels_of_a_bfloat16_model_compile_for_a_t4():
    """The card has no instruction that rounds to bfloat16, or multiplies it."""
    shape = seeded_models.SHAPES["tiny"]
    with pytest.MonkeyPatch.context() as patch, fake_gpu(patch, 75) as trace:
        patch.setattr(budget, "_free_memory", lambda device: 1 << 40)
        model = read_model(fake_file(seeded_models.model_layout(shape)), "cuda", "bfloat16")
        runner, traced = Runner(model, PagedCache(model, 256, memory=1 << 30)), trace()
        for tokens in (1, 128):
            runner.run([Chunk(0, [5] * tokens, 1)], may_replay=False)
    one_of_each = {launch.kernel: launch for launch in traced.launches}
    assert len(one_of_each) >= 5
    for kernel in map(build, variants(one_of_each.values(), 75).values()):
        assert kernel.shared <= Target(75).shared_memory
