"""The flags of `op-cost`."""

from __future__ import annotations

import argparse
import math
import re
from decimal import Decimal
from typing import Any, NoReturn

from op_cost_tracer._util.choices import (
    ATTENTIONS,
    ENGINES,
    LABELS,
    MODES,
    OPTIMIZERS,
    REMATS,
    SCHEDULES,
)
from op_cost_tracer._util.text import one_line

# Those that go to `trace_model`. Each is None unless given.
MODEL_FLAGS = (
    *("mode", "batch", "seq", "dtype", "weight_dtype", "cache_dtype", "attention"),
    *("mesh", "remat", "accumulate", "unroll", "schedule", "interleave", "tp_overlap"),
    *("experts_over", "dp_attention", "tokens", "price"),
    *("optimizer", "offload_optimizer", "zero", "lora", "lora_targets", "loss_chunks"),
)
FORMATS = ("table", "json", "html")
REPORT_FORMATS = ("table", "json", "csv", "html", "trace")
_MODEL_HELP = "a preset (see op-cost models), a Hugging Face config.json, folder or hub id"


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.register("action", None, _StoreOnce)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"op-cost: error: {one_line(message, 300)} (see {self.prog} --help)\n")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> NoReturn:
        from importlib.metadata import version  # slow to import, and rarely wanted

        print(version("op-cost-tracer"))
        parser.exit()


class _StoreOnce(argparse.Action):
    """Stores a value, and in `<name>_given` that it is not the default."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        value: object,
        option_string: str | None = None,
    ) -> None:
        if getattr(namespace, f"{self.dest}_given", False):
            first = getattr(namespace, self.dest)
            parser.error(f"{option_string} is given twice, as {first} and {value}. Give it once")
        vars(namespace).update({self.dest: value, f"{self.dest}_given": True})


def count(text: str) -> int:
    """`8192`, `8,192` or `8k`. As for a model's context, k is 1024."""
    pattern = r"\s*(\d{1,3}(?:,\d{3}){1,9}|[\d_]{0,29}\d(?:\.\d{1,9})?)\s*([km]?)\s*"
    match = re.fullmatch(pattern, text.lower())
    number = match and Decimal(re.sub("[,_]", "", match[1])) * 1024 ** " km".index(match[2] or " ")
    if not number or number != int(number):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0, like 512 or 8k")
    return int(number)


def mesh(text: str) -> dict[str, int]:
    sizes = {}
    for part in filter(str.strip, text.split(",")):
        axis, equals, size = (word.strip().lower() for word in part.partition("="))
        if not equals or axis in sizes:
            raise argparse.ArgumentTypeError(f"{text!r} must give each axis once, like dp=2,fsdp=4")
        sizes[axis] = count(size)
    return sizes


def positive(text: str) -> float:
    try:
        number = float(text.strip().lstrip("$€£"))
    except ValueError:
        number = math.nan
    if not 1e-12 <= number <= 1e12:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0, like 2.50")
    return number


