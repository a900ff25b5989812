"""`ablations compare`."""

import json
from collections.abc import Sequence
from typing import Any

import rich.table
from rich.text import Text

from ablations.cli import output
from ablations.reports import lookup
from ablations.reports.comparison import Side, comparison, contrasts, sides
from ablations.reports.sentences import run_lines, sources_and_references
from ablations.reports.terminal import WIDTH, printable, to_terminal


def compare(
    names: Sequence[str], study: str | None, split: str, margin: float, count: int, *, as_json: bool
) -> None:
    first, second = lookup.find(names, study)
    a, b = sides(first, second, split)
    table, sentences = comparison(a, b, split, margin), _sentences(a, b, split, count)
    if as_json:
        metrics = json.loads(table.frame.set_index("metric").to_json(orient="index"))
        content = {"a": a.name, "b": b.name, **metrics, "notes": table.warnings}
        output.show_json(content | {"sentences": sentences})
        return
    console = output.console()
    console.print(to_terminal(table), "")
    if count and not sentences:
        console.print("No sentence differs in BLEU.")
    elif count:
        console.print("Where they differ most, in sentence BLEU averaged over seeds:", style="bold")
    for sentence in sentences:
        console.print("", _shown(sentence), sep="\n", width=WIDTH)
    if any(None in sentence.values() for sentence in sentences):
        console.print(
            "\nSome text is missing: results/ holds none. Translations are in "
            f"{a.found.study.runs}/<id>/{split}.hyp on the machine that made them, and sources "
            "need the corpus too.",
            style="yellow",
            width=WIDTH,
        )


def _sentences(a: Side, b: Side, split: str, count: int) -> list[dict[str, Any]]:
    if not (found := contrasts(a.scored, b.scored, count)):
        return []
    sources, references = sources_and_references(a.found.study, a.scored.runs[0], split)
    sentences = []
    for line, bleu, typical in found:
        sentence: dict[str, Any] = {"line": line + 1, "a_bleu": bleu[0], "b_bleu": bleu[1]}
        sentence |= {"source": sources and sources[line]}
        sentence |= {"reference": references and references[line]}
        for key, side, index in zip("ab", (a, b), typical, strict=True):
            run = side.scored.runs[index]
            translations = run_lines(side.found.study, run, split, "hyp")
            sentence |= {key: translations and translations[line]}
            sentence |= {f"{key}_seed": run.record.config.seed}
        sentences.append(sentence)
    return sentences


def _shown(sentence: dict[str, Any]) -> rich.table.Table:
    grid = rich.table.Table.grid(padding=(0, 2))
    grid.add_column(style="dim", width=12)
    grid.add_column(overflow="fold")
    scores = f"A {sentence['a_bleu']:.1f}, B {sentence['b_bleu']:.1f}"
    grid.add_row(f"line {sentence['line']}", Text(scores, "bold"))
    labels = {"source": "source", "reference": "reference"}
    labels |= {key: f"{key.upper()}, seed {sentence[f'{key}_seed']}" for key in "ab"}
    for key, label in labels.items():
        if sentence[key] is not None:
            grid.add_row(label, Text(printable(sentence[key])))
    return grid
