import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from matplotlib.figure import Figure
from studies import add_record, planned

from ablations import UserError
from ablations.complexity import fit, tabulate
from ablations.complexity.fit import STATED
from ablations.complexity.measure import Sizes, counts_of, paths_of, timings_of
from ablations.complexity.plots import plots
from ablations.complexity.probes import LAYERS
from ablations.complexity.tabulate import write_table1
from ablations.reports import results
from ablations.store import measurements
from ablations.store.measurements import Cost, Machine, Measurements, Timing
from ablations.store.records import Study

PAPER = {
    "attention": ({"n": 2, "d": 1}, 0, "1"),
    "lstm": ({"n": 1, "d": 2}, 1, "n"),
    "conv_dilated": ({"n": 1, "d": 2, "k": 1}, 0, "log n"),
    "restricted": ({"n": 1, "d": 1, "r": 1}, 0, "n/r"),
}


def assert_matches_the_paper(frame):
    rows = frame.set_index("layer")
    assert set(rows.index) == set(LAYERS)
    for layer, (exponents, sequential, path) in PAPER.items():
        row = rows.loc[layer]
        counted = {x: row[f"flops_exp_{x}"] for x in "ndrk" if pd.notna(row[f"flops_exp_{x}"])}
        assert counted == pytest.approx(exponents, abs=0.15)
        assert row.sequential_exp_n == pytest.approx(sequential, abs=0.15)
        assert row.path_class == path
    assert rows[["flops_agrees", "whole_agrees", "sequential_agrees"]].all(axis=None)


@pytest.fixture(scope="module")
def found():
    """Return real counts and paths at small sizes, and made-up timings that grow as n²."""
    sizes = Sizes(d=16, counted_n=(64, 256), counted_d=(16, 32), path_n=(16, 32, 64))

    def timing(layer, n):
        cost = Cost(forward=[n * n * 1e-9], backward=[n * n * 2e-9], forward_bytes=n, peak_bytes=n)
        too_big = layer == "gru" or (layer == "scores" and n > 512)
        return Timing(layer=layer, series="n", n=n, d=16, cost=None if too_big else cost)

    return Measurements(
        machine=Machine(name="A_&_B", threads=2, memory_bytes=10**9, torch="2"),
        finished="",
        heads=4,
        counts=[count for layer in LAYERS for count in counts_of(layer, sizes)],
        paths=[path for layer in LAYERS for path in paths_of(layer, sizes)],
        timings=[timing(layer, n) for layer in (*LAYERS, "scores") for n in (256, 512, 1024)],
    )


@pytest.fixture
def folder(found, workdir):
    measurements.save(tabulate.folder_of(None), found)
    return Path("results/complexity")


def tables_in(folder):
    study = Study(folder.name)
    scores = results.tabulate(study) if study.exists() else None
    return tabulate.tables(measurements.load(folder), scores)


def test_counted_orders_match_the_paper_and_the_efficient_layers_skip_the_work(folder):
    frame = tabulate.frame()
    assert_matches_the_paper(frame)
    in_n = frame.set_index("layer").flops_exp_n
    assert in_n[["linformer", "reformer", "longformer"]].max() < 1.1
    assert in_n["sparse"] < 1.6


def test_measurements_still_open_once_a_layer_type_is_added(folder, monkeypatch):
    before = tables_in(folder)
    monkeypatch.setitem(STATED, "newer", STATED["conv"])
    after = tables_in(folder)
    assert [(t.rows, t.notes) for t in after.values()] == [
        (t.rows, t.notes) for t in before.values()
    ]
    for plot in plots(measurements.load(folder)):
        plot.draw(figure := Figure())
        assert "newer" not in [text.get_text() for text in figure.legends[0].get_texts()]


def test_disagreements_and_sizes_that_do_not_fit_are_shown(folder):
    tables = tables_in(folder)
    main, cost = tables["table1"], tables["table1-cost"]
    agrees = {row[0]: row[main.header.index("agrees")] for row in main.rows}
    assert (agrees["attention"], agrees["lstm"]) == ("yes", "but for time")
    assert agrees["gru"] == "but for time unknown, memory unknown"
    assert pd.isna(main.frame.set_index("layer").time_exp_n["gru"])
    assert main.warnings == [
        "Does not fit in 1 GB: gru from n = 256; attention, n×n scores from n = 1,024."
    ]
    assert ["gru", "256", "does not fit", "does not fit", "", ""] in cost.rows
    assert cost.frame.query("layer == 'scores'").fits.tolist() == [True, True, False]


@pytest.mark.parametrize(("window", "base"), [("null", "attention"), ("5", "restricted")])
def test_in_a_study_each_layer_type_has_its_bleu_beside_its_cost(found, workdir, window, base):
    plan = planned("layer_types", overrides=[f"model.window={window}"], study="mine", seeds=1)
    plan.save()
    assert len(plan.jobs) == len(LAYERS) - 1
    bleu = {
        layer: add_record(plan, job, accuracy).metrics["dev_bleu"]
        for layer, job, accuracy in zip((base, "lstm"), plan.jobs, (0.5, 0.6), strict=False)
    }
    measurements.save(plan.study.results, found)
    assert tabulate.frame("mine").set_index("layer").bleu.dropna().to_dict() == pytest.approx(bleu)
    assert "synthetic" in tables_in(plan.study.results)["table1"].notes[-1]


