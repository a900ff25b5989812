"""The coordinator's handling of searches. Made-up runs take the place of training."""

import io
import json
from pathlib import Path

import optuna
import pytest
from commands import write_tiny
from optuna.storages.journal import JournalFileBackend, JournalStorage
from rich.console import Console
from studies import add_record, planned

from ablations import RunFailed, UserError, table3
from ablations.api import build_options
from ablations.reports import search
from ablations.store.records import Study
from ablations.sweeps import coordinator
from ablations.sweeps.states import describe, raise_failures, stored_jobs

METRIC = "metric: {name: dev/bleu, goal: maximize}"
DROPOUT = "{model.dropout: {min: 0.0, max: 0.9}, train.warmup: {min: 1, max: 50}}"

pytestmark = pytest.mark.usefixtures("workdir")


class MadeUp:
    """An executor whose runs take four turns, and are the worse the more dropout they have."""

    width, place = 2, "paper"

    def __init__(self, plan, interrupt_after=None):
        self.plan, self.turns, self.started, self.interrupt_after = plan, {}, [], interrupt_after

    running = property(lambda self: list(self.turns))

    def can_start(self, job):
        return True

    def start(self, job):
        if len(self.started) == self.interrupt_after:
            raise KeyboardInterrupt
        job.begin()
        self.turns[job] = 0
        self.started.append(job)

    def stop(self, job):
        self.turns[job] = None

    def wait(self, seconds):
        ended = []
        for job, turn in list(self.turns.items()):
            dropout = job.config.model.dropout
            if turn is not None and turn < 3:
                self.turns[job] += 1
                job.save_progress(
                    {"step": turn + 1, "train_loss": 1, "dev_ppl": 9 + dropout - turn}
                )
                continue
            if job.config.train.lr_scale > 100:
                job.fail("diverged", "too hot")
            elif turn:
                add_record(self.plan, job, 0.95 - dropout, curve=job.history())
            ended.append((job, "it was told to stop"))
            del self.turns[job]
        return ended

    def close(self):
        pass


@pytest.fixture
def sweep(monkeypatch):
    def run(*names, seeds=2, interrupt_after=None, **options):
        plan = planned(*names or ["mine"], config="tiny", seeds=seeds)
        executor = MadeUp(plan, interrupt_after)
        monkeypatch.setattr(coordinator, "LocalExecutor", lambda *_: executor)
        coordinator.run_sweep(plan, Console(file=io.StringIO()), build_options(**options))
        raise_failures(plan)
        return executor.started

    return run


def trials():
    return search.build(Study("tiny"))["mine-trials"].frame


def logged():
    storage = JournalStorage(JournalFileBackend("runs/tiny/optuna.journal"))
    return optuna.load_study(study_name=None, storage=storage).trials


def test_the_key_that_decides_the_score_is_the_most_important(sweep):
    write_tiny(DROPOUT, f"method: random\nrun_cap: 30\n{METRIC}")
    sweep(seeds=1)
    assert search.build(Study("tiny"))["mine-importances"].rows[0][0] == "model.dropout"


def test_the_cap_counts_points_and_a_search_carries_on_where_it_stopped(sweep):
    write_tiny(DROPOUT, f"method: bayes\nrun_cap: 12\n{METRIC}")
    with pytest.raises(KeyboardInterrupt):
        sweep(interrupt_after=7)
    assert "waiting" in {r["state"] for r in describe(stored_jobs(Study("tiny")))}
    sweep()
    assert sweep() == []
    found, records = trials(), Study("tiny").records()
    assert (sorted(found.trial), len(records)) == (list(range(12)), 24)
    best = [records[run_id].metrics["dev_bleu"] for run_id in found.runs[0].split()]
    assert found.score[0] == found.score.max() == pytest.approx(sum(best) / 2)
    assert sorted(trial.value for trial in logged()) == sorted(found.score)
    assert table3("tiny").variant.tolist() == ["base"]
    write_tiny(DROPOUT, f"method: bayes\nrun_cap: 13\n{METRIC}")
    Path("runs/tiny/optuna.journal").unlink()
    assert len(sweep()) == 2
    assert [trial.state.name for trial in logged()] == ["COMPLETE"] * 13


