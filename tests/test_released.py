"""What a release stored must open in every later one. Never edit the files in `released/`."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

import ablations
from ablations.config.identity import digest
from ablations.data.prepared import prepare
from ablations.records import Study
from ablations.training.checkpoints import load_weights
from ablations.training.evaluation import score

RELEASED = Path(__file__).parent / "released"
RELEASES = sorted(RELEASED.glob("format-*"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def study(request, workdir):
    """A small `toy` study, with a variant that diverged, and one run's weights."""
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
    data, trained = prepare(record.config.data), load_weights(path, torch.device("cpu"))
    scores = score(trained.model, data.held_out["dev"], data.subwords, record.config.decode)
    assert scores.metrics["ppl"] == pytest.approx(record.metrics["dev_ppl"], rel=1e-4)
    assert scores.metrics["bleu"] == pytest.approx(record.metrics["dev_bleu"], abs=0.1)


@pytest.fixture
def searched(workdir, monkeypatch):
    """A study on a user's own file, with a search, a further test set and Table 1."""
    shutil.copytree(RELEASED / "search-1", workdir, dirs_exist_ok=True)
    monkeypatch.setenv("ABLATIONS_CACHE", str(workdir / "cache"))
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
