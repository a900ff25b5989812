"""A stand-in for W&B's server on loopback: enough for the real client's runs, sweeps and agents."""

import base64
import gzip
import itertools
import json
import re
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

import numpy as np
import yaml

PROJECT = {"id": "p", "name": "ablations", "entity": {"id": "e", "name": "me"}}
KEY = "a" * 40
_AUTHORIZATION = "Basic " + base64.b64encode(f"api:{KEY}".encode()).decode()


class Refused(Exception):
    """Its arguments are the HTTP status and the server's message."""


class StandIn(ThreadingHTTPServer):
    """`runs` and `sweeps` hold what it was told; `received` has every request's body."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.received, self.runs, self.sweeps, self.files = [], {}, {}, {}
        self.hanging, self.upload_seconds = False, 0
        self.should_stop = lambda run: False
        """If this holds, a run's agent is told to stop it, as hyperband does."""
        self.stop_is_pressed = lambda run: False
        """If this holds, the run itself is told, as by the Stop button on its page."""
        self.deleted, self.forbidden_projects = set(), set()
        self._lock = threading.Lock()

    def variables(self):
        """Return the environment of a user who is logged in here."""
        return {"WANDB_BASE_URL": self.url, "WANDB_API_KEY": KEY, "no_proxy": "127.0.0.1"}

    def handle_error(self, *_):
        pass  # a client that was killed

    def delete(self, name):
        del self.runs[name]
        self.deleted.add(name)

    def answer(self, operation, variables):
        if operation.startswith("Upsert") and self.forbidden_projects & {
            variables.get(key) for key in ("project", "projectName")
        }:
            raise Refused(403, "permission denied")
        with self._lock:
            return getattr(self, operation, lambda _: {})(variables)

    def Viewer(self, _):
        return {"viewer": {"id": "u", "entity": "me", "username": "me", "teams": {"edges": []}}}

    GetViewer = GetDefaultEntity = Viewer

    def RunResumeStatus(self, sent):
        run = self.runs.get(sent["name"])
        bucket = run and {
            "id": sent["name"],
            "name": sent["name"],
            "config": run["config"],
            "summaryMetrics": "{}",
            "historyLineCount": len(run["history"]),
            "eventsLineCount": 0,
            "logLineCount": 0,
            "historyTail": json.dumps([json.dumps(row) for row in run["history"][-1:]]),
            "eventsTail": "[]",
            "wandbConfig": '{"t": 1}',
        }
        return {"model": PROJECT | {"bucket": bucket}}

    def UpsertBucket(self, sent):
        name = sent.get("name") or sent["id"]
        if name in self.deleted:
            raise Refused(409, f"run {name} was previously created and deleted; try a new run name")
        run = self.runs.setdefault(name, {"history": []})
        run |= {key: value for key, value in sent.items() if value is not None}
        run["config"] = json.dumps(_without_empty_mappings(json.loads(run.get("config", "{}"))))
        bucket = {"id": name, "name": name, "project": PROJECT}
        return {"upsertBucket": {"bucket": bucket, "inserted": True}}

    def CreateRunFiles(self, sent):
        files = [{"name": n, "uploadUrl": self._file_url(sent["run"], n)} for n in sent["files"]]
        return {"createRunFiles": {"runID": sent["run"], "uploadHeaders": [], "files": files}}

    def ArtifactType(self, _):
        return {"project": {"artifact": None}}

    def CreateArtifact(self, _):
        artifact = {"id": "a", "state": "COMMITTED", "artifactSequence": {"latestArtifact": None}}
        return {"createArtifact": {"artifact": artifact}}

    def UpsertSweep(self, sent):
        name, config = f"sweep{len(self.sweeps)}", yaml.safe_load(sent["config"])
        self.sweeps[name] = {"text": sent["config"], "config": config, "handed_out": {}}
        sweep = {"name": name, "project": PROJECT}
        return {"upsertSweep": {"sweep": sweep, "configValidationWarnings": []}}

    def SweepWithRuns(self, sent):
        name = sent.get("sweep") or sent["name"]
        sweep = {"__typename": "Sweep", "id": name, "name": name, "state": "RUNNING"}
        sweep |= {"config": self.sweeps[name]["text"], "runs": {"edges": []}, "method": "grid"}
        sweep |= {"createdAt": "2020-01-01T00:00:00", "runCount": 0}
        empty = "displayName description bestLoss updatedAt runCountExpected controllerRunName"
        return {"project": {"sweep": dict.fromkeys(empty.split()) | sweep}}

    GetSweep = SweepWithRuns

    def CreateAgent(self, sent):
        return {"createAgent": {"agent": {"id": sent["sweep"]}}}

    def Heartbeat(self, sent):
        sweep, commands = self.sweeps[sent["id"]], []
        for run_id in json.loads(sent["runState"]):
            if self.should_stop(self.runs.get(run_id, {"history": []})):
                commands.append({"type": "stop", "run_id": run_id})
        if not json.loads(sent["runState"]):
            commands = [{"type": "exit"}]
            if point := self._next_point(sweep):
                args = {key: {"value": value} for key, value in point.items()}
                run_id = f"{sent['id']}-{len(sweep['handed_out'])}"
                sweep["handed_out"][run_id] = args
                commands = [{"type": "run", "run_id": run_id, "program": "", "args": args}]
        return {"agentHeartbeat": {"agent": {"id": sent["id"]}, "commands": json.dumps(commands)}}

    def _next_point(self, sweep):
        """Return the first point that no run's config matches, whatever the sweep's method.

        A run has its point for a config, until its client sends another. The server would hand a
        point out for ever; here a second time is the last, so that a test fails and does not hang.
        """
        handed_out = sweep["handed_out"]
        if len(handed_out) == sweep["config"].get("run_cap"):
            return None
        configs = [
            json.loads(self.runs[name]["config"]) if name in self.runs else args
            for name, args in handed_out.items()
        ]
        for point in points(sweep["config"]):
            args = {key: {"value": value} for key, value in point.items()}
            is_done = any(args == {key: config.get(key) for key in args} for config in configs)
            if not is_done and [*handed_out.values()].count(args) < 2:
                return point
        return None

    def Runs(self, sent):
        if sent["project"] != PROJECT["name"]:
            return {"project": None}
        nodes = (
            {"id": name, "name": name, "state": "finished", "config": run["config"]}
            | {
                "jobType": run["jobType"],
                "sweepName": None,
                "summaryMetrics": "{}",
                "systemMetrics": "{}",
            }
            for name, run in self.runs.items()
        )
        return {"project": {"runCount": len(self.runs), "runs": _page(nodes)}}

    def RunFiles(self, sent):
        urls = {name: self._file_url(sent["name"], name) for name in sent["fileNames"]}
        nodes = (
            {"id": name, "name": name, "url": url, "directUrl": url, "md5": ""}
            | {"sizeBytes": len(self.files.get((sent["name"], name), b""))}
            for name, url in urls.items()
        )
        return {"project": {"run": {"fileCount": len(urls), "files": _page(nodes)}}}

    def _file_url(self, run, name):
        return f"{self.url}/stored/{run}/{quote(name)}"


