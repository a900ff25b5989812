"""Each sweep as an Optuna study, with a trial for each run.

Optuna's grid samplers repeat points under parallel workers, so the plan's points are enqueued.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import optuna
from filelock import FileLock
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import TrialState

from ablations.config.identity import digest, spell
from ablations.records import Failure, Record
from ablations.sweeps.planning import Plan
from ablations.training.job import Job

log = logging.getLogger(__name__)


class OptunaDriver:
    """The journal is a view of the records, so trouble with it never stops a sweep."""

    def __init__(self, plan: Plan) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._journal, self._grids = plan.study.runs / "optuna.journal", dict[str, _Grid]()
        # Another command may share the journal, and must not take a trial that we enqueued.
        self._lock = FileLock(plan.study.runs / "optuna.lock")
        with self._guarded():
            try:
                self._open(plan)
            except (ValueError, KeyError):
                log.warning("%s is damaged, and is made again from the records", self._journal)
                self._journal.replace(self._journal.with_suffix(".damaged"))
                self._open(plan)

    def ask(self, job: Job) -> None:
        """Open the run's trial in each sweep that it belongs to."""
        with self._guarded():
            for name in self._grids.keys() & job.sweeps:
                self._grids[name].ask(job)

    def tell(self, job: Job, outcome: Record | Failure | None) -> None:
        with self._guarded():
            for name in self._grids.keys() & job.sweeps:
                self._grids[name].tell(job, outcome)

    def _open(self, plan: Plan) -> None:
        storage = JournalStorage(JournalFileBackend(str(self._journal)))
        for name in (grid.name for grid in plan.grids):
            self._grids[name] = _Grid(storage, name, [j for j in plan.jobs if name in j.sweeps])
            self._grids[name].catch_up()

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except Exception as error:
            self._grids.clear()
            log.warning("%s: %r; the next sweep will bring it up to date", self._journal, error)


class _Grid:
    def __init__(self, storage: JournalStorage, name: str, jobs: Sequence[Job]) -> None:
        settings = [job.config.flat() for job in jobs]
        choices = {key: sorted({spell(flat[key]) for flat in settings}) for key in settings[0]}
        choices = {
            key: values for key, values in choices.items() if len(values) > 1 and key != "seed"
        }
        self._choices, self._last_seed = choices, max(job.config.seed for job in jobs)
        self._jobs, self._open = jobs, dict[str, int]()
        # Optuna refuses changed choices, so an edited sweep file gets a study of its own.
        self._study = optuna.create_study(
            storage=storage,
            study_name=f"{name}-{digest(choices, 6)}",
            direction="maximize",
            sampler=optuna.samplers.RandomSampler(),
            load_if_exists=True,
        )

    def catch_up(self) -> None:
        """Agree with the records: close what a killed command left open; add finished runs."""
        jobs, complete = {job.id: job for job in self._jobs}, set()
        for trial in self._study.get_trials(deepcopy=False):
            run_id = trial.user_attrs.get("run_id")
            if trial.state == TrialState.COMPLETE:
                complete.add(run_id)
            elif (
                trial.state == TrialState.RUNNING
                and run_id in jobs
                and not jobs[run_id].is_locked()
            ):
                self._study.tell(trial.number, state=TrialState.FAIL)
        for job in self._jobs:
            if job.id not in complete and isinstance(record := job.outcome(), Record):
                self.ask(job)
                self.tell(job, record)

    def ask(self, job: Job) -> None:
        flat = job.config.flat()
        point = {key: spell(flat[key]) for key in self._choices} | {"seed": job.config.seed}
        self._study.enqueue_trial(point, {"run_id": job.id, "variant": job.variant})
        while (trial := self._study.ask()).user_attrs.get("run_id") != job.id:
            self._study.tell(trial, state=TrialState.FAIL)  # enqueued by a command that was killed
        for key, values in self._choices.items():
            trial.suggest_categorical(key, values)
        trial.suggest_int("seed", 0, self._last_seed)
        self._open[job.id] = trial.number

    def tell(self, job: Job, outcome: Record | Failure | None) -> None:
        number = self._open.pop(job.id)
        if isinstance(outcome, Record):
            self._study.tell(number, outcome.metrics["dev_bleu"], skip_if_finished=True)
        else:
            self._study.tell(number, state=TrialState.FAIL, skip_if_finished=True)
