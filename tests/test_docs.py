import inspect
import re
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
PACKAGES = ["ailia_py", "ailia_py.engine", "ailia_py.chat", "ailia_py.research"]


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


@pytest.mark.parametrize("package", PACKAGES)
def test_the_reference_has_every_export_with_its_arguments(package):
    module, reference = import_module(package), read("docs/reference.md")
    for name in module.__all__:
        if name.startswith("AILIA_LLM_STATUS_"):
            assert f"`{name.removeprefix('AILIA_LLM_STATUS_')}`" in read("docs/api.md")
            continue
        assert re.search(f"`{name}[`(]", reference), name
        written, value = re.search(rf"`{name}\(([^`]*)\)`", reference), getattr(module, name)
        if written or inspect.isfunction(value):
            arguments = re.findall(r"(?:^|, )(\w+)", written[1] if written else "")
            assert arguments == list(inspect.signature(value).parameters), name


def anchors(page):
    prose = re.sub(r"(?s)```.*?```", "", read(page))
    titles = re.findall(r"(?m)^#+ (.*)", prose)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)#?([\w-]*)\)", read(page)):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def test_the_tutorial_runs(smollm, smolvlm, capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    exec("".join(re.findall(r"(?s)```python\n(.*?)```", read("docs/tutorial.md"))), {})
    output = capsys.readouterr().out
    for expected in "Paris", "Tokyo", "Madrid", '"city"', "circle", "torch.Size([1, 5, 576])":
        assert expected in output
    assert re.search("cached_tokens=[1-9]", output)
