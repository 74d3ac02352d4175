"""`read_trace`, on traces written by hand, recorded here, and published by others."""

import gzip
import json
import random
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from op_cost_tracer import compare, read_trace
from op_cost_tracer._measured import read

SHARED = Path(__file__).parents[3] / "shared" / "traces"
FACTS = json.loads((SHARED / "facts.json").read_text()) if SHARED.is_dir() else {}
SECRET = "hf_sEcReT0123456789"


def event(cat, name, ts, dur, tid=1, **args):
    return {"ph": "X", "cat": cat, "name": name, "pid": 1, "tid": tid, "ts": ts, "dur": dur, "args": args}  # fmt: skip


def launched(op, kernel, at, start, dur, stream=7):
    return [
        event("cpu_op", op, at, 10),
        event("cuda_runtime", "cudaLaunchKernel", at + 1, 2, correlation=at + 1),
        event("kernel", kernel, start, dur, stream, correlation=at + 1, device=3),
    ]


def by_hand(markers=True, rank=0, sending=300):
    """Four steps of 1000 µs: a matmul of 400, then a relu of 100 beside an all-reduce."""
    events = []
    for step in range(4):
        at = 1000 * step
        events += [event("user_annotation", f"ProfilerStep#{step}", at, 1000)] if markers else []
        events += launched("aten::mm", "gemm", at + 10, at + 100, 400)
        events += launched("aten::relu", "relu", at + 30, at + 500, 100)
        events += launched("c10d::allreduce_", "ncclKernel", at + 50, at + 500, sending, 9)
    return {
        "deviceProperties": [{"id": 3, "name": f"NVIDIA H100 80GB HBM3 {SECRET}"}],
        "distributedInfo": {"rank": rank, "backend": SECRET},
        "environment": {"HF_TOKEN": SECRET},
        "traceName": SECRET,
        "traceEvents": [{"ph": "M", "name": "process_name", "args": {"name": SECRET}}, *events],
    }


def written(path, trace):
    path.write_text(json.dumps(trace))
    return path


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """A JAX trace with no markers: a call that compiles, and four more."""
    folder, x = tmp_path_factory.mktemp("jax"), jnp.ones((256, 256))

    @jax.jit
    def step(x):
        with jax.named_scope("block"):
            return jax.lax.scan(lambda y, _: (jnp.tanh(y @ x), None), x, length=3)[0]

    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with jax.profiler.trace(folder, profiler_options=options):
        for _ in range(5):
            step(x).block_until_ready()
    return folder


@pytest.mark.parametrize("markers", [True, False])
def test_totals_and_steps(tmp_path, markers):
    timeline = read_trace(written(tmp_path / "t.json", by_hand(markers)))
    assert timeline.hardware == "h100-sxm"
    assert timeline.seconds == pytest.approx(3700e-6)
    assert timeline.busy_seconds == pytest.approx(4 * 700e-6)
    assert timeline.exposed_communication_seconds == pytest.approx(4 * 200e-6)
    assert [step.busy_seconds for step in timeline.steps] == pytest.approx([700e-6] * 4)
    expected = {"aten::mm": 1600e-6, "c10d::allreduce_": 1200e-6, "aten::relu": 400e-6}
    assert timeline.by("op") == pytest.approx(expected)


def test_a_step_divides_into_three_parts(tmp_path):
    result = compare(written(tmp_path / "t.json", by_hand()))
    parts = result.kernel_seconds, result.exposed_communication_seconds, result.idle_seconds
    assert parts == pytest.approx((500e-6, 200e-6, 300e-6))
    assert [f.cause for f in result.findings] == ["waiting for the host", "exposed communication"]


def test_the_names_of_before_torch_1_13(tmp_path):
    trace, old = by_hand(), {"cpu_op": "Operator", "cuda_runtime": "Runtime", "kernel": "Kernel"}
    for item in trace["traceEvents"][1:]:
        item.update(cat=old.get(item["cat"], "Operator"), tid=f"stream {item['tid']}")
    timeline = read_trace(written(tmp_path / "t.json", trace["traceEvents"]))
    assert len(timeline.steps) == 4
    assert timeline.by("op")["aten::mm"] == pytest.approx(1600e-6)


