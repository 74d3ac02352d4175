"""Programs that follow the released manuals keep working.

Each page is read from git, and its Python and its `op-cost` commands run against today's code. What
they print is not compared, since correcting a result is no break.
"""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from pages import ROOT, blocks, commands, run_script, skip_unless_installed

pytestmark = [pytest.mark.slow, pytest.mark.one_version]

RELEASE = "86dda16"
# A page that was broken on purpose: words from its upgrade step in the package's changelog, and
# the edit that the step asks for.
BROKEN: dict[str, list[tuple[str, str, str]]] = {}


def git(*arguments):
    return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, encoding="utf-8")


PAGES = [
    path
    for path in git("ls-tree", "-r", "--name-only", RELEASE).stdout.splitlines()
    if re.fullmatch(r"(packages/[^/]+/)?(README|docs/[^/]+)\.md", path)
]


def test_the_release_is_in_this_clone():
    assert PAGES, "Fetch the whole history, with git fetch --unshallow."


@pytest.mark.parametrize("page", PAGES)
def test_page(page, tmp_path):
    text = git("show", f"{RELEASE}:{page}").stdout
    skip_unless_installed(text)
    for step, old, new in BROKEN.get(page, ()):
        changelog = ROOT.joinpath(*Path(page).parts[:2], "CHANGELOG.md")
        assert step in " ".join(changelog.read_text(encoding="utf-8").split())
        assert old in text
        text = text.replace(old, new)
    if blocks(text, "python"):
        run_script(text, tmp_path)
    for command in commands(text):
        words = [sys.executable, "-m", "op_cost_tracer", *shlex.split(command, comments=True)]
        done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, f"op-cost {command}\n{done.stderr}"
