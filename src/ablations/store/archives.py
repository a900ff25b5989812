"""Finished runs as one zip of their files in `results/`, for machines that share no disk."""

import io
import zipfile
from collections.abc import Collection, Iterable
from pathlib import Path

from ablations.config.identity import differences
from ablations.errors import UserError
from ablations.store.files import Damaged, StoredT, parse_json
from ablations.store.records import Base, Failure, Grid, Record, Search, Study, Trial


def pack(study: Study, run_ids: Collection[str], sweeps: Iterable[str] = ()) -> bytes:
    """Pack the runs, with the study's base and the sweeps and trials that they belong to."""
    names = ["study.json"]
    names += [f"{folder}/{name}.json" for name in sweeps for folder in ("sweeps", "searches")]
    for run_id in run_ids:
        names += [f"records/{run_id}.json", f"records/{run_id}.npz", f"failures/{run_id}.json"]
    trials = (trial for trial in study.trials() if set(trial.runs) & set(run_ids))
    names += [f"trials/{trial.search}/{trial.key}.json" for trial in trials]
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            if (study.results / name).exists():
                archive.writestr(name, (study.results / name).read_bytes())
    return buffer.getvalue()


def unpack(content: bytes, study: Study, origin: str) -> int:
    """Add what the study lacks, and count the new records. Nothing that it has is replaced."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            files = {name: archive.read(name) for name in archive.namelist()}
        base = parse_json(files["study.json"], Base, Path(origin, "study.json"))
        records = _items(files, "records", Record, origin)
        sentences = [files[f"records/{record.id}.npz"] for record in records]
    except (zipfile.BadZipFile, KeyError, Damaged):
        raise Damaged(f"{origin} is damaged, and is left out") from None
    if not study.exists():
        study.save_base(base)
    elif changed := differences(study.base().config, base.config):
        raise UserError(
            f'{origin} is from a study "{study.name}" with another base ({", ".join(changed)}); '
            "fetch it in another folder"
        )
    _add_sweeps(files, study, origin)
    for failure in _items(files, "failures", Failure, origin):
        if not study.record(failure.id) and not study.failure(failure.id):
            study.save_failure(failure)
    new = [pair for pair in zip(records, sentences, strict=True) if not study.record(pair[0].id)]
    for record, arrays in new:
        study.copy_record(record, arrays)
    return len(new)


def _add_sweeps(files: dict[str, bytes], study: Study, origin: str) -> None:
    for grid in _items(files, "sweeps", Grid, origin):
        study.extend_grid(grid)
    for search in _items(files, "searches", Search, origin):
        if search.name not in {known.name for known in study.searches()}:
            study.save_search(search)
    for trial in _items(files, "trials", Trial, origin):
        if trial.dropped or not study.trial_path(trial).exists():
            study.save_trial(trial)


def _items(files: dict[str, bytes], folder: str, kind: type[StoredT], origin: str) -> list[StoredT]:
    names = (name for name in files if name.startswith(f"{folder}/") and name.endswith(".json"))
    return [parse_json(files[name], kind, Path(origin, name)) for name in names]
