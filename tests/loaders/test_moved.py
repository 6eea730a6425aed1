import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from importlib import import_module
from types import SimpleNamespace

import pytest

from ailia_loaders.moved import keep_old_paths

FILES = {
    "__init__.py": "",
    "new/__init__.py": "",
    "new/shapes.py": "class Circle:\n    radius = 1\n",
    "new/room/__init__.py": "",
    "new/room/inner.py": "from . import sibling\n",
    "new/room/sibling.py": "",
    "new/broken.py": "import a_dependency_that_is_absent\n",
    "new/slow.py": "import gate\ngate.entered.set()\ngate.opened.wait(60)\nVALUE = 7\n",
    "shapes_too.py": "",
}


@pytest.fixture(autouse=True)
def package(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (path := tmp_path / "sample" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    keep_old_paths("sample", {name: f"new.{name}" for name in ("shapes", "room", "broken", "slow")})
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] == "sample"]:
        del sys.modules[name]


@pytest.mark.parametrize("order", [1, -1], ids=["old first", "new first"])
@pytest.mark.parametrize("name", ["shapes", "room", "room.inner"])
def test_both_names_give_one_module_that_keeps_its_new_name(name, order):
    first, second = map(import_module, [f"sample.{name}", f"sample.new.{name}"][::order])
    assert first is second
    assert first.__name__ == first.__spec__.name == f"sample.new.{name}"


def test_every_form_of_import():
    import sample.room.inner
    from sample import shapes
    from sample.room import sibling
    from sample.shapes import Circle

    assert Circle is shapes.Circle is sample.new.shapes.Circle
    assert sample.room.inner.sibling is sibling is sample.new.room.sibling


def test_an_old_pickle_loads_and_is_saved_under_the_new_name():
    circle = pickle.loads(b"csample.shapes\nCircle\n)R.")
    assert circle.radius == 1 and b"sample.new.shapes" in pickle.dumps(circle)


def test_a_name_that_only_begins_like_an_old_one_is_left_alone():
    assert import_module("sample.shapes_too").__name__ == "sample.shapes_too"


@pytest.mark.parametrize(
    ("name", "missing"),
    [("room.absent", "sample.room.absent"), ("broken", "a_dependency_that_is_absent")],
)
def test_a_failure_names_what_is_missing(name, missing):
    with pytest.raises(ModuleNotFoundError) as failure:
        import_module(f"sample.{name}")
    assert failure.value.name == missing and f"sample.{name}" not in sys.modules


def test_a_second_thread_waits_for_the_whole_module(monkeypatch):
    gate = SimpleNamespace(entered=threading.Event(), opened=threading.Event())
    monkeypatch.setitem(sys.modules, "gate", gate)

    def read():
        from sample.slow import VALUE

        return VALUE

    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(read)
        assert gate.entered.wait(60)
        second = pool.submit(read)
        wait([second], timeout=0.2)
        gate.opened.set()
    assert first.result() == second.result() == 7
