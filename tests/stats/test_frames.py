import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from commands import run
from scipy import stats

import ablations
from ablations import UserError
from ablations.reports.scores import judge_file

COLUMNS = "variant seeds score score_sd delta delta_low delta_high p p_adj verdict"


def scores(items=0, **means):
    rng = np.random.default_rng(0)
    means = means or {"wide": 12, "base": 10, "twin": 10.01, "thin": 8}
    rows = [
        (name, seed, f"q{item}", round(rng.normal(mean, 0.1), 4))
        for name, mean in means.items()
        for seed in (1, 2, 3)
        for item in range(items or 1)
    ]
    frame = pd.DataFrame(rows, columns=["variant", "seed", "item", "score"])
    return frame if items else frame.drop(columns="item")


@pytest.mark.parametrize("items", [0, 40])
def test_each_variant_gets_a_row_and_base_comes_first(items):
    frame = scores(items)
    found = ablations.judge(frame, "base", margin=0.5)
    assert list(found.columns) == COLUMNS.split()
    assert found.variant.tolist() == ["base", "wide", "twin", "thin"]
    assert found.verdict[1:].tolist() == ["better", "same", "worse"]
    assert found.iloc[0, 4:].isna().all()
    means = frame.groupby("variant").score.mean()[found.variant].to_numpy()
    assert found.score.tolist() == pytest.approx(means)
    assert found.delta[1:].tolist() == pytest.approx(means[1:] - means[0])
    flipped = ablations.judge(frame, "base", lower_is_better=True)
    assert flipped.verdict[1:].tolist() == ["worse", "unclear", "better"]


def test_the_order_of_the_rows_does_not_matter():
    frame = scores(40)
    found = (
        ablations.judge(each, "base") for each in (frame, frame.sample(frac=1, random_state=0))
    )
    pd.testing.assert_frame_equal(*(each.set_index("variant").sort_index() for each in found))


def test_two_rows_get_scipys_paired_t_test_so_that_shared_luck_cancels():
    base = np.array([60.0, 51.0, 43.0])
    variant = base - [1.81, 3.05, 2.62]
    frame = pd.DataFrame({"variant": [8] * 3 + [4] * 3, "seed": [1, 2, 3] * 2})
    row = ablations.judge(frame.assign(score=[*base, *variant]), 8, lower_is_better=True).iloc[1]
    theirs = stats.ttest_rel(variant, base)
    assert [row.delta_low, row.delta_high] == pytest.approx(theirs.confidence_interval())
    assert (row.p, row.verdict) == (pytest.approx(theirs.pvalue), "better")


def test_variants_need_not_share_their_seeds():
    frame = scores()
    found = ablations.judge(frame.assign(seed=range(len(frame))), "base", margin=0.5)
    assert found.verdict[1:].tolist() == ["better", "same", "worse"]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda f: pd.concat([f, f[5:6]]),
            'row 5 is a duplicate: variant "wide", seed "2", item "q1"',
        ),
        (lambda f: f.drop(columns="item"), "name the examples in a column item"),
        (lambda f: f.replace("base", "Base"), 'no variant "base"; did you mean "Base"'),
        (lambda f: f.drop(6), 'variant "wide", seed "2" has no score for the item "q2"'),
        (lambda f: f.assign(score=f.score.mask(f.index == 7)), 'row 7 has the score "nan"'),
        (lambda f: f.assign(score=np.inf), 'row 0 has the score "inf"'),
        (lambda f: f.assign(seed=f.seed.mask(f.index == 3)), "row 3 has no seed"),
        (lambda f: f.drop(columns="seed"), "give one each of variant, seed and score"),
        (lambda f: f[:0], "there are no scores"),
    ],
)
def test_a_frame_that_would_mislead_is_refused(spoil, message):
    with pytest.raises(UserError, match=message):
        ablations.judge(spoil(scores(4)), "base")


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.encode(),
        lambda text: text.replace(",", ";").replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace(",", "\t").encode("utf-16"),
        lambda text: f"My runs,,\n\n{text.replace(',', ', ')},,\n".replace("seed", "Seed").encode(),
    ],
)
def test_a_file_gives_what_its_frame_does_however_it_was_saved(tmp_path, resave):
    frame = scores(**{"None": 9, "base": 10, "007": 12})
    (path := tmp_path / "scores.csv").write_bytes(resave(frame.to_csv(index=False)))
    table = judge_file(path, "base", 0.5, lower_is_better=False)
    pd.testing.assert_frame_equal(table.frame, ablations.judge(frame, "base", 0.5))


def test_the_command_prints_verdicts_and_names_a_bad_line(workdir):
    scores().to_csv("scores.csv", index=False)
    out, _ = run("judge", "scores.csv", "--base=base")
    assert "better" in out and "at most" in out and "smallest difference" in out
    Path("verdicts.csv").write_text(run("judge", "scores.csv", "--base=base", "--csv")[0])
    assert pd.read_csv("verdicts.csv").verdict[1:].tolist() == ["better", "unclear", "worse"]
    Path("scores.csv").write_text("variant;seed;score\nbase;1;1.5\n\nbase;2;1,5\n")
    _, err = run("judge", "scores.csv", "--base=base", status=2)
    assert 'scores.csv: line 4 has the score "1,5"' in err


def test_it_needs_no_torch():
    program = (
        "import sys, ablations, ablations.cli.app, ablations.reports.scores; ablations.judge; "
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_a_seed_is_the_same_however_its_number_is_written():
    rows = [("base", "1", 1), ("base", "2", 2), ("new", "1.0", 3), ("new", "1", 5)]
    with pytest.raises(UserError, match="is a duplicate"):
        ablations.judge(pd.DataFrame(rows, columns=["variant", "seed", "score"]), "base")
