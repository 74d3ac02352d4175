"""The command, the files that it reads and those that it writes."""

import csv
import dataclasses
import io
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pages
import pytest
from op_cost_tracer import Report, trace_model
from op_cost_tracer._models.families.registry import read_architecture
from op_cost_tracer._options.presets import PRESETS

ROOT = Path(__file__).parents[2]
SAMPLE = Path(__file__).with_name("samples") / "report-v1.json"
LLAMA = PRESETS["llama-3-8b"]
TRAIN = "report llama-3-8b --mode train --batch 8 --seq 8192 --hardware h100-sxm --mesh fsdp=8"


def test_the_installed_command_prints_a_verdict_in_80_columns():
    command = [Path(sys.executable).with_name("op-cost"), *TRAIN.split()]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert max(map(len, done.stdout.splitlines())) <= 80
    for words in (
        "Fits on 8 × h100-sxm",
        "peak memory",
        "step time",
        "all_gather",
        "8,030,261,248",
    ):
        assert words in done.stdout


@pytest.mark.one_version
@pytest.mark.parametrize(
    "page",
    [ROOT / "README.md", *sorted((ROOT / "packages/op-cost-tracer").rglob("*.md"))],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_commands_in_the_manual_run_and_print_what_it_shows(page, op_cost, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, printed = page.read_text(encoding="utf-8"), ""
    commands = pages.commands(text)
    if not commands:
        pytest.skip("the page has no command")
    if "<!-- needs: torch -->" in text:
        pytest.importorskip("torch")
    for command in commands:
        status, out, err = op_cost(*shlex.split(command, comments=True))
        assert status == 0, err
        printed += out
    for block in re.findall(r"^```text shown\n(.*?)^```", text, re.M | re.S):
        lines = {" ".join(line.split()) for line in printed.splitlines()} | {"..."}
        assert [line for line in block.splitlines() if " ".join(line.split()) not in lines] == []


def test_json_loads_back_whole(op_cost, tmp_path):
    assert op_cost(*TRAIN.split(), "-o", tmp_path / "a.json") == (0, "", "")
    data = json.loads((tmp_path / "a.json").read_text())
    assert (
        data["total"]["matmul_flops"]
        == 8 * data["per_device"]["matmul_flops"]
        == 8 * 474_422_087_516_160
    )
    assert {"version", "params", "peak_memory", "unknown_ops"} <= set(data)
    assert data["estimate"]["fits"] is True
    fresh = trace_model("llama-3-8b", mode="train", batch=8, seq=8192, mesh={"fsdp": 8})
    assert Report.load(tmp_path / "a.json") == fresh.on("h100-sxm")


def test_a_stored_report_of_version_1_loads_whole(tmp_path):
    report = Report.load(SAMPLE)
    assert (report.total.matmul_flops, report.mesh, report.hardware.name) == (
        2 * 64**3,
        {"i": 2},
        "h100-sxm",
    )
    assert report.collectives[0].bytes == 64 * 64 * 4
    report.save(tmp_path / "again.json")
    assert Report.load(tmp_path / "again.json") == report
    old, new = (json.loads(path.read_text()) for path in (SAMPLE, tmp_path / "again.json"))
    assert new["kernels"][0]["kernel_class"] == "matmul" and not old["kernels"][0].pop("attention")
    assert_holds(new, old)
    # The time model has changed since, but the collective still overlaps with the kernel.
    assert report.predict(report.hardware).seconds == pytest.approx(
        report.estimate.seconds, rel=0.1
    )


def assert_holds(new, old):
    """Everything in `old` is in `new`, but for version numbers."""
    if isinstance(old, dict):
        for key in old.keys() - {"version"}:
            assert_holds(new[key], old[key])
    elif isinstance(old, list):
        for pair in zip(new, old, strict=True):
            assert_holds(*pair)
    else:
        assert new == old


@pytest.mark.parametrize("by", ["layer", "op", "line", "phase"])
def test_csv_sums_to_the_total(op_cost, by):
    rows = list(
        csv.DictReader(io.StringIO(op_cost("report", "gpt2", "--format", "csv", "--by", by)[1]))
    )
    assert len({row[by] for row in rows}) == len(rows)
    assert sum(int(row["matmul_flops"]) for row in rows) == 291_648_307_200


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbf" + json.dumps(LLAMA, indent=2).replace("\n", "\r\n").encode(),
        json.dumps(LLAMA).encode("utf-16"),
        json.dumps(
            LLAMA | {"head_dim": None, "tie_word_embeddings": None, "hidden_size": 4096.0}
        ).encode(),
        json.dumps({"model_type": "llava", "text_config": LLAMA}).encode(),
        json.dumps(
            {
                "model_type": "llava",
                "text_config": {k: v for k, v in LLAMA.items() if "hidden" not in k},
            }
        ).encode(),
    ],
    ids=["bom", "utf-16", "nulls", "nested", "nested defaults"],
)
def test_configs_as_people_save_them(op_cost, tmp_path, saved):
    (tmp_path / "config.json").write_bytes(saved)
    data = json.loads(op_cost("report", tmp_path, "--seq", "8k", "--format", "json")[1])
    assert (data["params"], 3 * data["total"]["matmul_flops"]) == (
        8_030_261_248,
        474_422_087_516_160,
    )


