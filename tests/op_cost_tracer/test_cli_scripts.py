"""What a script relies on: the exit status, what -o does to a file, and short errors."""

import json
import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from op_cost_tracer import trace_model
from op_cost_tracer._options.presets import PRESETS

pytestmark = pytest.mark.one_version
COMMAND = Path(sys.executable).with_name("op-cost")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Two reports, of which the second has twice the FLOPs."""
    folder = tmp_path_factory.mktemp("reports")
    for batch in (1, 2):
        trace_model("gpt2", batch=batch).on("h100").save(folder / f"{batch}.json")
    return folder / "1.json", folder / "2.json"


def assert_one_short_line(result, message):
    status, out, err = result
    assert (status, out, err.count("\n")) == (2, "", 1), err
    assert message in err
    assert len(err) < 500


@pytest.mark.parametrize(("budget", "status"), [("5", 1), ("500", 0)])
def test_a_closed_pipe_changes_no_status(saved, budget, status):
    reader, writer = os.pipe()
    os.close(reader)
    command = [COMMAND, "diff", *saved, "--fail-over", budget]
    with open(writer, "wb") as pipe:
        assert subprocess.run(command, stdout=pipe, stderr=pipe).returncode == status


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_output_that_cannot_be_written_is_an_error():
    with open("/dev/full", "wb") as full:
        done = subprocess.run([COMMAND, "hardware"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert_one_short_line((done.returncode, "", done.stderr), "No space left")


@pytest.mark.parametrize(
    "reaction",
    ["raise", "raise ImportError('half loaded')", "time.sleep(60)"],
    ids=["passed on", "turned into another error", "swallowed"],
)
def test_ctrl_c_during_an_import_is_130(tmp_path, reaction):
    # This stands in for JAX, so that the signal is sure to come in the middle of its import.
    (tmp_path / "jax.py").write_text(
        "import time\ntry:\n    print('importing', flush=True)\n    time.sleep(60)\n"
        f"except KeyboardInterrupt:\n    {reaction}\n"
    )
    # A test run in the background inherits an ignored SIGINT, which a terminal's command does not.
    script = (
        "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "from op_cost_tracer._cli import main; sys.exit(main(['report', 'gpt2']))"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        assert process.stdout.readline() == "importing\n"
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=30) == ("", "")
    assert process.returncode == 130


@pytest.mark.parametrize("target", ["/dev/stdout", "/dev/fd/1", "-"])
def test_standard_output_is_appended_to(saved, tmp_path, target):
    log = tmp_path / "log.txt"
    with log.open("ab", buffering=0) as stream:
        stream.write(b"before\n")
        subprocess.run([COMMAND, "diff", *saved, "-o", target], stdout=stream, check=True)
        stream.write(b"after\n")
    lines = log.read_text().splitlines()
    assert (lines[0], lines[1].split()[0], lines[-1]) == ("before", "What", "after")


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_file_keeps_its_mode_and_its_links(op_cost, saved, tmp_path, mode):
    file, soft, hard = (tmp_path / name for name in ("file", "soft", "hard"))
    file.touch()
    file.chmod(mode)
    soft.symlink_to(file)
    assert op_cost("diff", *saved, "-o", soft) == (0, "", "")
    assert soft.is_symlink() and "+100.0%" in file.read_text()
    assert stat.S_IMODE(file.stat().st_mode) == mode
    hard.hardlink_to(file)
    assert op_cost("diff", *saved[::-1], "-o", hard)[0] == 0
    assert "-50.0%" in file.read_text()
    assert len(list(tmp_path.iterdir())) == 3


def test_redirected_output_keeps_its_letters_in_any_locale(op_cost, tmp_path):
    profile = op_cost("hardware", "h100")[1].replace("NVIDIA", "Düsseldorf")
    (tmp_path / "h.toml").write_text(profile, encoding="utf-8")
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = subprocess.run([COMMAND, "hardware", tmp_path / "h.toml"], env=env, capture_output=True)
    assert "Düsseldorf" in done.stdout.decode()


def test_a_failed_command_leaves_the_file(op_cost, tmp_path):
    (tmp_path / "a.json").write_text("kept")
    assert op_cost("report", "gpt2", "--seq", "4k", "-o", tmp_path / "a.json")[0] == 2
    assert (tmp_path / "a.json").read_text() == "kept"


def test_diff_does_not_write_over_a_report_that_it_reads(op_cost, saved):
    assert_one_short_line(op_cost("diff", *saved, "--format", "table", "-o", saved[0]), "replace")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("report gpt2 --by op --format json", "--by has no effect"),
        ("report gpt2 --by layer -o page.html", "--by has no effect"),
        ("report gpt2 --by op --format trace --hardware h100", "--by has no effect"),
        ("report gpt2 --by op --format csv --hardware h100", "--hardware has no effect"),
        ("report gpt2 --mode train --tokens 1T", "Add --hardware"),
        ("report gpt2 --mode train --tokens 1T --hardware h100 --format csv", "--tokens has no"),
        ("fit gpt2 --hardware h100 -o plans.csv", "writes no csv"),
        ("diff a.json b.json -o c.json", "writes no json"),
        ("report gpt2 -o .", "Is a directory"),
        ("report gpt2 --hardware=", "cannot be ''"),
        ("hardware .", "cannot be '.'"),
        ("report gpt2 --batch 1e999", "not a whole number"),
        ("report gpt2 --mode train --hardware h100 --tokens 1e99", "from 1 to 1e18"),
        ("report gpt2 --price nan", "not a number above 0"),
        ("report gpt2 --dtype " + "x" * 10**5, "dtype cannot be"),
        ("report gpt2 --mode " + "x" * 10**5, "Choose from: forward"),
        ("report " + "x" * 10**5, "xxx"),
        ("", "Missing command"),
    ],
    ids=lambda text: text[:50],
)
def test_idle_flags_and_absurd_values_are_refused(
    op_cost, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    assert_one_short_line(op_cost(*arguments.split()), message)
    assert not list(tmp_path.iterdir())


def test_absurd_values_in_files_are_refused(op_cost, saved, tmp_path):
    profile, report, config = (tmp_path / name for name in ("h.toml", "r.json", "c.json"))
    lines = op_cost("hardware", "h100")[1].splitlines()
    first = next(n for n, line in enumerate(lines) if line.startswith("launch ="))
    profile.write_text("\n".join([*lines[:first], 'launch = "1e308 s"', *lines[first + 1 :]]))
    assert_one_short_line(op_cost("report", "gpt2", "--hardware", profile), "launch")
    report.write_text(json.dumps(json.loads(saved[0].read_text()) | {"peak_memory": 10**400}))
    assert_one_short_line(op_cost("diff", saved[0], report), "absurdly large")
    config.write_text(json.dumps(PRESETS["gpt2"] | {"n_embd": [1] * 200_000}))
    assert_one_short_line(op_cost("report", config), "n_embd")


def test_help_hardware_and_diff_import_no_jax(saved):
    script = """
