"""What `plan_serving` returns."""

from __future__ import annotations

import json
from dataclasses import dataclass

from op_cost_tracer._render.page import page
from op_cost_tracer._render.serving import search_blocks
from op_cost_tracer._render.text import text
from op_cost_tracer._serving.result import VERSION, Serving, to_stored
from op_cost_tracer._util.files import PathLike, write_if_asked


@dataclass(frozen=True, kw_only=True, repr=False)
class ServingPlans:
    """What `plan_serving` found. `print` shows a table.

    Attributes:
        plans: for each mesh that meets the limits, its best load. The most tokens a second for each
            device come first, or for a rate, the fewest devices.
        tried: every mesh and load that was simulated.
        failure: if there is no plan, which limit fails and the best that can be had.
        notes: the limits, and what was not searched, as sentences.
    """

    plans: list[Serving]
    tried: list[Serving]
    failure: str | None
    notes: list[str]

    def to_html(self, path: PathLike | None = None) -> str:
        """Make a page that plots throughput against each user's speed, as one file.

        Args:
            path: also write the page to this file.

        Returns:
            The page's HTML.

        Raises:
            OSError: the file cannot be written.
        """
        return write_if_asked(path, page(search_blocks(**vars(self))))

    def __str__(self) -> str:
        return text(search_blocks(**vars(self)))

    def __repr__(self) -> str:
        return f"<ServingPlans: {len(self.plans)} of {len(self.tried)} tried meet the limits>"


def plans_to_json(found: ServingPlans) -> str:
    plans, tried = ([to_stored(serving) for serving in own] for own in (found.plans, found.tried))
    data = {
        "version": VERSION,
        "failure": found.failure,
        "notes": found.notes,
        "plans": plans,
        "tried": tried,
    }
    return json.dumps({"format": "serving plans", **data}, indent=2) + "\n"
