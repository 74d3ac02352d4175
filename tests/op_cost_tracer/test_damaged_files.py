"""A seeded fuzz of the readers. A damaged file gives a result, or one short line and status 2."""

import copy
import json
import random
import tomllib
from pathlib import Path

import pytest
import tomli_w
from op_cost_tracer import Hardware, Report, trace_model
from op_cost_tracer._models.families.registry import read_architecture
from op_cost_tracer._options.presets import PRESETS

pytestmark = pytest.mark.one_version
SAMPLES = Path(__file__).with_name("samples")
ODD_VALUES = [None, True, 0, -1, 1, 3, 0.5, 1e-320, 1e308, 2**62, 10**400, float("nan")]
ODD_VALUES += ["", "x", "x" * 5000, "0 s", "1e308 s", "0 B", "1e-300 B/s", "0 FLOP/s", "\x1b[0m\n"]
ODD_VALUES += [[], [0], [[]], ["x"], [None], {}, {"x": 1}, {"x": {}}]
ROUNDS = [1, pytest.param(4, marks=pytest.mark.slow)]


def damaged(data, rng):
    """A copy with one value replaced or left out, and what was done."""
    holder = data = copy.deepcopy(data)
    path = []
    while True:
        key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        path.append(key)
        if not (isinstance(holder[key], dict | list) and holder[key] and rng.random() < 0.85):
            break
        holder = holder[key]
    if rng.random() < 0.1:
        del holder[key]
        return data, f"{path} is left out"
    # A value of the right type gets past the first checks, and so tests more.
    alike = [value for value in ODD_VALUES if type(value) is type(holder[key])]
    holder[key] = rng.choice(alike if alike and rng.random() < 0.5 else ODD_VALUES)
    return data, f"{path} = {holder[key]!r:.30}"


@pytest.fixture
def faults(op_cost):
    """What is wrong with the command's answer, as a list."""

    def run(change, *arguments):
        try:
            status, out, err = op_cost(*arguments)
        except Exception as error:
            return [f"{change}: {error!r:.200}"]
        refused = status == 2 and not out and err.count("\n") == 1 and len(err) < 500
        sound = status == 0 and not {"nan", "inf", "nan%"} & set(out.split())
        return [] if (refused or sound) and "\x1b" not in out + err else [f"{change}: {err:.200}"]

    return run


@pytest.mark.parametrize("rounds", ROUNDS)
def test_configs(faults, tmp_path, rounds):
    rng, file, found = random.Random(rounds), tmp_path / "config.json", []
    for number in range(1000 * rounds):
        name = rng.choice(sorted(PRESETS))
        config, change = damaged(PRESETS[name], rng)
        if "'model_type'" in change:  # another family would go to transformers
            continue
        try:
            read_architecture(config, name)
        except (ValueError, NotImplementedError):
            pass
        except Exception as error:
            found.append(f"{name} {change}: {error!r:.200}")
        if number % 50 == 0:  # tracing takes far longer than reading
            file.write_text(json.dumps(config))
            found += faults(f"{name} {change}", "report", file, "--seq", 16, "--hardware", "h100")
    assert not found, "\n".join(found)


@pytest.mark.parametrize("rounds", ROUNDS)
def test_profiles(op_cost, faults, tmp_path, rounds):
    rng, file, found = random.Random(rounds), tmp_path / "profile.toml", []
    profiles = [tomllib.loads(op_cost("hardware", name)[1]) for name in ("h100", "v5e")]
    profiles = [
        {k: v for k, v in p.items() if k not in ("sources", "provenance")} for p in profiles
    ]
    report = Report.load(SAMPLES / "report-v1.json")
    for _ in range(200 * rounds):
        profile, change = damaged(rng.choice(profiles), rng)
        if "None" in change:  # TOML has no such value
            continue
        file.write_text(tomli_w.dumps(profile))
        found += faults(change, "hardware", file)
        try:
            hardware = Hardware.load(file)
        except ValueError:
            continue
        try:
            assert 0 < report.predict(hardware).seconds < 1e30
        except ValueError:  # such as a mesh on a profile with no links
            pass
        except Exception as error:
            found.append(f"{change}: {error!r:.200}")
    assert not found, "\n".join(found)


@pytest.mark.parametrize("rounds", ROUNDS)
@pytest.mark.parametrize("kind", ["version 1", "pipeline"])
def test_reports(faults, tmp_path, kind, rounds):
    rng, good, file, found = random.Random(rounds), SAMPLES / "report-v1.json", tmp_path / "b", []
    if kind == "pipeline":
        good, config = tmp_path / "a", PRESETS["gpt2"] | {"n_layer": 2}
        options = {"batch": 4, "seq": 16, "accumulate": 2, "mesh": {"pp": 2, "dp": 2}}
        trace_model(config, mode="train", tokens="1B", **options).on("h100").save(good)
    original = json.loads(good.read_text())
    for _ in range((25 if kind == "pipeline" else 100) * rounds):
        data, change = damaged(original, rng)
        file.write_text(json.dumps(data))
        found += faults(change, "diff", good, file)
        try:
            report = Report.load(file)
        except ValueError:
            continue
        try:
            str(report), report.to_html()
        except ValueError:
            pass
        except Exception as error:
            found.append(f"{change}: {error!r:.200}")
    assert not found, "\n".join(found)
