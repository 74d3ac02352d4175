"""`Software`: its presets, users' own files, and what it changes in an estimate."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import pytest
from op_cost_tracer import Hardware, Report, Software, trace, trace_model

pytestmark = pytest.mark.one_version

SHARDED = {"mode": "train", "batch": 8, "seq": 256, "mesh": {"fsdp": 8}}


def written(tmp_path, text):
    (path := tmp_path / "mine.toml").write_text(text)
    return path


@pytest.mark.parametrize("name", Software.names())
def test_a_preset_survives_a_round_trip(name, tmp_path):
    Software.named(name).save(tmp_path / "copy.toml")
    assert Software.load(tmp_path / "copy.toml") == Software.named(name)


def test_a_file_holds_only_what_differs_from_its_base(tmp_path):
    mine = Software.load(written(tmp_path, 'base = "xla"\n[gpu]\ncontext = "1 GiB"\n'))
    expected = dataclasses.replace(Software.named("xla").gpu, context=2**30)
    assert (mine.name, mine.gpu) == ("mine", expected)


def test_your_own_rate_is_not_doubted_as_the_guess_of_its_base_is(tmp_path):
    own = written(tmp_path, 'base = "xla"\n[gpu.methods.svd]\nlaunches = 30')
    report = trace(jnp.linalg.svd, software=own)(jnp.ones((400, 400)))
    assert not report.predict("h100-sxm").doubts
    assert "is a guess" in report.predict("tpu-v5e").doubts[0]


def test_a_file_with_no_base_still_reserves_memory(tmp_path):
    own = written(tmp_path, "[gpu]\noverlap = 0.5")
    reports = (trace_model("gpt2", software=software, **SHARDED) for software in (own, "xla"))
    ours, usual = (report.predict("h100-sxm").reserved_bytes for report in reports)
    assert ours == usual > 5e9


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('base = "xl"', "xla"),
        ("[gpu]\noverlaps = 1", "no field 'gpu.overlaps'.*overlap"),
        ("[gpu]\noverlap = 2", "gpu.overlap is 2, but must be at most 1"),
        ("[gpu]\npool = 0", "gpu.pool is 0, but must be above 0"),
        ('[gpu]\noverlap = "70%"', "gpu.overlap is '70%', but must be a number"),
        ("[gpu.methods.row]\nbandwidth = 0.5", "no field 'gpu.methods.row'.*'rows'"),
        ("[gpu.methods]\nrows = 3", r"gpu.methods\['rows'\] is 3, but must be a table"),
        (
            'base = "torch-eager"\n[gpu.methods.rows]\narithmetic = 0',
            r"gpu.methods\['rows'\].arithmetic is 0, but must be above 0",
        ),
        ('[tpu.methods.sort]\nportable = "no"', "portable is 'no', but must be true or false"),
        ("gpu = 5", "gpu is 5, but must be a table"),
        ('[sources]\na = "x"\n"gpu.pool" = 7', r"sources\['gpu.pool'\] is 7, but must be text"),
        ("[[engine.limits]]\ntoken_budget = 0\nmax_running = 4", r"\[0\].token_budget is 0, but"),
        ("[gpu]\ncontext = 5", "gpu.context"),
        ("[engine]\nblock = 8", "'engine.limits' is missing"),
        ("version = 99", "Upgrade"),
    ],
)
def test_a_bad_file_names_its_fault(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        Software.load(written(tmp_path, text))


def test_it_sets_the_reserve_and_a_saved_report_keeps_it(tmp_path):
    path = written(tmp_path, 'allocator_gaps = 0.5\n[gpu]\ncontext = "1 GB"\nlibraries = "2 GB"')
    trace(jnp.sin, software=path)(jnp.ones(4)).save(tmp_path / "report.json")
    path.unlink()
    device = dataclasses.replace(Hardware.named("h100-sxm"), memory=80 * 10**9)
    assert Report.load(tmp_path / "report.json").predict(device).reserved_bytes == 43 * 10**9


def test_a_profile_that_sets_the_overlap_decides_it(tmp_path):
    never, always = (
        trace_model("gpt2", software=written(tmp_path, f"[gpu]\noverlap = {share}"), **SHARDED)
        for share in (0, 1)
    )
    device = Hardware.named("h100-sxm")
    assert never.predict(device).seconds > always.predict(device).seconds
    own = dataclasses.replace(device, efficiency=dataclasses.replace(device.efficiency, overlap=0))
    assert always.predict(own).seconds == never.predict(device).seconds


def test_profiles_and_reports_load_without_jax():
    sample = Path(__file__).parent / "samples" / "report-v3.json"
    script = (
        "import sys; from op_cost_tracer import Hardware, Report, Software\n"
        "Software.named('vllm'); print(Report.load(sys.argv[1]).on(Hardware.named('h100-sxm')))\n"
        "assert 'jax' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, sample], check=True, capture_output=True)


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("rep", "report"), ("report gpt2-x", "gpt2-xl"), ("fit gpt2 --software meg", "megatron")],
)
def test_the_shell_completes(typed, offered):
    words = {"COMP_WORDS": f"op-cost {typed}", "COMP_CWORD": str(len(typed.split()))}
    done = subprocess.run(
        [Path(sys.executable).with_name("op-cost")],
        env=os.environ | words | {"_OP_COST_COMPLETE": "bash_complete"},
        capture_output=True,
        text=True,
    )
    assert done.stdout == f"plain,{offered}\n"
