"""`ablations tables`, on made-up records."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image
from sacrebleu.metrics import BLEU
from studies import add_lifelike, add_record, full_study, planned

from ablations import UserError
from ablations.cli.results import tables as rebuild
from ablations.complexity.measure import Sizes, counts_of, paths_of
from ablations.complexity.probes import LAYERS
from ablations.complexity.tabulate import folder_of, report_section
from ablations.config.changes import parse_overrides
from ablations.metrics import METRICS
from ablations.reports import figures, outputs, plots
from ablations.reports.metric_choice import choose_metric
from ablations.reports.results import tabulate
from ablations.reports.table3 import table3
from ablations.store import measurements
from ablations.store.measurements import Machine, Measurements, Timing
from ablations.store.records import Search, Trial
from ablations.sweeps import requests

pytestmark = pytest.mark.usefixtures("workdir")

HOSTILE = "_a&b%<img src=x onerror=alert(1)>|=$x^$"


def drawn(study):
    """Return each plot's axes, by its name."""
    found = {}
    for plot in plots.plots(tabulate(study)):
        plot.draw(figure := Figure(layout="constrained"))
        found[plot.name] = figure.axes
    return found


def points(axes, label):
    (line,) = (line for line in axes.lines if line.get_label() == label)
    return line.get_xydata()


def test_the_plots_show_the_tables_numbers():
    study = full_study("heads", "window").study
    table, axes = tabulate(study).frame.set_index("variant"), drawn(study)
    assert tuple(axes) == plots.NAMES

    bleu, ppl = axes["differences"]
    one = table.loc["heads=1"]
    assert [one.delta_low, one.delta_high] in [list(line.get_xdata()) for line in bleu.lines]
    assert points(bleu, "the paper's")[:, 0] == pytest.approx([-0.9, -0.3, 0, -0.4])
    assert points(ppl, "the paper's")[0, 0] == pytest.approx(100 * (5.29 / 4.92 - 1))

    window = axes["factors"][1]
    assert [tick.get_text() for tick in window.get_xticklabels()] == ["3", "5", "9", "17", "null"]
    (curve,) = (line for line in window.lines if len(line.get_ydata()) == 5)
    names = ["window=3", "window=5", "window=9", "window=17", "base"]
    assert curve.get_ydata() == pytest.approx(table.bleu[names].tolist())

    assert points(axes["curves"][0], "heads=1")[-1] == pytest.approx([3000, one.ppl])
    assert len(axes["curves"][0].collections) == 5  # a band for each variant

    costs = np.vstack([bars[0].get_xydata() for bars in axes["cost"][0].containers]).astype(float)
    assert costs == pytest.approx(table[["device_seconds", "bleu"]].to_numpy())

    scores, differences = axes["lengths"]
    gap = points(scores, "window=3")[:, 1] - points(scores, "base")[:, 1]
    assert points(differences, "window=3")[:, 1] == pytest.approx(gap)
    assert gap.min() < table.delta_bleu["window=3"] < gap.max()


@pytest.mark.parametrize("fact", ["hardware", "precision", "threads"])
@pytest.mark.parametrize("moved", ["heads=1", "base"])
def test_a_cost_from_another_kind_of_run_is_hollow_and_never_the_best(fact, moved):
    plan = full_study("heads", seeds=2)
    job = next(job for job in plan.jobs if job.variant == moved)
    provenance = {"hardware": "abacus", "precision": "fp32", "finished": "2020-01-01T00:00:00"}
    add_lifelike(plan, job, 50, provenance=provenance | {fact: "other"})
    results = tabulate(plan.study)
    table = results.frame.set_index("variant")
    unlike = table if moved == "base" else table.loc[[moved]]

    plots.cost(results).draw(figure := Figure())
    (axes,) = figure.axes
    hollow = [line.get_xydata() for line in axes.lines if line.get_markerfacecolor() == "white"]
    assert np.vstack(hollow) == pytest.approx(unlike[["device_seconds", "bleu"]].to_numpy())
    assert f"Hollow: mixed {fact}," in axes.get_xlabel()
    numbered = "".join(text.get_text() for text in axes.texts).replace("†", "").split()
    assert moved not in numbered
    assert bool(numbered) == (moved != "base")
    assert f"Runs differ in {fact}, so their costs" in " ".join(table3(results).notes)


def test_bleu_by_length_is_corpus_bleu_within_bins_that_hold_each_sentence_once():
    (base, *_) = tabulate(full_study("positions", seeds=1).study).variants
    bins = plots.length_bins(base.sentences["source_words"][0])
    assert (sum(bins.values()) == 1).all()
    (ours,) = plots.scores_by_length(base, METRICS["bleu"], bins)
    for mask, score in zip(bins.values(), ours, strict=True):
        sums = base.sentences["bleu"][0, mask].sum(axis=0).tolist()
        assert score == pytest.approx(BLEU.compute_bleu(sums[2:6], sums[6:], *sums[:2]).score)
    assert list(plots.length_bins(np.full(9, 7))) == ["7"]


def test_a_png_keeps_its_flat_colours(workdir):
    def draw(figure):
        axes = figure.subplots()
        axes.imshow(np.random.default_rng(0).random((20, 20, 3)), extent=(0, 1, 0, 1))
        axes.axvspan(1, 3, color="#ececec")

    path, _ = figures.save_plot(figures.Plot("p", "", (3, 2), draw), workdir)
    commonest = sorted(Image.open(path).convert("RGB").getcolors(), reverse=True)[:2]
    colours = np.array(sorted(colour for _, colour in commonest))
    assert colours == pytest.approx(np.array([[236] * 3, [255] * 3]), abs=2)


