"""`--settle`, with made-up records in place of training, and once for real."""

import json
import signal
from pathlib import Path

import pytest
from commands import finish, run, start, until, write_tiny
from studies import add_lifelike, planned

import ablations
from ablations import UserError, api
from ablations.launch.options import Options
from ablations.reports.metric_choice import choose_metric
from ablations.store.records import Study
from ablations.store.settling import read_rules
from ablations.sweeps import states

BLEU = {"base": 30, "heads=1": 26, "heads=4": 30.05, "heads=16": 29.1, "heads=32": 29.5}

pytestmark = pytest.mark.usefixtures("workdir", "no_wandb")


def settling_of(*sweeps, seeds=None, margin=None, max_seeds=None, budget=None):
    plan = planned(*sweeps or ["heads"], seeds=seeds)
    metric = choose_metric(margin=margin)
    return api.plan_settling(plan, Options(), metric, max_seeds, budget, settle=True)


def settle(stop_after=None, diverging=None, **options):
    """Return the runs in the order of their training, and why rows were left."""
    trained = []

    def train(plan, _=()):
        plan.save()
        for job in states.unfinished(plan, retry=False):
            if len(trained) == stop_after:
                return
            trained.append(job.name)
            if job.name == diverging:
                job.fail("diverged", "nan", 1)
            else:
                add_lifelike(plan, job, BLEU[job.variant], seed_sd=0.4, sentences=1000)

    return trained, settling_of(**options).run(train, train)[1]


def table():
    return ablations.table3("toy").set_index("variant")


def test_seeds_go_to_open_rows_and_to_base_and_a_second_command_adds_none():
    trained, left = settle()
    rows = table()
    assert (rows.seeds["heads=1"], rows.verdict["heads=1"]) == (3, "worse")
    assert rows.seeds["base"] == rows.seeds.max() > 3
    assert set(rows.seeds[1:]) <= {3, 5, 8, 12}
    assert len(trained) == len(set(trained)) == rows.seeds.sum() < 5 * rows.seeds.max()
    assert set(left) == set(rows.index[rows.verdict == "unclear"])
    assert rows.note.isna().all()
    assert settle() == ([], left)


@pytest.mark.parametrize("stop_after", [4, 15, 17, 24])
def test_a_stopped_command_carries_on_to_the_same_runs(stop_after, monkeypatch):
    whole = settle()
    Path("stopped").mkdir()
    monkeypatch.chdir("stopped")
    first, _ = settle(stop_after)
    waiting = [job.name for job in states.stored_jobs(Study("toy")) if not job.outcome()]
    rest, left = settle()
    assert (first + rest, left) == whole
    assert waiting and set(waiting) == set(rest[: len(waiting)])


def test_tables_and_compare_judge_by_the_stored_rule():
    settle()
    with_rule = table()
    compared = json.loads(run("compare", "base", "heads=16", "--json", "--sentences=0")[0])
    assert compared["bleu"]["p"] == pytest.approx(with_rule.p["heads=16"], rel=0.2)
    Study("toy").results.joinpath("settling.json").unlink()
    assert (with_rule.p[1:] >= table().p[1:]).all()
    assert 2 < with_rule.p["heads=16"] / table().p["heads=16"] < 4


def test_a_higher_limit_keeps_the_looks_that_were_planned_before():
    _, left = settle(max_seeds=4, margin=0.1)
    assert table().seeds.max() <= 4
    assert "by 4 seeds" in left["heads=4"] or "--max-seeds 4" in left["heads=4"]
    settle(max_seeds=6, margin=0.1)
    assert [rule.looks for rule in read_rules(Study("toy")).values()] == [[3, 4, 5, 6]] * 5


def test_a_round_that_would_overrun_the_budget_is_not_begun():
    trained, left = settle(budget="5s")
    assert len(trained) == 15
    assert "its next seeds would overrun --budget" in left.values()


def test_a_row_with_a_diverged_seed_gets_no_more():
    _, left = settle(diverging="heads=4 seed=2")
    assert (left["heads=4"], table().seeds["heads=4"]) == ("a run of it has failed", 2)


def test_a_dry_run_says_what_a_margin_costs():
    assert settling_of().forecast().expected_runs is None
    settle(stop_after=15)
    Study("toy").results.joinpath("settling.json").unlink()
    narrow, wide = (settling_of(margin=margin).forecast() for margin in (0.6, 1.5))
    assert wide.seeds_for_same < narrow.seeds_for_same
    assert wide.expected_runs < narrow.expected_runs <= narrow.most_runs <= 5 * 9
    out, _ = run("sweep", "heads", "--config=toy", "--settle", "--dry-run", "--margin=0.6")
    assert f"Expect {narrow.expected_runs} run(s), about" in " ".join(out.split())
    assert not read_rules(Study("toy"))


@pytest.mark.parametrize(
    ("sweep", "options", "message"),
    [
        ("heads", {"max_seeds": 8}, "limits for --settle"),
        ("heads", {"settle": True, "max_seeds": 2}, "use 3 or more"),
        ("heads", {"settle": True, "budget": "2"}, "with its unit"),
        ("heads", {"settle": True, "budget": "soon"}, "with its unit"),
        ("search", {"settle": True}, "a search has no verdicts"),
    ],
)
def test_what_cannot_be_settled_is_refused_before_training(sweep, options, message):
    with pytest.raises(UserError, match=message):
        ablations.sweep(sweep, "toy", **options)
    assert not Path("results").exists()


@pytest.mark.slow
def test_the_command_is_stopped_in_a_later_round_and_ends_with_why_a_row_was_left():
    write_tiny("{model.heads: {value: 2}}")
    command = ["sweep", "mine", "--config=tiny", "--seeds=1", "--settle", "--max-seeds=3"]
    command += ["--metric=ppl", "--margin=0", "--accelerator=cpu"]
    sweep = start(*command)
    until(lambda: len(Study("tiny").records()) == 3, sweep)
    sweep.send_signal(signal.SIGINT)
    finish(sweep, 130)
    out, _ = run(*command)
    rows = ablations.table3("tiny")
    assert rows.seeds.tolist() == [3, 3]
    assert "heads=2 is left unclear: it has reached --max-seeds 3" in out
