"""The real W&B client, against a stand-in for its server on loopback."""

import gzip
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

ONE_RUN = """
from pathlib import Path
from ablations.config.loading import read_config
from ablations.tracking.runs import Tracker

tracker = Tracker(Path("."), "study", "heads=4", ["heads"], "abc", read_config("toy").resolved())
tracker.log({"step": 25, "train_loss": 3.5})
tracker.finish({"dev_bleu": 12.5})
"""


class StandIn(BaseHTTPRequestHandler):
    """Accepts a run, and keeps what it was sent."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        sent = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] else body)
        self.server.received.append(sent)
        operation = re.search(r"(?:query|mutation) (\w+)", sent.get("query", "query none"))[1]
        project = {"id": "p", "name": "ablations", "entity": {"id": "e", "name": "me"}}
        run = {"id": "r", "name": sent.get("variables", {}).get("name"), "project": project}
        answers = {
            "Viewer": {"viewer": {"id": "u", "entity": "me", "teams": {"edges": []}}},
            "UpsertBucket": {"upsertBucket": {"bucket": run, "inserted": True}},
            "CreateRunFiles": {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": []}},
        }
        answer = json.dumps({"data": answers.get(operation, {})}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as httpd:
        httpd.received, httpd.url = [], f"http://127.0.0.1:{httpd.server_port}"
        threading.Thread(target=httpd.serve_forever, args=[0.01], daemon=True).start()
        yield httpd
        httpd.shutdown()


def track(workdir, server, logged_in, **variables):
    """The modes of the runs that the client left on disk."""
    netrc = workdir / "netrc"
    netrc.write_text(f"machine {server.url[7:]} login user password {'a' * 40}\n" * logged_in)
    variables |= {"WANDB_BASE_URL": server.url, "NETRC": str(netrc), "no_proxy": "127.0.0.1"}
    subprocess.run(
        [sys.executable, "-c", ONE_RUN], env=os.environ | variables, input=b"", check=True
    )
    return sorted(path.parent.name.split("-")[0] for path in workdir.glob("wandb/*run-*/*.wandb"))


def test_a_logged_in_user_logs_online(workdir, server):
    assert track(workdir, server, logged_in=True) == ["run"]
    run = next(s["variables"] for s in server.received if "UpsertBucket" in s.get("query", ""))
    assert (run["displayName"], run["tags"]) == ("heads=4 seed=1", ["study", "heads"])
    assert json.loads(run["config"])["resolved"]["value"]["model"]["d_k"] == 8
    files = (sent.get("files", {}).get("wandb-history.jsonl", {}) for sent in server.received)
    rows = [json.loads(line) for file in files for line in file.get("content", [])]
    assert (rows[0]["_step"], rows[0]["train/loss"], rows[-1]["dev/bleu"]) == (25, 3.5, 12.5)


@pytest.mark.parametrize(("logged_in", "mode"), [(False, "online"), (True, "offline")])
def test_anyone_else_logs_offline_and_sends_nothing(workdir, server, logged_in, mode):
    assert track(workdir, server, logged_in, WANDB_MODE=mode) == ["offline"]
    assert server.received == []


def test_a_server_that_is_down_sends_the_run_offline(workdir, server):
    server.shutdown()
    server.server_close()
    assert "offline" in track(workdir, server, logged_in=True)
