"""A model on a mesh under an engine, which can be put under one load after another."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from op_cost_tracer._models.families.registry import UnknownFamily, read_architecture
from op_cost_tracer._models.mesh_checks import check_mesh
from op_cost_tracer._models.sources import ModelLike, find_config
from op_cost_tracer._options.mesh import batch_ways
from op_cost_tracer._options.model import Options
from op_cost_tracer._options.serving import MOST_CLIENTS, ServeOptions
from op_cost_tracer._public.hardware import Hardware
from op_cost_tracer._serving import loads
from op_cost_tracer._serving.replica import Replica
from op_cost_tracer._serving.request_log import RequestLog, read_log
from op_cost_tracer._serving.result import Serving
from op_cost_tracer._serving.scheduler import Request
from op_cost_tracer._serving.server import DoesNotFit, Server
from op_cost_tracer._serving.vllm import vllm_flags
from op_cost_tracer._software.software import Software, resolve_software
from op_cost_tracer._steps.api import model_notes
from op_cost_tracer._steps.pieces import Pieces
from op_cost_tracer._util.units import format_amount, format_seconds

_LOG_SAMPLE = 2000  # requests that stand for a longer log, where only its lengths are used
_NEAR_CAPACITY = (
    "So near its capacity, a server's queue is long and erratic, and a short run understates it."
)


class Overloaded(ValueError):
    """Requests arrive faster than they can be served, so the queue grows without end."""


class Service:
    """What is to be served: a model, on one kind of device, under an engine, for some traffic."""

    def __init__(self, model: ModelLike, hardware: Hardware, given: ServeOptions) -> None:
        self.hardware, self.given = hardware, given
        self.name, config = find_config(model)
        try:
            self.arch = read_architecture(config, self.name)
        except UnknownFamily as error:
            raise ValueError(f"{error} serve needs one of them.") from None
        software = resolve_software(given.engine)
        if software.engine is None:
            engines = [name for name in Software.names() if Software.named(name).engine]
            raise ValueError(
                f"serve: {software.name} is no engine. Choose from: {', '.join(engines)}."
            )
        self.pieces = Pieces(self.arch, software)
        share = given.memory_share or software.engine.memory_share
        self.engine = dataclasses.replace(software.engine, memory_share=share)
        limits = self.engine.limits_on(hardware.name, hardware.platform, hardware.memory)
        self.limits = dataclasses.replace(
            limits,
            token_budget=given.token_budget or limits.token_budget,
            max_running=given.max_running or limits.max_running,
        )
        self.log = RequestLog([(given.input or 0, given.output or 0)], None, [])
        if given.log is not None:
            self.log = read_log(given.log, given.log_time)
        self.longest = max(map(sum, self.log.lengths))
        if 0 < self.arch.context < self.longest:
            raise ValueError(
                f"A request of {self.longest:,} tokens can never fit this model's context of "
                f"{self.arch.context:,}, so engines refuse it. Use shorter requests, or a "
                "config.json whose max_position_embeddings or rope_scaling allows it."
            )
        self.notes = list(self.log.notes)
        if given.prefix > (shortest := min(n for n, _ in self.log.lengths)):
            raise ValueError(
                f"prefix is {given.prefix:,}, but it is a part of each input, and one has only {shortest:,} tokens."
            )

    @functools.cached_property
    def shuffled(self) -> loads.Lengths:
        """The lengths in a random order, so that the first few stand for all, even in a sorted log."""
        lengths = self.log.lengths
        order = np.random.default_rng(self.given.seed).permutation(len(lengths))
        return [lengths[n] for n in order]

    def options(self, mesh: Mapping[str, int], experts_over: Any) -> Options:
        """The options of a step that are the same for every step."""
        given = self.given
        return Options(
            mode="prefill",
            batch=batch_ways(mesh),
            mesh=mesh,
            experts_over=experts_over,
            dp_attention=True,
            dtype=given.dtype,
            weight_dtype=given.weight_dtype,
            cache_dtype=given.cache_dtype,
        )


class Deployment:
    """One replica of a service. Its loads may be shared among any number of such replicas."""

    def __init__(self, service: Service, options: Options, replica: Replica | None = None) -> None:
        """`options` has no `dp` axis. A `replica` of the same model and options saves its traces."""
        self.service, self.options = service, options
        check_mesh(service.arch, options)
        replica = replica or Replica(service.pieces, options, service.hardware)
        try:
            server = self.server = Server(
                replica, service.engine, service.limits, service.longest, service.given.prefix
            )
        except DoesNotFit as error:
            # Such as a checkpoint whose quantisation is not in its config.
            doubts, _ = model_notes(service.name, service.pieces, options)
            raise DoesNotFit(" ".join([str(error), *doubts[:1]])) from None
        held = float(server.held(np.sum(service.log.lengths, axis=1)).mean())
        cached, allowed = int(server.pool // max(held, 1)), server.max_running
        self.max_concurrency = server.ranks * min(cached, allowed)
        self._limited_by = "KV cache" if cached < allowed else "the engine's limit on requests"
        self._sample = min(len(service.log.lengths), _LOG_SAMPLE)

    def _varied_lengths(self) -> loads.Lengths:
        service, server = self.service, self.server
        if service.given.log:
            return service.shuffled
        longer = int(1.1 * service.longest) + 1
        fits = server.held(longer) <= server.pool and longer <= (service.arch.context or longer)
        return loads.varied(*service.log.lengths[0], longer if fits else service.longest)

    @functools.cached_property
    def max_rate(self) -> float:
        """The requests a second that one replica can serve."""
        lengths = self._varied_lengths()
        running = min(self.max_concurrency, MOST_CLIENTS // 4)
        tokens = loads.capacity(self.server, lengths, running, self._sample)
        return tokens / float(np.mean([output for _, output in lengths]))

    def fewest_replicas(self, rate: float) -> int:
        """The fewest that this many requests a second do not overload."""
        return math.floor(rate / self.max_rate) + 1

    def closed_loop(self, replicas: int, clients: int) -> Serving:
        """`clients` in all, shared evenly among the replicas."""
        each, extra = divmod(clients, replicas)
        if each > MOST_CLIENTS:
            raise ValueError(
                f"serve: concurrency is {clients:,}, above the limit of {MOST_CLIENTS:,} for each replica. "
                f"Only {self.max_concurrency * replicas:,} requests can run at once."
            )
        given, lengths = self.service.given, self._varied_lengths()
        count = given.requests and math.ceil(given.requests / replicas)
        runs = [
            (loads.closed_loop(self.server, lengths, own, count, self._sample), copies)
            for own, copies in ((each + 1, extra), (each, replicas - extra))
            if own and copies
        ]
        notes = []
        if clients > 1:
            note = f"As in a benchmark, all {clients:,} clients start at once"
            if not count and not given.log:
                note += f" and each sends {loads.ROUNDS} requests, so a tenth of the requests meet that burst"
            if len(set(lengths)) > 1 and not given.log:
                note += ". Outputs vary by up to 10% about their mean"
            notes.append(f"{note}.")
        if clients > (most := self.max_concurrency * replicas):
            notes.append(
                f"Only about {most:,} requests can run at once, so the others wait in the queue."
            )
        return self._result(runs, replicas, {"concurrency": clients}, notes)

    def poisson(self, replicas: int, rate: float) -> Serving:
        """`rate` requests a second in all. Raises `Overloaded` if that is too many."""
        if rate >= (most := self.max_rate * replicas):
            raise Overloaded(
                f"The server is overloaded: {rate:g} requests a second arrive, and it can serve {format_amount(most)}, so its "
                f"queue grows without end. Lower the rate, or use at least {self.fewest_replicas(rate):,} replicas (dp)."
            )
        given = self.service.given
        # Enough that the server, at this share of its capacity, turns over several times.
        count = given.requests or max(
            2000, min(20_000, int(8 * self.max_concurrency * rate / most))
        )
        run = loads.poisson(self.server, self.service.shuffled, rate / replicas, count, given.seed)
        notes = [
            f"The load is {rate / most:.0%} of the {format_amount(most)} requests a second that can be served."
        ]
        if replicas > 1:
            notes.append("Each request goes to a replica at random.")
        doubts = [_NEAR_CAPACITY] if rate > 0.95 * most else []
        return self._result([(run, replicas)], replicas, {"rate": rate}, notes, doubts)

    def replay(self, replicas: int) -> Serving:
        """The log at its own times. Raises `Overloaded` if they are too close."""
        log, count = self.service.log, self.service.given.requests
        assert log.times is not None
        lengths, times = log.lengths[:count], log.times[:count]
        doubts = []
        if times[-1] and (rate := (len(times) - 1) / times[-1]) >= self.max_rate * replicas:
            cause = (
                f"The server is overloaded: the log brings {format_amount(rate)} requests a second, and it can "
                f"serve {format_amount(self.max_rate * replicas)}"
            )
            # Requests that can all run at once are a burst, which leaves no queue.
            if len(times) > self.max_concurrency * replicas:
                raise Overloaded(
                    f"{cause}, so its queue keeps growing. Use at least {self.fewest_replicas(rate):,} replicas (dp)."
                )
            doubts.append(f"{cause}. The latencies are finite only because the log is so short.")
        done: list[Request] = []
        for n in range(min(replicas, len(times))):
            done += loads.at_times(self.server, lengths[n::replicas], times[n::replicas])
        tokens, end = sum(r.output for r in done), max(r.end for r in done)
        run = loads.Measured(done, [1.0] * len(done), tokens / end)
        notes = []
        if len(times) < len(log.times):
            notes.append(
                f"Its first {len(times):,}, over {format_seconds(times[-1])}, are replayed."
            )
        if replicas > 1:
            notes.append("Replicas take requests in turn.")
        return self._result([(run, 1)], replicas, {}, notes, doubts)

    def _result(
        self,
        runs: list[tuple[loads.Measured, int]],
        replicas: int,
        load: dict[str, Any],
        notes: list[str],
        doubts: Sequence[str] = (),
    ) -> Serving:
        service, server, figures = self.service, self.server, loads.summarise(runs)
        options = dataclasses.replace(self.options, mesh={**self.options.mesh, "dp": replicas})
        devices, price = replicas * server.replica.devices, service.given.price
        model_doubts, assumed = model_notes(service.name, service.pieces, options)
        if load and service.log.times is not None:
            notes = ["Only the log's lengths are used for these figures, not its times.", *notes]
        shape = {"mesh": dict(options.mesh), "experts_over": list(options.experts_over)}
        return Serving(
            **figures,
            max_concurrency=self.max_concurrency * replicas,
            limited_by=self._limited_by,
            cost_per_million_tokens=price
            and price * devices / 3600 / figures["tokens_per_second"] * 1e6,
            mesh=dict(options.mesh),
            devices=devices,
            weight_bytes=server.weight_bytes,
            cache_bytes=int(server.cache_bytes),
            reserved_bytes=server.reserved_bytes,
            hardware=service.hardware.name,
            settings={
                "model": service.name,
                **{k: v for k, v in service.given.chosen().items() if k not in (*shape, "rate")},
                **{k: v for k, v in shape.items() if v},
                **load,
            },
            vllm_flags=vllm_flags(
                options, server, service.longest, load.get("concurrency"), service.arch.has_experts
            ),
            assumptions=[*service.notes, *notes, *assumed],
            doubts=[*doubts, *model_doubts],
        )
