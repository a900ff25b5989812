import io
import json
import re
import statistics
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from studies import add_lifelike, add_record, full_study, planned

from ablations import UserError, load_results, table3
from ablations.cli import output
from ablations.cli.output import console
from ablations.config.changes import parse_overrides
from ablations.metrics import BLEU, METRICS, Metric
from ablations.reports import writers
from ablations.reports.comparison import comparison, find_pair
from ablations.reports.findings import findings
from ablations.reports.metric_choice import choose_metric
from ablations.reports.results import tabulate
from ablations.reports.table3 import differences_table, pivots
from ablations.reports.table3 import table3 as table3_of
from ablations.reports.writers import to_terminal
from ablations.store.files import write_json
from ablations.store.records import Trial
from ablations.sweeps import requests

ACCURACY = {"heads=1": 0.4, "heads=16": 0.6}


@pytest.fixture
def heads(workdir):
    plan = planned("heads")
    plan.save()
    return plan


def fill(plan, jobs):
    return [add_record(plan, job, ACCURACY.get(job.variant, 0.5)) for job in jobs]


def build_table(study, **options):
    return table3_of(tabulate(study, metric=choose_metric(**options)))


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
        io.StringIO(writers.to_csv(build_table(heads.study).frame)), dtype=str, na_filter=False
    )
    one, four = (csv.set_index("variant").loc[name] for name in ("heads=1", "heads=4"))
    assert (one.seeds, one.verdict, one.note) == ("2", "unclear", "1 missing")
    assert (four.seeds, four.bleu, four.delta_bleu, four.window) == ("0", "", "", "")
    assert four.note == "1 diverged, 2 missing"


def blank_warnings(study):
    """Return the warnings of blanks under Table 3, the differences, the findings and `compare`."""
    results, pair = tabulate(study), find_pair("base", "heads=16", None, "dev")
    tables = build_table(study), differences_table(results), findings(results)
    tables += (comparison(*pair, "dev"),)
    return [warning for table in tables for warning in table.warnings if "Blank" in warning]


def save_changed(study, record, arrays):
    metrics = record.metrics | {"dev_bleu": float(BLEU.score(arrays["dev_bleu"].sum(axis=0)))}
    study.save_record(record.model_copy(update={"metrics": metrics}), arrays)


