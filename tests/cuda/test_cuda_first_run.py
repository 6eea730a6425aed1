"""Where the GPU cannot be used, the CPU is, and one line gives the cause and the cure."""

import ctypes
import os
import shutil
import subprocess
import sys
import sysconfig
from functools import cache

import pytest
import torch

from ailia_kernels import gpus, selfcheck, targets
from ailia_py import AiliaLLM, Engine, load_model
from ailia_py.cli import execute
from ailia_py.errors import InvalidInputError, UnsupportedError
from ailia_py.models.devices import pick_devices
from support.tiny import tiny_llama

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the mocks are of Linux's driver")

DRIVER = """
int cuInit(unsigned flags) { return STATUS; }
int cuDriverGetVersion(int *version) { *version = VERSION; return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return STATUS; }
int nvmlInit(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 1; return 0; }
"""


def build_driver(folder, version, status=0):
    if not (compiler := shutil.which("cc")):
        pytest.skip("the mock driver needs a C compiler")
    options = ["-shared", "-fPIC", f"-DVERSION={version}", f"-DSTATUS={status}", "-xc", "-"]
    subprocess.run([compiler, *options, "-o", folder / "libcuda.so.1"], input=DRIVER.encode())
    shutil.copy(folder / "libcuda.so.1", folder / "libnvidia-ml.so.1")


class Machine:
    """Each method makes this process see another machine."""

    def __init__(self, patch, folder):
        self.patch, self.folder = patch, folder
        patch.setattr(gpus, "find", cache(gpus.find.__wrapped__))

    def driver(self, version, status=0, built_for="13.0"):
        build_driver(self.folder, version, status)
        library, load = str(self.folder / "libcuda.so.1"), ctypes.CDLL
        self.patch.setattr(
            ctypes, "CDLL", lambda n, *a, **k: load(library if n == "libcuda.so.1" else n, *a, **k)
        )
        self.patch.setattr(torch.version, "cuda", built_for)
        self.patch.setattr(torch.cuda, "is_available", lambda: False)

    def cards(self, *archs, built_for=("sm_75", "sm_80", "sm_86", "sm_90")):
        self.patch.setattr(torch.cuda, "is_available", lambda: True)
        self.patch.setattr(torch.cuda, "device_count", lambda: len(archs))
        self.patch.setattr(torch.cuda, "current_device", lambda: 0)
        self.patch.setattr(torch.cuda, "get_device_name", lambda device: "Card")
        self.patch.setattr(torch.cuda, "get_arch_list", lambda: list(built_for))
        self.patch.setattr(targets, "of", lambda device: targets.Target(archs[device.index]))
        self.patch.setattr(gpus, "find_spec", lambda name: True)
        self.patch.setattr(shutil, "which", {"gcc": "/bin/gcc"}.get)
        self.patch.delenv("CC", raising=False)
        self.patch.setattr(sysconfig, "get_path", lambda name: self.folder)
        (self.folder / "Python.h").touch()

    def without_compiler(self):
        self.cards(89)
        self.patch.setattr(shutil, "which", lambda name: None)

    def with_wrong_cc(self):
        self.cards(89)
        self.patch.setenv("CC", "gcc-99")

    def without_headers(self):
        self.cards(89)
        (self.folder / "Python.h").unlink()

    def without_triton(self):
        self.cards(89)
        self.patch.setattr(gpus, "find_spec", lambda name: None)

    def with_broken_triton(self):
        self.cards(89)
        self.patch.setitem(sys.modules, "triton.runtime", None)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    tiny_llama().gguf()  # while the machine is still the real one
    monkeypatch.setattr(selfcheck, "checks", lambda device: ())
    return Machine(monkeypatch, tmp_path)


FAULTS = {
    "CUDA 12 driver": (lambda m: m.driver(12040), r"CUDA 12\.4.*; update .* 580.* for CUDA 12"),
    "old driver": (lambda m: m.driver(11040), r"CUDA 11\.4.*; update the driver to 580 or later$"),
    "driver not running": (lambda m: m.driver(13000, 803), r"CUDA error 803\); reboot"),
    "CPU-only torch": (lambda m: m.driver(12080, 0, None), "without CUDA; install one for CUDA 12"),
    "unknown cause": (lambda m: m.driver(13000), "cannot start CUDA .*; check that nvidia-smi"),
    "old card": (lambda m: m.cards(61), r"too old: .* 6\.1.*; a later card"),
    "new card": (lambda m: m.cards(120), r"no code for the Card \(sm_120\); install"),
    "no compiler": (Machine.without_compiler, "C compiler, .*; install gcc"),
    "wrong CC": (Machine.with_wrong_cc, "'gcc-99', .*; unset CC"),
    "no headers": (Machine.without_headers, r"headers, .*; apt install python3\.\d+-dev"),
    "broken Triton": (Machine.with_broken_triton, r"Triton does not start \(.*\); check"),
}


