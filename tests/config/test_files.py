"""Config files as people save them, the files that they name, and their editable copies."""

import re
from pathlib import Path

import pytest
from studies import planned
from typer.testing import CliRunner

from ablations import UserError, load_config
from ablations.cli.app import app
from ablations.config.yaml_files import SHIPPED, read_mapping

pytestmark = pytest.mark.usefixtures("workdir")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("sign", ["\r", "\x85", "\u2028", "\u2029"])
def test_only_a_line_feed_ends_a_line(sign, encoding):
    text = f"# was{sign}seed: 9\r\nname: a{sign}b\r\nquoted: 'a{sign}b'\r\n\r\n"
    Path("a.yaml").write_bytes(text.encode(encoding))
    assert read_mapping(Path("a.yaml")) == {"name": f"a{sign}b", "quoted": f"a{sign}b"}


BOMB = "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(12))
CHAIN = "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(99))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param("\nseed: " + "[" * 99_999, ":2: nesting is over the limit of 32", id="deep"),
        pytest.param(f"a0: &a0 x\n{CHAIN}", ":32: nesting is over the limit", id="deep by aliases"),
        pytest.param(f"a0: &a0 x\n{BOMB}", ":7: its aliases expand to over the limit", id="bomb"),
        pytest.param("seed: &a [*a]", ":1: its aliases expand", id="endless"),
        pytest.param("# " * 200_000, " is over the limit of 256 KiB", id="large"),
        pytest.param("seed: 1\n# Größe", ":2: not valid UTF-8; save it as UTF-8", id="cp1252"),
    ],
)
def test_a_file_beyond_the_limits_is_refused(content, message):
    Path("a.yaml").write_bytes(content.encode("cp1252"))
    with pytest.raises(UserError, match=re.escape(f"a.yaml{message}")):
        load_config("a.yaml")


def test_aliases_within_the_limits_work():
    Path("a.yaml").write_text("model: {d_k: &size 4, d_v: *size}")
    assert load_config("a.yaml").model.head_sizes == (4, 4)


def test_paths_start_from_the_file_that_sets_them(workdir, monkeypatch):
    monkeypatch.setenv("HOME", str(workdir / "home"))
    Path("a").mkdir()
    Path("a/parent.yaml").write_text("data: {train: [t.en, t.no], target: no, test: ~/x.tsv}")
    Path("child.yaml").write_text("extends: a/parent.yaml\ndata.dev: x2")
    data = load_config("child.yaml", {"data.subwords": Path("m")}).data
    assert data.train == ((str(workdir / "a/t.en"), str(workdir / "a/t.no")),)
    assert (data.dev, data.subwords) == (((str(workdir / "x2"),),), str(workdir / "m"))
    assert (data.test, data.corpus, data.target) == (((str(workdir / "home/x.tsv"),),), None, "no")
    back = load_config("child.yaml", {"data.corpus": "wmt14", "data.target": "de"})
    assert back == load_config("paper")


@pytest.mark.parametrize(
    ("written", "sizes"),
    [
        (["a.en", "a.de"], [2]),
        (["a.tsv", "b.jsonl.gz"], [1, 1]),
        (["a.txt", "b.txt", "c.txt"], [1, 1, 1]),
        ([["a.en", "a.de"], "b.csv"], [2, 1]),
    ],
)
def test_two_files_are_aligned_unless_both_are_named_as_files_of_pairs(written, sizes):
    assert [len(part) for part in load_config("toy", {"data.train": written}).data.train] == sizes


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("corpus: toy, train: a.tsv", '"data.corpus" and "data.train" are both set'),
        ("corpus: null", "there is nothing to train on"),
        ("target: fr", "wmt14 has only en and de"),
        ("train: []", '"data.train" cannot be []'),
        ("train: [[a, b], []]", "a file of pairs, aligned files, or a list of those"),
        ("train: {en: a}", "it should be a path"),
        ("columns: [0, 1]", "two names or numbers from 1"),
        ("encoding: ansi-ish", "it should name an encoding"),
        ("tokenizer: ja-mecap", 'did you mean "ja-mecab"?'),
        ("train_fraction: 0", '"data.train_fraction" cannot be 0'),
    ],
)
def test_a_mistake_about_data_is_refused_with_its_line(data, message):
    Path("a.yaml").write_text(f"\ndata: {{{data}}}")
    with pytest.raises(UserError, match=rf"a\.yaml:2: .*{re.escape(message)}"):
        load_config("a.yaml")


def test_init_writes_copies_that_are_used_and_never_overwritten():
    before = [job.id for job in planned("heads", config="quick").jobs]
    assert "sweeps/heads.yaml: written" in CliRunner().invoke(app, ["init"]).stdout
    assert [job.id for job in planned("heads", config="quick").jobs] == before
    Path("configs/quick.yaml").write_text("extends: multi30k\nmodel.layers: 1\n")
    Path("sweeps/heads.yaml").rename("sweeps/heads.yml")
    Path("sweeps/lr.yaml").unlink()
    assert "quick.yaml: differs, and is left alone" in CliRunner().invoke(app, ["init"]).stdout
    assert load_config("quick").model.layers == 1
    assert (Path("sweeps/lr.yaml").exists(), Path("sweeps/heads.yaml").exists()) == (True, False)


def test_the_learning_rate_is_swept_alone_and_crossed_with_a_factor():
    scales = {job.config.train.lr_scale for job in planned("lr", config="multi30k").jobs}
    assert scales == {0.15, 0.3, 0.6, 1.2, 2.4}
    jobs = planned(SHIPPED / "examples/norm_by_lr.yaml", config="paper", seeds=1).jobs
    assert sorted((job.config.model.norm, job.config.train.lr_scale) for job in jobs) == [
        (norm, scale) for norm in ("post", "pre") for scale in (0.5, 1, 2)
    ]
    data = load_config(SHIPPED / "examples/own_corpus.yaml").data
    assert (data.train, data.target) == (((str(SHIPPED / "examples/pairs.tsv"),),), "fr")
