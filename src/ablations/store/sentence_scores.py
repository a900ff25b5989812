"""Per-sentence statistics taken after a run had finished, in `results/<study>/scores/`.

They lie apart from the records, which are never rewritten, and they hold no text.
"""

from pathlib import Path
from typing import Any

import numpy as np

from ablations.store.files import atomic_write, check_format, is_valid_zip, read_arrays

FORMAT = 1


class SentenceScores:
    """One metric's statistics on one set: `scores/<set>/<metric>/<id>.npz`.

    A run that is trained again keeps its id, but may translate otherwise. So each file also has a
    hash of the `translations` that it is about, and counts only for those.
    """

    def __init__(self, results: Path, split: str, metric_key: str) -> None:
        self.folder = results / "scores" / split / metric_key

    def read(self, run_id: str, translations: str) -> dict[str, np.ndarray] | None:
        """Return the arrays, or None if they are absent, damaged or about other translations."""
        path = self.folder / f"{run_id}.npz"
        if not is_valid_zip(path):
            return None
        arrays = read_arrays(path)
        check_format(path, int(arrays.pop("format")), FORMAT)
        return arrays if arrays.pop("translations") == translations else None

    def save(self, run_id: str, translations: str, arrays: dict[str, Any]) -> None:
        with atomic_write(self.folder / f"{run_id}.npz") as file:
            np.savez_compressed(file, format=FORMAT, translations=translations, **arrays)
