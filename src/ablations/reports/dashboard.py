"""A server for the reports and for Optuna's dashboards, which answers this machine alone."""

import errno
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from socketserver import ThreadingMixIn
from typing import Any
from urllib.parse import quote, urlsplit
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from ablations.errors import UserError
from ablations.reports import outputs
from ablations.store.records import Study
from ablations.tracking import summary

_HOST, _PORT = "127.0.0.1", 8080
_OUR_NAMES = (_HOST, "localhost", "::1")

Links = dict[str, dict[str, str]]  # for each study, its addresses by their names


@contextmanager
def serving(
    studies: Sequence[Study],
    port: int | None,
    optuna_apps: Mapping[str, WSGIApplication],
    table1: outputs.Table1Section,
) -> Iterator[tuple[str, Links]]:
    """Serve the studies, and yield the first page's address and each study's links.

    Optuna's dashboard expects to be at the root, so each of `optuna_apps` has a port of its own.
    """
    links: Links = {}
    reports = _Reports(studies, links, table1)
    for study in studies:
        reports.refresh(study)
    with ExitStack() as stack:
        first_port = _PORT if port is None else port
        address, next_port = _start(stack, reports, first_port, or_any=port is None)
        started: dict[WSGIApplication, str] = {}
        for study in studies:
            links[study.name] = {"report": f"{address}/{quote(study.name)}/report.html"}
            if app := optuna_apps.get(study.name):
                if app not in started:
                    started[app], next_port = _start(stack, app, next_port, or_any=True)
                links[study.name]["Optuna"] = f"{started[app]}/dashboard"
            links[study.name] |= summary.links(study.runs)
        yield address, links


class _Reports:
    """A WSGI application that serves the list of studies and their reports, and no other file."""

    def __init__(
        self, studies: Sequence[Study], links: Links, table1: outputs.Table1Section
    ) -> None:
        self._studies = {f"/{study.name}/report.html": study for study in studies}
        self._links, self._table1, self._lock = links, table1, threading.Lock()

    def refresh(self, study: Study) -> None:
        with self._lock:  # matplotlib's style is shared by all threads
            if not outputs.is_current(study):
                outputs.write_report(outputs.write_tables(study), self._table1)

    def __call__(self, environ: WSGIEnvironment, start: StartResponse) -> Iterable[bytes]:
        path = environ["PATH_INFO"].encode("latin-1").decode(errors="replace")
        if path == "/":
            index = outputs.render("index.html", studies=self._links)
            return _answer(start, "200 OK", index.encode(), "html")
        if (study := self._studies.get(path)) is None:
            return _answer(start, "404 Not Found", b"There is no such report.")
        try:
            self.refresh(study)
            return _answer(start, "200 OK", outputs.report_path(study).read_bytes(), "html")
        except (UserError, OSError) as error:
            return _answer(start, "500 Internal Server Error", f"error: {error}".encode())


class _Server(ThreadingMixIn, WSGIServer):
    daemon_threads = True


class _QuietHandler(WSGIRequestHandler):
    def log_message(self, format: str, *args: Any) -> None:
        pass


def _start(stack: ExitStack, app: WSGIApplication, port: int, *, or_any: bool) -> tuple[str, int]:
    """Start a server, and return its address and the port to try for the next server."""

    def guarded(environ: WSGIEnvironment, start: StartResponse) -> Iterable[bytes]:
        # Any web page can point a name of its own at this address, and then read what is here.
        with suppress(ValueError):
            if urlsplit(f"//{environ.get('HTTP_HOST', _HOST)}").hostname in _OUR_NAMES:
                return app(environ, start)
        return _answer(start, "403 Forbidden", f"Use {_HOST} or localhost.".encode())

    try:
        server = _Server((_HOST, port), _QuietHandler)
    except OSError as error:
        if or_any and port and error.errno in (errno.EADDRINUSE, errno.EACCES):
            return _start(stack, app, 0, or_any=False)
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
