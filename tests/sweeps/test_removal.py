"""Removing variants, weights and stale runs from studies of made-up records."""

import json
import os
import pty
import subprocess
from itertools import count
from pathlib import Path

import optuna
import pytest
from commands import ABLATIONS
from studies import add_record, planned
from typer.testing import CliRunner

from ablations import UserError
from ablations.cli import removing
from ablations.cli.app import app
from ablations.config.identity import TUNING_SEED, variant_of, weights_id
from ablations.launch.options import Options
from ablations.reports import search
from ablations.reports.effects import effects
from ablations.reports.results import tabulate
from ablations.reports.variants import gather
from ablations.store.activity import activities, announcing
from ablations.store.evaluations import Evaluation, Evaluations
from ablations.store.records import Study
from ablations.store.sentence_scores import SentenceScores
from ablations.store.settling import Rule, extend_rules, read_rules
from ablations.sweeps import removal
from ablations.sweeps.planning import trial_jobs
from ablations.sweeps.search import SearchDriver
from ablations.sweeps.states import stored_jobs, unfinished
from ablations.sweeps.storage import GridViews, Storage, journal_of, open_journal
from ablations.tracking import offline

HEADS = {"method": "grid", "parameters": {"model.heads": {"values": [1, 4]}}}
BEAMS = {"method": "grid", "parameters": {"model.heads": {"value": 1}}}
BEAMS["parameters"]["decode.beam"] = {"values": ["x1", 7]}
CHANGES = {"RMS": {"model.norm_type": "rms"}, "GELU": {"model.activation": "gelu"}}
CHANGES["RoPE"] = {"model.positions": "rotary"}

pytestmark = pytest.mark.usefixtures("workdir")


def finish(plan, job):
    """Leave what a real run leaves."""
    job.begin()
    job.weights.parent.mkdir(exist_ok=True)
    job.weights.write_bytes(bytes(100_000))
    job.link_shared_weights()
    return add_record(plan, job)


def trained(sweep, study="s", seeds=1):
    plan = planned(sweep, study=study, seeds=seeds)
    plan.save()
    for job in unfinished(plan, retry=False):
        finish(plan, job)
    return plan


def listed(name, listing=removal.of_variant):
    return listing(*removing._find(name, "s"))


def remove(name, listing=removal.of_variant):
    removal.delete(found := listed(name, listing))
    assert not [path for path in Path().rglob("*") if not path.exists()]  # no link dangles
    return found


def names(study):
    in_table = [row.name for row in gather(study)]
    assert {job.variant for job in stored_jobs(study)} <= set(in_table)
    return in_table


def optuna_trials(study):
    storage = open_journal(journal_of(study))
    studies = (storage.get_all_trials(each._study_id) for each in storage.get_all_studies())
    return [trial for trials in studies for trial in trials]