def test_blank_translations_are_counted_and_the_difference_is_given_without_them(heads):
    records = fill(heads, heads.jobs)
    clean = rows()
    assert blank_warnings(heads.study) == []
    assert clean.delta_bleu_no_blanks[1:].tolist() == pytest.approx(clean.delta_bleu[1:].tolist())
    for record in (r for r in records if r.config.model.heads == 16):
        arrays = heads.study.sentences(record.id)
        del arrays["format"]
        arrays["dev_bleu"][: 30 + 30 * record.config.seed, [0, *range(2, 10)]] = 0
        save_changed(heads.study, record, arrays | {"dev_source_words": np.arange(300) // 30})
    row = rows().loc["heads=16"]
    assert row.blank_share == pytest.approx(0.2)  # the first 30 sources are blank themselves
    assert row.delta_bleu < 0 < row.delta_bleu_no_blanks
    warnings = blank_warnings(heads.study)
    assert len(warnings) == 4
    assert all("0.0% in base, and up to 20.0% in heads=16" in warning for warning in warnings)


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
    csv, markdown, latex = (path.read_text() for path in writers.save(table, workdir, "table3"))
    console().print(to_terminal(table))
    terminal = capsys.readouterr().out
    assert all("synthetic" in text for text in (csv, markdown, latex, terminal))
    assert "\n'=a&b|[red]_%,d_ff=8," in csv
    assert r"| =a\&b\|[red]\_% |  |  | 8 |" in markdown
    assert r"=a\&b\textbar{}{[}red]\_\% &  &  & 8 &" in latex
    assert "=a&b|[red]_%" in terminal
    assert max(map(len, terminal.splitlines())) <= 100
    assert "…" not in terminal
    assert f"{table.frame.delta_high[1]:+.2f}]" in terminal


def swept(parameters, *sweeps, **options):
    Path("mine.yaml").write_text(f"method: grid\nparameters: {parameters}")
    return full_study(*sweeps, "mine.yaml", sentences=20, **{"seeds": 1} | options)


def test_the_table_has_the_papers_shape(workdir):
    plan = swept("{train.warmup: {value: 7}}", "layer_types", "window", "table3")
    table = build_table(plan.study)
    groups = ["base", "(A)", "(B)", "(C)", "(D)", "(E)", "big", "window", "layer types", "mine"]
    assert list(dict.fromkeys(table.groups)) == groups
    settings = table.header[1 : table.header.index("n")]
    filled = [
        {name: text for name, text in zip(settings, row[1:], strict=False) if text}
        for row in table.rows
    ]
    assert [*filled[0], "other changes"] == settings
    assert filled[1] == {"h": "1", "d_k": "128", "d_v": "128"}
    assert filled[-1] == {"other changes": "warmup=7"}
    assert " warmup=150" in table.notes[0]
    assert table.frame["train.warmup"].tolist()[-2:] == [150, 7]
    assert table.frame.paper_bleu.count() == 20


def printed(study, capsys):
    console().print(to_terminal(build_table(study)))
    lines = [line.rstrip() for line in capsys.readouterr().out.splitlines()]
    assert max(map(len, lines)) <= 100
    return lines


def settings_shown(lines):
    """Return the words of each row of the first grid that end where a setting's heading ends."""
    rule = next(index for index, line in enumerate(lines) if line.startswith("─"))
    header = lines[rule - 1].partition(" n ")[0]
    ends = {word.end(): word[0] for word in list(re.finditer(r"\S+", header))[1:]}
    return [
        {ends[word.end()]: word[0] for word in re.finditer(r"\S+", line) if word.end() in ends}
        for line in lines[rule + 1 : lines.index("", rule)]
        if "±" in line
    ]


def test_the_terminal_shows_the_settings_that_vary_and_leaves_bases_blank(workdir, capsys):
    lines = printed(full_study("heads", "d_k", sentences=20).study, capsys)
    shown = settings_shown(lines)
    assert shown[:2] == [
        {"h": "8", "d_k": "16", "d_v": "16"},
        {"h": "1", "d_k": "128", "d_v": "128"},
    ]
    assert shown[-1] == {"d_k": "8"}
    assert sum(line.startswith("─") for line in lines) == 1


@pytest.mark.slow
def test_the_papers_whole_table_is_one_grid_in_the_terminal(workdir, capsys):
    plan = planned("all", config="paper")
    plan.save()
    for job in plan.jobs:
        if job.variant in ("base", "heads=1"):
            add_lifelike(plan, job, 25, sentences=20)
    lines = printed(plan.study, capsys)
    frame = table3("paper")
    assert lines[lines.index("(E):") + 1].startswith("positions=learned ")
    (row,) = (line for line in lines if line.startswith("heads=1 "))
    assert f"[{frame.delta_low[1]:+.2f}, {frame.delta_high[1]:+.2f}]" in row


def test_settings_too_many_for_the_terminal_are_named(workdir, capsys):
    values = {"train.warmup": 7, "train.lr_scale": 0.123, "train.cooldown": 0.123, "decode.beam": 7}
    values |= {"train.batch_tokens": 777, "decode.max_extra": 7, "train.average_last": 2}
    plan = swept(json.dumps({key: {"value": value} for key, value in values.items()}))
    text = " ".join(printed(plan.study, capsys))
    assert all(f"{key.partition('.')[2]}={value}" in text for key, value in values.items())


@pytest.mark.slow
def test_a_sweep_ends_in_one_screen(workdir, capsys, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    monkeypatch.setattr("ablations.reports.plots.plots", lambda _: [])
    study = full_study("heads", sentences=20).study
    output.show_table(study)
    assert len(capsys.readouterr().out.splitlines()) < 24  # an unclear row takes three lines
    output.conclude(study, ["heads"])
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) < 45
    assert any("One head is worse than eight" in line for line in lines)


@pytest.mark.parametrize(
    ("side", "kind", "bleu", "verdict", "note"),
    [
        ("d_k=4", "diverged", 33, "unclear", "1 diverged"),
        ("d_k=4", "diverged", 30, "unclear", "1 diverged"),
        ("d_k=4", "diverged", 27, "worse", "1 diverged"),
        ("d_k=4", "crashed", 33, "better", "1 crashed"),
        ("base", "diverged", 27, "unclear", "1 diverged in base"),
        ("base", "diverged", 33, "better", "1 diverged in base"),
        ("base", None, 30, "same", "1 missing in base"),
    ],
)
def test_survivors_win_no_verdict_and_every_gap_is_marked(workdir, side, kind, bleu, verdict, note):
    Path("mine.yaml").write_text("method: grid\nparameters: {model.d_k: {value: 4}}")
    plan = planned("mine.yaml", seeds=4)
    plan.save()
    for job in plan.jobs:
        if (job.variant, job.config.seed) != (side, 4):
            add_lifelike(plan, job, 30 if job.variant == "base" else bleu, seed_sd=0, sentences=900)
        elif kind:
            job.fail(kind, "nan", 1)
    table = build_table(plan.study)
    assert [table.frame.verdict[1], table.frame.note[1].split(",")[0]] == [verdict, note]
    assert (table.frame.to_settle[1] == "training that does not diverge") == (verdict == "unclear")
    assert any("d_k=4" in mark and note in mark for mark in table.for_terminal.warnings)


def test_perplexity_has_an_interval_and_a_p_value_too(heads):
    fill(heads, heads.jobs)
    row = rows().loc["heads=1"]
    assert 0 < row.delta_ppl_low < row.delta_ppl < row.delta_ppl_high
    assert row.ppl_p < row.ppl_p_adj < 0.05


def test_a_further_metric_needs_only_its_definition(heads, monkeypatch):
    errors = Metric(
        name="errors",
        label="Err",
        long_name="error rate",
        arrays=("wrong", "tokens"),
        measure=None,  # the records are made up
        score=lambda sums: sums[..., 0] / sums[..., 1],
        higher_is_better=False,
        margin=0.01,
    )
    records = fill(heads, heads.jobs)
    before = rows()
    monkeypatch.setitem(METRICS, errors.name, errors)
    pd.testing.assert_frame_equal(rows(), before)  # these runs were not scored in it
    for record in records:
        arrays = heads.study.sentences(record.id)
        del arrays["format"]
        wrong = 20 - arrays["dev_bleu"][:, 2]
        record.metrics["dev_errors"] = wrong.mean() / 20
        heads.study.save_record(record, arrays | {"dev_wrong": wrong})
    after = rows()
    pd.testing.assert_frame_equal(after[before.columns], before)
    one = after.loc["heads=1"]
    assert one.delta_errors == pytest.approx(one.errors - after.errors["base"])
    assert one.delta_errors_low < 0.1 < one.delta_errors_high
    assert after.errors_verdict[["heads=1", "heads=16"]].tolist() == ["worse", "better"]
    table = differences_table(tabulate(heads.study))
    assert table.cells["Err verdict"][1] == "worse"
    assert "±0.01 error rate" in table.notes[0]
    compared = comparison(*find_pair("base", "heads=1", None, "dev"), "dev")
    assert compared.frame.set_index("metric").delta["errors"] == one.delta_errors


def test_the_correction_stays_within_the_rows_own_sweep(workdir):
    frame = tabulate(swept("{model.heads: {value: 1}}", "heads", seeds=3).study).frame
    among_four, alone = frame[frame.variant == "heads=1"].itertuples()
    assert among_four.p == alone.p == alone.p_adj < among_four.p_adj


def test_the_margin_can_be_set_and_same_comes_first(heads):
    fill(heads, heads.jobs)
    table = build_table(heads.study, margin=12)
    assert table.frame.p_adj[1] < 0.05
    assert (table.frame.verdict[1], table.frame.margin[1]) == ("same", 12)
    assert "±12 BLEU" in writers.to_markdown(table)
    with pytest.raises(UserError, match="margin"):
        build_table(heads.study, margin=float("nan"))


def test_an_unclear_row_says_what_would_settle_it(heads):
    for job in heads.jobs:
        if job.variant != "heads=32" or job.config.seed < 3:
            bleu = {"heads=1": 20, "heads=4": 28.5}.get(job.variant, 30)
            bleu += (job.config.seed + len(job.variant)) % 3  # no luck that all rows share
            add_lifelike(heads, job, bleu, seed_sd=0, sentences=100)
    table = rows()
    assert table.to_settle["heads=4"] == f"{table.seeds_needed['heads=4']} seeds"
    assert table.seeds_needed["heads=4"] > 3
    assert table.to_settle["heads=32"] == "at least 3 seeds"
    assert table.loc[["base", "heads=1"], "to_settle"].isna().all()


def test_a_dev_set_can_be_too_small_for_any_number_of_seeds(heads):
    for job in heads.jobs:
        record = add_record(heads, job)
        arrays = heads.study.sentences(record.id)
        if job.variant == "heads=1":  # far better on half the sentences, far worse on the rest
            arrays["dev_bleu"][::2, 2:6] = 1
            arrays["dev_bleu"][1::2, 2:6] = arrays["dev_bleu"][1::2, 6:] - 1
        save_changed(heads.study, record, {k: v for k, v in arrays.items() if k != "format"})
    row = rows().loc["heads=1"]
    assert (row.verdict, row.to_settle) == ("unclear", "dev set too small")
    assert f"| unclear: {row.remark} | data |" in writers.to_markdown(build_table(heads.study))
    assert row.remark.startswith("at most")


@pytest.mark.parametrize(
    ("perplexities", "overfitted"),
    [((9, 8, 8.5, 9), True), ((9, 8, 8.02, 8.05), False), ((9, 8, 7, 6), False)],
)
def test_a_row_that_was_best_well_before_the_end_is_overfitted(heads, perplexities, overfitted):
    curve = [
        {"step": s, "dev_ppl": p} for s, p in zip((100, 200, 400, 450), perplexities, strict=True)
    ]
    for job in heads.jobs[::5]:
        add_record(heads, job, curve=curve)
    base = tabulate(heads.study).rows()[0]
    assert (base["overfitted"], base["note"]) == (overfitted, "overfitted" if overfitted else None)


def test_cost_counts_devices(heads):
    add_record(heads, heads.jobs[0], provenance={"hardware": "a", "precision": "b", "devices": 8})
    assert rows().loc["base", ["train_seconds", "device_seconds"]].tolist() == [1, 8]


def test_runs_that_only_a_search_wanted_stay_out(heads):
    searched = [
        requests.one_run("toy", parse_overrides(words), None).jobs[0]
        for words in (["model.d_ff=7"], ["model.d_ff=9"], ["seed=9"])
    ]
    fill(heads, [*heads.jobs, searched[0], searched[2]])
    searched[1].fail("pruned", "behind the others", 5)
    ids = [job.id for job in (*searched, heads.jobs[1])]
    trial = Trial(search="s", key="k", number=0, point={}, runs=ids)
    write_json(heads.study.results / "trials/s/k.json", trial)
    assert rows().seeds.tolist() == [4, 3, 3, 3, 3]


def test_unlike_dev_sets_are_never_paired(heads):
    for job in heads.jobs:
        add_lifelike(heads, job, 30, sentences=50 if job.variant == "heads=1" else 60)
    row = rows().loc["heads=1"]
    assert row.note == "scored on other sentences"
    assert row[["delta_bleu", "delta_ppl", "verdict"]].isna().all()


def test_scores_on_an_earlier_test_set_do_not_count(workdir):
    plan = full_study("positions", sentences=20)
    job = plan.jobs[1]
    data = job.config.data.model_copy(update={"test": "sha256:0123456789abcdef"})
    add_lifelike(plan, job, 30, sentences=20, config=job.config.model_copy(update={"data": data}))
    assert tabulate(plan.study).frame.seeds.tolist() == [3, 3]
    row = tabulate(plan.study, "test").rows()[1]
    assert (row["seeds"], row["note"]) == (2, "1 not scored on this set")


def test_a_concatenated_study_says_so(workdir):
    assert "concatenated" in build_table(saved("window", overrides=["data.concat=4"])).title


def saved(*sweeps, **options):
    plan = planned(*sweeps, **options)
    plan.save()
    return plan.study


def test_a_two_factor_grid_gets_a_pivot(workdir):
    plan = swept("{model.heads: {values: [8, 1, 4]}, model.norm: {values: [post, pre]}}", "d_k")
    results = tabulate(plan.study)
    ((name, pivot),) = pivots(results).items()
    bleu, frame = results.frame.set_index("variant").bleu, pivot.frame.set_index("heads")
    assert (name, frame.index.tolist()) == ("mine", ["1", "4", "8"])
    assert frame["norm=pre"].tolist() == bleu[["heads=1", "heads=4", "base"]].tolist()
    assert frame.at["4", "norm=post"] == bleu["heads=4 norm=post"]


@pytest.mark.parametrize(
    ("parameters", "header"),
    [
        ("{x: {values: [{model.layers: 1, model.d_ff: 8}, {model.layers: 2, model.d_ff: 9}]}}", []),
        ("{x: {values: [{model.layers: 1}, {model.layers: 2}, {model.d_ff: 9}]}}", []),
        ("{model.d_ff: {values: [8, 9]}, model.layers: {value: 1}}", []),
        (
            "{x: {values: [{model.layers: 1, model.d_ff: 8}, {model.layers: 2, model.d_ff: 9}]},"
            " train.warmup: {values: [1, 2]}}",
            ["layers, d_ff", "warmup=1", "warmup=2"],
        ),
        (
            "{model.heads: {values: [2, 4, 8]}, model.d_k: {values: [16, 32]}}",
            ["heads", "d_k=16", "d_k=32"],
        ),
    ],
)
def test_factors_are_read_off_the_variants(workdir, parameters, header):
    pivot = pivots(tabulate(swept(parameters).study)).get("mine")
    assert (pivot.header if pivot else []) == header
    assert not pivot or all(all(row) for row in pivot.rows)
