"""Fit the overheads of the serving engines to published latencies, and rewrite their presets.

Run it after tools/fit_profiles.py, or after changing the scheduler. It takes some minutes.
It starts from the overheads in the presets, so run it again if they change much.
"""

from bench.op_cost.engine_overheads import EngineFitter, overheads_of
from bench.op_cost.presets import rewrite_preset
from bench.op_cost.serving_runs import FITTED, sample
from op_cost_tracer._util.units import write_quantity


def main() -> None:
    for engine, overheads in overheads_of(EngineFitter(sample(*FITTED)).without("")).items():
        figures = {name: float(f"{value:.2g}") for name, value in vars(overheads).items()}
        figures |= {
            name: write_quantity(figures[name], "s") for name in figures.keys() - {"fused_share"}
        }
        rewrite_preset(engine, ("engine", "overheads"), figures)
        print(engine, figures)


if __name__ == "__main__":
    main()
