"""Read the records of a CSV or JSON file, and the numbers in them as any country writes them."""

from __future__ import annotations

import csv
import functools
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from decimal import Decimal
from typing import Any

Record = dict[str, Any]  # cells by their columns' plain names
Column = dict[int, Any]  # cells by their lines
_COMMENT = re.compile(r"\s*($|#|//|```)")
_DELIMITERS, _MOST_TITLE_LINES = ",;\t|", 20


class BadLine(ValueError):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


@functools.lru_cache(1024)
def plain_name(name: str) -> str:
    """A column's name with no case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", name.casefold().replace("μ", "u"))


def read_records(
    text: str, is_header: Callable[[Collection[str]], bool]
) -> tuple[Iterator[tuple[int, Record]], str]:
    """Each record with its line, and the delimiter. `is_header` finds the names below a title."""
    lines = io.StringIO(text, newline=None).readlines()
    first = next((n for n, line in enumerate(lines) if not _COMMENT.match(line)), 0)
    if re.match(r"\s*(\{|\[\s*[\[{\]])", "".join(lines[first : first + 2])):
        return _json_records(lines, first), ","
    for number, line in enumerate(lines[: first + _MOST_TITLE_LINES]):
        # The delimiter is the one that parts the known names. Other names may hold a comma.
        for delimiter in _DELIMITERS:
            names = Counter(map(plain_name, line.split(delimiter)))
            if not is_header(names):
                continue
            if not is_header([name for name in names if names[name] == 1]):
                raise BadLine(number + 1, "two columns of counts have the same name. Rename one")
            return _csv_records(lines, number, delimiter), delimiter
    return iter(()), ","


def _json_records(lines: list[str], first: int) -> Iterator[tuple[int, Record]]:
    """JSON Lines, or one array, whose entries are then numbered like lines."""
    is_array = lines[first].lstrip().startswith("[")
    texts = ["".join(lines[first:])] if is_array else lines[first:]
    for line, text in enumerate(texts, first + 1):
        if _COMMENT.match(text):
            continue
        try:
            value = json.loads(text.rstrip(), parse_float=Decimal)
        except (ValueError, ArithmeticError, RecursionError) as error:
            raise BadLine(line + getattr(error, "lineno", 1) - 1, "it is not valid JSON") from None
        for place, entry in enumerate(value, 1) if is_array else [(line, value)]:
            if not isinstance(entry, dict):
                raise BadLine(place, 'it must be an object, like {"input_tokens": 512, ...}')
            if isinstance(entry.get("usage"), dict):  # where the responses of APIs keep counts
                entry |= entry["usage"]
            yield place, {plain_name(name): cell for name, cell in entry.items()}


def _csv_records(lines: list[str], header: int, delimiter: str) -> Iterator[tuple[int, Record]]:
    reader = csv.reader(lines[header:], delimiter=delimiter, skipinitialspace=True, strict=True)
    line, field_limit = header + 1, csv.field_size_limit(2**31 - 1)
    try:
        names = [plain_name(name) for name in next(reader)]
        line = header + reader.line_num + 1
        for row in reader:
            cells, end = [cell.strip() for cell in row], header + reader.line_num
            if any(cells[len(names) :]):
                raise BadLine(line, f"it has {len(cells)} cells, and the header has {len(names)}")
            # A cell may hold several lines, but two stray quotes can also enclose whole rows.
            if any(_like_a_row(text, delimiter, cells) for text in lines[line:end]):
                raise csv.Error("a quote runs on into the next row")
            has_counts = len(cells) >= len(names) or sum(cell.isdigit() for cell in cells) > 1
            is_comment = not has_counts and _COMMENT.match(lines[line - 1])
            repeats_header = [plain_name(cell) for cell in cells[:3]] == names[:3]
            if any(cells) and not is_comment and not repeats_header:
                yield line, dict(zip(names, cells + [""] * len(names), strict=False))
            line = end + 1
    except csv.Error as error:
        raise BadLine(line, f"its quotes do not match ({error}). Close or remove them") from None
    finally:
        csv.field_size_limit(field_limit)


def _like_a_row(text: str, delimiter: str, cells: list[str]) -> bool:
    """Whether a line has whole numbers in just the places where `cells` has them."""
    parts = text.split(delimiter)
    places = [place for place, cell in enumerate(cells) if cell.isdigit()]
    return len(parts) >= len(cells) and all(parts[place].strip().isdigit() for place in places)


def to_number(cell: object, point: str) -> Decimal | None:
    """A cell's value if `point` is its decimal mark, or None if it is not then a number."""
    if not isinstance(cell, str):  # JSON's numbers have only one form
        cell, point = str(cell), "."
    other = "," if point == "." else "."
    whole = rf"\d{{1,30}}|[1-9]\d{{0,2}}([{other}'’_ \xa0\u202f])\d{{3}}(?:\1\d{{3}}){{0,9}}"
    if not re.fullmatch(rf"\+?(?:{whole})(?:[{point}]\d*)?(?:[eE][-+]?\d\d?)?", cell, re.ASCII):
        return None
    return Decimal(re.sub(rf"[^\d{point}eE+-]", "", cell).replace(point, "."))


def read_numbers(column: Column, delimiter: str, *, whole: bool) -> dict[int, Decimal | None]:
    """A column's numbers, with None for cells that are not numbers, or not `whole` ones.

    1.250 is a thousand times more where the comma is the decimal mark. The column's other cells
    usually settle that. If they do not, the delimiter does, as semicolons go with decimal commas.
    """

    def read(point: str) -> dict[int, Decimal | None]:
        numbers = {line: to_number(cell, point) for line, cell in column.items()}
        return {k: None if whole and n and n != int(n) else n for k, n in numbers.items()}

    point, other = ",." if delimiter == ";" else ".,"
    usual, foreign = read(point), read(other)
    faults = [list(reading.values()).count(None) for reading in (usual, foreign)]
    if any(faults) or usual == foreign:
        return usual if faults[0] <= faults[1] else foreign
    line = next(line for line in column if usual[line] != foreign[line])
    if point in column[line] and all(point in str(cell) for cell in column.values()):
        return usual  # a fixed number of decimals
    if whole:
        return foreign if point in column[line] else usual
    if point in column[line] and delimiter in ",;":
        return usual
    raise BadLine(
        line,
        f"{column[line]} could be {usual[line]} or {foreign[line]}. Save the column with decimal "
        "points and no grouped digits",
    )
