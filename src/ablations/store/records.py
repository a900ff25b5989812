"""What a study keeps under `results/<study>/`. Records are the only truth; all else is a view."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from filelock import FileLock
from pydantic import BaseModel, Field

from ablations.config.schema import Config, Extra
from ablations.config.sources import Code
from ablations.errors import UserError, suggest
from ablations.store.files import (
    Stored,
    atomic_write,
    is_plain_name,
    is_valid_zip,
    read_arrays,
    read_folder,
    read_if_valid,
    read_json,
    write_arrays,
    write_json,
)

RESULTS, RUNS = Path("results"), Path("runs")
_WEIGHTS = "weights.ckpt"

Name = Annotated[str, Field(pattern=r"^[^/\x00]*[^./\x00][^/\x00]*$")]
"""A name becomes part of a path, and may have come from another machine."""

StudyNames = str | Sequence[str] | None

log = logging.getLogger(__name__)


class Base(Stored):
    """`study.json`. The config is as written, so its nulls still follow changes."""

    config: Config
    fingerprint: str
    recipe: int
    synthetic: bool
    revisions: int = 0
    """The shipped configs had been revised this many times when the study began."""
    extra: Extra = Extra()
    """These are all the free keys that it was given. `config` has those that its plug-ins name."""
    plugins: dict[str, Code] = Field(default_factory=dict)
    """This is the code of each plug-in, as of the last command that planned a run with it."""

    first_seen: dict[str, str | None] = Field(default_factory=dict)
    """By the hash of a layer's file, this is its whole code when that file was first planned."""

    @property
    def written(self) -> Config:
        """Variants are made from this config."""
        return self.config.model_copy(update={"extra": self.extra})

    def code_of(self, config: Config) -> dict[str, str]:
        known = {name: self.plugins.get(name) for name in config.plugins.values()}
        return {name: code.identity for name, code in known.items() if code and code.identity}

    def counts(self, outcome: "Outcome") -> bool:
        """Return False for a run of another recipe version, on other data, or of other code."""
        if (outcome.recipe, outcome.fingerprint) != (self.recipe, self.fingerprint):
            return False
        if isinstance(outcome, Record) and outcome.lacks_code:
            code = self.plugins.get(outcome.config.model.encoder_layer)
            if code is None or code.file != outcome.layer_source:
                return False
            # Its hash leaves out the modules that the file imports, which may have changed since.
            return self.first_seen.get(str(code.file), code.identity) == code.identity
        return outcome.lacks_code or outcome.code == self.code_of(outcome.config)


class GridRow(BaseModel):
    """What a design or `tune` says of one row of the table."""

    changes: dict[str, Any]
    label: str | None = None
    against: int | None = None
    """It is judged against this other row of the grid, or else against base."""
    factors: list[str] = Field(default_factory=list)
    """In a design, it has the changes of these names."""
    is_tuned_base: bool = False
    at_edge: list[str] = Field(default_factory=list)
    """For these keys, `tune` chose the lowest or the highest value that it tried."""


class Grid(Stored):
    """`sweeps/<name>.json`."""

    name: Name
    group: str
    method: Literal["grid"] = "grid"
    variants: list[dict[str, Any]]
    """Each variant is given by its changes to the base."""
    seeds: list[int]
    design: str | None = None
    rows: list[GridRow] = Field(default_factory=list)
    """A variant that these leave out is a plain row, judged against base."""
    matched: list[str] = Field(default_factory=list)
    tuned: list[str] = Field(default_factory=list)
    """The values of these keys follow from the others, so they are no factors."""


class Search(Stored):
    """`searches/<name>.json`: a sweep that draws its points, or stops them early."""

    name: Name
    method: Literal["grid", "random", "bayes"]
    version: str
    """This hashes what the search asks, so an edit of its file outdates its trials."""
    metric: str
    maximize: bool
    seeds: list[int]
    run_cap: int | None
    axes: dict[str, dict[str, Any]]
    """A parameter's axis offers one of `choices`, or a number from `low` to `high`."""

    @property
    def extent(self) -> str:
        return f"up to {self.run_cap} points" if self.run_cap else "points until it is over"


