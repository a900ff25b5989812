"""`ablations table`, `compare` and `load_results`, on made-up records."""

import re
import shutil
import subprocess
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sacrebleu
from studies import add_lifelike, full_study, planned
from typer.testing import CliRunner

from ablations import UserError, compare, load_results, table, table3
from ablations.cli.app import app
from ablations.metrics import signature_for
from ablations.reports.metric_choice import choose_metric
from ablations.store.records import GridRow

HOSTILE = r"=a_b & 5% <i>|\x $y^2$"
LADDER = """
design: ladder
changes: {norm: {model.norm_type: rms}, gelu: {model.activation: gelu}, small: {model.d_ff: 64}}
"""
JUDGED = ["bleu", "bleu_sd", "delta_bleu", "delta_low", "delta_high", "verdict"]


@pytest.fixture(scope="module")
def studies(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("studies")):
        Path("steps.yaml").write_text(LADDER)
        full_study("heads", "steps.yaml", study="de", sentences=60)
        full_study("heads", study="a=fr", sentences=40, seeds=4)
    return folder


@pytest.fixture(autouse=True)
def _in_the_studies(studies, monkeypatch):
    monkeypatch.chdir(studies)


def command(*arguments):
    return CliRunner().invoke(app, ["table", *map(str, arguments)], catch_exceptions=False).stdout


def test_the_rows_of_a_sweep_have_the_numbers_of_table_3():
    ours, theirs = table("de", "heads"), table3("de").iloc[:5]
    assert list(ours) == ["label", "against", "variant", "seeds", "params", *JUDGED, "note"]
    pd.testing.assert_frame_equal(ours.iloc[:, :-1], theirs[list(ours)[:-1]], check_dtype=False)
    pd.testing.assert_frame_equal(ours, table("de", "heads", against="base"))
    assert len(table("de")) == len(table3("de")) == 8


def test_studies_stand_side_by_side_in_several_metrics():
    both = table({"De": "de", "Fr": "a=fr"}, ["heads", "steps.yaml"], ["bleu", "dev/ppl"])
    for heading, study in (("De", "de"), ("Fr", "a=fr")):
        own = table3(study)
        for column in ("bleu", "delta_high", "ppl", "delta_ppl_low"):
            assert both[f"{heading} {column}"].dropna().tolist() == own[column].dropna().tolist()
    assert both["Fr bleu"].isna().tolist() == [False] * 5 + [True] * 3
    printed = command("--study=h=1=de", "--study=a=fr", "--sweep=heads")
    assert all(text in " ".join(printed.split()) for text in ("for h=1 and", "over 3 to 4 seeds"))


def test_a_study_that_lacks_the_sweep_shows_its_rows_of_the_same_names(studies, workdir):
    shutil.copytree(studies, workdir, dirs_exist_ok=True)
    Path("few.yaml").write_text("parameters: {model.heads: {values: [32, 2, 1]}}\nmethod: grid")
    full_study("few.yaml", study="few", sentences=40)
    both = table(["de", "few"], "few").set_index("label")
    own = table3("de").set_index("variant").delta_bleu
    assert both["de delta_bleu"].dropna().to_dict() == own[["heads=32", "heads=1"]].to_dict()
    assert sorted(both.index) == ["base", "heads=1", "heads=2", "heads=32"]


def test_any_row_can_be_the_reference():
    rows = table("de", "heads", against="model.heads=4", columns="delta,p").set_index("label")
    assert rows.against.fillna("").tolist() == ["heads=4", "heads=4", "", "heads=4", "heads=4"]
    for row in ("base", "heads=32"):
        pair = compare("heads=4", row, "de").set_index("metric").loc["bleu"]
        found = rows.loc[row, ["delta_bleu", "delta_low", "delta_high", "p"]]
        assert found.tolist() == pytest.approx(pair[["delta", "low", "high", "p"]].tolist())
    assert rows.p_adj["base"] > rows.p["base"]  # it is one of the sweep's four tests
    assert table("de", "heads", against="gelu").label.tolist()[:3] == ["base", "gelu", "heads=1"]


