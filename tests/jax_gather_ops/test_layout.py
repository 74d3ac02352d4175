"""Rules about the source itself."""

import ast
import collections
import re
from pathlib import Path

SOURCE = Path(__file__).parents[2] / "packages/jax-gather-ops/src/jax_gather_ops"
FILES = {path: path.read_text(encoding="utf-8") for path in SOURCE.rglob("*.py")}
NODES = [node for text in FILES.values() for node in ast.walk(ast.parse(text))]
PRIVATE_JAX = re.compile(
    r"jax\._src|jaxlib\._|partial_eval|module_context|\.ctx\.manager|get_bind_params"
    r"|newly_manual_axes|branches_platforms|prevent_cse|num_consts"
)


def test_only_compat_reads_jax_internals():
    assert [path.name for path, text in FILES.items() if PRIVATE_JAX.search(text)] == ["_compat.py"]


def test_few_arguments_are_typed_as_any():
    types = [ast.unparse(n.annotation) for n in NODES if isinstance(n, ast.arg) and n.annotation]
    assert types.count("Any") <= 0.15 * len(types)


def test_private_classes_have_names_of_their_own():
    # The layers carry the names of the libraries' own: each library has an Embed or an Embedding.
    names = collections.Counter(n.name for n in NODES if isinstance(n, ast.ClassDef))
    assert {name for name, count in names.items() if count > 1} <= {
        "Embed",
        "Embedding",
        "EmbeddingBag",
        "Optimizer",
    }
