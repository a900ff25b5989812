"""Running a search. One stored Optuna study draws its points, and is told how they did.

The trial files and records stay the truth: the study is made again from them if it is lost, and
through a database it carries them to other machines.
"""

import base64
import logging
import math
import random
import time
import traceback
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import optuna
from optuna.exceptions import UpdateFinishedTrialError
from optuna.pruners import BasePruner, NopPruner
from optuna.samplers import BaseSampler, RandomSampler
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from ablations.config import plugins
from ablations.errors import UserError
from ablations.launch.options import Options
from ablations.store import archives
from ablations.store.files import read_if_valid
from ablations.store.jobs import Job
from ablations.store.records import Record, Search, Study, Trial
from ablations.store.trials import TrialResult, distributions, trial_result, trials_of
from ablations.sweeps.algorithms import View, WandbHyperbandPruner, latest_trials, sampler_for
from ablations.sweeps.files import Goal
from ablations.sweeps.planning import Plan, new_trial, trial_jobs
from ablations.sweeps.states import is_settled
from ablations.sweeps.storage import Storage

OPEN_AT_ONCE = 8
_MOST_IDLE_DRAWS = 200
_LONGEST_DRAW_SECONDS = 30
"""Another machine's draw that takes longer than this is taken to have been interrupted."""
_STATES = {
    "open": TrialState.RUNNING,
    "complete": TrialState.COMPLETE,
    "pruned": TrialState.PRUNED,
    "failed": TrialState.FAIL,
    "invalid": TrialState.FAIL,
}

log = logging.getLogger(__name__)


