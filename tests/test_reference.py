"""The published studies: their tables are what their records give."""

import json
import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from commands import run

from ablations.store.files import is_valid_zip, read_arrays

ROOT = Path(__file__).parents[1]
STUDIES = sorted(ROOT.glob("results/reference*"))
MADE = ("*.csv", "*.md", "*.tex", "*.html", "plots*")


def files(folder):
    """Reports, which hold their charting library, and the plots' PDFs are not committed."""
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder) for path in paths if path.suffix not in (".html", ".pdf")}


@pytest.mark.slow
@pytest.mark.parametrize("published", STUDIES, ids=lambda path: path.name)
def test_the_tables_command_makes_the_published_tables_again(workdir, published):
    fresh = Path("results", published.name)
    shutil.copytree(published, fresh, ignore=shutil.ignore_patterns(*MADE))
    run("tables")
    run("tables", "--split=test")
    assert files(fresh) == files(published)
    for name in files(published):
        if name.suffix == ".csv":  # another processor may round the tenth digit otherwise
            frames = (pd.read_csv(folder / name) for folder in (fresh, published))
            pd.testing.assert_frame_equal(*frames, rtol=1e-7, obj=str(name))
        elif name.suffix in (".md", ".tex"):
            assert (fresh / name).read_bytes() == (published / name).read_bytes(), name


def test_they_are_small_and_name_no_folder():
    paths = [study / name for study in STUDIES for name in files(study)]
    assert 0 < sum(path.stat().st_size for path in paths) < 20e6, "run `python results/pack.py`"
    for path in (path for path in paths if path.suffix == ".json"):
        assert '"/' not in json.dumps(json.loads(path.read_bytes())), path


def test_packing_shrinks_a_record_and_keeps_its_arrays(tmp_path):
    arrays = read_arrays(min(ROOT.glob("results/reference/records/*.npz")))
    np.savez_compressed(path := tmp_path / "record.npz", **arrays)
    size = path.stat().st_size
    runpy.run_path(str(ROOT / "results/pack.py"))["pack"](path)
    assert is_valid_zip(path)
    assert path.stat().st_size < size
    np.testing.assert_equal(read_arrays(path), arrays)


@pytest.mark.parametrize("page", ["README.md", "docs/results.md", "docs/statistics.md"])
def test_the_scores_and_intervals_in_the_manual_are_the_published_ones(page):
    tables = "".join(path.read_text("utf-8") for study in STUDIES for path in study.glob("*.md"))
    figure = r"\d+\.\d\d ± \d+\.\d\d|[+-][\d.]+ \[[+-][\d.]+, [+-][\d.]+\]"
    quoted = set(re.findall(figure, (ROOT / page).read_text("utf-8")))
    assert quoted
    assert not quoted - set(re.findall(figure, tables))


@pytest.mark.parametrize("page", ["README.md", "docs/results.md"])
def test_the_manual_quotes_the_score_of_the_recipe(page):
    (bleu,) = pd.read_csv(ROOT / "results/reference-recipe/table3-test.csv").bleu
    assert re.search(rf"scores \W*{bleu:.2f}", (ROOT / page).read_text("utf-8"))


@pytest.mark.slow
def test_the_two_languages_stand_side_by_side_and_only_german_was_settled(workdir):
    for name in ("reference", "reference-fr"):
        unwanted = shutil.ignore_patterns(*MADE)
        shutil.copytree(ROOT / "results" / name, Path("results", name), ignore=unwanted)
    studies = "--study=German=reference", "--study=French=reference-fr"
    run("table", *studies, "--sweep=conclusions", "--columns=delta,verdict", "--output=both.md")
    table = Path("both.md").read_text("utf-8")
    assert len(re.findall(r"^\| \S+=.*\[.*\].*\[.*\]", table, re.MULTILINE)) == 7
    assert re.findall(r"\. ([\w ]+) allow for looks at 3, 5 and 6", table) == ["Those for German"]
