"""`plan_serving`: the meshes and loads that meet limits on latency, and the devices that a rate needs."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from op_cost_tracer._hardware.profile import HardwareLike, resolve
from op_cost_tracer._models.mesh import MAX_DEVICES, Role, ways
from op_cost_tracer._models.mesh_checks import mesh_fault
from op_cost_tracer._models.options import Options
from op_cost_tracer._models.sources import ModelLike
from op_cost_tracer._serving.deployment import Deployment, Overloaded, Service
from op_cost_tracer._serving.limits import Limits
from op_cost_tracer._serving.plans import ServingPlans
from op_cost_tracer._serving.replica import layer_cache
from op_cost_tracer._serving.result import Serving
from op_cost_tracer._serving.server import DoesNotFit
from op_cost_tracer._util.checks import check_count, check_number
from op_cost_tracer._util.numbers import divisors
from op_cost_tracer._util.progress import progress_bar

_MOST = {"replica": 64, "tp": 16, "pp": 8, "clients": 4096}
_CHECKED_AT_RATE = 3  # how many of the best meshes are simulated under the rate itself
_NOTE = (
    "Not searched: replicas of over {replica} devices; tp above {tp}; pp above {pp}, or where half as "
    "many stages leave room enough; ep together with tp; over {clients:,} clients a replica; other token "
    "budgets; and separate devices for prompts."
).format(**_MOST)


def plan_serving(
    model: ModelLike,
    hardware: HardwareLike,
    *,
    max_ttft: float | str | None = None,
    max_tpot: float | str | None = None,
    devices: int | None = None,
    rate: float | None = None,
    percentile: int | None = None,
    mesh: Mapping[str, int] | None = None,
    experts_over: Sequence[str] | str = (),
    progress: bool = False,
    **settings: Any,
) -> ServingPlans:
    """Rank the deployments that meet limits on latency. This is `op-cost serve` with limits.

    Args:
        model: a built-in model, as `trace_model` takes it.
        hardware: a `Hardware`, the name of a built-in profile, or the path of a TOML one.
        max_ttft: the limit on the time to the first token, in seconds or as a text like "500ms".
        max_tpot: the same for the time between tokens.
        devices: use this many, in as many replicas as they make. The default is one replica.
        rate: find the fewest devices that serve this many requests a second.
        percentile: 50, 90, 95 or 99. The limits hold for that, where the default is the mean.
        mesh: try only this mesh for a replica.
        experts_over: as for `serve`, with `mesh`.
        progress: show a progress bar, if standard error is a terminal.
        **settings: the other arguments of `serve`, such as `input`, `output`, `engine` and `price`.

    Returns:
        The best load for each mesh that meets the limits, and all that was tried.

    Raises:
        TypeError: a count is not a whole number.
        ValueError: an argument is invalid, or the model or a request fits no mesh.
    """
    if devices is not None and rate is not None:
        raise ValueError(
            "plan_serving: give devices or rate, but not both: the one is found from the other."
        )
    if (
        devices is not None
        and (devices := check_count("plan_serving", "devices", devices)) > MAX_DEVICES
    ):
        raise ValueError(f"plan_serving: devices is above the limit of {MAX_DEVICES:,}.")
    rate = (
        None if rate is None else check_number("plan_serving", "rate", rate, least=1e-6, most=1e9)
    )
    if experts_over and mesh is None:
        raise ValueError(
            "plan_serving: experts_over needs a mesh. Without one, both ways are tried."
        )
    limits, service = (
        Limits.checked(max_ttft, max_tpot, percentile),
        Service(model, resolve(hardware), settings),
    )
    search = _MeshSearch(service, limits, devices)
    meshes = list(search.meshes()) if mesh is None else [service.options(mesh, experts_over)]
    if any(ways(options.mesh, Role.REPLICAS) > 1 for options in meshes):
        raise ValueError(
            "plan_serving: mesh is that of one replica, so leave dp out. Give devices or rate for more."
        )
    with progress_bar("Simulating", len(meshes), shown=progress) as tick:
        for options in meshes:
            search.sweep(options)
            tick()
    if not search.tried:
        raise search.refusal
    replays = service.log.times is not None
    plans = search.under_arrivals(rate) if rate or replays else search.best()
    notes = [limits.describe(), *[_NOTE] * (mesh is None)]
    if replays:
        notes.append("Each plan meets them on the log, replayed at its own times.")
    return ServingPlans(
        plans=plans,
        tried=search.tried,
        failure=None if plans else limits.failure(search.tried),
        notes=notes if plans else [*notes[: 1 + (mesh is None)], *service.notes],
    )


def _per_device(serving: Serving) -> float:
    return serving.tokens_per_second / serving.devices


class _MeshSearch:
    def __init__(self, service: Service, limits: Limits, devices: int | None) -> None:
        self._service, self._limits, self._devices = service, limits, devices
        self.tried: list[Serving] = []
        self._best: list[tuple[Serving, Deployment]] = []  # of each mesh that meets the limits
        count = f"{devices:,}" if devices else f"up to {_MOST['replica']}"
        self.refusal: ValueError = DoesNotFit(
            f"The model's weights fit no mesh of {count} × {service.hardware.name}. Use more devices, "
            "or a narrower weight_dtype."
        )

    def meshes(self) -> Iterator[Options]:
        """The replicas whose weights could fit, smallest first."""
        service = self._service
        sizes = [n for n in divisors(self._devices or _MOST["replica"]) if n <= _MOST["replica"]]
        shapes: list[tuple[dict[str, int], tuple[str, ...]]] = [
            ({"tp": n}, ()) for n in sizes if n <= _MOST["tp"]
        ]
        if service.arch.has_experts:
            shapes += [({"tp": n}, ("tp",)) for n in sizes[1:] if n <= _MOST["tp"]]
            shapes += [({"ep": n}, ()) for n in sizes[1:]]
        found: list[Options] = []
        for shape, over in shapes:
            for stages in (
                n for n in sizes if n <= _MOST["pp"] and n * math.prod(shape.values()) in sizes
            ):
                options = service.options({**shape, "pp": stages}, over)
                if mesh_fault(service.arch, options, options.mesh, None):
                    continue
                weights = service.stages.least_state(options) / service.hardware.memory
                found += [options] * (weights < service.engine.memory_share)
                if weights < 0.35 and weights + self._cache_share(options) < 0.8:
                    break
        return iter(sorted(found, key=lambda options: math.prod(options.mesh.values())))

    def _cache_share(self, options: Options) -> float:
        """Roughly how much of a device the longest request's cache takes."""
        service = self._service
        caches = (
            layer_cache(layer, options, options.cache_dtype or options.activation_dtype)
            for layer in service.arch.layers
        )
        return (
            sum(float(cache.of(service.longest)) for cache in caches)
            / options.stages
            / service.hardware.memory
        )

    def sweep(self, options: Options) -> None:
        """Raise the load on one mesh until it fails a limit, and then close in on that point."""
        size = math.prod(options.mesh.values())
        replicas = (self._devices or size) // size
        if not replicas:
            raise ValueError(
                f"plan_serving: the mesh has {size:,} devices, and devices is only {self._devices}."
            )
        try:
            deployment = Deployment(self._service, options)
        except DoesNotFit as error:
            self.refusal = error
            return

        def run(clients: int) -> Serving:
            self.tried.append(deployment.closed_loop(replicas, clients * replicas))
            return self.tried[-1]

        most, low, high = min(deployment.max_concurrency, _MOST["clients"]), 0, 1
        good: list[Serving] = []
        while self._limits.met_by(last := run(high)):
            good.append(last)
            if high >= most:
                break
            low, high = high, min(most, max(4 * high, deployment.server.ranks))
        else:
            # The load that failed bounds what this mesh can give.
            record = max((_per_device(serving) for serving, _ in self._best), default=0.0)
            while good and high > max(low + 1, low * (1.05 if _per_device(last) > record else 2)):
                middle = max(low + 1, round(math.sqrt(low * high)))
                if self._limits.met_by(serving := run(middle)):
                    good, low = [*good, serving], middle
                else:
                    last, high = serving, middle
        if good:
            self._best.append((max(good, key=_per_device), deployment))

    def best(self) -> list[Serving]:
        return sorted((serving for serving, _ in self._best), key=_per_device, reverse=True)

    def under_arrivals(self, rate: float | None) -> list[Serving]:
        """The meshes that meet the limits on the log's own times, and at a `rate` of random ones."""
        times = self._service.log.times or [0.0]
        mean = max(rate or 0.0, (len(times) - 1) / times[-1] if times[-1] else 0.0)

        def replicas(serving: Serving) -> int:
            return max(1, math.ceil(mean / serving.requests_per_second))

        ranked = sorted(
            self._best,
            key=lambda entry: (replicas(entry[0]) * entry[0].devices, -_per_device(entry[0])),
        )
        plans: list[Serving] = []
        for serving, deployment in ranked:
            if self._devices:
                plan = self._meeting(deployment, serving.mesh.get("dp", 1), rate)
            else:
                plan = self._fewest_replicas(deployment, rate, replicas(serving))
            plans += [plan] if plan else []
            if len(plans) == _CHECKED_AT_RATE and not self._devices:
                break
        return sorted(plans, key=lambda plan: (plan.devices, plan.time_per_token))

    def _meeting(self, deployment: Deployment, replicas: int, rate: float | None) -> Serving | None:
        """The figures of so many replicas, under the harder load, if they meet the limits."""
        loads = [lambda: deployment.replay(replicas)] if self._service.log.times else []
        if rate is not None:
            loads.append(lambda: deployment.poisson(replicas, rate))
        for load in loads:
            try:
                self.tried.append(load())
            except Overloaded:
                return None
            if not self._limits.met_by(self.tried[-1]):
                return None
        return max(self.tried[-len(loads) :], key=lambda serving: serving.time_to_first_token)

    def _fewest_replicas(
        self, deployment: Deployment, rate: float | None, guess: int
    ) -> Serving | None:
        """The plan with the fewest replicas that meet the limits, to within 2%, or None."""
        most = MAX_DEVICES // deployment.server.replica.devices
        if guess > most:
            raise ValueError(
                f"plan_serving: this load needs more than the limit of {MAX_DEVICES:,} devices."
            )
        # A burst may need a replica for each of its requests.
        most = min(most, max(16 * guess, len(self._service.log.times or ())))
        too_few, enough = deployment.fewest_replicas(rate or 0.0) - 1, guess
        while (found := self._meeting(deployment, enough, rate)) is None:
            if enough >= most:
                return None
            too_few, enough = max(too_few, enough), min(most, max(enough + 1, round(1.5 * enough)))
        while enough - too_few > max(1, enough // 50):
            middle = (too_few + enough) // 2
            if better := self._meeting(deployment, middle, rate):
                found, enough = better, middle
            else:
                too_few = middle
        return found
