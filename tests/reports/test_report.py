"""The report's first screen and its views, on made-up records."""

import json
import re
import shutil
from pathlib import Path

import pytest
from plotly.graph_objects import Figure
from studies import add_lifelike, full_study, planned

from ablations.cli.results import tables as rebuild
from ablations.metrics import BLEU, PERPLEXITY
from ablations.reports import charts, outputs, report
from ablations.reports.results import tabulate
from ablations.reports.summary import summary

pytestmark = pytest.mark.usefixtures("workdir")


def said(results):
    return {topic: " ".join(sentences) for topic, sentences in summary(results)}


def test_the_summary_puts_every_row_where_its_verdict_says():
    rows = {"up": 33, "down": 26, "flat": 30, "noisy": 30.7, "two": 20, "lost": 0, "later": 0}
    changes = {name: {"model.d_ff": 8 + number} for number, name in enumerate(rows)}
    plan = planned({"name": "s", "design": "add_one", "changes": changes})
    plan.save()
    assert "no finished run" in said(tabulate(plan.study))["Base"]
    for job in plan.jobs:
        name = "base" if job.variant == "base" else [*rows][job.config.model.d_ff - 8]
        if name == "lost":
            job.fail("diverged", "nan", 1)
        elif name != "later" and (name, job.config.seed) != ("two", 3):
            luck = (name == "noisy") * 0.5 * (job.config.seed - 2)
            add_lifelike(plan, job, rows.get(name, 30) + luck, seed_sd=0.02, sentences=1000)
    results = tabulate(plan.study)
    answer, frame = said(results), results.frame.set_index("label")
    assert answer["What mattered"] == (
        f"1 row is better than base: up ({frame.delta_bleu['up']:+.2f}). "
        f"1 row is worse than base: down ({frame.delta_bleu['down']:+.2f})."
    )
    assert answer["What did not"] == "1 row is the same, within ±0.5 BLEU: flat."
    for words in (
        f"settle noisy ({frame.seeds_needed['noisy']} seeds)",
        "3 finished seeds on both sides: two.",
        "training that does not diverge: lost.",
        "no scores yet: later.",
    ):
        assert words in answer["Still open"]
    assert "The paper" not in answer
    assert re.search(r"better than base: up \(-", said(results.led_by(PERPLEXITY))["What mattered"])


def test_a_model_counts_once_however_often_it_is_listed_or_decoded():
    grid = {"model.window": {"values": [None, 3, 5, 9, 17]}, "decode.beam": {"value": 7}}
    beam, again = ({"name": name, "method": "grid", "parameters": grid} for name in "ab")
    results = tabulate(full_study("window", beam, again, sentences=20, seeds=1).study)
    windows = [f"window={r}" for r in (3, 5, 9, 17)]
    names = results.frame.variant
    assert names[results.main_rows].tolist() == ["base", *windows, "beam=7"]
    assert names[[*results.redecoded]].tolist() == [f"{name} beam=7" for name in windows]
    alone = tabulate(full_study(beam, study="alone", sentences=20, seeds=1).study)
    assert not alone.redecoded


def test_the_summary_says_where_other_decoding_changes_a_verdict():
    grid = {"model.window": {"value": 3}, "decode.beam": {"value": 7}}
    plan = planned("window", {"name": "beam", "method": "grid", "parameters": grid})
    plan.save()
    for job in plan.jobs:
        add_lifelike(plan, job, 25 if job.variant == "window=3" else 30, sentences=60)
    answer = said(tabulate(plan.study))
    assert "worse than base: window=3 (-" in answer["What mattered"]
    assert "changes verdicts: window=3 beam=7 (" in answer["Caution"]


def test_a_part_of_the_dev_set_is_judged_on_its_own_sentences():
    results = tabulate(full_study("positions", config="multi30k", sentences=80).study)
    part = results.on_part("mscoco")
    assert part.frame.bleu.tolist() == pytest.approx(results.frame.bleu_mscoco.tolist())
    assert part.frame.delta_bleu[1] == pytest.approx(results.frame.bleu_mscoco.diff()[1])
    assert part.variants[1].sentences[BLEU.name].shape[1] == 20


