"""Equal ids are one run, so a study takes what another study in its folder has finished."""

import logging
import os
import shutil
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from filelock import Timeout

from ablations.config.identity import weights_id
from ablations.errors import UserError
from ablations.store.evaluations import SPLITS
from ablations.store.files import atomic_write
from ablations.store.jobs import Job
from ablations.store.records import RESULTS, Base, Record, Study

log = logging.getLogger(__name__)


class Offer(NamedTuple):
    """What another study has of a run: its whole record, its weights, or both."""

    study: Study
    record: Record | None
    weights: Path | None


def offers(jobs: Iterable[Job]) -> dict[str, Offer]:
    """Return by run id the best that other studies have, for the jobs that have no record."""
    bases, found = _bases(), {}
    for job in jobs:
        if not isinstance(job.outcome(), Record):
            each = [_offer(job, study, base) for study, base in bases if study.name != job.study]
            useful = [offer for offer in each if offer.record or offer.weights]
            if useful:
                found[job.id] = max(useful, key=lambda o: (bool(o.record), bool(o.weights)))
    return found


def take(jobs: Sequence[Job]) -> None:
    """Bring the offers into the jobs' own study. A run that gets only weights is left to score."""
    found, counts = offers(jobs), Counter[str]()
    for job in (job for job in jobs if job.id in found):
        study, record, weights = found[job.id]
        with suppress(Timeout), job.lock().acquire(blocking=False):  # or else it is being trained
            counts[study.name] += bool(record or not job.weights.exists())
            if weights and not job.weights.exists():
                _link(weights, job.weights)
            if record:
                for name in (
                    f"{split}.{kind}" for split in SPLITS for kind in ("src", "hyp", "ref")
                ):
                    if (text := study.runs / job.id / name).exists():
                        _link(text, job.folder / name)
                if job.id != job.weights_id and job.weights.exists():
                    job.link_shared_weights()
                job.remove_resume_state()
                Study(job.study).copy_record(record, study.sentences_path(job.id).read_bytes())
    for name, count in (+counts).items():
        log.warning('taking the results of %d run(s) from the study "%s"', count, name)


def _bases() -> list[tuple[Study, Base]]:
    bases = []
    for path in sorted(RESULTS.glob("*/study.json")):
        with suppress(UserError, OSError):  # another study's trouble is not this one's
            study = Study(path.parent.name)
            bases.append((study, study.base()))
    return bases


def _offer(job: Job, study: Study, base: Base) -> Offer:
    if job.config.plugins and not job.code:  # its id does not say which code it stands for
        return Offer(study, None, None)
    record = None
    weights = study.weights(weights_id(base.config, job.config, job.fingerprint, job.code))
    with suppress(UserError, OSError):
        record = study.record(job.id)
    is_whole = record and job.is_answered_by(record)
    return Offer(study, record if is_whole else None, weights if weights.exists() else None)


def _link(original: Path, path: Path) -> None:
    """Make a hard link, which takes no room and outlives the other study, or else a copy."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(original, path)
    except OSError:
        with original.open("rb") as source, atomic_write(path) as copy:
            shutil.copyfileobj(source, copy)