def cli(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


def test_a_variant_leaves_no_trace_and_the_others_stay_whole():
    plan = trained(HEADS, seeds=2)
    study, going = plan.study, [job for job in plan.jobs if job.variant == "heads=1"]
    GridViews(plan, Storage(plan, None))
    extend_rules(study, {variant_of(j.config): Rule(looks=[3], seeds=3) for j in plan.jobs})
    for job in plan.jobs:
        scored = Evaluation(id=job.id, pairs="", metrics={}, signature="")
        Evaluations(study.results, "news").save(scored, {})
        SentenceScores(study.results, "dev", "ter").save(job.id, "", {})
        (logged := job.folder / "wandb" / f"offline-run-{job.id}").mkdir(parents=True)
        offline.link(study.runs, logged)
    before = set(Path().rglob("*"))
    remove("model.heads=1")
    gone = {path for path in before if any(job.id in str(path) for job in going)}
    assert set(Path().rglob("*")) == before - gone
    assert names(study) == ["base", "heads=4"]
    assert len(read_rules(study)) == 2
    assert [t.user_attrs["variant"] for t in optuna_trials(study)] == ["base", "heads=4"] * 2
    GridViews(trained(HEADS, seeds=2), Storage(plan, None))
    assert (len(names(study)), len(optuna_trials(study))) == (3, 6)


def test_an_interrupted_removal_leaves_a_study_that_opens_and_can_be_completed(monkeypatch):
    unlink = Path.unlink
    for allowed in count():
        study, calls = trained(HEADS).study, count()

        def interrupted(path, calls=calls, allowed=allowed, **options):
            if next(calls) == allowed:
                raise KeyboardInterrupt
            unlink(path, **options)

        try:
            with monkeypatch.context() as patch:
                patch.setattr(Path, "unlink", interrupted)
                remove("heads=1")
            break
        except KeyboardInterrupt:
            if "heads=1" in names(study):
                remove("heads=1")
        assert (names(study), len(list(study.results.glob("records/*")))) == (
            ["base", "heads=4"],
            4,
        )
    assert allowed > 3


def test_weights_stay_until_the_last_variant_that_uses_them_goes():
    study = (plan := trained(BEAMS)).study
    assert "The weights stay, for heads=1 beam=7." in remove("heads=1").notes
    assert study.weights(plan.jobs[-1].id).exists()
    remove("heads=1 beam=7")
    assert [path.name for path in study.runs.glob("*/")] == [plan.jobs[0].id]
    assert (names(study), study.grids()) == (["base"], [])


def test_weights_alone_go_for_all_that_use_them_and_the_runs_stay_finished():
    plan = trained(BEAMS)
    with pytest.raises(UserError, match='name "heads=1"'):
        listed("heads=1 beam=7", removal.of_weights)
    remove("heads=1", removal.of_weights)
    assert list(plan.study.runs.glob("*/weights.ckpt")) == [plan.jobs[0].weights]
    assert unfinished(plan, retry=True) == []
    assert listed("heads=1", removal.of_weights).is_empty
    wider = {"method": "grid", "parameters": BEAMS["parameters"] | {"decode.beam": {"value": 9}}}
    with pytest.raises(UserError, match="was removed with"):
        planned(wider, study="s", seeds=1).jobs[-1].begin()


def test_another_study_keeps_the_runs_that_it_shares():
    trained(HEADS), (other := trained(HEADS, "other"))
    assert "100.0 kB stays" in cli("remove", "s:heads=1", "--weights-only", "--yes")
    remove("heads=1")
    assert [job.weights.stat().st_size for job in other.jobs] == [100_000] * 3
    assert len(other.study.records()) == 3


def test_a_name_never_falls_through_to_a_study_that_came_with_a_clone():
    trained(HEADS), trained(HEADS, "published")
    with pytest.raises(UserError, match="add --study"):
        cli("remove", "heads=1", "--yes")
    Path("runs/published").rename("elsewhere")
    remove("heads=1")
    with pytest.raises(UserError, match='"s" has no finished run'):
        cli("remove", "heads=1", "--yes")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name one variant"),
        (["heads=1", "--stale"], "--stale alone"),
        (["heads=1"], "no terminal to ask on; add --yes"),
        (["base", "--yes"], "2 other variant.* judged against base"),
        (["heads=1 seed=1", "--yes"], 'names one run.* say "heads=1"'),
    ],
)
def test_a_refusal_deletes_nothing(arguments, message):
    trained(HEADS)
    before = set(Path().rglob("*"))
    with pytest.raises(UserError, match=message):
        cli("remove", *arguments)
    assert set(Path().rglob("*")) == before


def test_a_run_in_progress_is_never_touched():
    plan = trained(BEAMS)
    job, study = plan.jobs[-1], plan.study
    for listing in (removal.of_variant, removal.of_weights):
        with job.lock(), pytest.raises(UserError, match="is running"):
            listed("heads=1", listing)
        with announcing(study, []) as announce, pytest.raises(UserError, match="is running"):
            announce([job], "")  # it is still importing, and has no lock yet
            listed("heads=1", listing)
    with announcing(study, job.sweeps), pytest.raises(UserError, match=r"the sweep .* is running"):
        listed("heads=1")
    assert not activities(study)
    found = listed("heads=1")
    with job.lock(), pytest.raises(UserError, match="has just begun"):
        removal.delete(found)
    assert len(study.records()) == 3


def test_a_variant_that_only_failed_can_be_removed():
    (plan := planned(HEADS, study="s", seeds=2)).save()
    plan.jobs[1].fail("diverged", "too hot")
    remove("heads=1")
    assert (names(plan.study), plan.study.failures()) == (["base", "heads=4"], {})


def test_a_row_that_loses_its_reference_loses_its_label_too():
    study = trained({"design": "ladder", "changes": CHANGES}).study
    remove("RMS")
    rows = [(row.label, row.against) for row in gather(study)]
    assert rows == [("base", 0), ("activation=gelu norm_type=rms", 0), ("RoPE", 1)]