def percent(text: str) -> float:
    try:
        number = float(text.strip().removesuffix("%"))
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a percentage of 0 or more, like 5")
    return number


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="op-cost", description="What a model costs, without running it.", allow_abbrev=False
    )
    parser.add_argument(
        "--version", action=_Version, nargs=0, default=argparse.SUPPRESS, help="show the version"
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, help: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=help, description=help, allow_abbrev=False)

    report = command("report", "FLOPs, bytes, memory, communication and time of one step")
    _add_model_flags(report, ", or file.py:name, where name() returns (fn, args)", "forward")
    report.add_argument("--hardware", metavar="NAME|FILE", help="estimate time and fit on this")
    report.add_argument(
        "--unroll", action="store_const", const=True, help="trace each layer, not a scan"
    )
    report.add_argument(
        "--by",
        choices=LABELS,
        default="layer",
        help="the rows of the table or CSV",
    )
    report.set_defaults(by_given=False)
    _switch(report, "--require-fit", "exit with 1 if the step does not fit")
    _add_output_flags(report, REPORT_FORMATS)

    fit = command("fit", "rank the ways to shard a step; the flags that you give are not searched")
    _add_model_flags(fit, "", "train")
    fit.add_argument("--hardware", metavar="NAME|FILE", required=True)
    fit.add_argument("--devices", type=count, metavar="N", help="default: the fewest that fit")
    fit.add_argument(
        "--top", type=count, metavar="N", default=10, help="plans to show (default 10)"
    )
    _switch(fit, "--require-fit", "exit with 1 if no plan fits")
    _add_output_flags(fit, FORMATS)

    _add_serve_flags(
        command("serve", "latency and throughput under load; with limits, the best deployment")
    )

    diff = command("diff", "compare two saved reports by layer")
    diff.add_argument("old", metavar="A.json")
    diff.add_argument("new", metavar="B.json")
    diff.add_argument(
        "--fail-over",
        type=percent,
        metavar="PERCENT",
        help="exit with 1 if the step's FLOPs, bytes, memory or time grew by more than this",
    )

    _add_output_flags(diff, ("table", "html"))

    calibrate = command(
        "calibrate", "write a profile: of the local device, or fitted to a measured step"
    )
    calibrate.add_argument(
        "--report", metavar="R.json", help="the saved report of a step that you ran"
    )
    calibrate.add_argument("--measured", metavar="TIME", help="how long that step took, like 910ms")
    calibrate.add_argument(
        "--hardware", metavar="NAME|FILE", help="the profile to adjust; default: the report's"
    )
    calibrate.add_argument(
        "-o", "--output", metavar="FILE", help="default: named after the profile"
    )

    hardware = command("hardware", "list the built-in profiles, or print one to edit")
    hardware.add_argument("name", nargs="?", metavar="NAME|FILE")
    command("models", "list the presets and the built-in families")
    return parser


def _add_output_flags(
    parser: argparse.ArgumentParser, formats: tuple[str, ...], long: str = "--output"
) -> None:
    parser.add_argument(
        "--format", choices=formats, help="default: by the ending of -o FILE, or else table"
    )
    parser.add_argument(
        "-o", long, dest="output", metavar="FILE", help="write here, not to standard output"
    )


def _add_serve_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    parser.add_argument("--hardware", metavar="NAME|FILE", required=True)
    traffic = parser.add_argument_group("traffic")
    traffic.add_argument("--input", type=count, metavar="N", help="tokens in a prompt")
    traffic.add_argument(
        "--output", dest="output_tokens", type=count, metavar="N", help="tokens in an answer"
    )
    traffic.add_argument(
        "--log", metavar="FILE", help="requests as CSV or JSON Lines, in place of those two"
    )
    traffic.add_argument(
        "--log-time", metavar="COLUMN[:UNIT]", help="the log's arrival times, like ts:ms, or none"
    )
    traffic.add_argument(
        "--prefix", type=count, metavar="N", help="tokens that all prompts start with"
    )
    load = traffic.add_mutually_exclusive_group()
    load.add_argument("--concurrency", type=count, metavar="N", help="clients in a closed loop")
    load.add_argument(
        "--rate", type=positive, metavar="R", help="requests a second, arriving at random"
    )
    traffic.add_argument("--requests", type=count, metavar="N", help="how many to measure")
    traffic.add_argument("--seed", type=int, metavar="N", help="of the arrivals (default 0)")
    server = parser.add_argument_group("deployment")
    server.add_argument("--mesh", type=mesh, help="sizes of tp, pp and ep, and dp for replicas")
    server.add_argument("--experts-over", metavar="tp", help="tp deals out whole experts")
    server.add_argument("--engine", choices=ENGINES, help="default vllm")
    _add_dtype_flags(server)
    server.add_argument("--token-budget", type=count, metavar="N", help="tokens in a step")
    server.add_argument("--max-running", type=count, metavar="N", help="requests in a step")
    server.add_argument(
        "--memory-share", type=positive, metavar="S", help="of a device that the engine takes"
    )
    server.add_argument("--price", type=positive, metavar="P", help="of a device for an hour")
    search = parser.add_argument_group("search")
    search.add_argument(
        "--max-ttft", metavar="TIME", help="the limit on the time to the first token, like 500ms"
    )
    search.add_argument(
        "--max-tpot", metavar="TIME", help="the limit on the time between tokens, like 30ms"
    )
    search.add_argument(
        "--percentile", type=int, metavar="P", help="that the limits hold for (default: the mean)"
    )
    search.add_argument("--devices", type=count, metavar="N", help="use this many")
    _add_output_flags(parser, FORMATS, "--save")


