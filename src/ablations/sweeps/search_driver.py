"""Running a search: drawing its points, naming the runs that they need, and dropping bad ones."""

import logging
import math
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from ablations.errors import UserError
from ablations.store.files import read_if_valid
from ablations.store.jobs import Job
from ablations.store.records import Failure, Record, Search, Trial
from ablations.store.trials import TrialResult, trial_result, trials_of
from ablations.sweeps import sampling
from ablations.sweeps.files import Sweep
from ablations.sweeps.options import Options
from ablations.sweeps.planning import Plan, new_trial, trial_jobs
from ablations.sweeps.search_log import SearchLog
from ablations.sweeps.states import is_settled
from ablations.sweeps.storage import Storage

OPEN_AT_ONCE = 8
_MOST_IDLE_DRAWS = 200

log = logging.getLogger(__name__)


class SearchDriver:
    """A trial is stored as it is drawn, and any command that sees it may carry it on."""

    def __init__(
        self, plan: Plan, sweep: Sweep, search: Search, storage: Storage, options: Options
    ) -> None:
        self._plan, self._sweep, self._search = plan, sweep, search
        self._storage, self._retry = storage, options.retry
        self._most_open: float = math.inf
        if sweep.method == "bayes":  # drawn all at once, its points would learn from nothing
            self._most_open = max(2, (sweep.run_cap or 4 * OPEN_AT_ONCE) // 4)
        elif options.executor == "slurm" and not options.jobs:
            self._most_open = OPEN_AT_ONCE
        self._known: dict[str, TrialResult] = {}
        self._open: dict[str, list[Job]] = {}
        self._reported: dict[str, int] = {}
        self._may_draw = True
        self._log: SearchLog | None = None
        self.trouble: str | None = None
        """Why the search could not go on drawing."""
        with self._guarded():
            self._log = SearchLog(plan.study, search, storage)
            self._catch_up()

    def take_over(self, ended: Collection[str]) -> None:
        """Open every stored trial that has work left."""
        with self._guarded():
            self._catch_up()
        for trial in trials_of(self._plan.study, self._search):
            if not trial.dropped and trial.key not in self._open:
                self._known[trial.key] = self._standing(trial)
                jobs = trial_jobs(self._plan, self._sweep, self._search, trial.point)
                if self._needs(jobs, ended):
                    self._open[trial.key] = jobs

    def wanted(self, ended: Collection[str]) -> list[Job]:
        """`ended` are the runs that this command has had its try at."""
        return [job for jobs in self._open.values() for job in self._needs(jobs, ended)]

    def draw(self) -> bool:
        """Add a point, unless the search is over or should wait for scores."""
        with self._guarded():
            while self._may_draw and self._log and len(self._open) < self._most_open:
                elsewhere = [TrialResult(trial, "open", [], None) for trial in self._catch_up()]
                past = sorted([*self._known.values(), *elsewhere], key=lambda s: s.trial.number)
                drawn = None if self._is_over(past) else sampling.draw(self._sweep, past)
                if drawn is None:
                    self._may_draw = False
                elif self._begin(drawn, sampling.next_number(past)):
                    return True
        return False

    def review(self, running: Collection[str], ended: Collection[str]) -> list[str]:
        """Close the trials that are over. Gives the runs of those that were just pruned."""
        pruned = []
        for key, jobs in list(self._open.items()):
            trial = self._known[key].trial
            trial = read_if_valid(self._plan.study.trial_path(trial), Trial) or trial
            if jobs[0].id in running and (cause := self._lags(trial, jobs[0])):
                trial = trial.model_copy(update={"dropped": "pruned", "cause": cause})
                self._plan.study.save_trial(trial)
                pruned.append(jobs[0].id)
            elif not trial.dropped and self._needs(jobs, ended):  # another command may prune it
                continue
            del self._open[key]
            self._known[key] = self._standing(trial)
            with self._guarded():
                self._catch_up()
        return pruned

    def _needs(self, jobs: list[Job], ended: Collection[str]) -> list[Job]:
        """Nothing once a seed has failed. Under early stopping, the first seed goes ahead."""
        left = [job for job in jobs if not isinstance(job.outcome(), Record)]
        if any(job.id in ended or is_settled(job, retry=self._retry) for job in left):
            return []
        return left[:1] if self._sweep.ladder and jobs[0] in left else left

    def _is_over(self, past: list[TrialResult]) -> bool:
        cap, goal = self._sweep.run_cap, self._sweep.goal
        earlier = {tuple(each.trial.runs) for each in past[:-_MOST_IDLE_DRAWS]}
        if cap is None and earlier and earlier == {tuple(each.trial.runs) for each in past}:
            log.warning('the search "%s" finds no new point, and ends', self._search.name)
            return True
        reached = any(each.score is not None and goal.is_reached(each.score) for each in past)
        return reached or (cap is not None and len(past) >= cap)

    def _begin(self, drawn: dict[str, object], number: int) -> bool:
        assert self._log
        key, point = uuid.uuid4().hex[:12], self._sweep.point(drawn)
        trial, jobs = new_trial(self._plan, self._sweep, self._search, point, drawn, number, key)
        if not self._log.claim(trial):
            return False
        twin = next((s.trial for s in self._known.values() if s.trial.runs == trial.runs), trial)
        if twin.dropped == "pruned":  # the same runs would fall behind again
            trial = trial.model_copy(update={"dropped": "pruned", "cause": twin.cause})
        self._plan.study.save_trial(trial)
        self._known[key] = self._standing(trial)
        if trial.dropped == "invalid":
            log.warning("a drawn point is left out: %s", trial.cause)
        elif not trial.dropped:
            self._open[key] = jobs
        return True

    def _lags(self, trial: Trial, job: Job) -> str | None:
        ladder, watched = self._sweep.ladder, self._sweep.goal.watched
        curve = self._curve(trial)
        if not ladder or len(curve) == self._reported.get(trial.key, 0):
            return None
        self._reported[trial.key] = len(curve)
        with self._guarded():
            if self._log:
                self._log.refresh()
                self._log.enter(TrialResult(trial, "open", [], None), curve)
                sign = -1 if watched.maximize else 1
                curves = [curve, *self._log.other_curves(trial.key)]
                own, *others = ([sign * value for value in each] for each in curves)
                trained = job.progress().get("step") == job.config.train.steps
                if not trained and ladder.should_stop(own, others):
                    return f"its {watched.metric} fell behind, at {curve[-1]:.4g}"
        return None

    def _curve(self, trial: Trial) -> list[float]:
        """The first seed's, each time that the watched metric was logged."""
        if not self._sweep.ladder or not trial.runs:
            return []
        metric = self._sweep.goal.watched.metric
        job = trial_jobs(self._plan, self._sweep, self._search, trial.point)[0]
        record = job.outcome() if metric == "dev_ppl" else None
        points = record.curve if isinstance(record, Record) else job.history()
        return [point[metric] for point in points if metric in point]

    def _catch_up(self) -> list[Trial]:
        """Make Optuna's study and this disk agree. Gives the trials that other machines are at."""
        if not self._log:
            return []
        self._log.refresh()
        self._read_trials()
        elsewhere = self._log.take_in(self._known)
        self._read_trials()
        behind = [s for k, s in self._known.items() if k not in self._open and self._log.lacks(s)]
        for each in behind:
            self._log.enter(each, self._curve(each.trial))
        return self._catch_up() if behind else elsewhere

    def _read_trials(self) -> None:
        for trial in trials_of(self._plan.study, self._search):
            if trial.key not in self._known or self._known[trial.key].state == "open":
                self._known[trial.key] = self._standing(trial)

    def _standing(self, trial: Trial) -> TrialResult:
        def outcome(run_id: str) -> Record | Failure | None:
            return self._plan.study.record(run_id) or self._plan.study.failure(run_id)

        return trial_result(self._search, trial, outcome)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """Without its storage a search draws no more, but its open trials are finished."""
        try:
            with self._storage.lock:
                yield
        except UserError:
            raise
        except Exception as error:
            self._log, self.trouble = None, self._storage.explain(error)
            log.warning('%s; the search "%s" draws no more', self.trouble, self._search.name)
