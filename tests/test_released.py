"""What a release stored must open in every later one. Never edit the files in `released/`."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from optuna import load_study
from optuna.storages.journal import JournalFileBackend, JournalStorage
from studies import planned

import ablations
from ablations.config.identity import digest
from ablations.data.prepared import prepare
from ablations.store import archives
from ablations.store.checkpoints import load_weights
from ablations.store.records import Study
from ablations.sweeps.states import unfinished
from ablations.tracking import summary
from ablations.training.finished import module_of
from ablations.training.scoring import score

RELEASED = Path(__file__).parent / "released"
RELEASES = sorted(RELEASED.glob("format-*"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def study(request, workdir):
    """Open a small `toy` study, with a variant that diverged, and one run's weights."""
    shutil.copytree(request.param, workdir, dirs_exist_ok=True)
    return Study("old")


def test_a_stored_study_gives_the_scores_it_gave_then(study):
    then, now = pd.read_csv(study.results / "table3.csv"), ablations.table3("old")
    for column in ("seeds", "params", "bleu", "bleu_sd", "ppl", "delta_bleu", "delta_ppl"):
        assert now[column].astype(float).tolist() == pytest.approx(
            then[column].tolist(), nan_ok=True
        )
    assert now.note.tolist()[-1] == "2 diverged"


def test_its_sweep_has_nothing_left_to_train(study):
    ablations.sweep("mine.yaml", "old.yaml", seeds=2)
    assert not list(study.runs.glob("*/log"))


def test_stored_weights_score_as_they_did(study):
    (path,) = Path("weights").glob("*.ckpt")
    record = study.record(path.stem)
    data, model = prepare(record.config.data), module_of(load_weights(path)).model
    _, scores = score(model, data.held_out["dev"], data.subwords, record.config.decode)
    assert scores.metrics["ppl"] == pytest.approx(record.metrics["dev_ppl"], rel=1e-4)
    assert scores.metrics["bleu"] == pytest.approx(record.metrics["dev_bleu"], abs=0.1)


def test_the_heads_of_the_study_that_was_published_keep_their_scores_and_their_runs(workdir):
    shutil.copytree(RELEASED / "published-1", workdir, dirs_exist_ok=True)
    then, now = pd.read_csv("table3.csv"), ablations.table3("reference")
    for column in ("heads", "seeds", "bleu", "bleu_sd", "ppl", "delta_bleu", "paper_bleu"):
        assert now[column].astype(float).tolist() == pytest.approx(
            then[column].tolist(), nan_ok=True
        )
    plan = planned("heads", config="multi30k", study="reference")
    assert (len(plan.jobs), unfinished(plan, retry=False)) == (15, [])


@pytest.fixture
def searched(workdir, cache):
    """Open a study on a user's own file, with a search, a further test set and Table 1."""
    shutil.copytree(RELEASED / "search-1", workdir, dirs_exist_ok=True)
    shutil.move("cache/prepared", cache)
    return Study("old")


def assert_same_figures(now, path, *columns):
    then = pd.read_csv(path)
    for column in columns:
        assert now[column].tolist() == pytest.approx(then[column].tolist())


def test_a_stored_search_has_nothing_left_to_draw(searched):
    then = shutil.copy(searched.results / "drawn-trials.csv", "then.csv")
    now = ablations.sweep("drawn.yaml", "old.yaml", seeds=1)
    assert_same_figures(now, then, "trial", "train.lr_scale", "score")
    assert not list(searched.runs.glob("*/log"))


def test_stored_evaluations_and_measurements_give_their_tables(searched):
    news, table1 = ablations.table3("old", split="news"), ablations.table1("old")
    assert_same_figures(news, searched.results / "table3-news.csv", "bleu", "ppl")
    assert_same_figures(table1, searched.results / "table1.csv", "flops_exp_n", "time_exp_n")


def test_a_prepared_corpus_keeps_its_vocabulary_and_its_pairs(searched):
    record = next(iter(searched.records().values()))
    Path("pairs.tsv").unlink()  # so that nothing can be made again
    data = prepare(record.config.data)
    assert digest(data.subwords.pieces()) == record.vocabulary
    assert len(data.source.lengths) + len(data.held_out["dev"].references) == 120


@pytest.mark.parametrize(
    ("name", "devices"),
    [
        pytest.param("stopped-run-1", 1, marks=pytest.mark.slow),
        ("stopped-search-1", 1),
        pytest.param("stopped-ranks-1", 2, marks=pytest.mark.slow),
    ],
)
def test_a_stopped_sweep_carries_on_to_the_same_end(workdir, kernels, monkeypatch, name, devices):
    """`finished.json` says how the release itself ended the run that was stopped."""
    shutil.copytree(RELEASED / name, workdir, dirs_exist_ok=True)
    monkeypatch.setenv("WANDB_MODE", "disabled")
    study, then = Study("old"), json.loads(Path("finished.json").read_text())
    ended, drawn = {*study.records(), *study.failures()}, study.trials()
    table = ablations.sweep("mine.yaml", "old.yaml", seeds=1, devices=devices, accelerator="cpu")
    record = study.record(then["id"])
    assert "resuming at step" in (study.runs / record.id / "log").read_text()
    assert record.metrics["dev_ppl"] == pytest.approx(then["dev_ppl"], rel=1e-3)
    for point, pinned in zip(record.curve, then["curve"], strict=True):
        ours = [point[key] for key in ("step", "tokens", "train_loss", "dev_ppl")]
        assert ours == pytest.approx(pinned, rel=1e-3)
    assert not ended & {path.parent.name for path in study.runs.glob("*/log")}
    if drawn:
        assert sorted(table.trial) == list(range(6))
        assert all(trial in study.trials() for trial in drawn)
        journal = JournalStorage(JournalFileBackend("runs/old/optuna.journal"))
        states = [trial.state.name for trial in load_study(study_name=None, storage=journal).trials]
        assert sorted(states) == sorted(table.state.str.upper())


def test_a_search_in_a_database_reaches_another_machine_untrained(workdir, monkeypatch):
    shutil.copytree(RELEASED / "database-1", workdir, dirs_exist_ok=True)
    monkeypatch.setenv("WANDB_MODE", "disabled")
    now = ablations.sweep("mine.yaml", "old.yaml", seeds=1, storage="sqlite:///shared.db")
    assert_same_figures(now, "mine-trials.csv", "trial", "train.lr_scale", "score")
    assert ablations.sweep("mine.yaml", "old.yaml", seeds=1, storage="sqlite:///shared.db").equals(
        now
    )
    assert not list(Path().glob("runs/old/*/log"))


def test_a_result_archive_from_wandb_gives_its_record(workdir):
    archive, study = (RELEASED / "database-1/results.zip").read_bytes(), Study("old")
    assert archives.unpack(archive, study, "results.zip") == 1
    (record,), (trial,) = study.records().values(), study.trials()
    assert trial.runs == [record.id]


def test_the_note_of_a_logged_summary_is_read(workdir):
    Path("wandb").mkdir()
    shutil.copy(RELEASED / "database-1/summary.json", "wandb")
    assert len(summary.read_state(workdir).summaries) == 1
