"""A result as headings, tables and charts. `text.py` draws them for the terminal, and `page.py` as
HTML. The terminal gets the summary, the tables of text, the notes and the commands."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

Block = dict[str, Any]
Blocks = Sequence[Block | None]  # the first is a summary


class Column(NamedTuple):
    key: str
    heading: str
    # How its values are shown: "text", "cell" for a text that is a figure, or a key of `show` in base.js.
    kind: str = "text"
    narrow: bool = True  # whether it stays on a narrow screen


class Point(NamedTuple):
    x: float
    y: float
    label: str
    group: str
    on_line: bool = False


def summary(
    title: str, verdict: str | None, tone: str, facts: dict[str, str], doubts: Sequence[str] = ()
) -> Block:
    """`tone` is "fits", "fails" or "". With doubts, it is "uncertain"."""
    return {
        "type": "summary",
        "title": title,
        "verdict": verdict,
        "tone": "uncertain" if doubts else tone,
        "facts": [(name, value) for name, value in facts.items() if value],
        "doubts": doubts,
    }


def uncertain(verdict: str, doubts: Sequence[str]) -> str:
    """A verdict, after the first of the guesses that it rests on."""
    return f"Uncertain: {doubts[0]} On that basis: {verdict}" if doubts else verdict


def table(name: str, title: str, columns: Sequence[Column], rows: Sequence[Block]) -> Block:
    """A table that can be sorted by its figures. The first column is the rows' names."""
    columns_data = [column._asdict() for column in columns]
    return {"type": "table", "id": name, "title": title, "columns": columns_data, "rows": rows}


def text_table(
    name: str,
    title: str,
    headers: Sequence[str],
    rows: Sequence[Sequence[str]],
    *,
    narrow: Collection[str] = (),
    hint: str = "",
    half: bool = False,
    caption: bool = False,
) -> Block:
    """A table whose cells are written already. With `caption`, the terminal shows its title too."""
    columns = [
        Column(str(n), text, "cell" if n else "text", not n or text in narrow)
        for n, text in enumerate(headers)
    ]
    cells = [{str(n): cell for n, cell in enumerate(row)} for row in rows]
    return table(name, title, columns, cells) | {"hint": hint, "half": half, "caption": caption}


def scatter(
    name: str,
    title: str,
    x: str,
    y: str,
    points: Sequence[Point],
    *,
    x_kind: str = "amount",
    limit: tuple[float, str] | None = None,
    from_zero: bool = True,
) -> Block:
    """`limit` is a place on the x axis to mark, and its label."""
    axes = {"x": x, "y": y, "xKind": x_kind, "limit": limit, "fromZero": from_zero}
    return {
        "type": "scatter",
        "id": name,
        "title": title,
        **axes,
        "points": [point._asdict() for point in points],
    }


def commands(titled: Sequence[tuple[str, Sequence[str]]]) -> Block | None:
    entries = [(title, list(words)) for title, words in titled if words]
    return {"type": "commands", "entries": entries} if entries else None


def with_command(blocks: Blocks, title: str, words: Sequence[str]) -> Blocks:
    """The blocks, with this command at their end, in place of any that has its title."""
    entries = [e for block in blocks if block for e in block.get("entries", ()) if e[0] != title]
    others = [block for block in blocks if block and "entries" not in block]
    return [*others, commands([*entries, (title, words)])]


def notes(sentences: Sequence[str]) -> Block | None:
    return {"type": "notes", "notes": sentences} if sentences else None