def test_a_factorial_that_lacks_a_row_has_no_main_effects():
    study = trained({"design": "factorial", "changes": CHANGES}).study
    remove("RMS + GELU")
    tables = effects(tabulate(study)).values()
    assert not any("main effect" in table.frame["kind"].tolist() for table in tables)


def test_a_tuned_row_takes_its_tuning_runs_along():
    sweep = HEADS | {"tune": {"train.lr_scale": [0.25, 0.5]}}
    (plan := planned(sweep, study="s", seeds=1)).study.save_base(plan.base)
    for job in plan.tuning:
        finish(plan, job)
    study = trained(sweep).study
    with pytest.raises(UserError, match="judged against"):
        listed("tuned base")
    remove(gather(study)[-2].name)
    tuning = [
        r.config.model.heads for r in study.records().values() if r.config.seed == TUNING_SEED
    ]
    assert sorted(tuning) == [4, 4, 8, 8]
    assert [row.against for row in gather(study)] == [0, 0, 1]


def test_a_searchs_point_does_not_come_back_from_the_journal():
    points = {"model.dropout": {"min": 0.0, "max": 0.9}}
    plan = planned({"method": "random", "run_cap": 3, "parameters": points}, study="s", seeds=1)
    plan.save()

    def driver():
        return SearchDriver(plan, plan.searches[0], Storage(plan, None), Options())

    first = driver()
    while first.draw():
        finish(plan, *first.wanted(()))
        first.review((), ())
    trial = min(plan.study.trials(), key=lambda trial: trial.number)
    remove(trial_jobs(plan, plan.searches[0], trial.point)[0].variant)
    again = driver()
    table, *_ = search.build(plan.study).values()
    assert (sorted(table.frame["trial"]), len(gather(plan.study))) == ([1, 2], 1)
    assert [t.state for t in optuna_trials(plan.study)] == [optuna.trial.TrialState.COMPLETE] * 2
    assert (again.draw(), again.trouble) == (True, None)


def test_stale_runs_go_unless_they_are_in_progress():
    plan = trained(HEADS)
    old = [
        job.model_copy(update={"id": name, "weights_id": name, "fingerprint": "old"})
        for job in plan.jobs
        for name in [weights_id(plan.base.config, job.config, "old")]
    ]
    finish(plan, old[0])
    old[1].begin(), old[2].begin()
    with old[2].lock():
        removal.delete(found := removal.of_stale_runs(plan.study))
    assert found.notes == ["heads=4 seed=1 stays, since it is running."]
    kept = {job.id for job in plan.jobs}
    assert set(plan.study.records()) == kept
    assert {path.name for path in plan.study.runs.glob("*/")} == {*kept, old[2].id}


def test_an_edit_of_a_plug_in_makes_only_its_own_runs_stale(own_parts):
    plan = trained({"method": "grid", "parameters": {"train.loss": {"value": "z_loss:ZLoss"}}})
    assert removal.of_stale_runs(plan.study).is_empty
    with Path("z_loss.py").open("a") as file:
        file.write("\nEDITED = True\n")
    removal.delete(removal.of_stale_runs(plan.study))
    assert [*plan.study.records()] == [path.name for path in plan.study.runs.glob("*/")]
    assert [*plan.study.records()] == [plan.jobs[0].id]


def test_status_counts_shared_weights_once():
    trained(BEAMS)
    Path("runs/s").symlink_to(Path("runs/s").rename("scratch").resolve())
    status = json.loads(cli("status", "--json"))
    (usage,) = status["studies"]
    files = [
        path for top in ("results", "scratch") for path in Path(top).rglob("*") if path.is_file()
    ]
    assert usage["disk_bytes"] == sum(path.lstat().st_size for path in files)
    assert usage["weights_bytes"] // 1000 == 200
    assert [run["disk_bytes"] // 100_000 for run in status["runs"]] == [1, 1, 0]
    assert "weights take 200.0 kB" in cli("status")


@pytest.mark.slow
@pytest.mark.parametrize(("answer", "records"), [("n", 3), ("y", 2)])
def test_a_terminal_is_asked(answer, records):
    trained(HEADS)
    keyboard, terminal = pty.openpty()
    os.write(keyboard, f"{answer}\n".encode())
    subprocess.run([*ABLATIONS, "remove", "heads=1"], stdin=terminal, check=True)
    os.close(keyboard), os.close(terminal)
    assert len(Study("s").records()) == records
