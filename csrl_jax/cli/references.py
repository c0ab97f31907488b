"""Python objects named as `file.py:name`."""

import hashlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, TypeGuard

from csrl_jax.base.errors import InputError, check_choice
from csrl_jax.base.inputs import as_path
from csrl_jax.base.user_code import explained


def is_reference(value: object) -> TypeGuard[str]:
    return isinstance(value, str) and value.rpartition(":")[0].endswith(".py")


class References:
    """Finds objects in files relative to `directory`. Each file is imported once."""

    def __init__(self, directory: Path):
        self._directory = directory
        self._modules: dict[Path, ModuleType] = {}

    def find(self, where: str, reference: str) -> Any:
        """The object that the setting `where` names. The name is looked up, never evaluated."""
        if not is_reference(reference):
            raise InputError(f'{where} must name a Python object as "file.py:name", not {reference!r}.')
        file, _, name = reference.rpartition(":")
        path = (self._directory / as_path(file)).resolve()
        if not path.is_file():
            raise InputError(f"{where}: there is no file {path}. Paths are relative to the TOML file.")
        if path not in self._modules:
            self._modules[path] = _import(path)
        found = vars(self._modules[path])
        if name not in found:
            public = (
                key for key, item in found.items() if key[0] != "_" and not isinstance(item, ModuleType)
            )
            check_choice(f"name in {file}", name, public)
        return found[name]

    def function(self, where: str, reference: str) -> Any:
        found = self.find(where, reference)
        if not callable(found):
            raise InputError(f"{where}: {reference} must be a function, not a {type(found).__name__}.")
        return found


def _import(path: Path) -> ModuleType:
    """Import a file, which may import its neighbours, under a name that shadows no other module."""
    name = f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    spec: Any = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    with explained(f"Importing {path.name}"):
        spec.loader.exec_module(module)
    return module