@pytest.mark.parametrize("family", ["mixtral", "qwen2", "qwen3", "gemma2"])
@pytest.mark.slow
def test_a_nested_config_takes_the_sizes_that_transformers_would(family):
    whole = pytest.importorskip("transformers").AutoConfig.for_model(family).to_dict()
    nested = {"model_type": "llava", "text_config": {"model_type": family}}
    inner = read_architecture(nested, "nested")
    assert inner.context == 0  # only one that the file states can refuse a request
    expected = dataclasses.replace(read_architecture(whole, "whole"), context=0)
    assert dataclasses.replace(inner, assumptions=()) == expected
    assert "Only the language model" in inner.assumptions[0]


def test_a_hub_id_is_read_through_the_hubs_cache(op_cost, tmp_path, monkeypatch):
    repo = tmp_path / "models--some--model"
    for name, text in {
        "refs/main": "a" * 40,
        f"snapshots/{'a' * 40}/config.json": json.dumps(LLAMA),
    }.items():
        (repo / name).parent.mkdir(parents=True)
        (repo / name).write_text(text)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert "8,030,261,248" in op_cost("report", "some/model")[1]
    assert_refused(op_cost("report", "some/other"), "hub gave no config.json")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert_refused(op_cost("report", "some/model"), "`hub` extra")


def assert_refused(result, message):
    status, out, err = result
    assert (status, out, err.count("\n")) == (2, "", 1), err
    assert message in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("report lama-3-8b", "Did you mean 'llama-3-8b'?"),
        ("report absent.json", "no file or folder absent.json"),
        ("report gpt2 --seq 4k", "limit of 1,024 positions"),
        ("report gpt2 --seq many", "'many' is not a whole number"),
        ("report gpt2 --batch 0", "above 0"),
        ("report llama-3-8b --seq 99999999999", "limit of 16,777,216"),
        ("report llama-3-8b --seq 1m --batch 1m", "limit of 1,073,741,824"),
        ("report gpt2 --hardware H100-80GB", "Did you mean 'h100-sxm'?"),
        ("report gpt2 --mesh ep=2 --batch 2", "this model has none"),
        ("report gpt2 --dtype bf61", "dtype cannot be 'bf61'"),
        ("report gpt2 --hardware h100-sxn", "Did you mean 'h100-sxm'?"),
        ("report gpt2 --hardware absent.toml", "absent.toml: No such file"),
        ("report gpt2 --mesh sp=2", "cannot be 'sp'"),
        ("report gpt2 --mesh dp=2,dp=2", "each axis once"),
        ("report gpt2 --mesh dp=1m,fsdp=2", "above the limit"),
        ("report gpt2 --mesh tp=8 --batch 4", "12 heads. Meshes of 8 that do: fsdp=4,tp=2; "),
        ("report gpt2 --mesh dp=4 --batch 2", "batch of 2. Meshes of 4 that do: tp=4; "),
        ("report gpt2 --accumulate 2", "for training"),
        ("report gpt2 -o absent/report.json", "absent/report.json: No such file"),
        ("report absent.py:step", "no file absent.py"),
        ("report absent.py:step --batch 2", "--batch is for named models"),
        ("fit gpt2 --hardware h100 --devices 13 --batch 1", "no mesh of 13 devices"),
        ("diff a.json b.json --fail-over=-1", "not a percentage"),
    ],
)
def test_bad_arguments_get_one_line(op_cost, arguments, message):
    assert_refused(op_cost(*arguments.split()), message)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"model_type": "llama",', "truncated"),
        ("{'model_type': 1}", "line 1, column 2"),
        ("[]", "JSON object"),
        ("[" * 10**6, "JSON"),
        ("{}", "no 'model_type'"),
        ('{"model_type": "no_such_family"}', "'no_such_family'"),
        (json.dumps({**LLAMA, "hidden_size": None}), "'hidden_size' is missing"),
        (json.dumps({**LLAMA, "hidden_size": "wide"}), "hidden_size is 'wide'"),
        (json.dumps({**LLAMA, "num_hidden_layers": 10**9}), "limit of 10,000"),
        (json.dumps({**LLAMA, "num_key_value_heads": 5}), "does not divide"),
    ],
    ids=lambda text: text[:24],
)
def test_bad_configs_get_one_line(op_cost, tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    assert_refused(op_cost("report", tmp_path / "config.json"), message)


def test_a_users_file(op_cost, tmp_path):
    (tmp_path / "my_sizes.py").write_text("SIDE = 128\n")
    (tmp_path / "model.py").write_text(
        "import jax\nfrom my_sizes import SIDE\nprint('loading')\n"
        "def good(): return lambda x: x @ x, (jax.ShapeDtypeStruct((SIDE, SIDE), 'float32'),)\n"
        "def broken(): return 1 / 0\n"
        "def odd(): return 5\n"
        "def wide(): return jax.make_mesh((4096,), ('i',))\n"
    )
    status, out, err = op_cost("report", f"{tmp_path}/model.py:good", "--format", "json")
    assert (status, json.loads(out)["total"]["flops"], err) == (0, 2 * 128**3, "loading\n")
    for name, message in {
        "broken": "line 5: ZeroDivisionError",
        "odd": "(fn, args)",
        "wide": "AbstractMesh",
        "god": "'good'",
    }.items():
        status, _, err = op_cost("report", f"{tmp_path}/model.py:{name}")
        assert status == 2
        assert message in err


def test_diff_fails_only_over_its_budget(op_cost, tmp_path):
    old, new = tmp_path / "old.json", tmp_path / "new.json"
    trace_model(LLAMA).on("h100").save(old)
    trace_model(LLAMA | {"intermediate_size": 16384}).on("h100").save(new)
    status, out, err = op_cost("diff", old, new, "--fail-over", "5")
    assert status == 1
    assert "FLOPs went from" in err
    assert re.search(r"layers/mlp/up .* \+14\.3%", out)
    assert "attention" not in out
    assert op_cost("diff", old, new, "--fail-over", "15%")[0] == op_cost("diff", old, new)[0] == 0
    assert op_cost("diff", new, old, "--fail-over", "0")[0] == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[: len(text) // 2], "truncated"),
        (lambda text: "", "truncated"),
        (
            lambda text: re.sub('"version": .', '"version": 9', text, count=1),
            "newer format version 9",
        ),
        (lambda text: json.dumps(LLAMA), "not a cost report"),
        (lambda text: text.replace('"peak_memory"', '"peak"'), "peak_memory is missing"),
        (lambda text: text.replace('"devices": 2', '"devices": 3'), "not the sum"),
    ],
)
def test_diff_refuses_a_bad_file(op_cost, tmp_path, change, message):
    (tmp_path / "bad.json").write_text(change(SAMPLE.read_text()))
    assert_refused(op_cost("diff", SAMPLE, tmp_path / "bad.json"), message)


