"""The examples in the manuals and docstrings run, and print what they say.

The `python` blocks of a page run as one script, in a process of their own. A `text output` block
must appear in what the script prints, with `...` for any text. `<!-- not run: why -->` on the line
before a block leaves it out, and `<!-- needs: torch -->` skips the page without that module.
"""

import doctest
import importlib

import pytest
from pages import ROOT, blocks, run_script, skip_unless_installed

PAGES = [
    page
    for pattern in ("README.md", "docs/*.md", "packages/*/README.md", "packages/*/docs/*.md")
    for page in sorted(ROOT.glob(pattern))
    if blocks(page.read_text(encoding="utf-8"), "python")
]
SOURCES = [
    path
    for path in sorted(ROOT.glob("packages/*/src/**/*.py"))
    if ">>> " in path.read_text(encoding="utf-8")
]


def module_name(path):
    parts = path.relative_to(ROOT).with_suffix("").parts[3:]
    return ".".join(part for part in parts if part != "__init__")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_page(page, tmp_path):
    skip_unless_installed(text := page.read_text(encoding="utf-8"))
    printed, flags = run_script(text, tmp_path), doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    for expected in blocks(text, "text output"):
        shown = doctest.OutputChecker().check_output(f"...{expected.strip()}...", printed, flags)
        assert shown, f"The page shows:\n{expected}\nThe script printed:\n{printed}"


@pytest.mark.parametrize("path", SOURCES, ids=module_name)
def test_docstrings(path, standard_promotion):
    name = module_name(path)
    if "torch" in name.split("."):
        pytest.importorskip("torch")
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    result = doctest.testmod(importlib.import_module(name), optionflags=flags)
    assert result.attempted, "the file has examples that doctest did not find"
    assert not result.failed