def test_a_ladder_says_what_each_difference_is_from():
    printed = " ".join(command("--study=de", "--sweep=steps").split())
    assert "from the row above" in printed
    assert "+ gelu" in printed
    mixed = " ".join(command("--study=de").split())
    assert "from base, or from the row above for a row with +" in mixed
    assert "+ norm vs base" not in mixed
    assert "adds its change to those above it" in mixed
    rows = table("de", "steps", against="base")
    assert rows.delta_bleu[3] == pytest.approx(rows.bleu[3] - rows.bleu[0])


def test_columns_and_labels_are_the_users():
    labels = {"base": "Ours", "model.heads=1": "One"}
    rows = table("de", "heads", columns=["heads", "dev_ppl", "seeds"], labels=labels, against="One")
    assert list(rows)[3:] == ["seeds", "model.heads", "ppl", "ppl_sd", "note"]
    assert rows.iloc[:2][["label", "model.heads"]].to_numpy().tolist() == [["Ours", 8], ["One", 1]]
    printed = command("--study=de", "--sweep=heads", "--label=heads=4=h=4", "--label=heads=1=h=4")
    assert all(f"h=4 (heads={heads})" in printed for heads in (1, 4))


def test_the_caption_states_the_method_and_labels_stay_text(tmp_path):
    for suffix in ("md", "csv", "html"):
        command("--study=de", f"--label=heads=1={HOSTILE}", "--output", tmp_path / f"t.{suffix}")
    assert pd.read_csv(tmp_path / "t.csv").label[1] == f"'{HOSTILE}"
    assert "<i>" not in (tmp_path / "t.html").read_text() + (tmp_path / "t.md").read_text()
    for words in ("3 seeds", "t-test", "Dunnett", "made|up", "synthetic", "±0.5 BLEU"):
        assert words in (tmp_path / "t.html").read_text()
    assert "paper" not in (tmp_path / "t.md").read_text()


def test_each_metric_has_the_signature_that_sacrebleu_gives_it():
    scorers = {"bleu": sacrebleu.BLEU(), "chrf": sacrebleu.CHRF(), "ter": sacrebleu.TER()}
    for scorer in scorers.values():
        scorer.corpus_score(["a b"], [["a b"], ["a c"]])
    of_bleu = str(scorers["bleu"].get_signature())
    for name, scorer in scorers.items():
        assert signature_for(choose_metric(name), of_bleu) == str(scorer.get_signature())


