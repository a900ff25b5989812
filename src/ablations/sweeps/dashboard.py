"""Optuna's dashboard, read-only, over the storage that a study's sweeps wrote to."""

import json
import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

import optuna
from optuna.storages import BaseStorage, RDBStorage

from ablations.errors import UserError, require
from ablations.store.records import Study
from ablations.sweeps.storage import journal_of, open_journal, require_driver

_READ_ONLY = "This dashboard is read-only. To delete runs, use `ablations remove`."

log = logging.getLogger(__name__)


def optuna_apps(
    studies: Sequence[Study], url: str | None
) -> Callable[[Study], WSGIApplication | None]:
    """Return a function that gives a study's dashboard, once the study has a journal.

    It warns of those of `studies` that have none now, such as one that came without `runs/`.
    """
    try:
        require("optuna_dashboard", "optuna-dashboard", "Optuna's dashboard")
    except UserError as error:
        if url:
            raise
        log.warning("%s", error)
        return lambda _: None
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    if url:
        shared = _read_only_app(_database(url))
        return lambda _: shared
    apps: dict[str, WSGIApplication] = {}

    def app_of(study: Study) -> WSGIApplication | None:
        if study.name not in apps and journal_of(study).exists():
            with suppress(ValueError, KeyError):
                apps[study.name] = _read_only_app(open_journal(journal_of(study)))
        return apps.get(study.name)

    for study in studies:
        if not app_of(study):
            message = "%s is absent or damaged; repeat a sweep to make it again"
            log.warning(message, journal_of(study))
    return app_of


def _read_only_app(storage: BaseStorage) -> WSGIApplication:
    """Every route of Optuna's that changes something has another method than GET."""
    import optuna_dashboard

    app = optuna_dashboard.wsgi(storage)

    def read_only(environ: WSGIEnvironment, start: StartResponse) -> Iterable[bytes]:
        if environ["REQUEST_METHOD"] in ("GET", "HEAD"):
            return app(environ, start)
        headers = {"Allow": "GET, HEAD", "Content-Type": "application/json"}
        start("405 Method Not Allowed", [*headers.items()])
        return [json.dumps({"reason": _READ_ONLY}).encode()]  # its page shows the reason

    return read_only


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
