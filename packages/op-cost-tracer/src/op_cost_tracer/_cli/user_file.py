"""`file.py:name`: trace or measure a step that the user's own file builds."""

from __future__ import annotations

import importlib.util
import re
import sys
import traceback
from pathlib import Path
from typing import Any

from op_cost_tracer._util.checks import suggest

_MODULE = "_op_cost_user_file"


def is_user_file(model: str) -> bool:
    return re.fullmatch(r".*\.py(:[^/\\]*)?", model, re.S) is not None


def call_on_user_file(action: str, model: str, **options: Any) -> Any:
    """`action` is "trace" or "measure", which each front end has."""
    file, _, name = model.rpartition(":")
    if not file.endswith(".py") or not name:
        raise ValueError(
            f"{model} names no function. Write {model.rstrip(':')}:name, where name() returns (fn, args)."
        )
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {file}.")
    sys.path.insert(0, str(path.parent))  # as for a script, so that it finds its neighbours
    try:
        return _call(action, _load(path), file, name, options)
    except (Exception, SystemExit) as error:
        lines = [
            f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)
        ]
        where = f"{file}, line {lines[-1]}: {type(error).__name__}" if lines else model
        cause = str(error).strip().partition("\n")[0]
        if cause.startswith("Number of devices"):  # from jax.make_mesh
            cause += (
                ". Use a jax.sharding.AbstractMesh, or set JAX_NUM_CPU_DEVICES to simulate them."
            )
        raise ValueError(f"{where}: {cause}") from error
    finally:
        sys.path.remove(str(path.parent))


def _load(path: Path) -> dict[str, Any]:
    spec = importlib.util.spec_from_file_location(_MODULE, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[_MODULE] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return vars(module)


def _call(action: str, names: dict[str, Any], file: str, name: str, options: dict[str, Any]) -> Any:
    functions = [key for key, value in names.items() if callable(value) and not key.startswith("_")]
    if not callable(names.get(name)):
        raise ValueError(
            f"{file} has no function {name!r}. {suggest(name, functions) if functions else ''}"
        )
    built = names[name]()
    if not (
        isinstance(built, tuple | list)
        and len(built) == 2
        and callable(built[0])
        and isinstance(built[1], tuple | list)
    ):
        raise ValueError(
            f"{name}() must return (fn, args), with args a tuple, but returned {built!r:.80}."
        )
    import jax  # late, as a command that reads only files need not wait for it

    fn, args = built
    torch = sys.modules.get("torch")
    front_end = "op_cost_tracer"
    if torch and any(isinstance(x, torch.Tensor | torch.nn.Module) for x in jax.tree.leaves(built)):
        front_end = "op_cost_tracer.torch"
    return getattr(importlib.import_module(front_end), action)(fn, **options)(*args)