def test_the_layers_of_one_step_are_not_steps(tmp_path):
    ops = ["embed", *["attend", "norm", "mlp"] * 12, "last_norm", "head", "argmax"]
    events = [
        e for n, op in enumerate(ops) for e in launched(f"my::{op}", op, n * 20, n * 20 + 5, 9)
    ]
    assert len(read_trace(written(tmp_path / "t.json", events)).steps) == 1


def test_a_folder_of_ranks_shows_the_slow_one(tmp_path):
    for name, rank, sending in [("c", 0, 480), ("b", 1, 480), ("a", 2, 110)]:
        written(tmp_path / f"{name}.json", by_hand(rank=rank, sending=sending))
    written(tmp_path / "config.json", {"lr": 0.1})
    assert read_trace(tmp_path, device=2).by("kernel")["ncclKernel"] == pytest.approx(440e-6)
    first = compare(tmp_path).findings[0]
    assert (first.cause, first.where) == ("slow rank", "rank 2")
    assert first.seconds == pytest.approx(370e-6)
    with pytest.raises(ValueError, match="device cannot be 3"):
        read_trace(tmp_path, device=3)


def test_every_form_of_a_jax_trace(recorded):
    (xplane,), (as_json,) = recorded.rglob("*.xplane.pb"), recorded.rglob("*.trace.json.gz")
    timelines = [read_trace(path) for path in (recorded, xplane, as_json)]
    assert [len(timeline.steps) for timeline in timelines] == [4, 4, 4]
    assert timelines[2].busy_seconds == pytest.approx(timelines[0].busy_seconds, rel=0.01)
    assert next(iter(timelines[0].by("layer"))) == "block"
    assert compare(recorded, hardware="h100").by("op")["dot_general"].flops == 3 * 2 * 256**3