class SearchDriver:
    """Names the runs that a search needs. Any command that sees a stored trial may carry it on."""

    def __init__(self, plan: Plan, search: Search, storage: Storage, options: Options) -> None:
        self._plan, self._search, self._storage = plan, search, storage
        self._sweep = sweep = plan.sweeps[search.name]
        self._retry = options.retry
        self._sampler = None if sweep.method == "grid" else options.sampler
        self.pruner = options.pruner or (sweep.hyperband and WandbHyperbandPruner(sweep.hyperband))
        self._users_own = [each for each in (self._sampler, options.pruner) if each]
        self._most_open: float = math.inf
        if sweep.method == "bayes" or self._sampler:  # points drawn at once would learn nothing
            self._most_open = max(2, (sweep.run_cap or 4 * OPEN_AT_ONCE) // 4)
        elif options.executor == "slurm" and not options.jobs:
            self._most_open = OPEN_AT_ONCE
        # These three are kept by the trials' keys.
        self._results: dict[str, TrialResult] = {}
        self._open: dict[str, list[Job]] = {}
        self._reported: dict[str, int] = {}
        self._may_draw = True
        self._optuna: _OptunaStudy | None = None
        self.trouble: str | None = None
        """This says why the search could not go on drawing."""
        with self._guarded():
            self._optuna = _OptunaStudy(
                plan.study, search, storage, sweep.goal.watched, self.pruner
            )
            self._synchronise()

    def take_over(self, ended: Collection[str]) -> None:
        """Open every stored trial that has work left."""
        with self._guarded():
            self._synchronise()
        for trial in trials_of(self._plan.study, self._search):
            if not trial.dropped and trial.key not in self._open:
                self._update(trial)
                if self._needs(jobs := self._jobs(trial), ended):
                    self._open[trial.key] = jobs

    def wanted(self, ended: Collection[str]) -> list[Job]:
        """Return the runs that the open trials need. This command has tried those in `ended`."""
        return [job for jobs in self._open.values() for job in self._needs(jobs, ended)]

    def draw(self) -> bool:
        """Ask for one more point. Return False if the search is over or should wait for scores."""
        with self._guarded():
            while self._may_draw and self._optuna and len(self._open) < self._most_open:
                elsewhere = self._synchronise()
                if self._optuna.wait_for_other_draws():
                    continue
                past = [*(result.trial for result in self._results.values()), *elsewhere]
                past.sort(key=lambda trial: trial.number)
                # The lowest number that is free, so that a trial which was lost is drawn again.
                number = min(set(range(len(past) + 1)) - {trial.number for trial in past})
                sampler = self._sampler or sampler_for(self._sweep, past, number)
                if sampler is None or self._optuna.is_exhausted or self._is_over(past):
                    self._may_draw = False
                elif trial := self._optuna.ask(sampler, partial(self._new, number=number)):
                    self._begin(trial)
                    return True
                else:  # another machine was drawing too
                    time.sleep(random.uniform(0, 0.5))
        return False

    def review(self, running: Collection[str], ended: Collection[str]) -> list[str]:
        """Close the trials that are over, and return the runs of those that were just pruned."""
        pruned = []
        for key, jobs in list(self._open.items()):
            trial = self._results[key].trial
            # Another command may have pruned it.
            trial = read_if_valid(self._plan.study.trial_path(trial), Trial) or trial
            if jobs[0].id in running and (cause := self._cause_to_prune(trial, jobs[0])):
                trial = trial.model_copy(update={"dropped": "pruned", "cause": cause})
                self._plan.study.save_trial(trial)
                pruned.append(jobs[0].id)
            elif not trial.dropped and self._needs(jobs, ended):
                continue
            del self._open[key]
            self._update(trial)
            with self._guarded():
                self._synchronise()
        return pruned

    def _needs(self, jobs: list[Job], ended: Collection[str]) -> list[Job]:
        """Return nothing once a seed has failed. With a pruner, the first seed goes ahead."""
        left = [job for job in jobs if not isinstance(job.outcome(), Record)]
        if any(job.id in ended or is_settled(job, retry=self._retry) for job in left):
            return []
        return left[:1] if self.pruner and jobs[0] in left else left

    def _is_over(self, past: list[Trial]) -> bool:
        cap, goal = self._sweep.run_cap, self._sweep.goal
        earlier = {tuple(trial.runs) for trial in past[:-_MOST_IDLE_DRAWS]}
        if cap is None and earlier and earlier == {tuple(trial.runs) for trial in past}:
            log.warning('the search "%s" finds no new point, and ends', self._search.name)
            return True
        scores = (result.score for result in self._results.values() if result.score is not None)
        return any(map(goal.is_reached, scores)) or (cap is not None and len(past) >= cap)

    def _new(self, drawn: dict[str, Any], number: int) -> Trial:
        point, key = self._sweep.point(drawn), uuid.uuid4().hex[:12]
        trial = new_trial(self._plan, self._search, point, drawn, number, key)
        twin = next((r.trial for r in self._results.values() if r.trial.runs == trial.runs), trial)
        if twin.dropped == "pruned":  # the same runs would fall behind again
            return trial.model_copy(update={"dropped": "pruned", "cause": twin.cause})
        return trial

    def _begin(self, trial: Trial) -> None:
        self._plan.study.save_trial(trial)
        self._update(trial)
        if trial.dropped == "invalid":
            log.warning("a drawn point is left out: %s", trial.cause)
        elif not trial.dropped:
            self._open[trial.key] = self._jobs(trial)

    def _cause_to_prune(self, trial: Trial, job: Job) -> str | None:
        curve = self._curve(trial)
        if len(curve) == self._reported.get(trial.key, 0):
            return None
        self._reported[trial.key] = len(curve)
        is_trained = job.progress().get("step") == job.config.train.steps
        with self._guarded():
            if self._optuna and self._optuna.report(trial, curve).should_prune() and not is_trained:
                return f"its {self._sweep.goal.watched.metric} fell behind, at {curve[-1]:.4g}"
        return None

    def _curve(self, trial: Trial) -> list[float]:
        """Return each value of the watched metric that the first seed has logged."""
        if not self.pruner or not trial.runs:
            return []
        metric, job = self._sweep.goal.watched.metric, self._jobs(trial)[0]
        record = job.outcome() if metric == "dev_ppl" else None
        points = record.curve if isinstance(record, Record) else job.history()
        return [point[metric] for point in points if metric in point]

    def _synchronise(self) -> list[Trial]:
        """Make Optuna's study and this disk agree, and return the trials of other machines."""
        if not self._optuna:
            return []
        self._read_trials()
        elsewhere = self._optuna.fetch_trials(known=self._results)
        self._read_trials()
        closed = (result for key, result in self._results.items() if key not in self._open)
        news = [result for result in closed if self._optuna.is_behind(result)]
        for result in news:
            self._optuna.tell(result, self._curve(result.trial))
        return self._synchronise() if news else elsewhere

    def _read_trials(self) -> None:
        for trial in trials_of(self._plan.study, self._search):
            if trial.key not in self._results or self._results[trial.key].state == "open":
                self._update(trial)

    def _update(self, trial: Trial) -> None:
        self._results[trial.key] = trial_result(self._search, trial, self._plan.study.outcome)

    def _jobs(self, trial: Trial) -> list[Job]:
        return trial_jobs(self._plan, self._search, trial.point)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """Without its study a search draws no more, but its open trials are finished."""
        try:
            with self._storage.lock:
                yield
        except UserError:
            raise
        except Exception as error:
            self._optuna, self.trouble = None, self._explain(error)
            log.warning('%s; the search "%s" draws no more', self.trouble, self._search.name)

    def _explain(self, error: Exception) -> str:
        """Blame the storage for what was raised in it, and otherwise a user's sampler or pruner."""
        frames = traceback.walk_tb(error.__traceback__)
        modules = [frame.f_globals.get("__name__", "") for frame, _ in frames]
        is_stored = any(name.startswith(("optuna.storages", "sqlalchemy")) for name in modules)
        if is_stored or isinstance(error, OSError) or not self._users_own:
            return self._storage.explain(error)
        names = " or ".join(type(each).__name__ for each in self._users_own)
        problem = f"{names} led to {plugins.explain(error, modules[-1])}"
        if self._sampler and any("choices" in axis for axis in self._search.axes.values()):
            problem += "; a sampler sees listed values as their JSON text"
        return problem


class _OptunaStudy:
    """A search's stored study. Each of its trials has our `Trial` and its key in `user_attrs`."""

    def __init__(
        self,
        study: Study,
        search: Search,
        storage: Storage,
        watched: Goal,
        pruner: BasePruner | None,
    ) -> None:
        self._files, self._storage, self._space = study, storage, distributions(search.axes)
        name = f"{search.name}-{search.version}"
        self._study = storage.load_study(name, maximize=search.maximize)
        self._study.pruner = pruner or NopPruner()
        # A pruner goes by the study's direction. The reported values have one of their own: the
        # perplexity stands in for a BLEU that exists only at the end.
        direction = StudyDirection.MAXIMIZE if watched.maximize else StudyDirection.MINIMIZE
        view: Any = View(storage.backend, get_study_directions=lambda _: [direction])
        self._curves = optuna.Study(self._study.study_name, view, RandomSampler(), pruner)
        self._trials: dict[str, FrozenTrial] = {}
        self._count = 0
        self._drawing: list[int] = []
        """These trials have been asked for, and do not yet say which point they are."""

    @property
    def is_exhausted(self) -> bool:
        return self._study.was_stopped

    def ask(
        self, sampler: BaseSampler, make_trial: Callable[[dict[str, Any]], Trial]
    ) -> Trial | None:
        """Draw a trial. Return None if another machine has drawn one since `fetch_trials`."""
        self._study.sampler = sampler
        with suppress(UpdateFinishedTrialError):  # another machine has given up on this draw
            asked = self._study.ask(self._space)
            if asked.number > self._count:
                self._finish(asked.number, TrialState.FAIL)
                return None
            # Optuna only warns of a value outside its distribution, where this raises.
            optuna.trial.create_trial(value=0, params=asked.params, distributions=self._space)
            trial = make_trial(asked.params)
            for name, value in self._user_attrs(trial).items():
                asked.set_user_attr(name, value)
            return trial
        return None

    def wait_for_other_draws(self) -> bool:
        """Return whether `fetch_trials` met draws in progress, once those are whole or failed."""
        # Without a database, the lock that we hold shows that no one else is drawing.
        deadline = time.monotonic() + _LONGEST_DRAW_SECONDS * self._storage.is_shared
        for number in self._drawing:
            while _is_being_drawn(self._study.get_trials(deepcopy=False)[number]):
                if time.monotonic() >= deadline:
                    self._finish(number, TrialState.FAIL)
                time.sleep(0.05)
        return bool(self._drawing)

    def report(self, trial: Trial, curve: Sequence[float]) -> optuna.Trial:
        """Report the new values of a trial's curve. One that had failed is entered anew."""
        stored = latest_trials(self._study.get_trials(deepcopy=False)).get(trial.key)
        if stored is None or stored.state.is_finished():
            attrs = self._user_attrs(trial)
            self._study.add_trial(
                optuna.trial.create_trial(
                    state=TrialState.RUNNING,
                    params=trial.drawn,
                    distributions=self._space,
                    user_attrs=attrs,
                )
            )
            stored = latest_trials(self._study.get_trials(deepcopy=False))[trial.key]
        running = optuna.Trial(self._curves, stored._trial_id)
        with suppress(UpdateFinishedTrialError):  # another command has closed it
            for step in range(len(stored.intermediate_values) + 1, len(curve) + 1):
                running.report(curve[step - 1], step)
        return running

    def is_behind(self, result: TrialResult) -> bool:
        """Return whether this disk knows something of the trial that the study does not."""
        if (stored := self._trials.get(result.trial.key)) is None:
            return True
        may_change = stored.state == TrialState.RUNNING or result.state in ("complete", "open")
        return may_change and stored.state != _STATES[result.state]

    def tell(self, result: TrialResult, curve: Sequence[float]) -> None:
        trial, running = result.trial, self.report(result.trial, curve)
        if result.state == "open":
            return
        if self._storage.is_shared:
            self._storage.save_archive(trial.key, archives.pack(self._files, trial.runs))
        with suppress(UpdateFinishedTrialError):
            running.set_user_attr("trial", trial.model_dump_json())
        self._finish(running.number, _STATES[result.state], result.score)

    def fetch_trials(self, known: Collection[str]) -> list[Trial]:
        """Store the trials that this disk lacks, and return those that are still elsewhere."""
        snapshot, elsewhere = self._study.get_trials(deepcopy=False), []
        self._count, self._trials = len(snapshot), latest_trials(snapshot)
        self._drawing = [trial.number for trial in snapshot if _is_being_drawn(trial)]
        for key in self._trials.keys() - set(known):
            attrs, is_finished = self._trials[key].user_attrs, self._trials[key].state.is_finished()
            trial = Trial.model_validate_json(attrs["trial"])
            is_ours = not self._storage.is_shared or attrs["home"] == self._storage.home
            if is_ours or self._files.trial_path(trial).exists():  # its file is lost or damaged
                self._files.save_trial(trial)
            elif is_finished and (archive := self._archive(key, attrs)):
                archives.unpack(archive, self._files, f"trial {trial.number} in the storage")
                self._files.save_trial(trial)
            else:
                elsewhere.append(trial)
        return elsewhere

    def _archive(self, key: str, attrs: dict[str, Any]) -> bytes | None:
        if "parcel" in attrs:  # where earlier releases kept it
            return base64.b64decode(attrs["parcel"])
        return self._storage.load_archive(key)

    def _finish(self, number: int, state: TrialState, score: float | None = None) -> None:
        with suppress(UpdateFinishedTrialError):
            self._study.tell(number, score, state, skip_if_finished=True)

    def _user_attrs(self, trial: Trial) -> dict[str, str]:
        """Return what Optuna keeps of a trial. The key comes last, as it marks a draw as whole."""
        return {"home": self._storage.home, "trial": trial.model_dump_json(), "key": trial.key}


def _is_being_drawn(trial: FrozenTrial) -> bool:
    return trial.state == TrialState.RUNNING and "key" not in trial.user_attrs
