"""Fit the constants of the built-in hardware profiles, and rewrite them and the base of the presets.

    uv run tools/fit_profiles.py
    uv run --with pyarrow tools/fit_profiles.py --kernels DATA --simumax b200_bf16_ceperm.json

The first fits a few factors to whole steps. Run it after changing the time model; it takes some
minutes. The second fits the curves of single kernels before that. DATA is the folder
`aiconfigurator_core/systems/data` of aiconfigurator 0.12, and the JSON file is in SimuMax's
`configs/system`.
"""

import argparse
import dataclasses
from pathlib import Path

import numpy as np
import op_cost_tracer
import tomli_w
from bench.op_cost import kernel_curves, step_constants
from bench.op_cost.presets import rewrite_preset
from bench.op_cost.runs import RUNS
from op_cost_tracer import Hardware

PROFILES = Path(op_cost_tracer.__file__).with_name("_hardware") / "profiles"
# The fields that each entry of a profile's [sources] speaks of.
_SOURCED = {
    "memory": ("memory", "memory_bandwidth"),
    "matmul": ("matmul",),
    "vector": ("vector",),
    "host_bandwidth": ("host_bandwidth",),
    "links": ("links.bandwidth", "links.network_bandwidth"),
}
_FIELDS = {"launch": "launch", "startup": "links.startup", "latency": "links.latency"}


def rounded(constants: dict[str, float]) -> dict[str, float]:
    tiny = {"half_size": 0.0} if constants.get("half_size", 1) < 0.5 else {}
    return {key: float(f"{value:.3g}") for key, value in constants.items()} | tiny


def fit_kernels(folder: Path, simumax: Path) -> None:
    found = {name: kernel_curves.fit_kernels(folder, name) for name in kernel_curves.SYSTEMS}
    found["b200-sxm in training"] = kernel_curves.fit_training_matmuls(
        simumax, found["b200-sxm"][0]
    )
    for name, (_, errors) in found.items():
        print(name, ", ".join(f"{table} {error:.0%}" for table, error in errors.items()))
    constants = {name: rounded(constants) for name, (constants, _) in found.items()}
    header = "# Written by tools/fit_profiles.py --kernels.\n\n"
    step_constants.KERNEL_CONSTANTS.write_text(header + tomli_w.dumps(constants))


def provenance(
    hardware: Hardware, constants: dict[str, float], *, has_runs: bool
) -> dict[str, str]:
    name, found = hardware.name, {"links.network_latency": "guessed"}
    for entry, fields in _SOURCED.items():
        guess = hardware.sources[entry].startswith(("An assumption", "An estimate"))
        found |= dict.fromkeys(fields, "guessed" if guess else "sheet")
    if "assumption" in hardware.sources["links"]:
        found["links.network_bandwidth"] = "guessed"
    found |= {"prefetch": "guessed"} if hardware.prefetch else {}
    tables = step_constants.kernel_constants()
    factored = {
        f for factor in step_constants.FACTORS if name in factor.profiles for f in factor.fields
    }
    for key in constants:
        origin = "measured" if key in tables.get(name, ()) else "guessed"
        if (
            key in factored
            and (has_runs or origin == "measured")
            and key not in tables.get(f"{name} in training", ())
        ):
            origin = "fitted"
        found[_FIELDS.get(key, f"efficiency.{key}")] = origin
    return dict(sorted(found.items()))


def note(name: str, runs: int) -> str:
    lender = step_constants.BORROWS.get(name)
    if name in step_constants.TPUS:
        kernels = "There are no kernel tables."
    elif lender:
        kernels = f"Kernel curves are borrowed from {lender}."
    else:
        kernels = "Kernel curves are fitted to the tables of ai-dynamo/aiconfigurator 0.12.0."
    if f"{name} in training" in step_constants.kernel_constants():
        kernels += " The rate of 16-bit matmuls is from those of MooreThreads/SimuMax at 4dcaae5."
    if name == "mi300x":
        kernels += (
            " They are scaled by the best matmul measured on each in stas00/ml-engineering at "
            "744d01e: 51.4% of the peak against 80.3%."
        )
    checked = (
        f"{runs} published training or decode steps check it"
        if runs
        else "No published step checks it"
    )
    return f"{kernels} {checked}: see docs/accuracy.md."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kernels", type=Path, metavar="DATA")
    parser.add_argument("--simumax", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    if bool(arguments.kernels) != bool(arguments.simumax):
        parser.error("--kernels and --simumax go together")
    if arguments.kernels:
        fit_kernels(arguments.kernels, arguments.simumax)
    fitter = step_constants.Fitter(RUNS)
    logs, errors = fitter.fit(np.ones(len(RUNS), bool)), np.abs(fitter.left_out())
    for factor, log in zip(step_constants.FACTORS, logs, strict=True):
        print(f"{np.exp(log):.2f} × {', '.join(factor.fields)} of {len(factor.profiles)} profiles")
    experts = np.array([run.has_experts for run in RUNS])
    bounds = [
        round(float(np.expm1(np.percentile(errors[which], 90))), 2) for which in (~experts, experts)
    ]
    for name in Hardware.names():
        constants = rounded(step_constants.constants_of(name, logs))
        of_software = {key: constants.pop(key) for key in ("overlap", "fusion")}
        hardware = kernel_curves.with_constants(Hardware.named(name), constants)
        rewrite_preset("torch-eager", (hardware.platform,), of_software)
        runs = sum(run.profile == name for run in RUNS)
        error, with_experts = bounds if runs else (Hardware.error, Hardware.error_with_experts)
        dataclasses.replace(
            hardware,
            error=error,
            error_with_experts=with_experts,
            sources={**hardware.sources, "fitted": note(name, runs)},
            provenance=provenance(hardware, constants, has_runs=runs > 0),
        ).save(PROFILES / f"{name}.toml")


if __name__ == "__main__":
    main()
