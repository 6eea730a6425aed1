"""`constraints.txt` fits `pyproject.toml`. CONTRIBUTING.md has the command that renews it."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]


def test_each_dependency_of_development_has_a_pin_in_its_range():
    pins = {}
    for line in (ROOT / "constraints.txt").read_text("utf-8").splitlines():
        if not line.startswith("#"):
            [exact] = (pin := Requirement(line)).specifier  # so it is no URL and no option
            assert exact.operator == "=="
            pins.setdefault(pin.name, []).append(exact.version)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    extras = project["optional-dependencies"]
    for wanted in map(Requirement, [*project["dependencies"], *extras["media"], *extras["dev"]]):
        if wanted.name != project["name"]:
            versions = pins.get(canonicalize_name(wanted.name))
            assert versions and all(each in wanted.specifier for each in versions), wanted
