"""The kept samples of the current formats open whole. Those of version 1 are tested beside their users."""

import json
import tomllib
from pathlib import Path

import pytest
from op_cost_tracer import Hardware, Report, Software

SAMPLES = Path(__file__).with_name("samples")


def holds(whole, part):
    """Whether `whole` has all that `part` has. A later version may add fields."""
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], item) for key, item in part.items())
    if isinstance(part, list):
        is_task = part[:1] in (["kernel"], ["collective"], ["loop"])  # whose fields are a list
        return (is_task or len(whole) == len(part)) and all(map(holds, whole, part))
    return whole == part


def test_a_report_of_version_2_opens_whole(tmp_path):
    stored = json.loads((SAMPLES / "report-v2.json").read_text())
    assert stored.pop("version") == 2
    report = Report.load(SAMPLES / "report-v2.json")
    assert (report.mesh, report.mode, len(report.doubts)) == ({"tp": 2}, "decode", 1)
    # Two layers hold keys and values for 2 sequences of 16 tokens, 32 wide, split two ways.
    assert report.memory_by_role["cache"] == 2 * 2 * 2 * 16 * 32 * 2 // 2
    report.save(tmp_path / "again.json")
    del stored["hardware"]["version"]
    assert holds(json.loads((tmp_path / "again.json").read_text()), stored)


def test_a_pipeline_of_version_2_opens_whole(tmp_path):
    stored = json.loads((SAMPLES / "report-v2-pipeline.json").read_text())
    report = Report.load(SAMPLES / "report-v2-pipeline.json")
    assert [[b.role, b.saved, b.reader] for b in report.at_peak] == stored.pop("uses")
    assert report.predict(report.hardware).seconds == pytest.approx(
        report.estimate.seconds, rel=0.02
    )
    report.save(tmp_path / "again.json")
    del stored["version"], stored["hardware"]["version"]
    assert holds(json.loads((tmp_path / "again.json").read_text()), stored)


def test_a_report_of_version_3_opens_whole(tmp_path):
    report = Report.load(SAMPLES / "report-v3.json")
    assert (report.mesh, report.software.name) == ({"pp": 2}, "megatron")
    report.save(tmp_path / "again.json")
    stored = json.loads((SAMPLES / "report-v3.json").read_text())
    assert holds(json.loads((tmp_path / "again.json").read_text()), stored)


@pytest.mark.parametrize(("kind", "name"), [(Hardware, "hardware-v3"), (Software, "software-v1")])
def test_a_file_of_the_newest_version_opens_whole(kind, name, tmp_path):
    kind.load(SAMPLES / f"{name}.toml").save(tmp_path / "again.toml")
    stored = tomllib.loads((SAMPLES / f"{name}.toml").read_text())
    assert holds(tomllib.loads((tmp_path / "again.toml").read_text()), stored)


def test_a_profile_of_version_2_opens_whole(tmp_path):
    stored = tomllib.loads((SAMPLES / "hardware-v2.toml").read_text())
    assert stored.pop("version") == 2
    card = Hardware.load(SAMPLES / "hardware-v2.toml")
    assert (card.platform, card.host_bandwidth, card.links.direct) == ("gpu", 25e9, True)
    card.save(tmp_path / "again.toml")
    assert holds(tomllib.loads((tmp_path / "again.toml").read_text()), stored)