def test_bayes_waits_for_scores_however_many_slots_there_are(sweep, monkeypatch):
    widths, wait = [], MadeUp.wait
    monkeypatch.setattr(MadeUp, "width", 32)
    monkeypatch.setattr(
        MadeUp, "wait", lambda self, s: widths.append(len(self.turns)) or wait(self, s)
    )
    write_tiny(DROPOUT, f"method: bayes\nrun_cap: 12\n{METRIC}")
    assert len(sweep(seeds=1)) == 12
    assert max(widths) == 3


@pytest.mark.parametrize("journal_too", [False, True])
def test_a_damaged_trial_comes_back(sweep, journal_too):
    write_tiny(DROPOUT, "method: random\nrun_cap: 3")
    sweep(seeds=1)
    before, study = trials(), Study("tiny")
    study.trial_path(min(study.trials(), key=lambda trial: trial.number)).write_text("{")
    if journal_too:
        Path("runs/tiny/optuna.journal").unlink()
    assert sweep(seeds=1) == []
    assert trials().equals(before)


def test_a_random_search_repeats_and_more_seeds_reuse_its_runs(sweep):
    write_tiny(DROPOUT, "method: random\nrun_cap: 3")
    first, second = sweep(seeds=1), sweep(seeds=2)
    assert [job.config.with_seed(2) for job in first] == [job.config for job in second]


def test_repeated_and_invalid_points_count_but_train_nothing(sweep):
    write_tiny("{model.heads: {min: 1, max: 4}}", "method: random\nrun_cap: 20")
    assert sorted(job.config.model.heads for job in sweep(seeds=1)) == [1, 2, 4]
    assert (trials().state == "invalid").tolist() == (trials()["model.heads"] == 3).tolist()
    assert len(trials()) == 20
    assert len(search.build(Study("tiny"))["mine-trials"].rows) == 3


@pytest.mark.parametrize("method", ["random", "grid"])
def test_hyperband_stops_points_that_lag_before_their_other_seeds(sweep, method):
    spec = "{model.dropout: {values: [0.1, 0.5, 0.0, 0.6, 0.7, 0.8]}}"
    stopping = "early_terminate: {type: hyperband, min_iter: 1}"
    write_tiny(spec, f"method: {method}\nrun_cap: 12\n{METRIC}\n{stopping}")
    started, found = sweep(), trials()
    pruned, complete = (found[found.state == state] for state in ("pruned", "complete"))
    assert len(pruned) + len(complete) == len(found) == (12 if method == "random" else 6)
    assert len(pruned) >= 3
    assert found["model.dropout"].min() in complete["model.dropout"].tolist()
    assert not {runs.split()[1] for runs in pruned.runs} & {job.id for job in started}
    assert {failure.kind for failure in Study("tiny").failures().values()} == {"pruned"}
    assert sum(trial.state.name == "PRUNED" for trial in logged()) == len(pruned)
    assert sweep() == []


def test_a_run_that_a_grid_wants_is_never_pruned(sweep):
    stopping = "early_terminate: {type: hyperband, min_iter: 1}"
    write_tiny("{model.dropout: {values: [0.0, 0.2]}}", f"method: grid\n{METRIC}\n{stopping}")
    sweep(seeds=1)
    assert [failure.config.model.dropout for failure in Study("tiny").failures().values()] == [0.2]
    sweep("mine", "dropout", seeds=1)
    assert table3("tiny").seeds.tolist() == [1, 1, 1]


@pytest.mark.parametrize("method", ["random", "grid"])
def test_nothing_starts_once_the_target_is_reached(sweep, method):
    spec = "{model.dropout: {distribution: q_uniform, min: 0, max: 0.5, q: 0.01}}"
    write_tiny(spec, f"method: {method}\n{METRIC[:-1]}, target: 30}}")
    assert len(sweep(seeds=1)) == 2
    assert sweep(seeds=1) == []


def test_a_search_without_a_cap_ends_when_it_finds_nothing_new(sweep, monkeypatch):
    monkeypatch.setattr("ablations.sweeps.search._MOST_IDLE_DRAWS", 10)
    write_tiny("{model.heads: {values: [1, 2]}}", "method: random")
    assert len(sweep(seeds=1)) == 2
    drawn = len(trials())
    assert (sweep(seeds=1), len(trials())) == ([], drawn)
    assert "over 2 distinct" in search.build(Study("tiny"))["mine-importances"].notes[0]


