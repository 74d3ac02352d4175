"""Draw blocks for the terminal."""

from __future__ import annotations

import io
import shutil
from collections.abc import Iterable, Iterator, Sequence

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from op_cost_tracer._render.blocks import Block, Blocks
from op_cost_tracer._render.flags import pasteable
from op_cost_tracer._util.text import printable

_STYLES = {"fits": "bold green", "fails": "bold red", "uncertain": "bold yellow", "": "bold"}


def text(blocks: Blocks, *, terminal: bool = False) -> str:
    """At 80 columns, or to suit the terminal, with a blank line between the parts."""
    width, file = shutil.get_terminal_size().columns if terminal else 80, io.StringIO()
    console = Console(file=file, width=width, force_terminal=terminal, force_jupyter=False)
    for part in _parts([block for block in blocks if block]):
        if isinstance(part, str):  # a command, which is wrapped only where a shell allows
            file.write(part + "\n")
        else:
            console.print(part)
            file.write("" if isinstance(part, Text) and part.plain.endswith(":") else "\n")
    return "\n".join(line.rstrip() for line in file.getvalue().rstrip().splitlines()) + "\n"


def _parts(blocks: Sequence[Block]) -> Iterator[RenderableType]:
    for block in blocks:
        if block["type"] == "summary":
            heading = [
                _plain(block["title"], "bold"),
                _plain(block["verdict"] or "", _STYLES[block["tone"]]),
            ]
            yield from filter(None, heading[::-1] if block["doubts"] else heading)
            if block["facts"]:
                yield _facts(block["facts"])
        elif "caption" in block:
            yield _table(block)
    notes = [
        note for block in blocks for note in (*block.get("doubts", ()), *block.get("notes", ()))
    ]
    if notes:
        yield _facts(("note", note) for note in dict.fromkeys(notes))
    for title, words in (entry for block in blocks for entry in block.get("entries", ())):
        yield _plain(title)
        yield pasteable(words)


def _plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style=style)  # a Text is never read as markup


def _table(block: Block) -> RenderableType:
    """Only the first column wraps."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    first, *others = (_plain(column["heading"]) for column in block["columns"])
    table.add_column(first, overflow="fold")
    for heading in others:
        table.add_column(heading, justify="right", no_wrap=True, overflow="fold")
    for row in block["rows"]:
        is_total = row is block["rows"][-1] and row["0"] == "total"
        if is_total:
            table.add_section()
        table.add_row(*map(_plain, row.values()), style="bold" if is_total else None)
    parts: list[RenderableType] = [_plain(block["title"], "bold")] if block["caption"] else []
    parts += [table] if block["rows"] else []
    return Group(*parts, *([_plain(block["hint"], "dim")] if block["hint"] else []))


def _facts(pairs: Iterable[tuple[str, str]]) -> Table:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="bold", no_wrap=True)
    grid.add_column(overflow="fold")
    for name, value in pairs:
        grid.add_row(_plain(name), _plain(value))
    return grid
