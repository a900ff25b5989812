import io
import re
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from rich.cells import cell_len
from rich.console import Console
from studies import full_study

from ablations.reports import formatting, writers
from ablations.reports.outputs import write_tables
from ablations.reports.writers import Table, to_terminal

NAMES = ["a_b & 5% <i>|x=1", "=SUM(A1)", r"\input{x} $y^2$ #1 ~", "[red]*b* `c` _d_", "ö 中 þ ж"]
needs_latex = pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is absent")


def table_of(names):
    frame = pd.DataFrame({"name": names, "score": -1.5})
    return Table(names[0], frame, frame.astype(str), text_columns=["name"], notes=names)


def printed(table):
    console = Console(file=io.StringIO(), width=200)
    console.print(to_terminal(table))
    return [line.rstrip() for line in console.file.getvalue().splitlines()]


def compiled(*paths, packages="booktabs,graphicx"):
    """Compile the tables into one document, and return LaTeX's log."""
    body = "\\clearpage\n".join(Path(path).read_text() for path in paths)
    start = rf"\documentclass{{article}}\usepackage{{{packages}}}\begin{{document}}"
    Path("doc.tex").write_text(f"{start}\n{body}\\end{{document}}\n")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "doc.tex"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout
    return done.stdout


@given(st.text("ab_&%<|=*`[]()\\#$~>-+!1. ", min_size=1).filter(str.strip))
def test_markdown_gives_any_name_back_as_text(name):
    tokens = (
        MarkdownIt().enable(["table", "strikethrough"]).parse(writers.to_markdown(table_of([name])))
    )
    inline = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for children in inline for child in children} == {"text"}
    name = " ".join(name.split())
    texts = ["".join(child.content for child in children) for children in inline]
    assert texts == [name, "name", "score", name, "-1.5", name]
    assert not {"heading_open", "bullet_list_open", "ordered_list_open"} & {t.type for t in tokens}


def test_the_csv_and_the_terminal_keep_names_as_text():
    frame = pd.read_csv(io.StringIO(writers.to_csv(table_of(NAMES).frame)))
    assert frame.name.tolist() == [NAMES[0], f"'{NAMES[1]}", *NAMES[2:]]
    assert frame.score.tolist() == [-1.5] * len(NAMES)
    text = "\n".join(printed(table_of([*NAMES, "\x1b[2Jwiped"])))
    assert all(name in text for name in NAMES)
    assert "\x1b" not in text


@given(st.integers(1, 30), st.text("ab= 中", min_size=1, max_size=200))
def test_the_terminal_keeps_within_100_columns_and_cuts_no_number(columns, name):
    numbers = [f"{1000 + index}.25 ± 0.50" for index in range(columns)]
    header = ["name", *(f"score {index}" for index in range(columns))]
    cells = pd.DataFrame([[name, *numbers]], columns=header)
    lines = printed(Table(name, cells, cells, text_columns=["name"], notes=[name]))
    assert max(map(cell_len, lines)) <= 100
    assert all(any(number in line for line in lines) for number in numbers)


@given(st.lists(st.integers(1, 38), min_size=1, max_size=6), st.integers(0, 6))
def test_text_wraps_between_its_words_so_that_a_number_in_it_stays_whole(lengths, numbers):
    words = [f"{'x' * length}={index}" for index, length in enumerate(lengths)]
    row = {word: f"{word} {word} and so on" for word in words}
    row |= {f"score {index}": f"{index}.25 ± 0.50" for index in range(numbers)}
    cells = pd.DataFrame([row]).rename(columns=lambda name: name[-7:])
    lines = printed(Table("", cells, cells, text_columns=list(cells)[: len(words)]))
    assert max(map(cell_len, lines)) <= 100
    assert all(" ".join(lines).split().count(word) >= 2 for word in words)
    assert "".join(lines).count(".25 ± 0.50") == numbers


def test_html_gives_names_back_as_text_even_under_headings_that_repeat():
    header = [NAMES[0], "verdict", "verdict"]
    cells = pd.DataFrame([[name] * 3 for name in [*NAMES, '"><b>']], columns=header)
    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(writers.to_html(Table('"><i>', cells, cells)))
    assert [text for text in texts if text.strip()] == [*header, *cells.to_numpy().flat]
    assert not tags & {"b", "i"}


@needs_latex
def test_latex_compiles_whatever_the_names_and_needs_only_booktabs(workdir):
    printable = [chr(code) * 2 for code in (*range(33, 127), *range(161, 384))]
    names = [*NAMES, "\n\n\x7f\x85", *printable]
    starts = range(0, len(names), 20)
    paths = [writers.save(table_of(names[i : i + 20]), workdir, f"t{i}")[-1] for i in starts]
    assert "Overfull \\vbox" not in compiled(*paths, packages="booktabs")
    latex = paths[0].read_text()
    assert r"a\_b \& 5\% \textless{}i\textgreater{}\textbar{}x=1 & $-$1.5 \\" in latex


@needs_latex
def test_a_table_without_rows_keeps_its_headings_in_every_format(workdir):
    cells = pd.DataFrame([], columns=["trial", "verdict"])
    table = Table("None yet", cells, cells, text_columns=["verdict"])
    paths = writers.save(table, workdir, "empty")
    texts = [*(path.read_text() for path in paths), writers.to_html(table), "".join(printed(table))]
    assert all("trial" in text and "verdict" in text for text in texts)
    compiled(paths[-1])


@needs_latex
def test_a_long_table_goes_on_over_pages_and_a_wide_one_in_parts(workdir):
    groups = [f"({row // 10})" for row in range(100)]
    cells = pd.DataFrame({"group": groups} | {f"s{n}": f"{n}.25 ± 0.50 unclear" for n in range(12)})
    *_, path = writers.save(Table("Long", cells, cells, groups=groups), workdir, "long")
    latex = path.read_text()
    log = compiled(path, packages=re.search(r"usepackage\{(.*?)\}", latex)[1])
    assert "Overfull" not in log
    assert int(re.search(r"(\d+) pages", log)[1]) > 2
    assert latex.count(r"\begin{longtable}") == latex.count("(9)") == 2
    assert latex.count("unclear") == 100 * 12


@needs_latex
def test_a_full_studys_tables_fit_the_page(workdir):
    study = full_study("table3", "window", "layer_types", sentences=20, seeds=2).study
    write_tables(study)
    log = compiled(*study.results.glob("*.tex"))
    assert not re.search("Overfull|Float too large", log)


@pytest.mark.parametrize(
    ("p", "expected"), [(0.04996, "0.049"), (0.05, "0.050"), (1, "1.000"), (1e-9, "<0.001")]
)
def test_a_p_value_stays_on_its_side_of_the_threshold(p, expected):
    assert formatting.p_value(p) == expected
