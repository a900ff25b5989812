"""A server for the live pages, the reports and Optuna's dashboards, for this machine alone."""

import errno
import json
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from socketserver import ThreadingMixIn
from typing import Any
from urllib.parse import quote, urlsplit
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from ablations.errors import UserError
from ablations.reports import live, outputs
from ablations.reports.writers import render
from ablations.store.records import Study, StudyNames
from ablations.tracking import summary

_HOST, _PORT = "127.0.0.1", 8080
_OUR_NAMES = (_HOST, "localhost", "::1")

Links = dict[str, dict[str, str]]  # for each study, its addresses by their names
OptunaApp = Callable[[Study], WSGIApplication | None]


@contextmanager
def serving(
    study: StudyNames, port: int | None, optuna_app: OptunaApp, table1: outputs.Table1Section
) -> Iterator[tuple[str, Links]]:
    """Serve a study, or all that there are or will be. Yield the address and each study's links."""
    with ExitStack() as stack:
        pages = _Pages(study, table1)
        address, next_port = _start(
            stack, pages, _PORT if port is None else port, or_any=port is None
        )
        started: dict[WSGIApplication, str] = {}
        lock = threading.Lock()

        def links(study: Study) -> dict[str, str]:
            """Optuna's dashboard expects to be at the root, so each has a port of its own."""
            nonlocal next_port
            folder = f"{address}/{quote(study.name)}"
            found = {"live": f"{folder}/", "report": f"{folder}/report.html"}
            with lock:
                if app := optuna_app(study):
                    if app not in started:
                        started[app], next_port = _start(stack, app, next_port, or_any=True)
                    found["Optuna"] = f"{started[app]}/dashboard"
            return found | summary.links(study.runs)

        pages.links = links
        yield address, {each.name: links(each) for each in Study.existing(study)}


class _Pages:
    """A WSGI application that serves the studies' live pages and reports, and no other file."""

    def __init__(self, study: StudyNames, table1: outputs.Table1Section) -> None:
        self._only, self._table1, self._drawing = study, table1, threading.Lock()
        self._live: dict[str, live.LiveStudy] = {}
        self.links: Callable[[Study], dict[str, str]] = lambda _: {}

    def __call__(self, environ: WSGIEnvironment, start: StartResponse) -> Iterable[bytes]:
        path = environ["PATH_INFO"].encode("latin-1").decode(errors="replace")
        name, _, file = path.removeprefix("/").rpartition("/")
        if path == "/plotly.js":
            return _answer(start, "200 OK", _plotly(), "text/javascript")
        try:
            studies = Study.existing(self._only)
            # The first page follows whichever study is being worked on.
            chosen = [s for s in studies if s.name == name] if name else [live.latest(studies)]
            match chosen, file:
                case [study], "":
                    page = render("index.html", state=self._state(study, studies))
                    return _answer(start, "200 OK", page.encode(), "text/html")
                case [study], "state.json":
                    state = json.dumps(self._state(study, studies))
                    return _answer(start, "200 OK", state.encode(), "application/json")
                case [study], "report.html" if name:
                    return _answer(start, "200 OK", self._report(study), "text/html")
        except (UserError, OSError) as error:
            return _answer(start, "500 Internal Server Error", f"error: {error}".encode())
        return _answer(start, "404 Not Found", b"There is no such page.")

    def _state(self, study: Study, studies: Sequence[Study]) -> dict[str, Any]:
        state = self._live.setdefault(study.name, live.LiveStudy(study)).state()
        links = {each.name: self.links(each) for each in studies}
        state["parts"] |= {
            "heading": live.part("heading", study=study, links=links[study.name]),
            "others": live.part("others", study=study, studies=links),
        }
        return state | {"title": f"{study.name}: ablations"}

    def _report(self, study: Study) -> bytes:
        with self._drawing:  # matplotlib's style is shared by all threads
            if not outputs.is_current(study):
                outputs.write_report(outputs.write_tables(study), self._table1)
        return outputs.report_path(study).read_bytes()


@cache
def _plotly() -> bytes:
    from plotly.offline import get_plotlyjs

    return get_plotlyjs().encode()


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


def _answer(
    start: StartResponse, status: str, body: bytes, kind: str = "text/plain"
) -> list[bytes]:
    headers = {"Content-Type": f"{kind}; charset=utf-8", "Content-Length": str(len(body))}
    start(status, [*headers.items(), ("Cache-Control", "no-store")])
    return [body]
