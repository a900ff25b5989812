"""Tables in chrF, TER, perplexity and a user's metric, on made-up translations really scored."""

import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sacrebleu
from studies import planned
from translations import REFERENCES
from typer.testing import CliRunner

import ablations
from ablations import UserError
from ablations.cli import output
from ablations.cli.app import app
from ablations.metrics import Predictions, score_predictions
from ablations.reports import plots
from ablations.reports.metric_choice import choose_metric
from ablations.store.files import read_arrays
from ablations.store.records import Record, Study

ROOT = Path(__file__).parents[2]
WORDS = " ".join(REFERENCES).split()
TARGETS = [" ".join(random.Random(n).choices(WORDS, k=5 + n % 4)) for n in range(40)]
SOURCES = [line[::-1] for line in TARGETS]
COUNTING = """
from pathlib import Path

WEIGHT = 1

def overlap(sources, translations, references):
    with Path("calls").open("a") as file:
        file.write(".")
    print("This is no JSON.")
    pairs = zip(translations, references)
    return [WEIGHT * len(set(t.split()) & set(r.split())) / len(r.split()) for t, r in pairs]
"""
DRAW = plots.plots


def add_run(plan, job, *, released=False, attempt=0):
    """Store a run that gets more words wrong if it is not base, with its texts."""
    chance = random.Random(f"{job.id} {attempt}")
    errors = 0.1 if job.variant == "base" else 0.45
    lines = [
        " ".join(chance.choice(WORDS) if chance.random() < errors else word for word in words)
        for words in map(str.split, TARGETS)
    ]
    nll = np.array([chance.gauss(10 + 10 * errors, 0.5) for _ in lines])
    scores = score_predictions(Predictions(SOURCES, lines, TARGETS, nll, np.full(len(lines), 8)))
    if released:
        del scores.sentences["chrf"]
    metrics = {f"dev_{name}": value for name, value in scores.metrics.items()}
    record = Record(
        **job.identity(),
        metrics=metrics | {"params": 1234, "train_seconds": 1.0},
        **{"signature": scores.signature, "vocabulary": "v", "curve": [], "provenance": {}},
    )
    plan.study.save_record(record, {f"dev_{k}": array for k, array in scores.sentences.items()})
    job.folder.mkdir(parents=True, exist_ok=True)
    for kind, texts in {"src": SOURCES, "hyp": lines, "ref": TARGETS}.items():
        (job.folder / f"dev.{kind}").write_text("".join(f"{line}\n" for line in texts))


@pytest.fixture
def plan(workdir, monkeypatch):
    monkeypatch.setattr(plots, "plots", lambda _: [])  # they take seconds
    plan = planned("positions")
    plan.save()
    for job in plan.jobs:
        add_run(plan, job)
    Path("mine.py").write_text(COUNTING)
    return plan


