"""The kernels, compiled for each kind of card. `pytest -s` prints what they need and cost."""

import math
from dataclasses import replace

import pytest
import torch
from gguf import GGMLQuantizationType as Type

pytest.importorskip("triton")
if torch.version.cuda is None:
    pytest.skip("fake CUDA tensors need a PyTorch built for CUDA", allow_module_level=True)

import seeded_models
import seeded_moe

from ailia_kernels import Norm, Packed, ops, targets
from ailia_kernels.cuda import expert_kernels, recurrence
from ailia_kernels.targets import Target
from ailia_py.engine.cache import PagedCache, budget
from ailia_py.engine.runner import Chunk, Runner
from ailia_py.models import read_model
from support import machine_code
from support.fake_cuda import build, fake_file, fake_gpu, variants

ARCHES = [75, 80, 89, 90, 100, 120, "gfx942", "gfx1100"]
E2B = seeded_models.SHAPES["E2B"]
SLOW = pytest.mark.slow

pytestmark = pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")


@pytest.mark.parametrize(
    ("arch", "runs"),
    [(61, False), (70, False), ("gfx906", False), ("gfx1030", False)]
    + [(arch, True) for arch in ARCHES],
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
@pytest.mark.parametrize("name", ["qkv", "output", "gate_up", "down", "head"])
def test_triton_instructions_a_weight(name, tokens, most, arch):
    """In the SASS of the loop over the columns."""
    launch = product_launch(arch, name, tokens)
    [kernel] = map(build, variants([launch], arch).values())
    loop = machine_code.longest_loop(kernel.code)
    count = len(loop) / weights_a_step(launch.options) / (2 if name == "gate_up" else 1)
    programs = math.prod(launch.grid)
    print(f"sm_{arch}, {name}, {tokens} tokens: {count:.2f} a weight, {programs} programs")
    assert 2 < count <= most and programs >= 132  # an H100's multiprocessors
    assert any("MMA" in instruction for instruction in loop) == (tokens > 1)
    assert launch.options["TOKENS"] >= tokens  # or each weight would be unpacked again
    if tokens == 1:  # words of codes and inputs come 16 bytes at a time, and a tile's scales 8
        loads = {each.split()[0] for each in loop if each.startswith("LD")}
        assert loads == {"LDG.E.128", "LDG.E.64"} and launch.options["ROWS"] >= 16


def gemma4_layout():
    """Each kind of layer, with and without a cache of its own."""
    widths = (E2B.mlp_widths[0],) * 2 + (E2B.mlp_widths[-1],) * 2
    return seeded_models.model_layout(replace(E2B, mlp_widths=widths, period=2, shared_layers=2))


LAYOUTS = {
    "gemma4": gemma4_layout,
    "experts": lambda: seeded_moe.model_layout(seeded_moe.Shape(layers=1, vocabulary=512)),
    "qwen35": lambda: seeded_models.qwen35_layout(depth=4, vocabulary=512),
}
OWN_KERNELS = expert_kernels.__name__, recurrence.__name__  # the rest are like Gemma's
STEPS = {"gemma4": (1, 4, 16, 64, 512), "experts": (1, 16, 512), "qwen35": (1, 512)}


def launches(arch, family):
    """Those of each step, by its tokens. Up to 64 are decoded, and all need logits."""
    found = {}
    with pytest.MonkeyPatch.context() as patch, fake_gpu(patch, arch) as trace:
        patch.setattr(budget, "_free_memory", lambda device: 1 << 40)
        model = read_model(fake_file(LAYOUTS[family]()), "cuda")
        runner = Runner(model, PagedCache(model, 4096, memory=1 << 30))
        for tokens in STEPS[family]:
            traced, wanted = trace(), tokens if tokens <= 64 else 1
            logits, _ = runner.run([Chunk(0, [5] * tokens, wanted)], may_replay=False)
            ops.sample(logits, torch.empty(len(logits), 5, dtype=torch.float64, device="cuda"))
            found[tokens] = traced.launches
    return found


@SLOW
@pytest.mark.parametrize("family", LAYOUTS)
@pytest.mark.parametrize("arch", ARCHES)
def test_triton_kernels_compile_and_those_that_decode_do_not_spill(arch, family):
    faults, seen = [], set()
    for tokens, step in launches(arch, family).items():
        for launch in step:
            [(key, variant)] = variants([launch], arch).items()
            if key in seen or (family != "gemma4" and launch.kernel.__module__ not in OWN_KERNELS):
                continue
            seen.add(key)
            kernel, name = build(variant), launch.kernel.__name__
            line = f"{arch}, {tokens} tokens, {name} {launch.options}: {kernel.registers} registers"
            print(line := f"{line}, {kernel.spilled} bytes spilled, {kernel.shared} shared")
            if kernel.shared > Target(arch).shared_memory or (kernel.spilled and tokens <= 64):
                faults.append(line)
    assert seen and not faults, "\n".join(faults)


@pytest.mark.parametrize("arch", [75, "gfx942"])
def test_triton_products_compile_without_bfloat16_and_without_ptx(arch):
    [kernel] = map(build, variants([product_launch(arch, "down", 1)], arch).values())
    assert kernel.registers and not kernel.spilled
