"""A whole study on the user's files, as they change."""

from pathlib import Path

import pytest
from corpora import TINY, sentences, write_tsv

import ablations
from ablations.store.records import Study


@pytest.mark.slow
def test_a_study_follows_its_files(workdir, cache):
    write_tsv("private/a.tsv", sentences())
    write_tsv("private/t.tsv", sentences(8, 300))
    Path("mine.yaml").write_text(
        f"{TINY}data: {{train: private/a.tsv, test: private/t.tsv, concat: 2}}"
    )
    Path("base.yaml").write_text("method: grid\nparameters: {model.heads: {value: 2}}\n")
    study = Study("mine")

    def sweep():
        return ablations.sweep("base.yaml", "mine.yaml", seeds=1)

    assert "concatenated" in sweep().data[0]
    (first,) = study.records().values()
    weights = study.runs / first.id / "weights.ckpt"
    trained = weights.stat().st_mtime_ns
    assert len(study.sentences(first.id)["test_nll"]) == 4

    write_tsv("private/t.tsv", sentences(12, 320))
    sweep()
    assert len(study.sentences(first.id)["test_nll"]) == 6
    assert (list(study.records()), weights.stat().st_mtime_ns) == ([first.id], trained)

    write_tsv("private/a.tsv", sentences(300, 20))
    assert sweep().seeds.tolist() == [1]
    assert len(study.records()) == 2
    assert first.id not in ablations.load_results("mine").id.tolist()
    for path in study.results.rglob("*.*"):
        assert not any(x.encode() in path.read_bytes() for x in ("private/", workdir.name)), path
