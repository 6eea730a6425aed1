"""Keeps the import paths of released modules that have moved."""

import sys
from dataclasses import dataclass
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType

__all__ = ["keep_old_paths"]


def keep_old_paths(package: str, moves: dict[str, str]) -> None:
    """Make each old name within `package`, and its submodules, import the very module it became.

    `moves` maps old names to new ones, both without the package's name in front. Nothing is
    imported until an old name is.
    """
    moves = {f"{package}.{old}": f"{package}.{new}" for old, new in moves.items()}
    # First, or a moved package's files would be found through its path and run a second time.
    sys.meta_path.insert(0, _Importer(moves))


@dataclass
class _Importer:
    moves: dict[str, str]

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        for old, new in self.moves.items():
            if f"{name}.".startswith(f"{old}.") and find_spec(moved := new + name[len(old) :]):
                return ModuleSpec(name, self, loader_state=moved)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        # Now, before an empty module stands under the old name for another thread to be given.
        import_module(spec.loader_state)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        sys.modules[module.__name__] = import_module(module.__spec__.loader_state)
