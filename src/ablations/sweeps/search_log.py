"""A search as an Optuna study: a view of its trials here, and the link to other machines."""

import base64
from collections.abc import Iterable, Sequence
from typing import Any

from optuna.trial import FrozenTrial, TrialState

from ablations.store import archives
from ablations.store.records import Search, Study, Trial
from ablations.store.trials import TrialResult, distributions
from ablations.sweeps.storage import Storage

_STATES = {
    "open": TrialState.RUNNING,
    "complete": TrialState.COMPLETE,
    "pruned": TrialState.PRUNED,
    "failed": TrialState.FAIL,
    "invalid": TrialState.FAIL,
}


class SearchLog:
    def __init__(self, study: Study, search: Search, storage: Storage) -> None:
        self._study, self._space = study, distributions(search.axes)
        self._is_shared, self._home = storage.is_shared, storage.home
        self._trials = storage.study(f"{search.name}-{search.version}", maximize=search.maximize)
        self._by_key: dict[str, FrozenTrial] = {}
        self._count = 0

    def refresh(self) -> None:
        trials = self._trials.all()
        self._count = len(trials)
        self._by_key = {
            trial.user_attrs["key"]: trial
            for trial in trials
            if "key" in trial.user_attrs and trial.user_attrs.get("turn") in (None, trial.number)
        }

    def claim(self, trial: Trial) -> bool:
        """Enter a new point. This fails if another machine has drawn one since `refresh`."""
        number = self._trials.add(**self._fields(trial, turn=self._count))
        if number != self._count:
            self._trials.close(number, TrialState.FAIL)
        return number == self._count

    def take_in(self, known: Iterable[str]) -> list[Trial]:
        """Store the trials that other machines have finished, and give those they are at."""
        elsewhere = []
        for key in self._by_key.keys() - set(known):
            logged = self._by_key[key]
            notes, running = logged.user_attrs, logged.state == TrialState.RUNNING
            trial = Trial.model_validate_json(notes["trial"])
            if self._study.trial_path(trial).exists():  # but is damaged
                self._study.save_trial(trial)
            elif running and notes["home"] == self._home:  # its command died before storing it
                self._trials.close(logged.number, TrialState.FAIL)
            elif running:
                elsewhere.append(trial)
            elif "parcel" in notes and notes["home"] != self._home:
                origin = f"trial {logged.number} in the storage"
                archives.unpack(base64.b64decode(notes["parcel"]), self._study, origin)
                self._study.save_trial(trial)
        return sorted(elsewhere, key=lambda trial: (trial.number, trial.key))

    def lacks(self, standing: TrialResult) -> bool:
        """Whether there is news of the trial to enter."""
        if (logged := self._by_key.get(standing.trial.key)) is None:
            return True
        may_change = logged.state == TrialState.RUNNING or standing.state in ("complete", "open")
        return may_change and logged.state != _STATES[standing.state]

    def enter(self, standing: TrialResult, curve: Sequence[float]) -> None:
        """Bring one trial up to date. One that failed and is tried again is entered anew."""
        trial, logged = standing.trial, self._by_key.get(standing.trial.key)
        if logged and logged.state == TrialState.RUNNING:
            number, reported = logged.number, len(logged.intermediate_values)
        else:
            number, reported = self._trials.add(**self._fields(trial)), 0
        for index in range(reported, len(curve)):
            self._trials.report(number, index + 1, curve[index])
        if standing.state != "open":
            notes = {"trial": trial.model_dump_json()}
            if self._is_shared:
                notes["parcel"] = base64.b64encode(archives.pack(self._study, trial.runs)).decode()
            self._trials.close(number, _STATES[standing.state], standing.score, **notes)

    def other_curves(self, key: str) -> list[list[float]]:
        curves = (logged.intermediate_values for k, logged in self._by_key.items() if k != key)
        return [[curve[step] for step in sorted(curve)] for curve in curves]

    def _fields(self, trial: Trial, turn: int | None = None) -> dict[str, Any]:
        notes = {"key": trial.key, "home": self._home, "turn": turn}
        return {
            "params": trial.drawn,
            "distributions": self._space,
            "user_attrs": notes | {"trial": trial.model_dump_json()},
        }
