import re
from pathlib import Path

import pytest
from scipy.stats import spearmanr
from studies import add_lifelike, planned

from ablations.reports.findings import findings
from ablations.reports.outputs import write_tables
from ablations.reports.results import tabulate
from ablations.store.records import Study

pytestmark = pytest.mark.usefixtures("workdir")


def found(*sweeps, bleu=None, loss=None, seed_sd=0.02, **options):
    """Return the findings of a study whose variants have these differences from base."""
    plan = planned(*sweeps, study="s", **options)
    plan.save()
    for job in plan.jobs:
        scores = 30 + (bleu or {}).get(job.variant, 0), 2 + (loss or {}).get(job.variant, 0)
        add_lifelike(plan, job, scores[0], loss=scores[1], seed_sd=seed_sd, sentences=1000)
    return findings(tabulate(plan.study)).frame.set_index("number")


@pytest.mark.parametrize(
    ("delta", "expected"), [(-3, "holds"), (3, "reversed"), (0, "unclear"), (-0.2, "unclear")]
)
def test_a_finding_follows_its_rows_verdict(delta, expected):
    table = found("heads", bleu={"heads=1": delta, "heads=32": -3})
    assert table.finding.tolist() == [expected, "holds", *["not run"] * 5]
    assert table.evidence[3] == "sweep d_k to find out"


def test_two_seeds_settle_nothing():
    assert found("dropout", bleu={"dropout=0.0": -9}, seeds=2).finding[5] == "unclear"


@pytest.mark.parametrize(
    ("bleu", "expected"),
    [
        ({"d_ff=64": -3}, "holds"),
        ({"d_ff=256": -3}, "reversed"),
        ({"d_ff=64": -3, "d_ff=256": -3}, "unclear"),
    ],
)
def test_rows_that_oppose_each_other_leave_a_finding_unclear(bleu, expected):
    assert found("d_ff", bleu=bleu).finding[4] == expected


@pytest.mark.parametrize(
    ("bleu", "loss", "expected"),
    [(-3, -0.2, "holds"), (0, -0.2, "unclear"), (-3, 0, "unclear"), (3, -0.2, "reversed")],
)
def test_label_smoothing_needs_both_of_its_halves(bleu, loss, expected):
    row = "label_smoothing=0.0"
    assert found("label_smoothing", bleu={row: bleu}, loss={row: loss}).finding[6] == expected


@pytest.mark.parametrize(("delta", "expected"), [(0, "holds"), (0.5, "unclear"), (-3, "reversed")])
def test_about_equal_is_reversed_only_beyond_the_margin(delta, expected):
    assert found("positions", bleu={"positions=learned": delta}).finding[7] == expected


def test_another_base_than_the_papers_is_not_comparable():
    table = found("heads", bleu={"heads=1": -3}, overrides=["model.dropout=0.3"])
    assert table.finding.tolist()[:3] == ["not comparable", "not comparable", "not run"]
    assert table.rank_correlation.isna().all()


def test_a_row_that_changes_more_is_no_evidence():
    Path("both.yaml").write_text(
        "method: grid\nparameters: {model.heads: {value: 1}, model.norm: {value: post}}"
    )
    assert set(found("both.yaml", "big", bleu={"heads=1 norm=post": -3}).finding) == {"not run"}


def test_a_study_without_the_papers_rows_says_nothing_of_the_paper():
    Path("own.yaml").write_text("method: grid\nparameters: {model.positions: {value: rotary}}")
    assert set(found("own.yaml", bleu={"positions=rotary": -3}).finding) == {"not run"}
    study = Study("s")
    assert write_tables(study).results.frame[["paper_bleu", "paper_ppl"]].isna().all(axis=None)
    texts = [path.read_text() for path in study.results.glob("*.*") if path.suffix != ".csv"]
    assert not any(re.search("paper|conclusion", text, re.IGNORECASE) for text in texts)

    found("dropout")
    shown = write_tables(study).findings
    assert [row[1] for row in shown.rows] == ["Dropout helps"]
    assert "Dropout helps" in (study.results / "findings.tex").read_text()


def test_a_planned_row_is_not_run_until_it_has_diverged():
    plan = planned("dropout")
    plan.save()
    assert findings(tabulate(plan.study)).frame.finding[4] == "not run"
    next(job for job in plan.jobs if job.variant == "dropout=0.0").fail("diverged", "nan", 1)
    row = findings(tabulate(plan.study)).frame.iloc[4]
    assert (row.finding, "1 diverged" in row.evidence) == ("unclear", True)


def test_a_row_that_diverged_is_not_outvoted_by_the_others():
    plan = planned("d_ff")
    plan.save()
    for job in plan.jobs:
        if job.variant != "d_ff=256":
            add_lifelike(plan, job, 30 if job.variant == "base" else 25)
    assert findings(tabulate(plan.study)).frame.finding[3] == "holds"
    for job in plan.jobs:
        if job.variant == "d_ff=256":
            job.fail("diverged", "nan", 1)
    assert findings(tabulate(plan.study)).frame.finding[3] == "unclear"


def test_the_rank_correlation_is_spearmans_over_each_variant_once():
    Path("again.yaml").write_text("method: grid\nparameters: {model.heads: {value: 1}}")
    bleu = {"heads=1": -1, "heads=4": 2, "heads=16": 1, "heads=32": -2, "d_k=4": 3}
    assert found("heads", "d_k", "again.yaml", bleu=bleu, seeds=1).rank_correlation.isna().all()
    table = found("dropout", "d_ff", seeds=1)  # ten rows are the fewest that get one
    rows = tabulate(Study("s")).frame[1:].drop_duplicates("variant")
    assert table.rank_rows[1] == len(rows) == 10
    assert table.rank_correlation[1] == pytest.approx(
        spearmanr(rows.delta_bleu, rows.paper_bleu).statistic
    )
