"""How much time and disk the rest of a plan will take."""

import math
from statistics import fmean
from typing import NamedTuple

from ablations.config.schema import Config
from ablations.launch.options import Options
from ablations.launch.slots import choose_slots
from ablations.store import sharing
from ablations.store.records import Record
from ablations.store.trials import trials_of
from ablations.sweeps.planning import Plan, examples
from ablations.sweeps.states import all_configs, all_jobs, is_settled
from ablations.training.placement import Slot, rough_size, rough_work, usable_cores

_OTHER_BYTES = 500_000
"""A run's translations, logs and record take about this much."""


class Estimate(NamedTuple):
    runs: int
    at_once: int
    seconds: float
    disk_bytes: int
    """This is the peak, with the checkpoints of the runs in progress."""
    basis: str


def estimate(plan: Plan, options: Options) -> Estimate | None:
    """Return None if nothing is left. A search without a `run_cap` adds nothing."""
    left = _left(plan, options)
    if not left:
        return None
    if options.executor == "slurm":  # its nodes are out of reach, so this machine stands in
        slots = choose_slots(all_configs(plan), Options(jobs=1))
        at_once = min(options.jobs or len(left), len(left))
    else:
        slots = choose_slots(all_configs(plan), options)
        at_once = min(len(slots), len(left))
    records = [r for r in plan.study.records().values() if r.fingerprint == plan.base.fingerprint]
    if records:
        rates, basis = _rates(records), f"{len(records)} finished run(s)"
    else:
        rates, basis = _probe(left[0][0], slots[0]), "a probe on this machine, scoring aside"
    seconds, devices = [], float(options.devices or 1)
    if options.executor == "local" and slots[0].accelerator == "cpu":  # processes add no cores
        devices = min(devices, max(1, usable_cores() / at_once))
    for config, share in left:
        work = rough_work(config)
        nearest = min(rates, key=lambda known: abs(math.log(known / work)))
        seconds.append(share * work * rates[nearest] / devices)
    sizes = sorted(4 * rough_size(config) for config, _ in left)
    # A checkpoint holds Adam's two moments too, and lies beside its successor for a moment.
    disk = sum(sizes) + 6 * sum(sizes[-at_once:]) + _OTHER_BYTES * len(left)
    return Estimate(len(left), at_once, max(sum(seconds) / at_once, *seconds), disk, basis)


def _left(plan: Plan, options: Options) -> list[tuple[Config, float]]:
    """Return each set of weights that is still to be trained, with the share of its steps left."""
    jobs = [job for job in all_jobs(plan) if not is_settled(job, retry=options.retry)]
    left, offers = [], sharing.offers(jobs)
    jobs = [job for job in jobs if job.id not in offers]
    for job in {job.weights_id: job for job in jobs if not job.weights.exists()}.values():
        done = job.progress().get("step", 0) if job.checkpoint.exists() else 0
        left.append((job.config, 1 - done / job.config.train.steps))
    for search in plan.searches:
        sweep, drawn = plan.sweeps[search.name], len(trials_of(plan.study, search))
        points = len(sweep.draws) if sweep.method == "grid" else search.run_cap or 0
        likely = examples(sweep, plan.base.written)
        runs = range(max(0, points - drawn) * max(1, len(search.seeds)))
        left += [(likely[-1 - index % len(likely)], 1.0) for index in runs]
    return left


def _rates(records: list[Record]) -> dict[int, float]:
    """Return the device-seconds for a unit of work, by the work of the runs that show it."""
    found: dict[int, list[float]] = {}
    for record in records:
        work, metrics = rough_work(record.config), record.metrics
        seconds = metrics["train_seconds"] + metrics.get("score_seconds", 0)
        found.setdefault(work, []).append(seconds * record.devices / work)
    return {work: fmean(rates) for work, rates in found.items()}


def _probe(config: Config, slot: Slot) -> dict[int, float]:
    from ablations.training.probe import seconds_for_work

    return {rough_work(config): seconds_for_work(config, slot)}