@pytest.mark.parametrize("fail_fast", [False, True])
def test_after_a_failure_the_others_go_on_unless_told_not_to(sweep, fail_fast):
    write_tiny("{train.lr_scale: {values: [1000, 1, 2, 3]}}")
    with pytest.raises(RunFailed, match="diverged at step 3: too hot"):
        sweep(seeds=1, fail_fast=fail_fast)
    assert len(Study("tiny").records()) == (1 if fail_fast else 4)


def test_machines_with_one_database_share_a_search_and_each_ends_with_all_of_it(
    sweep, workdir, monkeypatch
):
    storage, started = f"sqlite:///{workdir}/shared.db", []
    for machine, interrupt_after in (("a", 3), ("b", None), ("a", None), ("b", None)):
        write_tiny(DROPOUT, f"method: bayes\nrun_cap: 6\n{METRIC}", workdir / machine)
        monkeypatch.chdir(workdir / machine)
        try:
            started += sweep(seeds=1, storage=storage, interrupt_after=interrupt_after)
        except KeyboardInterrupt:
            continue
    assert len(started) == len({job.id for job in started}) == 4  # and two before the stop
    on_b = trials()
    monkeypatch.chdir(workdir / "a")
    assert trials().equals(on_b)
    assert on_b.state.tolist() == ["complete"] * 6
    stored = optuna.load_study(study_name=None, storage=storage).trials
    assert max(len(json.dumps(trial.user_attrs)) for trial in stored) < 1000


class Rising(optuna.samplers.RandomSampler):
    """Draws a tenth of dropout for each score that the study has been told."""

    def sample_independent(self, study, trial, name, distribution):
        return len(study.get_trials(states=[optuna.trial.TrialState.COMPLETE])) / 10


def test_a_users_sampler_draws_from_the_stored_study(sweep, monkeypatch):
    monkeypatch.setattr(MadeUp, "width", 1)
    for cap in (2, 4):  # the second command's sampler sees what the first was told
        write_tiny("{model.dropout: {min: 0.0, max: 0.9}}", f"method: random\nrun_cap: {cap}")
        sweep(seeds=1, sampler=Rising())
    assert [trial.params["model.dropout"] for trial in logged()] == [0, 0.1, 0.2, 0.3]
    assert sorted(trials()["model.dropout"]) == [0, 0.1, 0.2, 0.3]


def test_a_sampler_that_runs_out_of_points_ends_its_search(sweep, monkeypatch):
    monkeypatch.setattr(MadeUp, "width", 1)
    write_tiny("{model.heads: {values: [1, 2, 4]}}", "method: random")
    assert len(sweep(seeds=1, sampler="optuna.samplers:BruteForceSampler")) == len(trials()) == 3


def test_a_users_pruner_stops_high_perplexities_though_bleu_is_maximised(sweep, monkeypatch):
    monkeypatch.setattr(MadeUp, "width", 1)
    write_tiny(DROPOUT, f"method: random\nrun_cap: 8\n{METRIC}")
    sweep(pruner=optuna.pruners.PercentilePruner(0, n_startup_trials=1))
    found = trials().sort_values("trial")
    is_best_so_far = found["model.dropout"] == found["model.dropout"].cummin()
    assert (found.state == "complete").tolist() == is_best_so_far.tolist()
    assert [trial.state.name for trial in logged()] == found.state.str.upper().tolist()
    assert not is_best_so_far.all()


@pytest.mark.parametrize("method", ["random", "bayes"])
def test_optunas_hyperband_spares_the_best_though_bleu_is_maximised(sweep, monkeypatch, method):
    monkeypatch.setattr(MadeUp, "width", 1)
    write_tiny(DROPOUT, f"method: {method}\nrun_cap: 12\n{METRIC}")
    sweep(seeds=1, pruner=optuna.pruners.HyperbandPruner(1, 3, 2))
    states = trials().sort_values("model.dropout").state.tolist()
    assert states[0] == "complete"
    assert "pruned" in states


class Faulty(optuna.pruners.BasePruner):
    def prune(self, study, trial):
        raise KeyError("oops")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pruner": Faulty()}, r"Faulty led to KeyError at test_search.py:\d+ .'oops'"),
        ({"sampler": optuna.samplers.GridSampler({"model.dropout": [0.5]})}, "GridSampler .* 0.5"),
    ],
)
@pytest.mark.filterwarnings("ignore:The value")
def test_a_fault_of_a_users_sampler_or_pruner_is_named_and_spoils_no_table(sweep, options, message):
    write_tiny("{model.dropout: {min: 0.0, max: 0.3}}", "method: random\nrun_cap: 3")
    with pytest.raises(RunFailed, match=message):
        sweep(seeds=1, **options)
    sweep(seeds=1)
    assert trials().state.tolist() == ["complete"] * 3


