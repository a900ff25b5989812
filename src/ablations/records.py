"""What a study keeps under `results/<study>/`. Records are the only truth; all else is a view."""

import json
import logging
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationError

from ablations.config.schema import Config
from ablations.errors import UserError, suggest
from ablations.files import is_sound_zip, replacing, write_text

FORMAT = 1
RESULTS, RUNS = Path("results"), Path("runs")

log = logging.getLogger(__name__)


class Stored(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")

    format: int = FORMAT


class Base(Stored):
    """`study.json`. The config is as written, so its nulls still follow changes."""

    config: Config
    fingerprint: str
    recipe: int
    synthetic: bool


class Grid(Stored):
    """`sweeps/<name>.json`."""

    name: str
    group: str
    method: Literal["grid"] = "grid"
    variants: list[dict[str, Any]]
    """Each variant's changes to the base."""
    seeds: list[int]


class Outcome(Stored):
    id: str
    config: Config
    fingerprint: str
    recipe: int


class Record(Outcome):
    """`records/<id>.json`: one finished run."""

    metrics: dict[str, int | float]
    vocabulary: str
    """A hash of the pieces, which perplexities must share to be compared."""
    signature: str
    """sacreBLEU's."""
    curve: list[dict[str, int | float]]
    provenance: dict[str, Any]


class Failure(Outcome):
    """`failures/<id>.json`. A crashed run is tried again; a diverged one only on request."""

    kind: Literal["diverged", "crashed"]
    step: int
    cause: str


def without_test(metrics: dict[str, int | float]) -> dict[str, int | float]:
    """Test scores are shown only on request, so that nothing is tuned on them by accident."""
    return {name: value for name, value in metrics.items() if not name.startswith("test_")}


S = TypeVar("S", bound=Stored)


class Damaged(UserError):
    """A stored file that cannot be read."""


class Study:
    """The files of one study, below the working directory."""

    def __init__(self, name: str) -> None:
        if not name.isprintable() or name[:1] in ("", ".") or set(name) & set("/\\"):
            raise UserError(f'"{name}" cannot name a study; use a folder name such as my-study')
        self.name = name
        self.results, self.runs = RESULTS / name, RUNS / name

    @staticmethod
    def existing(name: str | None = None) -> list["Study"]:
        """The study of that name, or all of them."""
        names = sorted(path.parent.name for path in RESULTS.glob("*/study.json"))
        if not names:
            raise UserError(f"no study in {RESULTS}/ yet; start one with `ablations sweep heads`")
        if name is not None and name not in names:
            raise UserError(f'unknown study "{name}"; {suggest(name, names)}')
        return [Study(found) for found in names if name in (None, found)]

    def exists(self) -> bool:
        return (self.results / "study.json").exists()

    def base(self) -> Base:
        return _read(self.results / "study.json", Base)

    def grids(self) -> list[Grid]:
        return self._read_all("sweeps", Grid)

    def records(self) -> dict[str, Record]:
        """Those that can be read whole. The others are named, and count as not yet run."""
        return {r.id: r for r in self._read_all("records", Record) if self._has_sentences(r.id)}

    def failures(self) -> dict[str, Failure]:
        return {failure.id: failure for failure in self._read_all("failures", Failure)}

    def record(self, run_id: str) -> Record | None:
        record = _read_if_sound(self.results / "records" / f"{run_id}.json", Record)
        return record if record and self._has_sentences(run_id) else None

    def failure(self, run_id: str) -> Failure | None:
        return _read_if_sound(self.results / "failures" / f"{run_id}.json", Failure)

    def sentences(self, run_id: str) -> dict[str, np.ndarray]:
        """A record's per-sentence arrays: `<split>_{bleu, nll, tokens, source_words}`."""
        with self._sentences_path(run_id).open("rb") as file, np.load(file) as arrays:
            return dict(arrays)

    def save_base(self, base: Base) -> None:
        _write(self.results / "study.json", base)

    def save_grid(self, grid: Grid) -> None:
        _write(self.results / "sweeps" / f"{grid.name}.json", grid)

    def save_record(self, record: Record, sentences: dict[str, Any]) -> None:
        with replacing(self._sentences_path(record.id)) as file:
            np.savez_compressed(file, format=FORMAT, **sentences)
        _write(self.results / "records" / f"{record.id}.json", record)
        self.forget_failure(record.id)

    def save_failure(self, failure: Failure) -> None:
        _write(self.results / "failures" / f"{failure.id}.json", failure)

    def forget_failure(self, run_id: str) -> None:
        (self.results / "failures" / f"{run_id}.json").unlink(missing_ok=True)

    def _read_all(self, folder: str, kind: type[S]) -> list[S]:
        paths = sorted((self.results / folder).glob("[!.]*.json"))
        return [item for path in paths if (item := _read_if_sound(path, kind))]

    def _sentences_path(self, run_id: str) -> Path:
        return self.results / "records" / f"{run_id}.npz"

    def _has_sentences(self, run_id: str) -> bool:
        path = self._sentences_path(run_id)
        if not (sound := is_sound_zip(path)):
            log.warning("%s is missing or damaged, so its run counts as not done", path)
        return sound


def _write(path: Path, item: Stored) -> None:
    write_text(path, item.model_dump_json(indent=1) + "\n")


def _read(path: Path, kind: type[S]) -> S:
    try:
        content = json.loads(path.read_bytes())
        if content["format"] > FORMAT:
            raise UserError(f"{path} was written by a later release; upgrade ablations to read it")
        return kind.model_validate(content)
    except (ValueError, KeyError, TypeError) as error:
        if isinstance(error, ValidationError):
            problems = error.errors()
            if all(problem["type"] in ("extra_forbidden", "literal_error") for problem in problems):
                key = ".".join(map(str, problems[0]["loc"]))
                raise UserError(
                    f'{path}: this release does not know its "{key}"; upgrade ablations to read it'
                ) from None
        raise Damaged(f"{path} is damaged; restore it, or delete it and sweep again") from None


def _read_if_sound(path: Path, kind: type[S]) -> S | None:
    try:
        return _read(path, kind)
    except FileNotFoundError:
        return None
    except Damaged:
        log.warning("%s is damaged and is left out; its sweep will write it again", path)
        return None
