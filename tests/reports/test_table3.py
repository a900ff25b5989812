import io
import statistics
from pathlib import Path

import pandas as pd
import pytest
from studies import add_record, planned

from ablations import UserError, load_results, table3
from ablations.cli.output import console
from ablations.config.changes import parse_overrides
from ablations.reports import render
from ablations.reports.table3 import build_table
from ablations.sweeps import requests

ACCURACY = {"heads=1": 0.4, "heads=16": 0.6}


@pytest.fixture
def heads(workdir):
    plan = planned("heads")
    plan.save()
    return plan


def fill(plan, jobs):
    return [add_record(plan, job, ACCURACY.get(job.variant, 0.5)) for job in jobs]


def rows():
    return table3("toy").set_index("variant")


def test_a_row_sums_up_its_seeds_beside_the_papers_figures(heads):
    records, table = fill(heads, heads.jobs), rows()
    base, one = (
        [r.metrics["dev_bleu"] for r in records if r.config.model.heads == h] for h in (8, 1)
    )
    row = table.loc["heads=1"]
    assert (row.bleu, row.bleu_sd) == pytest.approx((statistics.mean(one), statistics.stdev(one)))
    assert row.delta_bleu == pytest.approx(statistics.mean(one) - statistics.mean(base))
    assert row.delta_ppl == pytest.approx(row.ppl - table.ppl["base"])
    assert row.delta_low < row.delta_bleu < row.delta_high < 0
    assert row.p < row.p_adj <= 4 * row.p
    assert (row.group, row.seeds, row.paper_bleu, row.paper_ppl) == ("A", 3, 24.9, 5.29)
    verdicts = table.loc[["heads=1", "heads=16"], ["verdict", "ppl_verdict"]]
    assert verdicts.to_numpy().tolist() == [["worse", "worse"], ["better", "better"]]
    assert table.loc["base", ["delta_bleu", "verdict", "p"]].isna().all()
    assert sorted(load_results("toy").id) == sorted(job.id for job in heads.jobs)


def test_what_is_missing_is_empty_and_marked(heads):
    assert rows().bleu.isna().all()
    fill(heads, heads.jobs[:2] + heads.jobs[5:7])
    heads.jobs[2].fail("diverged", "the training loss is nan", 25)
    csv = pd.read_csv(
        io.StringIO(render.to_csv(build_table(heads.study).frame)), dtype=str, na_filter=False
    )
    one, four = (csv.set_index("variant").loc[name] for name in ("heads=1", "heads=4"))
    assert (one.seeds, one.verdict, one.note) == ("2", "unclear", "1 missing")
    assert (four.seeds, four.bleu, four.delta_bleu, four.window) == ("0", "", "", "")
    assert four.note == "1 diverged, 2 missing"


def test_stale_records_are_counted_and_never_pooled(heads):
    fill(heads, heads.jobs[:1])
    add_record(heads, heads.jobs[5], 0.9, recipe=0)
    add_record(heads, heads.jobs[10], 0.9, fingerprint="other")
    assert rows().seeds["base"] == 1
    assert "2 record(s)" in build_table(heads.study).notes[-1]


def test_a_row_from_other_hardware_than_base_is_marked(heads):
    fill(heads, heads.jobs)
    add_record(heads, heads.jobs[1], provenance={"hardware": "abacus", "precision": "bf16"})
    assert rows().note.dropna().to_dict() == {"heads=1": "mixed precision"}


def test_a_run_outside_any_sweep_has_a_row_and_other_pieces_have_no_ppl_difference(heads):
    single = requests.one_run("toy", parse_overrides(["data.vocab_size=300"]), None)
    fill(heads, [heads.jobs[0], *single.jobs])
    row = rows().loc["vocab_size=300"]
    assert (row.group, row.note) == ("other", "perplexity is over other pieces")
    assert row[["delta_bleu", "delta_ppl", "paper_bleu"]].isna().tolist() == [False, True, True]


@pytest.mark.parametrize("suffix", ["json", "npz"])
def test_a_cut_off_record_is_named_and_harms_no_other(heads, caplog, suffix):
    fill(heads, heads.jobs)
    path = heads.study.results / "records" / f"{heads.jobs[1].id}.{suffix}"
    path.write_bytes(path.read_bytes()[:200])
    assert rows().seeds.tolist() == [3, 2, 3, 3, 3]
    assert str(path) in caplog.text


def test_a_record_from_a_later_release_is_not_taken_for_damage(heads):
    add_record(heads, heads.jobs[0], format=99)
    with pytest.raises(UserError, match="later release"):
        rows()


def test_every_format_says_synthetic_and_keeps_names_as_text(workdir, capsys):
    Path("=a&b|[red]_%.yaml").write_text("method: grid\nparameters: {model.d_ff: {value: 8}}")
    plan = planned("heads", "=a&b|[red]_%.yaml")
    plan.save()
    fill(plan, plan.jobs)
    table = build_table(plan.study)
    csv, markdown, latex = (path.read_text() for path in render.write_table(plan.study, table))
    console().print(render.to_terminal(table))
    terminal = capsys.readouterr().out
    assert all("synthetic" in text for text in (csv, markdown, latex, terminal))
    assert "\n'=a&b|[red]_%,d_ff=8," in csv
    assert r"| =a\&b\|[red]\_% | d_ff=8 |" in markdown
    assert r"=a\&b\textbar{}{[}red]\_\% & d\_ff=8 &" in latex
    assert max(map(len, terminal.splitlines())) <= 100
    assert "…" not in terminal
    assert f"{table.frame.delta_high[1]:+.2f}]" in terminal