class Trial(Stored):
    """`trials/<search>/<key>.json`: one point that a search drew."""

    search: Name
    version: str = ""
    key: Name
    """The key tells this draw from all others, on any machine."""
    number: int
    point: dict[str, Any]
    """The point has the value of each parameter."""
    drawn: dict[str, Any] = Field(default_factory=dict)
    """This is the point's place on each of the search's axes."""
    runs: list[str]
    """There is one run id for each seed."""
    dropped: Literal["pruned", "invalid"] | None = None
    cause: str = ""


class Outcome(Stored):
    id: Name
    config: Config
    fingerprint: str
    recipe: int
    code: dict[str, str] = Field(default_factory=dict)
    """This has what each of its plug-ins is known by in its id."""

    @property
    def lacks_code(self) -> bool:
        """The first release left a layer's code out of the id."""
        return not self.code and "encoder_layer" in self.config.model.plugins


class Record(Outcome):
    """`records/<id>.json`: one finished run."""

    metrics: dict[str, int | float]
    vocabulary: str
    """Perplexities can be compared only if they share this hash of the pieces."""
    signature: str
    """sacreBLEU's signature says how the BLEU was taken."""
    curve: list[dict[str, int | float]]
    provenance: dict[str, Any]

    @property
    def layer_source(self) -> str | None:
        """This hashes the file of a user's own layer."""
        return self.provenance.get("layer_source")

    @property
    def devices(self) -> int:
        return self.provenance.get("devices", 1)

    @property
    def device_seconds(self) -> float:
        return self.metrics["train_seconds"] * self.devices

    def logged_metrics(self) -> dict[str, float]:
        return {logged_name(name): value for name, value in without_test(self.metrics).items()}


class Failure(Outcome):
    """`failures/<id>.json`. A crashed run is tried again; a diverged one only on request.

    A pruned one was stopped by a search, and is trained if another sweep wants it.
    """

    kind: Literal["diverged", "crashed", "pruned"]
    step: int
    cause: str


def logged_name(name: str) -> str:
    """Turn `dev_bleu` into `dev/bleu`, by which loggers group their panels."""
    return name.replace("_", "/", 1) if name.startswith(("train_", "dev_", "test_")) else name


def without_test(metrics: dict[str, int | float]) -> dict[str, int | float]:
    """Test scores are shown only on request, so that nothing is tuned on them by accident."""
    return {name: value for name, value in metrics.items() if not name.startswith("test_")}


