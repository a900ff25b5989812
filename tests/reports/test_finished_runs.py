"""`compare`, `evaluate` and `translate`, on a real study that trains in seconds."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sacrebleu
import torch
from typer.testing import CliRunner

import ablations
from ablations import UserError
from ablations.cli.app import app
from ablations.data.prepared import dev_set_of
from ablations.reports import plots
from ablations.reports.lookup import find
from ablations.store.records import Study
from ablations.training.finished import load_module, maps_of
from ablations.training.scoring import translate

TINY = """\
extends: toy
model: {layers: 1, d_model: 32, d_ff: 32, heads: 2}
train: {steps: 60, batch_tokens: 200, warmup: 10, lr_scale: 0.4, eval_every: 30}
decode: {beam: 1, max_extra: 2}
"""

pytestmark = pytest.mark.xdist_group("finished runs")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    (folder / "tiny.yaml").write_text(TINY)
    (folder / "wide.yaml").write_text("method: grid\nparameters: {decode.beam: {value: 2}}")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("WANDB_MODE", "disabled")
        patch.setattr(plots, "plots", lambda _: [])
        ablations.sweep("wide.yaml", "tiny.yaml", seeds=2)
    return folder


@pytest.fixture
def study(trained, workdir, monkeypatch):
    shutil.copytree(trained, workdir, dirs_exist_ok=True, symlinks=True)
    monkeypatch.setattr(plots, "plots", lambda _: [])  # they take seconds, and have their own tests
    return Study("tiny")


def cli(*arguments, stdin=None):
    return CliRunner().invoke(app, arguments, input=stdin, catch_exceptions=False)


def run_of(name):
    return find([name], None)[0].record


def lines_of(path):
    return path.read_text("utf-8").splitlines()


@pytest.fixture
def news(study):
    """Write the start of the dev set as a user's files, and return its two sides."""
    dev = dev_set_of(run_of("base").config.data)
    Path("news.en").write_text("\r\n".join(dev.source_lines[:30]), "utf-16")
    Path("news.de").write_text("\n".join(dev.references[:30]), "utf-8")
    return dev.source_lines[:30], dev.references[:30]


def test_a_run_is_found_by_its_variant_its_overrides_its_id_or_its_folder(study):
    record = run_of("beam=2 seed=2")
    assert (record.config.decode.beam, record.config.seed) == (2, 2)
    names = [
        "decode.beam=x2 seed=2",
        "tiny:seed=2 beam=2",
        record.id[:6],
        f"runs/tiny/{record.id}/",
    ]
    assert [run_of(name) for name in names] == [record] * 4
    assert run_of("wide") == run_of("beam=2") != record


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("bsae", 'did you mean "base"'),
        ("beam=3", 'no finished run of "beam=3"'),
        ("model.haeds=1", 'did you mean "model.heads"'),
        ("base seed=7", "it has seed=1, seed=2"),
    ],
)
def test_an_unknown_run_gets_the_way_out(study, name, message):
    with pytest.raises(UserError, match=message):
        run_of(name)


def test_a_name_that_two_studies_have_needs_its_study(study):
    shutil.copytree(study.results, "results/copy")
    shutil.copytree(study.runs, "runs/copy", symlinks=True)
    with pytest.raises(UserError, match="add --study: copy, tiny"):
        run_of("base")
    both = json.loads(cli("compare", "copy:base", "tiny:base", "--json").stdout)
    assert (both["bleu"]["delta"], both["bleu"]["p"], both["sentences"]) == (0, 1, [])


def test_a_study_trained_here_is_meant_before_a_published_one(study, news, caplog):
    shutil.copytree(study.results, "results/published")
    assert find(["base"], None)[0].study.name == "tiny"
    assert 'using "tiny"' in caplog.text
    cli("evaluate", "news.en", "news.de")
    assert [path.parts[1] for path in Path("results").glob("*/evaluations")] == ["tiny"]
    shutil.rmtree(study.runs)
    with pytest.raises(UserError, match="add --study: published, tiny"):
        run_of("base")


@pytest.mark.parametrize("command", [("translate", "base"), ("evaluate", "news.en", "news.de")])
def test_a_finished_run_computes_without_tf32_as_it_was_trained(news, monkeypatch, command):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    assert cli(*command, stdin="The dog sleeps.").exit_code == 0
    assert not torch.backends.cudnn.allow_tf32


def test_compare_agrees_with_the_table_and_with_sacrebleu_on_its_sentences(study):
    found = json.loads(cli("compare", "base", "beam=2", "--json", "--sentences=3").stdout)
    row = ablations.table3("tiny").iloc[1]
    assert [found["bleu"][key] for key in ("delta", "low", "high", "p")] == pytest.approx(
        [row.delta_bleu, row.delta_low, row.delta_high, row.p]
    )
    dev = dev_set_of(run_of("base").config.data)

    def mean_bleu(variant):
        seeds = [lines_of(study.runs / run_of(f"{variant} seed={s}").id / "dev.hyp") for s in "12"]
        pairs = [zip(lines, dev.references, strict=True) for lines in seeds]
        return np.mean([[sacrebleu.sentence_bleu(h, [r]).score for h, r in p] for p in pairs], 0)

    gaps = np.abs(mean_bleu("beam=2") - mean_bleu("base"))
    shown = [gaps[sentence["line"] - 1] for sentence in found["sentences"]]
    assert shown == pytest.approx(sorted(gaps, reverse=True)[:3])
    first = found["sentences"][0]
    line, folder = first["line"] - 1, study.runs / run_of(f"beam=2 seed={first['b_seed']}").id
    assert (first["source"], first["reference"]) == (dev.source_lines[line], dev.references[line])
    assert first["b"] == lines_of(folder / "dev.hyp")[line]
    text = cli("compare", "base", "beam=2").stdout
    assert first["source"][:40] in text
    assert "missing" not in text


