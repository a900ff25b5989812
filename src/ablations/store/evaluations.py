"""Scores of finished runs on further test sets, in `results/<study>/evaluations/<name>/`."""

from pathlib import Path
from typing import Any

import numpy as np

from ablations.errors import UserError
from ablations.store.files import (
    Stored,
    is_plain_name,
    is_valid_zip,
    read_arrays,
    read_folder,
    write_arrays,
    write_json,
)

SPLITS = ("dev", "test")
"""A run scores these sets by itself."""


class Evaluation(Stored):
    """`<id>.json`. The per-sentence arrays lie beside it, and hold no text."""

    id: str
    pairs: str
    """This is a hash of the set's sentences."""
    metrics: dict[str, float]
    signature: str


class Evaluations:
    """Those on one set, of the study whose folder is `results`."""

    def __init__(self, results: Path, name: str) -> None:
        if not is_plain_name(name) or name.lower() in SPLITS or len(name.encode()) > 100:
            raise UserError(f'"{name}" cannot name a test set; choose one such as --name news')
        self.name, self.folder = name, results / "evaluations" / name

    @staticmethod
    def names(results: Path) -> list[str]:
        return sorted({path.parent.name for path in results.glob("evaluations/*/*.json")})

    def read(self) -> dict[str, Evaluation]:
        found = read_folder(self.folder, Evaluation)
        return {each.id: each for each in found if is_valid_zip(self.folder / f"{each.id}.npz")}

    def sentences(self, run_id: str) -> dict[str, np.ndarray]:
        return read_arrays(self.folder / f"{run_id}.npz")

    def save(self, evaluation: Evaluation, sentences: dict[str, Any]) -> None:
        write_arrays(self.folder / f"{evaluation.id}.npz", evaluation, sentences)
        write_json(self.folder / f"{evaluation.id}.json", evaluation)