import contextlib, sys
from op_cost_tracer._cli import main
for words in (["--help"], ["report", "--help"]):
    with contextlib.suppress(SystemExit):
        main(words)
for words in (["hardware"], ["hardware", "h100"], ["diff", *sys.argv[1:]]):
    assert main(words) == 0
assert main(["diff", *sys.argv[1:], "--format", "html"]) == 0
assert "jax" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, *saved], check=True, stdout=subprocess.DEVNULL)


def test_models_lists_presets_and_families(op_cost):
    status, out, _ = op_cost("models")
    rows = {line.split()[0]: line.split()[1:] for line in out.splitlines() if line.strip()}
    assert status == 0 and set(PRESETS) <= set(rows)
    # As Mistral AI gives them: 46.7 B parameters, of which a token uses 12.9 B.
    assert rows["mixtral-8x7b"] == ["mixtral", "32", "46.7B", "12.9B"]
    assert "qwen3_moe" in out.partition("built in")[2]


def test_a_tiny_change_is_not_shown_as_zero(op_cost, saved, tmp_path):
    data = json.loads(saved[0].read_text())
    (tmp_path / "r.json").write_text(json.dumps(data | {"peak_memory": data["peak_memory"] - 1}))
    out = op_cost("diff", saved[0], tmp_path / "r.json")[1]
    assert "-<0.1%" in out and "0.0%" not in out


def test_the_json_states_the_settings(op_cost):
    flags = "--mode train --batch 2 --accumulate 2 --remat dots --weight-dtype bf16 --format json"
    settings = json.loads(op_cost("report", "gpt2", *flags.split())[1])["settings"]
    assert (settings["accumulate"], settings["remat"]) == (2, "dots")
    assert settings["weight_dtype"] in ("bf16", "bfloat16")