@pytest.mark.slow
def test_every_file_is_the_same_each_time_and_names_stay_text(capsys):
    Path(f"{HOSTILE}.yaml").write_text(
        "method: grid\nparameters: {model.window: {values: [3, 5]}, model.d_ff: {values: [8, 9]}}"
    )
    study = full_study(f"{HOSTILE}.yaml", study=HOSTILE, sentences=20, seeds=2).study
    stored = set(study.results.rglob("*"))

    def rebuilt():
        rebuild(None, "dev")
        made = [path for path in {*study.results.rglob("*")} - stored if path.is_file()]
        files = {path.relative_to(study.results).as_posix(): path.read_bytes() for path in made}
        for path in made:
            path.unlink()
        return files

    shutil.rmtree("runs")
    files = rebuilt()
    assert files == rebuilt()
    assert {"table3.tex", f"pivots/{HOSTILE}.md", "plots/cost.pdf", "plots/curves.png"} < {*files}
    page = files["report.html"].decode()
    assert "<img src=x" not in page
    assert "_a&amp;b%&lt;img src=x" in page
    links = re.findall('(?:src|href)="(.*?)"', page.partition("</main>")[0])
    assert all(link.startswith(("data:", "#")) for link in links)
    assert max(map(len, capsys.readouterr().out.splitlines())) <= 100


def test_a_report_is_drawn_again_only_if_its_records_or_margin_have_changed():
    plan = planned("positions", seeds=1)
    plan.save()

    def written(margin=0.5):
        tables = outputs.write_tables(plan.study, metric=choose_metric(margin=margin))
        outputs.write_report(tables, report_section, unless_current=True)
        status = outputs.report_path(plan.study).stat()
        return status.st_ino, status.st_mtime_ns

    empty = written()
    assert written() == empty
    assert written(0.55) != empty
    assert outputs.is_current(plan.study)
    plan.jobs[1].fail("crashed", "ValueError: <b>", 3)
    assert not outputs.is_current(plan.study)
    written()
    assert "ValueError: &lt;b&gt;" in outputs.report_path(plan.study).read_text()


def test_what_the_study_no_longer_supports_is_removed():
    plan = planned("window", seeds=1)
    plan.save()
    left = [plan.study.results / name for name in ("plots/lengths.png", "pivots/old.csv")]
    for path in left:
        path.parent.mkdir()
        path.touch()
    rebuild(None, "dev")
    assert not any(path.exists() for path in left)


def test_test_scores_are_shown_only_on_request(capsys):
    plan = planned("positions", overrides=["data.test=true"], seeds=1, study="s")
    plan.save()
    secret = f"{add_lifelike(plan, plan.jobs[0], 30, sentences=9).metrics['test_bleu']:.2f}"
    rebuild(["s"], "dev")
    texts = [path.read_text() for path in plan.study.results.glob("*.*")]
    assert not any(secret in text for text in (*texts, capsys.readouterr().out))
    rebuild(["s"], "test")
    assert secret in capsys.readouterr().out
    assert secret in (plan.study.results / "report-test.html").read_text()
    with pytest.raises(UserError, match='unknown split "tset"; did you mean "test"'):
        rebuild(["s"], "tset")


def test_a_study_that_holds_only_a_search_shows_that(capsys):
    plan = requests.one_run("toy", parse_overrides(["model.d_ff=7"]), None)
    plan.save()
    add_record(plan, plan.jobs[0])
    axes, point = {"model.d_ff": {"choices": [7, 9]}}, {"model.d_ff": 7}
    goal = {"metric": "dev_bleu", "maximize": True, "seeds": [1], "run_cap": 1}
    plan.study.save_search(Search(name="s", method="random", version="", axes=axes, **goal))
    runs = [plan.jobs[0].id]
    plan.study.save_trial(Trial(search="s", key="k", number=0, point=point, drawn=point, runs=runs))
    rebuild(None, "dev")
    for text in (capsys.readouterr().out, outputs.report_path(plan.study).read_text()):
        assert "The best trials" in text
        assert "Table 3 of" not in text
    assert (plan.study.results / "s-trials.csv").exists()


@pytest.mark.slow
def test_table_1_is_rebuilt_without_a_study_and_goes_into_each_report(capsys):
    sizes = Sizes(d=16, counted_n=(64, 128), counted_d=(16, 32), path_n=(16, 32))
    found = Measurements(
        machine=Machine(name="abacus", threads=1, memory_bytes=10**9, torch="2"),
        finished="",
        heads=4,
        counts=[count for layer in LAYERS for count in counts_of(layer, sizes)],
        paths=[path for layer in LAYERS for path in paths_of(layer, sizes)],
        timings=[
            Timing(layer=layer, series="n", n=64, d=16, cost=None) for layer in (*LAYERS, "scores")
        ],
    )
    measurements.save(folder_of(None), found)
    path = folder_of(None) / "table1.md"
    rebuild(None, "dev")
    assert all("O(n²·d)" in text for text in (path.read_text(), capsys.readouterr().out))
    plan = planned("positions")
    plan.save()
    rebuild(["toy"], "dev")
    page = outputs.report_path(plan.study).read_text()
    assert "O(n²·d)" in page
    assert page.count("<figure>") == len(list(path.parent.glob("plots/*.png"))) > 0