def test_a_report_sets_its_own_bleu_beside_measurements_that_belong_to_no_study(folder):
    plan = planned("window", "layer_types", study="mine", seeds=1)
    plan.save()
    bleu = {job.variant: add_record(plan, job).metrics["dev_bleu"] for job in plan.jobs}
    for job in plan.jobs[-2:]:
        add_record(plan, job, provenance={"hardware": "abacus", "precision": "bf16"})
    table, *_ = tabulate.report_section(results.tabulate(plan.study), redraw=False).tables
    scores = table.frame.set_index("layer").bleu
    assert scores.notna().all()
    assert scores["restricted"] == pytest.approx(bleu["window=17"])  # the nearest to r = 65
    assert "Restricted attention is its row window=17." in table.notes[-1]
    assert table.warnings[1:] == ["BLEU of longformer and sparse: mixed precision."]


@pytest.mark.slow
def test_tables_and_plots_are_written_even_if_nothing_fits(found, folder):
    timings = [timing.model_copy(update={"cost": None}) for timing in found.timings]
    measurements.save(folder, found.model_copy(update={"timings": timings}))
    write_table1(folder)
    assert pd.read_csv(folder / "table1.csv").time_agrees.isna().all()
    assert len(list(folder.glob("plots/*.png"))) == 3


def test_a_size_that_fits_only_without_the_profiler_is_still_timed(found, folder):
    class Cramped:
        def cost(self, layer, n, d, memory):
            size = n if memory else None
            cost = Cost(forward=[n], backward=[n], forward_bytes=size, peak_bytes=size)
            return cost if n <= (512 if memory else 1024) else None

    timings = list(timings_of("gru", Sizes(), Cramped()))
    assert [t.cost is not None for t in timings] == [True, True, True, False, False]
    timings += [timing for timing in found.timings if timing.layer != "gru"]
    measurements.save(folder, found.model_copy(update={"timings": timings}))
    tables = tables_in(folder)
    row = tables["table1"].frame.set_index("layer").loc["gru"]
    assert (row.time_exp_n, row.memory_exp_n) == (1, 1)
    assert [row[-2:] for row in tables["table1-cost"].rows if row[0] == "gru"] == [["", ""]]


def test_a_wrong_order_does_not_agree(found, monkeypatch):
    monkeypatch.setitem(STATED, "attention", STATED["lstm"])
    row = fit.row(found, "attention")
    assert not any(row[f"{x}_agrees"] for x in ("flops", "whole", "sequential", "path", "time"))


def test_missing_damaged_and_newer_measurements_say_what_to_do(folder):
    with pytest.raises(UserError, match=r"run `ablations complexity`.*choose from complexity"):
        tabulate.frame("other")
    (folder / "complexity.json").write_text('{"format": 2}')
    with pytest.raises(UserError, match="later release"):
        tabulate.frame()
    (folder / "complexity.json").write_text('{"format": 1')
    with pytest.raises(UserError, match="damaged; restore it, or run `ablations complexity`"):
        tabulate.frame()


def ablations(*arguments):
    command = [sys.executable, "-m", "ablations", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.mark.slow
def test_the_command_measures_and_its_files_are_rebuilt_without_torch(workdir):
    done = ablations("complexity", "--study", "mine", "--longest", "512", "--repeats", "1")
    assert done.returncode == 0, done.stderr
    assert max(map(len, done.stdout.splitlines())) <= 100
    folder = Path("results/mine")
    frame = pd.read_csv(folder / "table1.csv")
    assert_matches_the_paper(frame)
    assert frame.path_agrees.all()
    assert frame[["time_exp_n", "memory_exp_n"]].notna().all(axis=None)
    crossover = pd.read_csv(folder / "table1-crossover.csv")
    assert crossover.count_n.tolist() == (3 * crossover.d).tolist()
    assert crossover.whole_n.tolist() == (1.5 * crossover.d).tolist()

    written = {path: path.read_bytes() for path in folder.rglob("table1*")}
    assert len(written) == 3 * 3 + 3 * 2
    for path in written:
        path.unlink()
    rebuild = (
        "import sys, pathlib; from ablations.complexity.tabulate import write_table1; "
        "write_table1(pathlib.Path('results/mine')); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", rebuild], check=True)
    assert {path: path.read_bytes() for path in written} == written


@pytest.mark.slow
@pytest.mark.parametrize("option", [("--study", "a/b"), ("--memory", "0"), ("--longest", "100")])
def test_a_bad_option_is_refused_before_anything_is_measured(workdir, option):
    done = ablations("complexity", *option)
    assert done.returncode == 2
    assert option[0].lstrip("-") in done.stderr
    assert "Traceback" not in done.stderr
    assert not Path("results").exists()
