"""A stand-in for W&B's server on loopback: enough for the real client's runs, sweeps and agents."""

import gzip
import itertools
import json
import re
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

import yaml

PROJECT = {"id": "p", "name": "ablations", "entity": {"id": "e", "name": "me"}}


class StandIn(ThreadingHTTPServer):
    """`runs` and `sweeps` hold what it was told; `received` has every request's body."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.received, self.runs, self.sweeps, self.files = [], {}, {}, {}
        self.hanging, self.should_stop = False, lambda run: False
        self._lock = threading.Lock()

    def variables(self):
        """Return the environment of a user who is logged in here."""
        return {"WANDB_BASE_URL": self.url, "WANDB_API_KEY": "a" * 40, "no_proxy": "127.0.0.1"}

    def handle_error(self, *_):
        pass  # a client that was killed

    def answer(self, operation, variables):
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
        run = self.runs.setdefault(name, {"history": []})
        run |= {key: value for key, value in sent.items() if value is not None}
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
        points = _points(config)[: config.get("run_cap")]
        self.sweeps[name] = {"text": sent["config"], "config": config, "points": points}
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
        """Hand an idle agent the next point, whatever the sweep's method."""
        points, commands = self.sweeps[sent["id"]]["points"], []
        for run_id in json.loads(sent["runState"]):
            if self.should_stop(self.runs.get(run_id, {"history": []})):
                commands.append({"type": "stop", "run_id": run_id})
        if not json.loads(sent["runState"]):
            commands = [{"type": "exit"}]
            if points:
                args = {key: {"value": value} for key, value in points.pop(0).items()}
                run_id = f"{sent['id']}-{len(points)}"
                commands = [{"type": "run", "run_id": run_id, "program": "", "args": args}]
        return {"agentHeartbeat": {"agent": {"id": sent["id"]}, "commands": json.dumps(commands)}}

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


def _points(spec):
    if "parameters" not in spec:
        return spec.get("values", [spec.get("value")])
    axes = {key: _points(each) for key, each in spec["parameters"].items()}
    return [dict(zip(axes, each, strict=True)) for each in itertools.product(*axes.values())]


def _page(nodes):
    edges = [{"node": node, "cursor": "c"} for node in nodes]
    return {"edges": edges, "pageInfo": {"hasNextPage": False, "endCursor": "c"}}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._send(self.server.files.get(self._file(), b""))

    def do_PUT(self):
        self.server.files[self._file()] = self._body()
        self._send(b"")

    def do_POST(self):
        sent = json.loads(self._body())
        self.server.received.append(sent)
        if self.path.endswith("/file_stream"):
            run = self.server.runs[self.path.split("/")[-2]]
            rows = (sent.get("files") or {}).get("wandb-history.jsonl", {}).get("content", [])
            run["history"] += map(json.loads, rows)
            run["exitcode"] = sent.get("exitcode", run.get("exitcode"))
            return self._send(b"{}")
        operation = re.search(r"(?:query|mutation) (\w+)", sent["query"])[1]
        self._send(
            json.dumps({"data": self.server.answer(operation, sent.get("variables"))}).encode()
        )

    def _file(self):
        return tuple(unquote(self.path).split("/", 3)[2:])

    def _body(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        return gzip.decompress(body) if self.headers["Content-Encoding"] else body

    def _send(self, body):
        while self.server.hanging:
            time.sleep(0.1)
        self.send_response(200)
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
