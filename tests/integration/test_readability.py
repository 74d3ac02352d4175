"""Rules that keep the source readable, for every package. import-linter holds the layers."""

import ast
import collections
import pkgutil
import re
from pathlib import Path

import pytest

SOURCES = sorted(Path(__file__).parents[2].glob("packages/*/src/*/py.typed"))
each_package = pytest.mark.parametrize(
    "folder", [marker.parent for marker in SOURCES], ids=lambda folder: folder.name
)


def nodes(folder, kind):
    for path in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, kind):
                yield path, node


def public_modules(folder):
    names = [entry.name for entry in pkgutil.iter_modules([str(folder)])]
    return [name for name in names if not name.startswith(("_", "lib"))]


@each_package
def test_no_two_classes_share_a_name(folder):
    # The adapters for flax, equinox and haliax each keep the names that their library uses.
    adapters = {folder / f"{name}.py" for name in public_modules(folder)}
    counts = collections.Counter(
        node.name
        for path, node in nodes(folder, ast.ClassDef)
        if path not in adapters or node.name.startswith("_")
    )
    assert [name for name, count in counts.items() if count > 1] == []


@each_package
def test_private_api_of_jax_and_torch_is_confined_to_compat(folder):
    uses = [
        (path.name, node.lineno)
        for path, node in nodes(folder, (ast.Attribute, ast.Import, ast.ImportFrom))
        if path.name != "_compat.py"
        and re.match(r"(from |import )?(jax|torch)(\.\w+)*\._[A-Za-z]", ast.unparse(node))
        and not ast.unparse(node).startswith("torch.ops.")
    ]
    assert uses == []