def test_a_machine_waits_for_the_draw_of_another_and_counts_it(sweep, workdir, monkeypatch):
    """The other machine has asked for the last point, and notes which it is while we wait."""
    storage = f"sqlite:///{workdir}/shared.db"
    write_tiny(DROPOUT, "method: random\nrun_cap: 1")
    sweep(seeds=1, storage=storage)
    (first,), asked = (
        Study("tiny").trials(),
        optuna.load_study(study_name=None, storage=storage).ask(),
    )
    theirs = first.model_copy(update={"key": "theirs", "number": 1})

    def finish_their_draw(_):
        for name, value in {
            "home": "b",
            "trial": theirs.model_dump_json(),
            "key": "theirs",
        }.items():
            asked.set_user_attr(name, value)

    monkeypatch.setattr("ablations.sweeps.search.time.sleep", finish_their_draw)
    write_tiny(DROPOUT, "method: random\nrun_cap: 2")
    assert sweep(seeds=1, storage=storage) == []


def test_a_grid_trains_each_point_once_whatever_sampler_and_pruner_it_is_given(sweep, caplog):
    write_tiny("{model.dropout: {values: [0.0, 0.5]}}")
    started = sweep(seeds=1, sampler=Rising(), pruner=optuna.pruners.ThresholdPruner(upper=0))
    assert len(started) == len(Study("tiny").records()) == 3
    assert "uses no sampler or pruner" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": "tpe"}, "such as optuna.samplers:RandomSampler"),
        ({"sampler": "optuna.samplers:TPESamplr"}, 'did you mean "TPESampler"'),
        ({"sampler": "optuna.samplers:GridSampler"}, "is built without arguments"),
        ({"pruner": "optuna.samplers:RandomSampler"}, "subclass of optuna's BasePruner"),
        ({"pruner": optuna.pruners.MedianPruner}, "no instance of Optuna's BasePruner"),
        ({"pruner": "optuna.pruners:MedianPruner", "backend": "wandb"}, "drop --backend"),
    ],
)
def test_a_sampler_or_pruner_that_cannot_work_is_refused(options, message):
    with pytest.raises(UserError, match=message):
        build_options(**options)


def test_a_draw_that_was_cut_short_is_made_again(sweep):
    write_tiny(DROPOUT, "method: random\nrun_cap: 2")
    sweep(seeds=1)
    storage = JournalStorage(JournalFileBackend("runs/tiny/optuna.journal"))
    optuna.load_study(study_name=None, storage=storage).ask()
    write_tiny(DROPOUT, "method: random\nrun_cap: 3")
    assert len(sweep(seeds=1)) == 1
    assert [trial.state.name for trial in logged()] == ["COMPLETE", "COMPLETE", "FAIL", "COMPLETE"]


def test_a_sweep_may_be_a_dict_and_a_higher_cap_extends_it(sweep):
    write_tiny()
    content = {"method": "random", "parameters": {"model.d_ff": {"values": range(8, 800)}}}
    assert [len(sweep(content | {"run_cap": cap}, seeds=1)) for cap in (2, 3)] == [2, 1]
    sweep({"name": "few", "method": "grid", "parameters": {"model.heads": {"values": (1, 2)}}})
    assert table3("tiny").group.tolist() == ["base", "few", "few"]
    with pytest.raises(UserError, match=r'the sweep "typo": unknown key "model\.head"'):
        sweep({"name": "typo", "method": "grid", "parameters": {"model.head": {"value": 1}}})
    with pytest.raises(UserError, match="cannot hold IntDistribution"):
        sweep(content | {"parameters": {"model.d_ff": optuna.distributions.IntDistribution(1, 9)}})


def test_a_storage_that_does_not_work_is_refused_without_its_password(sweep):
    write_tiny()
    with pytest.raises(UserError, match=r"--storage nosuchdb://me:\*\*\*@localhost/x") as caught:
        sweep(storage="nosuchdb://me:secret@localhost/x")
    assert "secret" not in str(caught.value)
    assert not Path("results").exists()