@pytest.mark.one_version
def test_reading_needs_neither_jax_nor_torch(recorded):
    script = (
        "import sys, op_cost_tracer\n"
        f"op_cost_tracer.compare({str(recorded)!r}, hardware='h100')\n"
        "assert not {'jax', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_no_metadata_is_shown(tmp_path, op_cost):
    path = written(tmp_path / "t.json", by_hand())
    outputs = [op_cost("compare", path, "--format", form) for form in ("table", "json", "html")]
    assert [status for status, *_ in outputs] == [0, 0, 0]
    outputs.append(op_cost("calibrate", "--trace", path, "-o", "-"))
    for damaged in ({"distributedInfo": {"rank": SECRET}}, {"traceEvents": [SECRET]}):
        outputs.append(op_cost("compare", written(path, by_hand() | damaged)))
    assert SECRET not in str(outputs)


def test_the_rest_of_an_earlier_step_is_no_step(tmp_path):
    ops = [(run, op) for run in range(4) for op in range(3)][2:]
    events = [
        event("", f"op.{op}", 100 * run + 30 * op, 30, hlo_op="op", hlo_module="step", run_id=run)
        for run, op in ops
    ]
    host = {"ph": "M", "pid": 1, "name": "process_name", "args": {"name": "/host:CPU"}}
    steps = read_trace(written(tmp_path / "t.json", [host, *events])).steps
    assert [step.busy_seconds for step in steps] == pytest.approx([90e-6] * 3)


def test_the_page_of_a_trace_with_only_kernels(tmp_path):
    name = "</script><img src=x>"
    result = compare(written(tmp_path / "t.json", [event("kernel", name, 0, 5)]))
    ((_, bars),) = result.timelines["measured"]
    assert [bar[2:4] for bar in bars] == [("other", name)]
    page = result.to_html()
    assert "<img" not in page
    assert "By op" in page
    assert "By layer" not in page


@pytest.mark.parametrize("file", ["/home/{}/train", "/home/{}/train.py", "C:\\{}\\train.py"])
def test_a_functions_folder_stays_private(tmp_path, file):
    trace = by_hand()
    trace["traceEvents"].append(event("python_function", f"{file.format(SECRET)}(5): run", 0, 4000))
    found = compare(written(tmp_path / "trace.json", trace)).findings
    (where,) = (finding.where for finding in found if finding.cause == "waiting for the host")
    assert where in ("train(5): run", "train.py(5): run")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (json.dumps(by_hand()).encode()[:2000], "is truncated"),
        (gzip.compress(json.dumps(by_hand()).encode())[:-30], "is truncated"),
        (b"\x89PNG\r\n", "not a profiler's trace"),
        (b'{"lr": 0.1}', "no traceEvents"),
        (b'{"traceEvents": []}', "no events"),
        (b"[" * 10_000, "not a trace"),
        (gzip.compress(b"[" + b" " * 10**7), "larger than the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gets_one_line(tmp_path, op_cost, monkeypatch, data, cause):
    monkeypatch.setattr(read, "LIMIT", 5 * 10**6)
    (path := tmp_path / "t.json.gz").write_bytes(data)
    status, out, err = op_cost("compare", path)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err


@pytest.mark.one_version
@pytest.mark.parametrize("form", ["kineto", "xplane"])
def test_fuzzed_files_are_read_or_refused(tmp_path, recorded, form):
    draw, path, refusals = random.Random(0), tmp_path / "fuzzed", []
    for turn in range(60):
        if form == "kineto":
            trace = by_hand(draw.random() < 0.5)
            for item in draw.choices(trace["traceEvents"], k=2):
                place = draw.choice([item, item["args"]]) or item
                place[draw.choice([*place])] = draw.choice([-1, 0, 1e300, "", "7", None, [], {}])
                item["args"] = item["args"] if isinstance(item["args"], dict) else {}
            written(path, trace)
        else:
            data = bytearray(next(recorded.rglob("*.xplane.pb")).read_bytes())
            data[draw.randrange(len(data))] = draw.randrange(256)
            # Each recording differs, and most of its bytes can change unnoticed. A cut cannot.
            path.write_bytes(data if turn % 6 else data[: draw.randrange(2, 100)])
        try:
            assert "A step takes" in str(compare(path, hardware="h100"))
        except ValueError as error:
            refusals.append(str(error))
    assert 0 < len(refusals) < 60
    assert all(text.startswith(str(path)) and "\n" not in text for text in refusals)


@pytest.mark.slow
@pytest.mark.one_version
@pytest.mark.parametrize("name", [n for n, f in FACTS.items() if "devices" in f or f.get("events")])
def test_published_traces(name):
    facts = next(iter(FACTS[name].get("devices", {"": FACTS[name]}).values()))
    timeline = read_trace(SHARED / name)
    assert timeline.seconds * 1e6 == pytest.approx(facts["span_us"], rel=0.01)
    assert timeline.busy_seconds * 1e6 == pytest.approx(facts["busy_us"], rel=0.01)
    if "exposed_comm_us" in facts:
        exposed = timeline.exposed_communication_seconds * 1e6
        assert exposed == pytest.approx(facts["exposed_comm_us"], rel=0.01)
    for op in facts["top_ops"] if facts.get("format") == "kineto" else ():
        assert timeline.by("op")[op["name"]] * 1e6 == pytest.approx(op["us"], rel=0.01)
    if facts.get("steps"):
        busy = [step["busy_us"] / 1e6 for step in facts["steps"]]
        assert [step.busy_seconds for step in timeline.steps] == pytest.approx(busy, rel=0.01)
    if "resnet18" in name:
        assert len(timeline.steps) == 5


@pytest.mark.slow
@pytest.mark.one_version
@pytest.mark.skipif(not FACTS, reason="needs the published traces")
def test_the_readme_shows_real_output(op_cost):
    pytest.importorskip("torch")
    readme = (Path(__file__).parents[2] / "packages/op-cost-tracer/README.md").read_text("utf-8")
    shown = readme.partition("op-cost compare ")[2].split("```")[2].removeprefix("text\n")
    _, printed, _ = op_cost("compare", SHARED / "mi300x-sd3.5-compiled.json.gz")
    assert shown.startswith("A step takes")
    assert shown.removesuffix("...\n") in printed