def points(spec):
    """List a grid as the server does, which leaves the steps of a `q_uniform` unrounded."""
    if spec.get("distribution") == "q_uniform":
        return np.arange(spec["min"], spec["max"], spec["q"]).tolist()
    if "parameters" not in spec:
        return spec.get("values", [spec.get("value")])
    axes = {key: points(each) for key, each in spec["parameters"].items()}
    return [dict(zip(axes, each, strict=True)) for each in itertools.product(*axes.values())]


def _without_empty_mappings(config):
    if not isinstance(config, dict):
        return config
    kept = {key: _without_empty_mappings(value) for key, value in config.items()}
    return {key: value for key, value in kept.items() if value != {}}


def _page(nodes):
    edges = [{"node": node, "cursor": "c"} for node in nodes]
    return {"edges": edges, "pageInfo": {"hasNextPage": False, "endCursor": "c"}}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._send(self.server.files.get(self._file(), b""))

    def do_PUT(self):
        body = self._body()
        time.sleep(self.server.upload_seconds)
        self.server.files[self._file()] = body
        self._send(b"")

    def do_POST(self):
        sent = json.loads(self._body())
        self.server.received.append(sent)
        try:
            self._send(json.dumps(self._answer(sent)).encode())
        except Refused as refusal:
            status, message = refusal.args
            self._send(json.dumps({"errors": [{"message": message}]}).encode(), status)

    def _answer(self, sent):
        if self.headers["Authorization"] != _AUTHORIZATION:
            raise Refused(401, "user is not logged in")
        if self.path.endswith("/file_stream"):
            run = self.server.runs[self.path.split("/")[-2]]
            rows = (sent.get("files") or {}).get("wandb-history.jsonl", {}).get("content", [])
            run["history"] += map(json.loads, rows)
            run["exitcode"] = sent.get("exitcode", run.get("exitcode"))
            return {"stopped": self.server.stop_is_pressed(run)}
        operation = re.search(r"(?:query|mutation) (\w+)", sent["query"])[1]
        return {"data": self.server.answer(operation, sent.get("variables"))}

    def _file(self):
        return tuple(unquote(self.path).split("/", 3)[2:])

    def _body(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        return gzip.decompress(body) if self.headers["Content-Encoding"] else body

    def _send(self, body, status=200):
        while self.server.hanging:
            time.sleep(0.1)
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serving():
    with StandIn() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.hanging = False
            server.shutdown()