def test_plotly_accepts_the_charts_and_they_hold_the_tables_numbers():
    results = tabulate(full_study("positions", "window", sentences=20).study)
    differences, frame = charts.differences(results), results.frame
    others = [*charts.of_scores(results), *charts.curves(results)]
    assert len(others) == 4
    for figure in (differences, *(each.figures[0] for each in others)):
        Figure(figure)  # which refuses what is not in the schema
    *ours, papers = differences["data"]
    for trace in ours:
        rows = frame.iloc[[y + 1 for y in trace["y"]]]
        assert {*rows.verdict} == {trace["name"]}
        assert trace["x"] == pytest.approx(rows.delta_bleu.tolist(), abs=1e-4)
        assert trace["error_x"]["array"] == pytest.approx([*rows.delta_high - rows.delta_bleu])
    assert papers["x"] == pytest.approx([25.7 - 25.8])


def test_the_page_has_no_test_score_unless_asked():
    study = full_study("positions", sentences=20).study
    tested = tabulate(study, "test")
    secret = f"{tested.frame.bleu[0]:.2f} ± {tested.frame.bleu_sd[0]:.2f}"
    for results, sets in ((tabulate(study), {"dev"}), (tested, {"dev", "test"})):
        page = report.page(results, [], "", has_rows=True)
        assert {*re.findall('data-set="(.*?)"', page)} == sets
        assert (secret in page or json.dumps(secret)[1:-1] in page) == ("test" in sets)


@pytest.mark.slow
def test_the_report_opens_with_the_answer_in_a_browser(page, capsys):
    name = "<img src=x onerror=alert(1)>"
    sweep = {"name": "own", "design": "add_one", "changes": {name * 3: {"model.bias": False}}}
    study = full_study("table3", "window", sweep, config="multi30k", study=name, sentences=40).study
    other = full_study("positions", study="other", sentences=9, seeds=1).study
    rebuild([other.name, name], "dev")
    assert outputs.report_path(other).exists()
    results, alone = tabulate(study), shutil.copy(outputs.report_path(study), "alone.html")
    shutil.rmtree("results")
    page.set_viewport_size({"width": 1280, "height": 800})
    page.goto(Path(alone).resolve().as_uri())
    assert page.locator("h1").inner_text() == name

    def squeezed(text):
        return "".join(text.split())

    answer = page.locator(".answer:visible")
    first_screen = squeezed(answer.locator(".summary").inner_text())
    assert squeezed(capsys.readouterr().out).endswith(first_screen)
    answer.locator(".point").first.hover(force=True)
    assert re.search(r"\d\.\d\d ± \d\.\d\d", answer.locator(".hovertext").text_content())
    assert not page.locator("img").count()
    page.evaluate("document.querySelectorAll('details').forEach(each => { each.open = true })")
    overflows = "e => e.scrollWidth > e.clientWidth"
    assert not page.evaluate(f"[...document.querySelectorAll('html, .scroll')].some({overflows})")
    notes = page.locator(".note:visible").all_inner_texts()
    assert len(notes) == len(set(notes))

    def scores():
        cells = page.locator("#rows table:visible td:has-text('±')").all_inner_texts()
        return pytest.approx([float(text.split()[0]) for text in cells], abs=0.006)

    def click(heading):
        page.locator("#rows").get_by_role("button", name=re.compile(f"^{heading}")).click()

    frame = results.frame
    for expected in (frame.bleu.sort_values(), frame.bleu.sort_values()[::-1], frame.bleu):
        click("BLEU")
        assert expected.tolist() == scores()
    click("ΔBLEU")  # it is signed, and base's blank comes last
    assert frame.sort_values("delta_bleu").bleu.tolist() == scores()
    click("cost")  # seconds and minutes
    assert "big" in page.locator("#rows table:visible tr").last.inner_text()

    page.locator("nav").get_by_text("PPL").click()
    page.locator("nav").get_by_text("dev: mscoco").click()
    assert frame.ppl_mscoco.tolist() == scores()
    assert "perplexity on mscoco" in answer.inner_text()
    answer.get_by_text("ΔPPL").wait_for()
    assert not page.problems
