"""The page's timeline: a track for each resource, or for each stage of a pipeline."""

from __future__ import annotations

from typing import NamedTuple

from op_cost_tracer._render.blocks import Block
from op_cost_tracer._timing.schedule import COMPUTE
from op_cost_tracer._timing.timeline import LATER_TRIPS, TRANSFER, Event, Timeline

_MOST_JOBS, _MOST_TRACKS = 4000, 32
_FINEST = 1 / 400  # of the step; narrower neighbours of one kind are drawn as one


class Bar(NamedTuple):
    start: float
    seconds: float
    kind: str
    name: str
    busy: float = 1.0  # the share of its time in which the resource works


def schedule_block(timeline: Timeline, micro_batches: int) -> Block | None:
    events, shown = timeline.tracks(_MOST_JOBS)
    spans = _spans_of_later_trips(events.get(COMPUTE, []))
    if COMPUTE in events:
        hint = "A gap in compute is time spent waiting for a transfer, or lost to one beside it."
    else:
        hint = "Each bar is a pass over one micro-batch. The gaps are the bubble, in which a stage waits."
    if shown < micro_batches:
        hint += f" This is a step of {shown:,} micro-batches; the real one repeats the middle, up to {micro_batches:,}."
    if spans:
        hint += (
            " A loop, such as the one over layers, shows its first trips. The rest are one"
            " bar, whose height is the share of the time that the track is busy."
        )
    names = [name for name in events if events[name]][:: -(-len(events) // _MOST_TRACKS)]
    tracks = {name: [_bar(event, name, spans) for event in events[name]] for name in names}
    end = max((bar.start + bar.seconds for bars in tracks.values() for bar in bars), default=0.0)
    drawn = [(name, _merged(bars, end * _FINEST)) for name, bars in tracks.items()]
    return {"type": "schedule", "hint": hint, "seconds": end, "tracks": drawn} if end else None


def _spans_of_later_trips(computing: list[Event]) -> list[tuple[float, float]]:
    """For each loop, from the last kernel that is drawn to the loop's end."""
    spans, previous_end = [], 0.0
    for event in computing:
        if event.kind == LATER_TRIPS and event.seconds:
            spans.append((min(previous_end, event.start), event.start + event.seconds))
        previous_end = event.start + event.seconds
    return spans


def _bar(event: Event, track: str, spans: list[tuple[float, float]]) -> Bar:
    if event.kind != LATER_TRIPS:
        return Bar(*event[:4])
    kind = LATER_TRIPS if track == COMPUTE else TRANSFER
    # The later trips' work is spread over all their time. In one lump it would show false gaps.
    for start, end in spans:
        if start <= event.start + event.seconds / 2 < end:
            return Bar(
                start, end - start, kind, event.name, min(1.0, event.seconds / (end - start))
            )
    return Bar(event.start, event.seconds, kind, event.name)


def _merged(bars: list[Bar], finest: float) -> list[Bar]:
    merged: list[Bar] = []
    for bar in sorted(bars):
        last = merged[-1] if merged else None
        touches = last and bar.start - last.start - last.seconds < finest / 10
        if (
            last
            and touches
            and last.seconds < finest
            and (bar.busy == 1 or bar.seconds < finest)
            and (bar.seconds < finest or bar.kind == last.kind)
        ):
            longer = max(last, bar, key=lambda one: one.seconds)
            name = longer.name.removesuffix(", and others") + ", and others"
            seconds = max(last.seconds, bar.start + bar.seconds - last.start)
            merged[-1] = Bar(last.start, seconds, longer.kind, name, longer.busy)
        else:
            merged.append(bar)
    return merged