def only_warning(call, pattern):
    with pytest.warns(RuntimeWarning, match=f"^running on the CPU: .*{pattern}") as caught:
        result = call()
    [warning] = caught
    assert "\n" not in str(warning.message)
    return result, str(warning.message).partition(": ")[2]


@pytest.mark.parametrize("fault", FAULTS)
def test_an_unusable_gpu_means_the_cpu_and_one_line(machine, capsys, fault):
    make, pattern = FAULTS[fault]
    make(machine)
    path = str(tiny_llama().gguf())
    model, cause = only_warning(lambda: load_model(path), pattern)
    assert model.device.type == "cpu"
    backends, _ = only_warning(AiliaLLM().get_backend_list, pattern)
    assert [each["backend_name"] for each in backends] == ["CPU"]
    with pytest.raises(RuntimeError) as refusal:
        AiliaLLM().set_backend(1)
    assert cause in str(refusal.value)
    for command in (["doctor"], ["doctor", "--device", "cpu"]):
        assert execute(command) == 0
        assert f"not used: {cause}\n" in capsys.readouterr().out
    for command in (["doctor"], ["run", "-m", path, "hi"]):
        assert execute([*command, "--device", "cuda"]) == 1
        assert capsys.readouterr().err == f"ailia-py: cannot use cuda: {cause}\n"


def test_without_triton_a_gpu_is_used_only_by_name(machine, capsys):
    machine.without_triton()
    model, cause = only_warning(lambda: load_model(tiny_llama().gguf()), "; pip install triton")
    assert model.device.type == "cpu"
    backends, _ = only_warning(AiliaLLM().get_backend_list, "; pip install triton")
    assert [each["backend_name"] for each in backends] == ["CPU", "CUDA"]
    assert execute(["doctor"]) == 0 and cause in capsys.readouterr().out
    with pytest.warns(RuntimeWarning, match=f"cuda runs slowly: {cause}"):
        assert pick_devices("cuda") == [torch.device("cuda")]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("status", [34, 100])
def test_a_driver_without_a_card_is_no_problem(machine, status):
    machine.driver(12040, status)
    assert gpus.find() == () and pick_devices(None) == [torch.device("cpu")]


def test_the_cards_that_suit_are_used(machine, monkeypatch):
    machine.cards(61, 75, 89, "gfx1100")
    monkeypatch.setattr(gpus, "_triton_problem", lambda: None)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 2)
    with pytest.warns(RuntimeWarning, match="a GPU is left unused: the Card is too old"):
        assert [each.index for each in pick_devices(None)] == [2, 1, 3]
    assert [each.index for each in pick_devices("cuda:3, cuda:1,cuda:3")] == [3, 1]
    with pytest.raises(UnsupportedError, match="no cuda:4: PyTorch sees 4"):
        pick_devices("cuda:1,cuda:4")
    with pytest.raises(InvalidInputError, match="--gpu-layers"):
        pick_devices("cuda:1,cpu")


def test_mps_is_refused(monkeypatch):
    with pytest.raises(UnsupportedError, match="no kernels for mps devices; use cpu"):
        load_model(tiny_llama().gguf(), "mps")
    model = load_model(tiny_llama().gguf(), "cpu")
    monkeypatch.setattr(type(model), "device", torch.device("mps"))  # as after `.to("mps")`
    with pytest.raises(UnsupportedError, match="no kernels for mps devices"):
        Engine(model)


needs_cuda_13 = pytest.mark.skipif(
    not str(torch.version.cuda).startswith("13"), reason="needs a CUDA 13 build"
)
DOCTOR_AND_BACKENDS = """
import torch
from ailia_kernels import selfcheck
from ailia_py import AiliaLLM
from ailia_py.cli import execute

assert torch.cuda.device_count() == 1 and not torch.cuda.is_available()  # the trap
print([each["backend_name"] for each in AiliaLLM.get_backend_list()])
selfcheck.checks = lambda device: ()
raise SystemExit(execute(["doctor", "--device", "cpu"]))
"""


@needs_cuda_13
@pytest.mark.slow
def test_doctor_and_the_backends_where_pytorch_counts_a_card_that_it_cannot_start(tmp_path):
    build_driver(tmp_path, 12040)
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    command = [sys.executable, "-c", DOCTOR_AND_BACKENDS]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.startswith("['CPU']\n"), done.stderr
    assert "not used: the NVIDIA driver is for CUDA 12.4" in done.stdout


@pytest.mark.slow
@needs_cuda_13
def test_the_program_answers_under_a_cuda_12_driver(tmp_path):
    """Nothing is patched: PyTorch itself loads the mock."""
    build_driver(tmp_path, 12040)
    command = [sys.executable, "-m", "ailia_py", "run", "-m", tiny_llama().gguf(), "hi"]
    done = subprocess.run(
        [*command, "--max-tokens", "2", "--weights", "float32"],
        env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and done.stdout, done.stderr
    line, _speeds = done.stderr.splitlines()
    assert line.startswith("ailia-py: running on the CPU: the NVIDIA driver is for CUDA 12.4")
