"""Whose code something is, and the name under which it can be found."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import os
import pathlib
import sys
import types
from typing import Any

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_OURS = ("parallel_dispatch", "pytree_types", "multihost_sync")


def is_users(module_name: object) -> bool:
    """Whether a module is the user's own, and not an installed library."""
    if not isinstance(module_name, str):
        return False
    package = module_name.partition(".")[0]
    if package == "__main__":
        return True
    if package in _OURS or package in sys.builtin_module_names:
        return False
    for name in (package, module_name):
        scope = getattr(sys.modules.get(name), "__dict__", {})
        if place := scope.get("__file__") or next(iter(scope.get("__path__", ())), None):
            return is_users_file(place)
    return True  # it was made at run time


@functools.lru_cache(maxsize=4096)
def is_users_file(file: str) -> bool:
    if file.startswith((_STANDARD_LIBRARY, "<frozen ")):
        return False
    if {"site-packages", "dist-packages"} & set(file.split(os.sep)):
        return False
    # An installer may also have put it elsewhere, as `pip install --target` does.
    for folder in map(os.path.abspath, sys.path):
        if file.startswith(folder + os.sep):
            top = file.removeprefix(folder + os.sep).partition(os.sep)[0]
            if top in _installed_in(folder):
                return False
    return True


@functools.cache
def _installed_in(folder: str) -> set[str]:
    """The files and folders that the packages in this one have recorded as theirs."""
    records = pathlib.Path(folder).glob("*.dist-info/RECORD")
    lines = (line for record in records for line in record.read_text("utf-8").splitlines())
    return {line.partition(",")[0].partition("/")[0] for line in lines}


def is_users_function(f: object) -> bool:
    """Goes by the code's file, since a decorator copies the module of the function that it wraps."""
    if not isinstance(f, types.FunctionType):
        return False
    module = f.__globals__.get("__name__")
    if module == "__main__":
        return True
    return is_users_file(f.__code__.co_filename) and (module is None or is_users(module))


def import_if_users(module_name: str) -> None:
    """Import a module of the user's. A library is left alone, and so is a module that fails."""
    with contextlib.suppress(Exception):
        spec = importlib.util.find_spec(module_name.partition(".")[0])
        if spec and is_users_file(spec.origin or next(iter(spec.submodule_search_locations or ""))):
            importlib.import_module(module_name)


def is_importable(module_name: str) -> bool:
    """Whether a new process with this `sys.path` would import the same file by this name."""
    file = getattr(sys.modules.get(module_name), "__file__", None)
    return module_name != "__main__" and _is_found(module_name, file, tuple(sys.path))


@functools.lru_cache(maxsize=1024)
def _is_found(module_name: str, file: str | None, search_path: tuple[str, ...]) -> bool:
    parts = module_name.split(".")
    spec, path = None, None
    for end in range(1, len(parts) + 1):
        try:
            specs = (finder.find_spec(".".join(parts[:end]), path) for finder in sys.meta_path)
            spec = next(filter(None, specs), None)
        except (AttributeError, ImportError, KeyError):
            return False
        if spec is None:
            return False
        path = list(spec.submodule_search_locations or ())
    origin = spec and spec.origin
    return bool(origin and file and os.path.realpath(origin) == os.path.realpath(file))


def lookup(module: str, name: str) -> Any:
    return functools.reduce(getattr, name.split("."), importlib.import_module(module))


def name_of(obj: Any) -> tuple[str, str] | None:
    """The module and the qualified name under which `lookup` finds this very object."""
    with contextlib.suppress(AttributeError, KeyError):  # a config's `__getattr__` may raise either
        module, name = obj.__module__, obj.__qualname__
        if isinstance(name, str) and module in sys.modules and lookup(module, name) is obj:
            return module, name
    return None


def qualified_name(f: Any) -> str:
    """The module and name of a function, of the one under a partial, or of an object's class."""
    while isinstance(f, functools.partial):
        f = f.func
    if not hasattr(f, "__name__"):
        f = type(f)
    return f"{getattr(f, '__module__', None)}.{getattr(f, '__qualname__', f.__name__)}"
