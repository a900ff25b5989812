"""`ablations dashboard`: the reports and Optuna's dashboard, for this machine alone."""

import errno
import logging
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from socketserver import ThreadingMixIn
from typing import Any
from urllib.parse import quote, urlsplit
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

import optuna
from optuna.storages import BaseStorage, RDBStorage

from ablations.cli import output
from ablations.errors import UserError, require
from ablations.reports import outputs, page
from ablations.store.records import Study
from ablations.sweeps.storage import journal_of, open_journal, require_driver
from ablations.tracking import summary

_HOST, _PORT = "127.0.0.1", 8080
_OUR_NAMES = (_HOST, "localhost", "::1")

log = logging.getLogger(__name__)


def serve(name: str | None, port: int | None, storage: str | None) -> None:
    studies = Study.existing(name)
    with serving(studies, port, storage) as (address, links):
        print(f"Studies: {address}/")
        for study in studies:
            print(
                f'"{study.name}"', *(f"  {k}: {v}" for k, v in links[study.name].items()), sep="\n"
            )
        print("Ctrl-C stops the servers.", flush=True)
        for study in studies:
            output.mention_offline_runs(study)
        with suppress(KeyboardInterrupt):
            threading.Event().wait()


@contextmanager
def serving(
    studies: list[Study], port: int | None, storage: str | None
) -> Iterator[tuple[str, dict[str, dict[str, str]]]]:
    """Gives the first page's address, and each study's links.

    Optuna's dashboard expects to be at the root, so each storage has a port of its own.
    """
    links: dict[str, dict[str, str]] = {}
    reports = _Reports(studies, links)
    boards = _optuna_boards(studies, storage)
    for study in studies:
        reports.refresh(study)
    with ExitStack() as stack:
        address, next_port = _start(stack, reports, _PORT if port is None else port, port is None)
        started: dict[WSGIApplication, str] = {}
        for study in studies:
            links[study.name] = {"report": f"{address}/{quote(study.name)}/report.html"}
            if board := boards.get(study.name):
                if board not in started:
                    started[board], next_port = _start(stack, board, next_port, True)
                links[study.name]["Optuna"] = f"{started[board]}/dashboard"
            links[study.name] |= summary.links(study.runs)
        yield address, links


class _Reports:
    """Serves no file but the reports."""

    def __init__(self, studies: list[Study], links: dict[str, dict[str, str]]) -> None:
        self._studies = {f"/{study.name}/report.html": study for study in studies}
        self._links, self._lock = links, threading.Lock()

    def refresh(self, study: Study) -> None:
        with self._lock:  # matplotlib's style is shared by all threads
            if not outputs.is_current(study):
                outputs.write_report(outputs.write_tables(study))

    def __call__(self, environ: WSGIEnvironment, start: StartResponse) -> Iterable[bytes]:
        path = environ["PATH_INFO"].encode("latin-1").decode(errors="replace")
        if path == "/":
            return _answer(start, "200 OK", page.index(self._links).encode(), "html")
        if (study := self._studies.get(path)) is None:
            return _answer(start, "404 Not Found", b"There is no such report.")
        try:
            self.refresh(study)
            return _answer(start, "200 OK", outputs.report_path(study).read_bytes(), "html")
        except (UserError, OSError) as error:
            return _answer(start, "500 Internal Server Error", f"error: {error}".encode())


def _optuna_boards(studies: list[Study], url: str | None) -> dict[str, WSGIApplication]:
    """By the name of the study. A study that came without its `runs/` has none."""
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
    boards = {}
    for study in studies:
        journal = journal_of(study)
        try:
            journal.stat()
            boards[study.name] = optuna_dashboard.wsgi(open_journal(journal))
        except (FileNotFoundError, ValueError, KeyError):
            log.warning("%s is absent or damaged; repeat a sweep to make it again", journal)
    return boards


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


class _Server(ThreadingMixIn, WSGIServer):
    daemon_threads = True


class _Quiet(WSGIRequestHandler):
    def log_message(self, format: str, *args: Any) -> None:
        pass


def _start(stack: ExitStack, app: WSGIApplication, port: int, or_any: bool) -> tuple[str, int]:
    """Gives the address, and the port to try for the next server."""

    def guarded(environ: WSGIEnvironment, start: StartResponse) -> Iterable[bytes]:
        # Any web page can point a name of its own at this address, and then read what is here.
        with suppress(ValueError):
            if urlsplit(f"//{environ.get('HTTP_HOST', _HOST)}").hostname in _OUR_NAMES:
                return app(environ, start)
        return _answer(start, "403 Forbidden", f"Use {_HOST} or localhost.".encode())

    try:
        server = _Server((_HOST, port), _Quiet)
    except OSError as error:
        if or_any and port and error.errno in (errno.EADDRINUSE, errno.EACCES):
            return _start(stack, app, 0, False)
        raise UserError(f"port {port}: {error.strerror}; choose another with --port") from None
    server.set_app(guarded)
    stack.enter_context(server)
    threading.Thread(target=server.serve_forever, args=[0.1], daemon=True).start()
    stack.callback(server.shutdown)
    return f"http://{_HOST}:{server.server_port}", (port + 1) % 65536 if port else 0


def _answer(start: StartResponse, status: str, body: bytes, kind: str = "plain") -> list[bytes]:
    headers = {"Content-Type": f"text/{kind}; charset=utf-8", "Content-Length": str(len(body))}
    start(status, [*headers.items(), ("Cache-Control", "no-store")])
    return [body]