def _add_dtype_flags(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--dtype", metavar="D", help="of computation: bf16 (default), f16, f32, fp8, fp4, int8"
    )
    parser.add_argument(
        "--weight-dtype",
        metavar="D",
        help="of stored weights, such as int4; in training bf16, or with --lora the frozen weights'",
    )
    parser.add_argument("--cache-dtype", metavar="D", help="of the KV cache")


def _switch(parser: argparse.ArgumentParser, flag: str, help: str) -> None:
    parser.add_argument(flag, action="store_const", const=True, help=help)


def _add_model_flags(parser: argparse.ArgumentParser, more: str, mode: str) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help=_MODEL_HELP + more,
    )
    parser.add_argument("--mode", choices=MODES, help=f"default {mode}")
    parser.add_argument(
        "--batch", type=count, metavar="N", help="sequences in a step, over all devices"
    )
    parser.add_argument(
        "--seq",
        type=count,
        metavar="N",
        help="tokens in a sequence, or in the cache (default 2048)",
    )
    _add_dtype_flags(parser)
    parser.add_argument("--attention", choices=ATTENTIONS, help="default flash")
    parser.add_argument(
        "--mesh", type=mesh, help="sizes of pp, dp, fsdp, ep, cp and tp, like dp=2,fsdp=4"
    )
    parser.add_argument(
        "--remat", choices=REMATS, help="activation checkpointing: what each layer keeps"
    )
    parser.add_argument(
        "--accumulate", type=count, metavar="N", help="take the batch in N micro-batches"
    )
    parser.add_argument("--schedule", choices=SCHEDULES, help="of a pipeline (default 1f1b)")
    parser.add_argument(
        "--interleave", type=count, metavar="V", help="chunks of layers on each pipeline stage"
    )
    _switch(parser, "--tp-overlap", "run tp's gathers and scatters beside their matmuls")
    parser.add_argument(
        "--experts-over", metavar="tp,cp", help="deal whole experts out over these axes too"
    )
    _switch(parser, "--dp-attention", "ep holds copies of all weights but the experts'")
    parser.add_argument(
        "--tokens", metavar="N", help="of a whole run, like 15T, for its days and device-hours"
    )
    parser.add_argument(
        "--price", type=positive, metavar="P", help="of a device for an hour, for a run's cost"
    )
    parser.add_argument("--optimizer", choices=OPTIMIZERS, help="default adamw")
    parser.add_argument(
        "--offload-optimizer",
        action="store_const",
        const=True,
        help="keep the optimiser's state in host memory",
    )
    parser.add_argument(
        "--zero",
        type=int,
        choices=(0, 1, 2),
        help="dp also shards the optimiser's state (1) and the gradients (2)",
    )
    parser.add_argument(
        "--lora", type=count, metavar="RANK", help="freeze the weights and train adapters"
    )
    parser.add_argument(
        "--lora-targets", metavar="q,v", help="default: every projection in the layers"
    )
    parser.add_argument(
        "--loss-chunks", type=count, metavar="N", help="compute the logits and the loss in N parts"
    )