def test_compare_says_so_when_the_translations_are_elsewhere(study):
    shutil.rmtree("runs")
    text = cli("compare", "beam=2", "base").stdout
    assert f"{-ablations.table3('tiny').delta_bleu[1]:+.2f} [" in text
    assert "Some text is missing" in text


def test_evaluate_scores_as_sacrebleu_does_and_keeps_text_out_of_the_results(study, news):
    records = {path: path.read_bytes() for path in study.results.glob("records/*")}
    done = cli("evaluate", "news.en", "news.de", "--output", "out")
    assert 'on the set "news"' in done.stdout
    exported = [lines_of(path) for path in sorted(Path("out").glob("beam=2_*"))]
    assert exported[0] == lines_of(study.runs / run_of("beam=2").id / "dev.hyp")[:30]
    table = pd.read_csv(study.results / "table3-news.csv")
    scores = [sacrebleu.corpus_bleu(lines, [news[1]]).score for lines in exported]
    assert (table.seeds[1], table.bleu[1]) == (2, pytest.approx(np.mean(scores)))
    assert records == {path: path.read_bytes() for path in records}
    for path in filter(Path.is_file, study.results.rglob("*")):
        assert not any(side[0].encode() in path.read_bytes() for side in news)

    assert "[1/4]" in done.stderr
    assert "[1/4]" not in cli("evaluate", "news.en", "news.de").stderr
    found = json.loads(cli("compare", "base", "beam=2", "--split=news", "--json").stdout)
    assert found["sentences"][0]["source"] in news[0]
    shutil.rmtree("runs")
    assert cli("tables", "--split", "news").stdout == done.stdout


def test_evaluate_scores_several_references_with_intervals(study, news):
    references = [news[1], [" ".join(line.split()[: 1 + n % 5]) for n, line in enumerate(news[1])]]
    Path("short.de").write_text("\n".join(references[1]), "utf-8")
    done = cli("evaluate", "news.en", "news.de", "short.de", "--output", "out")
    assert "nrefs:2|" in done.stdout
    exported = [lines_of(path) for path in sorted(Path("out").glob("beam=2_*"))]
    for name, oracle in {"bleu": sacrebleu.BLEU(), "ter": sacrebleu.TER()}.items():
        row = ablations.table3("tiny", split="news", metric=name).iloc[1]
        scores = [oracle.corpus_score(lines, references).score for lines in exported]
        assert (row.seeds, row[name]) == (2, pytest.approx(np.mean(scores)))
        delta = "delta" if name == "bleu" else f"delta_{name}"
        assert row[f"{delta}_low"] <= row[f"delta_{name}"] <= row[f"{delta}_high"]
    with pytest.raises(UserError, match="already names a set of other sentences"):
        cli("evaluate", "news.en", "news.de")


def test_evaluate_refuses_other_sentences_under_a_name_in_use(study, news):
    cli("evaluate", "news.en", "news.de", "--variant", "base")
    assert pd.read_csv(study.results / "table3-news.csv").note[1] == "2 not scored on this set"
    Path("news.tsv").write_text("A dog.\tEin Hund für mich.\n", "cp1252")
    with pytest.raises(UserError, match=r"data\.encoding"):
        cli("evaluate", "news.tsv")
    with pytest.raises(UserError, match="already names a set of other sentences"):
        cli("evaluate", "news.tsv", "data.encoding=cp1252")
    with pytest.raises(UserError, match="only how the files are read"):
        cli("evaluate", "news.tsv", "model.heads=1")
    with pytest.raises(UserError, match="cannot name a test set"):
        cli("evaluate", "news.tsv", "--name=../up")


def test_absent_weights_are_named_with_the_way_to_retrain_them(study, news, caplog):
    (study.runs / run_of("base").id / "weights.ckpt").unlink()
    with pytest.raises(UserError, match=r"weights.ckpt is absent.*decode.beam=2 seed=1"):
        cli("translate", "beam=2", stdin="A dog.\n")
    cli("evaluate", "news.en", "news.de")
    assert "weights.ckpt is absent" in caplog.text
    assert set(pd.read_csv(study.results / "table3-news.csv").note) == {"1 not scored on this set"}


def test_translate_gives_a_line_for_each_line_as_the_run_did(study, news):
    expected = lines_of(study.runs / run_of("beam=2").id / "dev.hyp")
    stdin = f"\ufeff{news[0][0]}\r\n\r\n{news[0][1]}".encode()
    assert cli("translate", "beam=2", stdin=stdin).stdout == f"{expected[0]}\n\n{expected[1]}\n"
    assert cli("translate", "base", stdin=b"").stdout == ""


def test_attention_maps_are_drawn_for_each_kind_over_the_sentences_pieces(study):
    sentence, record = "The dog costs $5 or $^6.", run_of("base")
    cli("translate", "base", "--attention", "--output", "maps", stdin=sentence)
    kinds = ("cross", "decoder", "encoder")
    assert sorted(Path("maps").glob("*.png")) == [
        Path(f"maps/{record.id}-1-{k}.png") for k in kinds
    ]
    module = load_module(study, record)
    (ids,) = translate(module.model, module.subwords.sentences([sentence]), record.config.decode)
    maps, source, target = maps_of(module, sentence, ids)
    assert ["".join(target[:-1]).replace("▁", " ").strip()] == module.translate([sentence])
    assert maps["cross"][0].shape == (2, len(target), len(source))
    assert maps["cross"][0].sum(axis=-1) == pytest.approx(1, abs=1e-5)
    with pytest.raises(UserError, match="stdin has 0"):
        cli("translate", "base", "--attention", stdin="\n")
