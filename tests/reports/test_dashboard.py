"""The live page, the report and Optuna's dashboard, over HTTP and in a real browser."""

import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import optuna
import pytest
from commands import start, until, write_tiny
from studies import add_record, planned

from ablations import UserError
from ablations.cli import studies
from ablations.complexity.tabulate import report_section
from ablations.reports import dashboard
from ablations.store.activity import announcing
from ablations.sweeps.dashboard import optuna_apps

pytestmark = pytest.mark.usefixtures("workdir")


def serving(study, port, storage):
    return dashboard.serving(study.name, port, optuna_apps([study], storage), report_section)


def get(address, method="GET", **headers):
    parts = urlsplit(address)
    connection = http.client.HTTPConnection(parts.netloc)
    try:
        connection.request(method, parts.path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


@pytest.fixture
def plan():
    plan = planned("positions", study="a b&c", seeds=1)
    plan.save()
    return plan


def test_only_reports_are_served_and_they_follow_the_records(plan):
    with serving(plan.study, 0, None) as (address, links):
        report = links["a b&c"]["report"]
        assert address.startswith("http://127.0.0.1:")
        assert f'<a href="{report}">' in get(f"{address}/")[1]
        assert "Base has no finished run" in get(report)[1]
        add_record(plan, plan.jobs[0])
        assert "over 1 seed" in get(report)[1]
        for name in ("study.json", "../../results/a%20b%26c/study.json"):
            assert get(report.replace("report.html", name))[0] == 404
        assert get(report, Host="elsewhere.example")[0] == 403
        assert get(report, Host="localhost:1234")[0] == 200


def test_the_first_page_follows_the_study_in_progress(plan):
    (later := planned({"design": "add_one", "changes": {"<i>": {"model.heads": 1}}})).save()
    job, point = later.jobs[1], {"tokens": 500, "seconds": 5, "train_loss": 3.25}
    with dashboard.serving(None, 0, lambda _: None, report_section) as (address, _):

        def state():
            return json.loads(get(f"{address}/state.json")[1])

        with announcing(plan.study, ["positions"]):
            assert state()["title"] == "a b&c: ablations"
        assert "No run is in progress" in state()["parts"]["progress"]
        job.begin()
        for step in (25, 50, 75, 25, 50):  # it has resumed from an earlier step
            job.save_progress(point | {"step": step})
        with job.lock():
            running = state()
        assert "&lt;i&gt;" in running["parts"]["progress"]
        (line,) = running["figures"]["train_loss"]["data"]
        assert (line["name"], line["x"], line["y"]) == ("&lt;i&gt;", [25, 50], [3.25, 3.25])
        assert not state()["figures"]["train_loss"]["data"]  # its process has died


def test_a_port_in_use_is_refused_only_if_it_was_asked_for(plan, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(UserError, match="--port"), serving(plan.study, port, None):
            pass
        monkeypatch.setattr(dashboard, "_PORT", port)
        with serving(plan.study, None, None) as (address, _):
            assert urlsplit(address).port != port


def test_a_storage_takes_the_journals_place_and_cannot_be_changed(plan):
    pytest.importorskip("optuna_dashboard")
    optuna.create_study(storage="sqlite:///shared.db", study_name="shared search")
    with serving(plan.study, 0, "sqlite:///shared.db") as (_, links):
        listing = links["a b&c"]["Optuna"].replace("dashboard", "api/studies")
        for method, route in (("DELETE", "/1"), ("POST", "/1/rename"), ("PUT", "/1/note")):
            assert get(listing + route, method)[0] == 405
        assert "shared search" in get(listing)[1]
    with pytest.raises(UserError, match="--storage") as refusal:
        studies.dashboard(None, 0, "nonsense://me:secret@127.0.0.1/db")
    assert "secret" not in str(refusal.value)


@pytest.mark.slow
def test_the_command_serves_the_report_and_optunas_dashboard_until_it_is_stopped(page):
    pytest.importorskip("optuna_dashboard")
    plan = planned("heads", seeds=1)
    plan.save()
    for job in plan.jobs:
        add_record(plan, job)
    command = [sys.executable, "-m", "ablations"]
    sweep = [*command, "sweep", "heads", "--config=toy", "--seeds=1"]  # which fills the journal
    subprocess.run(sweep, check=True, env=os.environ | {"WANDB_MODE": "disabled"})
    with subprocess.Popen(
        [*command, "dashboard", "--port=0"], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            page.goto(server.stdout.readline().split()[-1])
            page.get_by_role("link", name="report").click()
            assert "synthetic" in page.locator(".banner").inner_text()
            page.go_back()
            page.get_by_role("link", name="Optuna").click()
            page.get_by_text(re.compile(r"heads-\w+")).first.click()
            best = max(record.metrics["dev_bleu"] for record in plan.study.records().values())
            page.get_by_text(str(best)[:8]).first.wait_for()
            page.locator(".scatterlayer .point").nth(4).wait_for()
            assert not page.problems
        finally:
            server.send_signal(signal.SIGINT)
    assert server.returncode == 0


@pytest.mark.slow
def test_the_live_page_follows_a_sweep_and_keeps_its_place(page, no_wandb):
    name = '<img src=x onerror=alert(1)> & "co"'
    write_tiny()
    Path("named.yaml").write_text(f"design: add_one\nchanges: {{'{name}': {{model.heads: 1}}}}")
    sweep = start(
        "sweep", "named.yaml", "--config=tiny", "--seeds=1", "train.steps=250", "--study=s"
    )
    try:
        until(Path("results/s/study.json").exists, sweep)
        with dashboard.serving(None, 0, lambda _: None, report_section) as (address, _):
            page.set_viewport_size({"width": 1280, "height": 500})
            page.set_default_timeout(120_000)
            page.goto(address)
            page.get_by_text(re.compile(r"Sweeping named: \d/2 done, about .* left")).wait_for()
            page.locator("#train_loss .scatterlayer .trace").first.wait_for()
            page.locator("#progress").get_by_text(name).wait_for()
            charts = page.locator(".charts")
            page.evaluate("scrollTo(0, document.querySelector('.charts').offsetTop + 40)")
            place = charts.bounding_box()["y"]
            page.get_by_text("The study has 2 finished runs").wait_for()
            assert charts.bounding_box()["y"] == pytest.approx(place, abs=1)
            assert page.locator("#dev_ppl .legendtext").all_text_contents()[1][:20] == name[:20]
            assert name in page.locator("#table table").inner_text()
            assert page.evaluate(
                "[...document.querySelectorAll('html, .scroll')]"
                ".every(e => e.scrollWidth <= e.clientWidth)"
            )
        page.get_by_text("does not answer").wait_for()
        assert not page.problems
    finally:
        sweep.terminate()
        sweep.communicate()