def cli(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def table(metric="bleu", **options):
    return ablations.table3("toy", metric=metric, **options)


def calls():
    return len(Path("calls").read_text())


def mean_over_seeds(plan, score):
    """Return base's mean and the variant's, from the translations on disk."""
    scores = [score((job.folder / "dev.hyp").read_text().splitlines()) for job in plan.jobs]
    by_variant = pd.Series(scores).groupby([job.variant for job in plan.jobs], sort=False)
    return by_variant.mean().tolist()


def overlap(lines):
    pairs = zip(map(str.split, lines), map(str.split, TARGETS), strict=True)
    return np.mean([len({*ours} & {*theirs}) / len(theirs) for ours, theirs in pairs])


@pytest.mark.parametrize(("name", "sign"), [("chrf", -1), ("ter", 1)])
def test_chrf_and_ter_are_sacrebleus_and_are_judged_in_their_own_direction(plan, name, sign):
    before, found = table(), table(name)
    corpus_score = getattr(sacrebleu, f"corpus_{name}")
    base, variant = mean_over_seeds(plan, lambda lines: corpus_score(lines, [TARGETS]).score)
    row = found.iloc[1]
    assert found[name].tolist() == pytest.approx([base, variant], abs=1e-9)
    assert row[f"delta_{name}"] == pytest.approx(variant - base)
    assert row[f"delta_{name}_low"] < variant - base < row[f"delta_{name}_high"]
    assert (np.sign(variant - base), row[f"{name}_verdict"]) == (sign, "worse")
    assert 0 < row[f"{name}_p"] <= row[f"{name}_p_adj"] < 0.05 < row[f"{name}_sd"]
    pd.testing.assert_frame_equal(found.iloc[:, : before.shape[1]], before)


def test_a_further_metrics_columns_come_after_all_the_released_ones(plan):
    for job in (more := planned("lr", seeds=1)).jobs:
        add_run(more, job)
    more.save()
    columns = list(table())
    last = columns.index("delta_bleu_no_blanks")
    assert columns[last + 1] == "train.lr_scale" and columns.index("chrf_sd") > last


def test_released_records_gain_chrf_from_their_translations_once_and_stay_as_they_are(plan):
    expected = table()
    for job in plan.jobs[:3]:
        add_run(plan, job, released=True)
    records = {path: path.read_bytes() for path in plan.study.results.glob("records/*")}
    mixed = table()
    assert "chrf_verdict" not in mixed
    pd.testing.assert_frame_equal(mixed, expected[mixed.columns])

    for job in plan.jobs[3:]:  # these have their statistics, and need no text
        shutil.rmtree(job.folder)
    pd.testing.assert_frame_equal(table("chrf"), expected)
    shutil.rmtree(plan.study.runs)
    pd.testing.assert_frame_equal(table("chrf"), expected)
    pd.testing.assert_frame_equal(table(), expected)
    assert records == {path: path.read_bytes() for path in records}


@pytest.mark.parametrize(
    ("kind", "change", "problem"),
    [
        ("hyp", None, "dev.hyp is absent"),
        ("hyp", lambda text: text[:-30], "not the texts that were scored"),
        ("hyp", lambda text: "".join(text.splitlines(True)[::-1]), "not the texts"),
        ("ref", str.upper, "not the texts"),
        ("src", lambda text: f"More {text}", "not the texts"),
    ],
)
def test_texts_that_are_absent_or_not_the_records_get_the_way_out(plan, kind, change, problem):
    path = plan.jobs[1].folder / f"dev.{kind}"
    if change:
        path.write_text(change(path.read_text()))
    else:
        path.unlink()
    with pytest.raises(UserError, match=rf"1 run\(s\).*{problem}.*Copy runs/toy/<id>/dev"):
        table("ter")


def test_an_edit_that_bleus_counts_do_not_show_is_noticed_too(plan):
    path = plan.jobs[1].folder / "dev.hyp"
    lines = [line.split() for line in path.read_text().splitlines()]
    line, word = next(
        (line, word)
        for line, target in enumerate(TARGETS)
        for word, text in enumerate(lines[line])
        if text.isalpha() and text not in target
    )
    lines[line][word] = "Donaudampfschiff"
    path.write_text("".join(f"{' '.join(words)}\n" for words in lines))
    with pytest.raises(UserError, match="not the texts"):
        table("ter")


def test_tables_of_every_study_leave_out_one_that_has_no_translations(plan, caplog):
    shutil.copytree(plan.study.results, "results/published")
    assert 'study "toy"' in cli("tables", "--metric=ter").stdout
    assert "left out published: TER is scored from translations" in caplog.text
    with pytest.raises(UserError, match=r'6 run\(s\) of "published"'):
        cli("tables", "--metric=ter", "--study=published")


def test_a_users_metric_is_scored_once_a_run_and_opens_without_the_texts(plan):
    found = table("mine:overlap")
    assert found.overlap.tolist() == pytest.approx(mean_over_seeds(plan, overlap))
    assert found.overlap_verdict[1] == "worse"
    shutil.rmtree(plan.study.runs)
    pd.testing.assert_frame_equal(table("mine:overlap"), found)
    assert calls() == len(plan.jobs)


def test_an_edit_of_the_function_or_of_its_helpers_scores_again_and_a_comment_does_not(plan):
    def base_score(code, helper):
        Path("mine.py").write_text(code.replace("WEIGHT = 1", "from parts.weights import WEIGHT"))
        Path("parts/weights.py").write_text(helper)
        return table("mine:overlap").overlap[0]

    Path("parts").mkdir()
    first = base_score(COUNTING, "WEIGHT = 1")
    assert base_score(COUNTING, "WEIGHT = 2") == pytest.approx(2 * first)
    assert base_score(COUNTING.replace("[WEIGHT", "[-WEIGHT"), "WEIGHT = 1") == -first
    assert base_score(f"# A comment.\n{COUNTING}", "WEIGHT=1") == first
    assert calls() == 3 * len(plan.jobs)


def test_functions_of_one_name_keep_apart_from_each_other_and_from_the_tables_columns(plan):
    Path("yours.py").write_text(f"{COUNTING}\nWEIGHT = 3\nchrf = params = low = score = overlap")
    usual, mine = table(), table("mine:overlap").overlap.tolist()
    names = {"overlap": "overlap"}
    for function in (*names, "chrf", "params", "low", "score"):
        found = table(f"yours:{function}")
        column = found[names.get(function, f"yours:{function}")]
        assert (column / 3).tolist() == pytest.approx(mine)
        pd.testing.assert_frame_equal(found[usual.columns], usual)


def test_scores_are_taken_again_if_the_run_was_or_if_they_are_damaged(plan):
    table("mine:overlap")
    add_run(plan, plan.jobs[0], attempt=1)
    (path,) = plan.study.results.glob(f"scores/dev/mine.overlap-*/{plan.jobs[1].id}.npz")
    path.write_bytes(path.read_bytes()[:100])
    assert table("mine:overlap").overlap.tolist() == pytest.approx(mean_over_seeds(plan, overlap))
    assert calls() == len(plan.jobs) + 2
    np.savez(path, **read_arrays(path) | {"format": 99})
    with pytest.raises(UserError, match="written by a later release"):
        table("mine:overlap")


@pytest.mark.parametrize(
    ("attribute", "margin", "verdict"),
    [
        ("lower_is_better = True", None, "better"),
        ("margin = 0.9", None, "same"),
        ("margin = 0.9", 0.01, "worse"),
        ("margin = None", 0.5, "same"),
    ],
)
def test_a_function_may_have_a_direction_and_a_margin(plan, attribute, margin, verdict):
    Path("mine.py").write_text(f"{COUNTING}\noverlap.{attribute}")
    options = {"margin": margin} if margin else {}
    assert table("mine:overlap", **options).overlap_verdict[1] == verdict


def test_a_margin_is_the_chosen_metrics_alone_and_in_its_own_units(plan):
    def verdicts(*options):
        cli("tables", *options)
        row = pd.read_csv("results/toy/table3.csv").iloc[1]
        return row.margin, row.verdict, row.chrf_verdict, row.ppl_verdict

    assert verdicts("--margin=90") == (90, "same", "worse", "worse")
    assert verdicts("--metric=chrf", "--margin=90") == (0.5, "worse", "same", "worse")
    assert "±2% of base's perplexity" in cli("tables", "--metric=ppl").stdout
    assert "within ±0.5 perplexity" in cli("tables", "--metric=ppl", "--margin=0.5").stdout


def test_the_tables_plots_and_report_lead_with_the_chosen_metric(plan, monkeypatch):
    cli("tables")
    read = {path.name: path.read_text("utf-8") for path in plan.study.results.glob("*.csv")}
    monkeypatch.setattr(plots, "plots", DRAW)
    printed = cli("tables", "--metric=mine:overlap").stdout
    row = table("mine:overlap").iloc[1]
    assert f"{row.delta_overlap:+.4f} [{row.delta_overlap_low:+.4f}" in printed
    assert max(map(len, printed.splitlines())) <= 100
    report = (plan.study.results / "report.html").read_text("utf-8")
    for words in ("Δoverlap [95%]", "No row is same in overlap", "overlap (mean ±"):
        assert words in report
    assert (plan.study.results / "findings.csv").read_text("utf-8") == read["findings.csv"]
    for name in ("table3.csv", "differences.csv"):
        lines = (plan.study.results / name).read_text("utf-8").splitlines()
        assert all(map(str.startswith, lines, read[name].splitlines()))
        assert "overlap_verdict" in lines[0]


def test_compare_tests_the_chosen_metric_first_and_finds_its_sentences(plan):
    arguments = "compare", "base", "positions=learned", "--metric=mine:overlap"
    found = json.loads(cli(*arguments, "--json", "--sentences=40").stdout)
    assert list(found)[2:6] == ["overlap", "bleu", "ppl", "chrf"]
    assert found["overlap"]["low"] == pytest.approx(table("mine:overlap").delta_overlap_low[1])
    gaps = [each["b_score"] - each["a_score"] for each in found["sentences"]]
    assert sum(gaps) / len(TARGETS) == pytest.approx(found["overlap"]["delta"])
    assert np.abs(gaps).tolist() == pytest.approx(sorted(np.abs(gaps), reverse=True))
    assert "in sentence overlap averaged" in cli(*arguments).stdout


@pytest.mark.parametrize(
    ("name", "code", "message"),
    [
        ("chfr", "", 'unknown metric "chfr"; did you mean "chrf"'),
        ("../mine.py:f", "", "unknown metric.*module:function"),
        (len, "", "name it, as in"),
        ("absent:f", "", 'there is no module "absent"'),
        ("math:hypot", "", r"define it in a \.py file"),
        ("mine:scroe", "def score(*texts): ...", 'did you mean "score"'),
        ("mine:f", "def f(", "importing it raised SyntaxError"),
        ("mine:f", "import absent", r"ModuleNotFoundError at mine\.py:1"),
        ("mine:f", "f = 3", "must be a function"),
        ("mine:f", "def f(*texts): ...\nf.margin = -1", "its margin is -1"),
        ("mine:f", "def f(*texts): ...\nf.lower_is_better = 'no'", "give True or False"),
        ("mine:f", "def f(one): ...", "raised TypeError"),
        ("mine:f", "def f(*texts):\n  1 / 0", r"raised ZeroDivisionError at mine\.py:2"),
        ("mine:f", "f = lambda *texts: 0.5", "gave a float, not a list of 5 scores"),
        ("mine:f", "f = lambda *texts: [1]", r"gave 1 score\(s\) for 5 sentences"),
        ("mine:f", "f = lambda s, t, r: t", "gave '.* for sentence 1"),
        ("mine:f", "f = lambda *texts: [1, 2, float('nan'), 4, 5]", "gave nan for sentence 3"),
    ],
)
def test_a_bad_metric_is_refused_before_a_sweep_trains(workdir, name, code, message):
    Path("mine.py").write_text(code)
    with pytest.raises(UserError, match=message):
        ablations.sweep("positions", "toy", metric=name)
    assert not Study("toy").exists()


def test_the_sweep_command_refuses_before_training_if_earlier_runs_cannot_be_scored(plan):
    shutil.rmtree(plan.jobs[0].folder)
    with pytest.raises(UserError, match=r"dev\.hyp is absent"):
        cli("sweep", "heads", "--config=toy", "--metric=ter")
    assert [grid.name for grid in plan.study.grids()] == ["positions"]


def test_a_metric_that_fails_between_rounds_does_not_stop_the_sweep(plan, caplog, capsys):
    Path("mine.py").write_text("f = lambda *texts: []")
    output.show_table(plan.study, choose_metric("mine:f"))
    assert "ΔBLEU" in capsys.readouterr().out
    assert f"{plan.jobs[0].folder}/dev.hyp: the metric" in caplog.text
    assert not list(plan.study.results.glob("scores/**/*.npz"))


def test_the_example_scores_with_its_library_and_opens_without_it(plan):
    """The stand-in for the library embeds a sentence as its normalised letter counts."""
    shutil.copy(ROOT / "examples/own_metric/embeddings.py", ".")
    Path("library").mkdir()
    Path("library/sentence_transformers.py").write_text(
        "import numpy as np\n"
        "class SentenceTransformer(str):\n"
        "    def encode(self, lines, normalize_embeddings):\n"
        "        counts = np.array([[line.count(c) + 1 for c in 'aeiou'] for line in lines])\n"
        "        return counts / np.linalg.norm(counts, axis=1, keepdims=True)\n"
    )
    code = "import sys; sys.path.insert(0, 'library'); import ablations; "
    code += "print(ablations.table3('toy', metric='embeddings:similarity').similarity[0]); "
    code += "assert 'torch' not in sys.modules"
    scored = float(subprocess.check_output([sys.executable, "-c", code]))
    found = table("embeddings:similarity").similarity
    assert 0 < found[1] < found[0] == scored < 100
    assert "sentence_transformers" not in sys.modules
