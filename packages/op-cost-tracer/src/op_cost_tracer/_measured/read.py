"""`read_trace`: find a trace's files, unpack them, and give each to its reader."""

from __future__ import annotations

import gzip
import json
import os
import zlib
from pathlib import Path

import msgspec
from google.protobuf.message import DecodeError

from op_cost_tracer._measured.chrome import parse_json
from op_cost_tracer._measured.events import NotATrace, Recording
from op_cost_tracer._measured.kineto import CATEGORIES, read_kineto
from op_cost_tracer._measured.timeline import Timeline
from op_cost_tracer._measured.xla import read_trace_json, read_xplane
from op_cost_tracer._util.checks import check_count
from op_cost_tracer._util.files import PathLike
from op_cost_tracer._util.garbage import gc_paused

LIMIT = 2 * 10**9  # bytes, unpacked; a protocol buffer cannot be much larger
_CHUNK = 2**22
_XPLANES, _JSON = (".xplane.pb", ".xplane.pb.gz"), (".json", ".json.gz")


def read_trace(path: PathLike, device: int = 0) -> Timeline:
    """Read what JAX's or PyTorch's profiler wrote.

    Args:
        path: the folder given to `jax.profiler.trace`, an `.xplane.pb` or `trace.json.gz` from it,
            a file from `export_chrome_trace`, or a folder with a file for each rank. Any file may
            be gzipped. Of several runs in one folder, the latest is read.
        device: the position of the device among those in the trace, in order of rank.

    Returns:
        That device's timeline. It holds nothing of the trace's metadata.

    Raises:
        OSError: the file cannot be read.
        ValueError: it is not a trace, is damaged, is over 2 GB unpacked, or has no such device.
    """
    device = check_count("read_trace", "device", device, least=0)
    with gc_paused():
        recordings = _read_folder(Path(path)) if os.path.isdir(path) else _read_file(path)
        timelines = [Timeline(recording) for recording in recordings]
    if device >= len(timelines):
        raise ValueError(
            f"{path} has kernels of {len(timelines)} device(s), so device cannot be {device}. "
            f"Give 0 to {len(timelines) - 1}."
        )
    for timeline in timelines:
        timeline._devices = timelines
    return timelines[device]


def _read_folder(folder: Path) -> list[Recording]:
    runs = sorted(folder.glob("plugins/profile/*/")) or sorted(folder.glob("profile/*/"))
    files = sorted(file for file in (runs[-1] if runs else folder).iterdir() if file.is_file())
    xplanes = [file for file in files if file.name.endswith(_XPLANES)]
    ranks: dict[object, list[Recording]] = {}
    for file in xplanes or [file for file in files if file.name.endswith(_JSON)]:
        try:
            found = _read_file(file)
        except NotATrace:
            continue
        # torch puts the time in a file's name, so the last of a rank is its latest.
        ranks[found[0].rank if found[0].framework == "torch" else file] = found
    if not ranks:
        raise ValueError(f"{folder} holds no trace: no .xplane.pb, and no profiler's .json.")
    return sorted((one for found in ranks.values() for one in found), key=lambda one: one.rank)


def _read_file(path: PathLike) -> list[Recording]:
    try:
        recordings = _recordings(_unpacked(path))
    except (EOFError, DecodeError):
        raise ValueError(f"{path} is truncated or damaged. Copy or record it again.") from None
    except (gzip.BadGzipFile, zlib.error, RecursionError, msgspec.MsgspecError):
        raise ValueError(f"{path} is damaged. Copy or record it again.") from None
    except ValueError as error:
        kind = NotATrace if isinstance(error, NotATrace) else ValueError
        raise kind(f"{path} {error}") from None
    if not recordings:
        raise ValueError(f"{path} has no kernels. Run a step, and wait for it, under the profiler.")
    return recordings


def _recordings(data: bytearray) -> list[Recording]:
    if not _is_json(data):
        return read_xplane(data)
    trace = parse_json(data)
    if any(event.cat in CATEGORIES for event in trace.events or ()):
        return read_kineto(trace)
    return read_trace_json(trace)


def _is_json(data: bytearray) -> bool:
    """An xplane file begins with a newline, as JSON may, and soon names its first plane."""
    head = bytes(data[:1024])
    text = head.decode(json.detect_encoding(head), errors="replace")
    return text.lstrip().startswith(("{", "[")) and "\x12" not in text


def _unpacked(path: PathLike) -> bytearray:
    too_large = f"is larger than the limit of {LIMIT / 1e9:g} GB, unpacked. Profile fewer steps."
    if os.path.getsize(path) > LIMIT:
        raise ValueError(too_large)
    with open(path, "rb") as file:
        stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        data = bytearray(stream.read(_CHUNK))
        if not data:
            raise ValueError("is empty. Did the profiler finish writing it?")
        if not (_is_json(data) or data.startswith(b"\n")):
            raise NotATrace("is not a profiler's trace: it is neither JSON nor an xplane file.")
        while chunk := stream.read(_CHUNK):
            data += chunk
            if len(data) > LIMIT:
                raise ValueError(too_large)
    return data