def test_fit_gives_plans_that_report_confirms(op_cost):
    common = ["llama-2-7b", "--hardware", "a100", "--mode", "decode", "--format", "json"]
    best = json.loads(op_cost("fit", *common, "--devices", 2)[1])["plans"][0]
    mesh = ",".join(f"{axis}={size}" for axis, size in best["mesh"].items())
    estimate = json.loads(op_cost("report", *common, "--mesh", mesh, "--batch", best["batch"])[1])[
        "estimate"
    ]
    assert (estimate["fits"], estimate["seconds"]) == (True, best["seconds"])


def test_the_flags_that_fit_prints_give_its_first_plan(op_cost):
    flags = (
        "--hardware v5e --devices 1 --mode decode --seq 8k --weight-dtype int4 --cache-dtype int8"
    )
    out = op_cost("fit", "llama-3.2-1b", *flags.split())[1]
    assert max(map(len, out.splitlines())) <= 80
    pasted = shlex.split(out.partition("the first plan:")[2].replace("\\\n", ""))
    report = json.loads(op_cost(*pasted[1:], "--format", "json")[1])
    assert f" {report['estimate']['tokens_per_second']:,.0f} " in out


def test_fit_names_the_fewest_devices(op_cost):
    # 141 GB of weights, and 17 GB on each device.
    out = op_cost(
        "fit", "llama-3-70b", "--hardware", "tpu-v5e", "--devices", 4, "--mode", "decode"
    )[1]
    assert re.search(r"too much\. The fewest devices that fit: 16\.", " ".join(out.split()))


def test_a_users_file_may_hold_torch(op_cost, tmp_path):
    pytest.importorskip("torch")
    step = "def step(): return torch.nn.Linear(4, 8), (torch.ones(2, 4),)"
    (tmp_path / "model.py").write_text(f"import torch\n{step}\n")
    out = op_cost("report", f"{tmp_path}/model.py:step", "--format", "json")[1]
    assert json.loads(out)["total"]["matmul_flops"] == 2 * 2 * 4 * 8


def test_what_a_config_says_and_the_model_leaves_out_is_stated():
    more = {"quantization_config": {"bits": 4}, "architectures": ["LlamaForRewardModeling"]}
    notes = " ".join(trace_model(LLAMA | more).assumptions)
    assert "quantization_config" in notes
    assert "LlamaForRewardModeling" in notes
    assert trace_model(LLAMA | {"architectures": ["LlamaForCausalLM"]}).assumptions == []