class Study:
    """The files of one study, below the working directory."""

    def __init__(self, name: str) -> None:
        if not is_plain_name(name):
            raise UserError(f'"{name}" cannot name a study; use a folder name such as my-study')
        self.name = name
        self.results, self.runs = RESULTS / name, RUNS / name

    @staticmethod
    def existing(names: StudyNames = None) -> list["Study"]:
        """Return the study of that name, those of these names, or all of them."""
        known = sorted(path.parent.name for path in RESULTS.glob("*/study.json"))
        if not known:
            raise UserError(f"no study in {RESULTS}/ yet; start one with `ablations sweep heads`")
        wanted = dict.fromkeys([names] if isinstance(names, str) else names or known)
        for name in (name for name in wanted if name not in known):
            raise UserError(f'unknown study "{name}"; {suggest(str(name), known)}')
        return list(map(Study, wanted))

    def exists(self) -> bool:
        return (self.results / "study.json").exists()

    def lock(self) -> FileLock:
        """Hold this to change the study's own files, as another command may be doing so too."""
        return FileLock(self.runs / "study.lock")

    def weights(self, run_id: str) -> Path:
        return self.runs / run_id / _WEIGHTS

    def removed_weights(self, run_id: str) -> Path:
        """This file stands where the user has removed a finished run's weights."""
        return self.weights(run_id).with_suffix(".removed")

    def weights_lock(self, run_id: str) -> FileLock:
        """Hold this to train or score the weights. The system frees it if its holder dies."""
        return FileLock(self.weights(run_id).with_name("lock"))

    def has_weights(self) -> bool:
        return any(self.runs.glob(f"*/{_WEIGHTS}"))

    def base(self) -> Base:
        return read_json(self.results / "study.json", Base)

    def grids(self) -> list[Grid]:
        return read_folder(self.results / "sweeps", Grid)

    def searches(self) -> list[Search]:
        return read_folder(self.results / "searches", Search)

    def trials(self) -> list[Trial]:
        folders = sorted(self.results.glob("trials/*"))
        return [trial for folder in folders for trial in read_folder(folder, Trial)]

    def records(self) -> dict[str, Record]:
        """Return the records that can be read whole. The others are named, and count as not run."""
        return {
            r.id: r
            for r in read_folder(self.results / "records", Record)
            if self._has_sentences(r.id)
        }

    def failures(self) -> dict[str, Failure]:
        return {failure.id: failure for failure in read_folder(self.results / "failures", Failure)}

    def record(self, run_id: str) -> Record | None:
        record = read_if_valid(self.results / "records" / f"{run_id}.json", Record)
        return record if record and self._has_sentences(run_id) else None

    def failure(self, run_id: str) -> Failure | None:
        return read_if_valid(self.results / "failures" / f"{run_id}.json", Failure)

    def outcome(self, run_id: str) -> Record | Failure | None:
        return self.record(run_id) or self.failure(run_id)

    def sentences(self, run_id: str) -> dict[str, np.ndarray]:
        """Return a record's per-sentence arrays, such as `dev_bleu` and `dev_nll`."""
        return read_arrays(self.sentences_path(run_id))

    def save_base(self, base: Base) -> None:
        if self.exists():
            old = self.base()
            kept = {"revisions": old.revisions, "plugins": old.plugins | base.plugins}
            base = base.model_copy(update=kept | {"first_seen": base.first_seen | old.first_seen})
        write_json(self.results / "study.json", base)

    def save_grid(self, grid: Grid) -> None:
        write_json(self.grid_path(grid.name), grid)

    def grid_path(self, name: str) -> Path:
        return self.results / "sweeps" / f"{name}.json"

    def extend_grid(self, grid: Grid) -> None:
        """Save it, keeping the variants and seeds that a stored one of its name lists."""
        old = read_if_valid(self.grid_path(grid.name), Grid) or grid
        variants = [*old.variants, *(new for new in grid.variants if new not in old.variants)]
        seeds = sorted({*old.seeds, *grid.seeds})
        self.save_grid(old.model_copy(update={"variants": variants, "seeds": seeds}))

    def save_search(self, search: Search) -> None:
        write_json(self.results / "searches" / f"{search.name}.json", search)

    def save_trial(self, trial: Trial) -> None:
        write_json(self.trial_path(trial), trial)

    def trial_path(self, trial: Trial) -> Path:
        return self.results / "trials" / trial.search / f"{trial.key}.json"

    def save_record(self, record: Record, sentences: dict[str, Any]) -> None:
        write_arrays(self.sentences_path(record.id), record, sentences)
        self._finish(record)

    def copy_record(self, record: Record, sentences: bytes) -> None:
        """Save a record with its arrays as another machine stored them."""
        with atomic_write(self.sentences_path(record.id)) as file:
            file.write(sentences)
        self._finish(record)

    def save_failure(self, failure: Failure) -> None:
        write_json(self.results / "failures" / f"{failure.id}.json", failure)

    def forget_failure(self, run_id: str) -> None:
        (self.results / "failures" / f"{run_id}.json").unlink(missing_ok=True)

    def _finish(self, record: Record) -> None:
        write_json(self.results / "records" / f"{record.id}.json", record)
        self.forget_failure(record.id)

    def sentences_path(self, run_id: str) -> Path:
        return self.results / "records" / f"{run_id}.npz"

    def _has_sentences(self, run_id: str) -> bool:
        path = self.sentences_path(run_id)
        if not (valid := is_valid_zip(path)):
            log.warning("%s is missing or damaged, so its run counts as not done", path)
        return valid
