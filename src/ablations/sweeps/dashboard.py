"""Optuna's dashboard, over the storage that a study's sweeps wrote to."""

import logging
from collections.abc import Sequence
from wsgiref.types import WSGIApplication

import optuna
from optuna.storages import BaseStorage, RDBStorage

from ablations.errors import UserError, require
from ablations.store.records import Study
from ablations.sweeps.storage import journal_of, open_journal, require_driver

log = logging.getLogger(__name__)


def optuna_apps(studies: Sequence[Study], url: str | None) -> dict[str, WSGIApplication]:
    """Return each study's dashboard by its name. A study that came without `runs/` has none."""
    try:
        require("optuna_dashboard", "optuna-dashboard", "Optuna's dashboard")
    except UserError as error:
        if url:
            raise
        log.warning("%s", error)
        return {}
    import optuna_dashboard

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    if url:
        return dict.fromkeys((s.name for s in studies), optuna_dashboard.wsgi(_database(url)))
    apps = {}
    for study in studies:
        journal = journal_of(study)
        try:
            journal.stat()
            apps[study.name] = optuna_dashboard.wsgi(open_journal(journal))
        except (FileNotFoundError, ValueError, KeyError):
            log.warning("%s is absent or damaged; repeat a sweep to make it again", journal)
    return apps


def _database(url: str) -> BaseStorage:
    require_driver(url)
    try:
        storage = RDBStorage(url, skip_table_creation=True)
        storage.get_all_studies()
    except Exception as error:  # each driver has its own; their text may hold the password
        raise UserError(
            f"--storage cannot be opened ({type(error).__name__}); give the URL that the sweep had"
        ) from None
    return storage
