"""The count of performance cores, from what each system says of some real processors."""

import ctypes
import os
import struct
from types import SimpleNamespace

import psutil
import pytest
import torch

from ailia_py.engine import cores, threads


def sysfs(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")
    return folder


SIBLINGS = "system/cpu/cpu{}/topology/thread_siblings_list"


@pytest.mark.parametrize(
    ("allowed", "count"),
    [(range(20), 6), (range(8, 16), 2), (range(12), None), (range(12, 20), None)],
)
def test_an_intel_hybrid_on_linux(tmp_path, allowed, count):
    pairs = {SIBLINGS.format(i): f"{i & ~1}-{i | 1}" if i < 12 else i for i in range(20)}
    devices = sysfs(tmp_path, {"cpu_core/cpus": "0-11", **pairs})
    assert cores.linux_cores(devices, set(allowed)) == count


@pytest.mark.parametrize(
    ("capacities", "count"),
    [
        ([414] * 4 + [1024] * 4, 4),
        ([280] * 3 + [855] * 4 + [1024], 5),
        ([1024] * 4, None),
        ([1024, 980, 1000], None),
    ],
)
def test_arm_s_capacities_on_linux(tmp_path, capacities, count):
    files = {f"system/cpu/cpu{i}/cpu_capacity": each for i, each in enumerate(capacities)}
    files |= {SIBLINGS.format(i): i for i in range(len(capacities))}
    assert cores.linux_cores(sysfs(tmp_path, files), set(range(len(capacities)))) == count


@pytest.mark.parametrize(
    ("levels", "count"),
    [({"Performance": 8, "Efficiency": 2}, 8), ({"Super": 6, "Performance": 12}, None), ({}, None)],
)
def test_macos_s_levels(levels, count):
    values = {"hw.nperflevels": struct.pack("<i", len(levels))} if levels else {}
    for i, (name, number) in enumerate(levels.items()):
        values[f"hw.perflevel{i}.name"] = name.encode()
        values[f"hw.perflevel{i}.physicalcpu"] = struct.pack("<i", number)

    def sysctlbyname(name, value, *_):
        value.raw = values.get(name.decode(), b"")

    assert cores.macos_cores(SimpleNamespace(sysctlbyname=sysctlbyname)) == count


@pytest.mark.parametrize(("classes", "count"), [([1] * 6 + [0] * 8, 6), ([0] * 8, None)])
def test_windows_s_efficiency_classes(classes, count):
    data = b"".join(struct.pack("<IIBB38x", 0, 48, 0, each) for each in classes)

    def query(relation, records, size):
        size[0] = len(data)
        return records is not None and ctypes.memmove(records, data, len(data))

    assert cores.windows_cores(SimpleNamespace(GetLogicalProcessorInformationEx=query)) == count


def test_this_system_answers():
    assert cores.performance_cores() in (None, *range(1, os.cpu_count()))


@pytest.mark.parametrize(
    ("pytorch", "variable", "count"),
    [(14, False, 6), (20, False, 6), (14, True, 14), (9, False, 9)],
)
def test_a_chosen_count_is_kept(monkeypatch, pytorch, variable, count):
    monkeypatch.setattr(threads, "performance_cores", lambda: 6)
    monkeypatch.setattr(threads, "usable_cores", lambda: 20)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical=True: 20 if logical else 14)
    monkeypatch.setattr(torch, "get_num_threads", lambda: pytorch)
    monkeypatch.setenv("OMP_NUM_THREADS", str(pytorch))
    if not variable:
        monkeypatch.delenv("OMP_NUM_THREADS")
    assert threads.default_threads() == count