def test_tuned_rows_stand_under_their_tuned_base_and_caveats_are_kept(workdir, caplog):
    plan = planned("heads", study="tuned", seeds=2)
    plan.save()
    for job in plan.jobs[1:]:
        add_lifelike(plan, job, 30, sentences=20)
    plan.jobs[0].fail("diverged", "nan", 1)
    (grid,) = plan.study.grids()
    rows = [GridRow(changes={"model.heads": 4}, label="tuned base", is_tuned_base=True)]
    rows.append(GridRow(changes={"model.heads": 1}, label="one", against=0))
    tuned = {"rows": rows, "variants": [row.changes for row in rows], "tuned": ["model.heads"]}
    plan.study.save_grid(grid.model_copy(update=tuned))
    ours = table("tuned", "heads", output="t.md")
    assert ours.variant.tolist() == ["heads=4", "heads=1"]
    assert (ours.label[0], pd.isna(ours.delta_bleu[0])) == ("base", True)
    assert ours.delta_bleu[1] == pytest.approx(ours.bleu.diff()[1])
    caption = Path("t.md").read_text()
    assert all(words in caption for words in ("Every row has its own best heads", "under 3 seeds"))
    assert table("tuned", labels={"base": "Ours"}).note[0] == "1 diverged"
    assert "Ours: 1 diverged" in caplog.text


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is absent")
def test_the_latex_fits_a_column_or_the_page_with_booktabs_alone(tmp_path):
    labels = {"heads=1": HOSTILE, "heads=4": "(W) " + "W" * 30, "base": "[a]"}
    table("de", labels=labels, output=tmp_path / "one.tex")
    table({"En-De": "de", HOSTILE: "a=fr"}, "heads", ["bleu", "ppl"], output=tmp_path / "two.tex")
    assert r"\begin{table}" in (tmp_path / "one.tex").read_text()
    (tmp_path / "doc.tex").write_text(
        r"\documentclass[11pt,twocolumn]{article}\usepackage{booktabs}"
        r"\textwidth=455pt\columnsep=17pt\begin{document}.\input{one}\input{two}\end{document}"
    )
    latex = ["pdflatex", "-interaction=nonstopmode", "doc.tex"]
    done = subprocess.run(latex, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout
    assert not re.search("Overfull|too large", done.stdout)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sweep": "head"}, 'no sweep "head" with rows in "de"; did you mean "heads"'),
        ({"columns": "scores"}, 'unknown column "scores"; did you mean "score"'),
        ({"columns": "seed"}, 'unknown column "seed"'),
        ({"against": "a=fr:base"}, "no row of the table"),
        ({"against": "heads=1 seed=2"}, "no row of the table"),
        ({"against": "heads=2"}, 'no finished run of "heads=2"'),
        ({"labels": {"gleu": "x"}}, 'no finished run of "gleu"'),
        ({"labels": {"base": " "}}, '"base" has no name'),
        ({"metrics": "test/bleu"}, "ask for bleu with --split test"),
        ({"output": "table.pdf"}, "end it in one of .tex"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(UserError, match=message):
        table("de", **options)


@pytest.mark.parametrize("spelling", ["ppl", "dev/ppl", "dev_ppl", "PPL"])
def test_a_metric_may_be_spelled_as_in_a_table_a_log_or_a_record(spelling):
    assert choose_metric(spelling) is choose_metric("ppl")
    search = {"method": "bayes", "metric": {"name": spelling}, "run_cap": 2}
    search |= {"parameters": {"model.d_ff": {"values": [8, 16]}}}
    assert planned(search).searches[0].metric == "dev_ppl"


def test_the_three_levels_of_results_agree():
    runs, steps, sentences = (load_results("de", level) for level in ("run", "step", "sentence"))
    names = ["id", "variant", "sweep", "label", "seed"]
    for frame in (steps, sentences):
        once = frame[names].drop_duplicates().fillna("")
        assert once.to_numpy().tolist() == runs[names].fillna("").to_numpy().tolist()
    assert {*runs.query("sweep == 'steps'").label} == {"norm", "gelu", "small"}
    assert runs.query("label == 'base'").sweep.isna().all()
    assert steps.query("step == 3000").dev_ppl.tolist() == pytest.approx(runs.dev_ppl.tolist())
    sums = sentences.groupby("id", sort=False)[["nll", "tokens"]].sum()
    assert np.exp(sums.nll / sums.tokens).tolist() == pytest.approx(runs.dev_ppl.tolist())
    assert not any("test" in name for name in (*steps, *sentences, *runs.drop(columns="data.test")))
    assert {*load_results("de", "sentence", split="test").set} == {"test"}
    with pytest.raises(UserError, match='unknown level "steps"; did you mean "step"'):
        load_results("de", "steps")


def test_sentences_name_their_dev_set_and_have_the_texts_that_are_here(workdir):
    plan = planned("positions", config="multi30k", seeds=1)
    plan.save()
    record = add_lifelike(plan, plan.jobs[0], 30, sentences=8)
    (plan.study.runs / record.id).mkdir(parents=True, exist_ok=True)
    (plan.study.runs / record.id / "dev.hyp").write_text("".join(f"{n}\n" for n in range(8)))
    sentences = load_results("multi30k", "sentence")
    assert sentences.set[::2].tolist() == [*plan.base.config.data.dev_sets]
    assert sentences.translation.tolist() == [*"01234567"]
    assert sentences.source.isna().all()
