"""Write fitted figures into the software presets."""

import tomllib

import tomli_w
from op_cost_tracer._software.software import PRESETS


def rewrite_preset(name: str, table: tuple[str, ...], figures: dict[str, float | str]) -> None:
    """Replace some figures of one table, and keep the rest of the file."""
    path = PRESETS / f"{name}.toml"
    inner = data = tomllib.loads(path.read_text(encoding="utf-8"))
    for key in table:
        inner = inner[key]
    inner.update(figures)
    path.write_text(tomli_w.dumps(data), encoding="utf-8")
