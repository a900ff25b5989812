"""Each grid as an Optuna study, with a trial for each run.

Optuna's grid samplers repeat points under parallel workers, so the plan lists the runs itself.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import TrialState

from ablations.config.identity import digest, format_value
from ablations.store.jobs import Job
from ablations.store.records import Failure, Record
from ablations.sweeps.planning import Plan
from ablations.sweeps.storage import Storage

log = logging.getLogger(__name__)


class GridDriver:
    """The studies are a view of the records, so trouble with them never stops a sweep."""

    def __init__(self, plan: Plan, storage: Storage) -> None:
        self._storage, self._grids = storage, dict[str, _Grid]()
        with self._guarded():
            for name in (grid.name for grid in plan.grids):
                self._grids[name] = _Grid(storage, name, [j for j in plan.jobs if name in j.sweeps])
                self._grids[name].catch_up()

    def ask(self, job: Job) -> None:
        """Open the run's trial in each grid that it belongs to."""
        with self._guarded():
            for name in self._grids.keys() & job.sweeps:
                self._grids[name].ask(job)

    def tell(self, job: Job, outcome: Record | Failure | None) -> None:
        with self._guarded():
            for name in self._grids.keys() & job.sweeps:
                self._grids[name].tell(job, outcome)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            with self._storage.lock:
                yield
        except Exception as error:
            self._grids.clear()
            log.warning("%s; the next sweep will bring it up to date", self._storage.explain(error))


class _Grid:
    def __init__(self, storage: Storage, name: str, jobs: Sequence[Job]) -> None:
        settings = [job.config.flat() for job in jobs]
        choices = {
            key: sorted({format_value(flat[key]) for flat in settings}) for key in settings[0]
        }
        self._choices = {k: values for k, values in choices.items() if values[1:] and k != "seed"}
        self._space: dict[str, BaseDistribution] = {
            key: CategoricalDistribution(values) for key, values in self._choices.items()
        }
        self._space["seed"] = IntDistribution(0, max(job.config.seed for job in jobs))
        self._jobs, self._open, self._home = jobs, dict[str, int](), storage.home
        # Optuna refuses changed choices, so an edited sweep file gets a study of its own.
        self._trials = storage.study(f"{name}-{digest(self._choices, 6)}", maximize=True)

    def catch_up(self) -> None:
        """Take over the trials that a stopped command left open, and add finished runs."""
        jobs, complete = {job.id: job for job in self._jobs}, set()
        for trial in self._trials.all():
            job = jobs.get(trial.user_attrs.get("run_id", ""))
            ours = trial.user_attrs.get("home", self._home) == self._home
            if job and trial.state == TrialState.COMPLETE:
                complete.add(job.id)
            elif job and ours and trial.state == TrialState.RUNNING:
                self._open[job.id] = trial.number
        for job in self._jobs:
            if job.id not in complete and isinstance(record := job.outcome(), Record):
                self.tell(job, record)

    def ask(self, job: Job) -> None:
        """A resumed run carries on in the trial that it left open."""
        if job.id not in self._open:
            self._open[job.id] = self._trials.add(**self._fields(job))

    def tell(self, job: Job, outcome: Record | Failure | None) -> None:
        score = outcome.metrics["dev_bleu"] if isinstance(outcome, Record) else None
        state = TrialState.FAIL if score is None else TrialState.COMPLETE
        if job.id in self._open:
            self._trials.close(self._open.pop(job.id), state, score)
        else:
            self._trials.add(state, value=score, **self._fields(job))

    def _fields(self, job: Job) -> dict[str, Any]:
        flat = job.config.flat()
        return {
            "params": {key: format_value(flat[key]) for key in self._choices}
            | {"seed": job.config.seed},
            "distributions": self._space,
            "user_attrs": {"run_id": job.id, "variant": job.variant, "home": self._home},
        }
