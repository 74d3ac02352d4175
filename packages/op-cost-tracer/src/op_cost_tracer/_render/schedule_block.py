"""The page's timeline: a track for each resource, or for each stage of a pipeline."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from op_cost_tracer._render.blocks import Block
from op_cost_tracer._timing.schedule import COMPUTE
from op_cost_tracer._timing.timeline import LATER_TRIPS, TRANSFER, Event, PredictedTimeline

_MOST_JOBS, _MOST_TRACKS = 4000, 32
_FINEST = 1 / 400  # of the step; narrower neighbours of one kind are drawn as one


class Bar(NamedTuple):
    start: float
    seconds: float
    kind: str
    name: str
    busy: float = 1.0  # the share of its time in which the resource works


def schedule_block(timeline: PredictedTimeline, micro_batches: int) -> Block | None:
    events, shown = timeline.tracks(_MOST_JOBS)
    if COMPUTE in events:
        hint = "A gap in compute is time spent waiting for a transfer, or lost to one beside it."
    else:
        hint = "Each bar is a pass over one micro-batch. The gaps are the bubble, in which a stage waits."
    if shown < micro_batches:
        hint += f" This is a step of {shown:,} micro-batches; the real one repeats the middle, up to {micro_batches:,}."
    if _spans_of_later_trips(events.get(COMPUTE, [])):
        hint += (
            " A loop, such as the one over layers, shows its first trips. The rest are one"
            " bar, whose height is the share of the time that the track is busy."
        )
    return tracks_block(drawn_tracks(events), hint)


def drawn_tracks(events: dict[str, list[Event]]) -> list[tuple[str, list[Bar]]]:
    """Predicted or measured events, as no more bars than a page can show."""
    spans = _spans_of_later_trips(events.get(COMPUTE, []))
    names = [name for name in events if events[name]][:: -(-len(events) // _MOST_TRACKS) or 1]
    tracks = {name: [_bar(event, name, spans) for event in events[name]] for name in names}
    finest = _end(tracks.values()) * _FINEST
    return [(name, _merged(bars, finest)) for name, bars in tracks.items()]


def tracks_block(tracks: Sequence[tuple[str, Sequence[Any]]], hint: str) -> Block | None:
    end = _end(bars for _, bars in tracks)
    return {"type": "schedule", "hint": hint, "seconds": end, "tracks": tracks} if end else None


def _end(tracks: Iterable[Sequence[Any]]) -> float:
    return max((start + seconds for bars in tracks for start, seconds, *_ in bars), default=0.0)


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
