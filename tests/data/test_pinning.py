"""A study on the user's files counts by what they hold, and never by where they are."""

import os
import shutil
from pathlib import Path

import pytest
import sentencepiece
from corpora import TINY, own, sentences, training_text, write_aligned, write_tsv
from studies import planned

from ablations import UserError, load_config
from ablations.config.identity import run_id, variant_of
from ablations.config.schema import Config
from ablations.config.tokens import EOS, UNK
from ablations.data import pinning
from ablations.data.corpora import fingerprint
from ablations.data.prepared import prepare

pytestmark = pytest.mark.usefixtures("workdir", "cache")


def plan(data="train: a.tsv", *overrides, sweep="lr"):
    Path("mine.yaml").write_text(f"{TINY}data: {{{data}}}\n")
    return planned(sweep, config="mine.yaml", overrides=overrides, seeds=1)


def jobs(plan):
    return [job.model_dump_json() for job in plan.jobs]


@pytest.fixture(autouse=True)
def _files(workdir):
    write_tsv("a.tsv", sentences())


def test_the_same_pairs_are_the_same_study_however_they_are_kept(workdir):
    first = plan()
    first.save()
    write_aligned("x", sentences()[:100])
    rest = "".join(f"{n}|{b}|{a}\r\n" for n, (a, b) in enumerate(sentences()[100:]))
    Path("y.csv").write_bytes(f"n|de|en\r\n{rest}".encode("cp1252"))
    assert jobs(plan("train: [[x.en, x.de], y.csv], encoding: cp1252")) == jobs(first)
    stored = "".join(jobs(first)) + (first.study.results / "study.json").read_text()
    assert workdir.name not in stored
    assert "a.tsv" not in stored
    assert len({variant_of(job.config) for job in first.jobs}) == len(first.jobs)


def test_a_changed_file_gives_the_same_study_other_runs(caplog):
    first = plan()
    first.save()
    write_tsv("a.tsv", [*sentences()[:-1], ("One", "Eins")])
    second = plan()
    assert second.study.name == first.study.name
    assert not {job.id for job in first.jobs} & {job.id for job in second.jobs}
    assert "its runs are stale" in caplog.text


def test_a_test_set_is_in_no_id_but_a_dev_set_is():
    write_tsv("b.tsv", sentences(9, 300))
    plans = [plan(f"train: a.tsv, {more}") for more in ("", "test: b.tsv", "dev: b.tsv")]
    assert plans[0].jobs[0].id == plans[1].jobs[0].id != plans[2].jobs[0].id
    assert fingerprint(own(dev="b.tsv")) != fingerprint(own()) == fingerprint(own(test="b.tsv"))
    assert prepare(own(test="b.tsv")).held_out["test"].references[0] == sentences(9, 300)[0][1]
    write_tsv("b.tsv", sentences(9, 310))
    assert prepare(own(test="b.tsv")).held_out["test"].references[0] == sentences(9, 310)[0][1]


def test_true_and_false_switch_a_test_set_of_files():
    with_files = "train: a.tsv, test: a.tsv"
    assert jobs(plan(with_files, "data.test=true")) == jobs(plan(with_files))
    assert jobs(plan(with_files, "data.test=false")) == jobs(plan("train: a.tsv, test: true"))
    with pytest.raises(UserError, match="there is no test set"):
        plan("train: a.tsv", "data.test=true")


def test_a_run_never_trains_on_a_file_that_changed_after_planning(cache):
    data = plan().jobs[0].config.data
    write_tsv("a.tsv", sentences(300, 1))
    with pytest.raises(UserError, match=r"has changed since its runs were planned.*\n.*a\.tsv"):
        prepare(data)
    Path("a.tsv").write_bytes(b"\xff")
    with pytest.raises(UserError, match=r"^[^/]*can no longer be read[^/]*\n.*a\.tsv:1"):
        prepare(data)
    assert not [path for path in (cache / "prepared").iterdir() if path.is_dir()]
    write_tsv("a.tsv", sentences())
    trained_on = training_text(prepare(data))
    Path("a.tsv").unlink()
    assert training_text(prepare(data)) == trained_on


def test_a_worker_with_another_cache_finds_the_files_in_a_moved_folder(workdir, cache, monkeypatch):
    Path("here").mkdir()
    monkeypatch.chdir("here")
    write_tsv("a.tsv", sentences())
    config = plan().jobs[0].config
    trained_on = training_text(prepare(config.data))
    monkeypatch.chdir((workdir / "here").rename(workdir / "there"))
    shutil.rmtree(cache)
    assert (
        training_text(prepare(Config.model_validate_json(config.model_dump_json()).data))
        == trained_on
    )
    for folder in (cache, "runs"):
        shutil.rmtree(folder)
    with pytest.raises(UserError, match="ablations data --config"):
        prepare(config.data)


def test_a_large_file_is_read_once_until_it_changes(monkeypatch):
    reads, read = [], pinning.read_files
    monkeypatch.setattr(pinning, "read_files", lambda *a, **k: reads.append(1) or read(*a, **k))
    monkeypatch.setattr(pinning, "_ALWAYS_READ_BYTES", 0)
    data = own(train="a.tsv")
    first = fingerprint(data)
    assert (fingerprint(data), len(reads)) == (first, 2)  # it is too fresh to be trusted
    monkeypatch.setattr(pinning, "_CLOCK_TICK_SECONDS", 0)
    assert (fingerprint(data), fingerprint(data), len(reads)) == (first, first, 3)
    assert fingerprint(own(train="a.tsv", columns=[2, 1], check=False)) != first
    before = Path("a.tsv").stat()
    Path("a.tsv").write_bytes(Path("a.tsv").read_bytes().replace(b"e", b"o", 1))
    os.utime("a.tsv", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert fingerprint(data) != first


@pytest.mark.parametrize(
    "change", ["concat: 2", "train: b.tsv", "dev_size: 5", "tokenizer: char", "columns: [2, 1]"]
)
def test_what_decides_the_dev_set_cannot_vary_within_a_study(change):
    key, value = change.split(": ")
    write_tsv("b.tsv", sentences(200))
    Path("s.yaml").write_text(f"method: grid\nparameters:\n  data.{key}: {{value: {value}}}\n")
    with pytest.raises(UserError, match=rf's\.yaml:3: .*"data\.{key}" belongs in its config'):
        plan(sweep="s.yaml")
    assert plan("train: a.tsv, check: false", f"data.{key}={value}").jobs[0].id != plan().jobs[0].id


def test_the_everyday_factors_can_be_swept():
    axes = "{data.max_length: {values: [60, x1]}, data.train_fraction: {values: [x1/2, 1]}}"
    Path("s.yaml").write_text(f"method: grid\nparameters: {axes}\n")
    runs = plan(sweep="s.yaml").jobs
    assert len({len(prepare(job.config.data).source.lengths) for job in runs}) == 4
    assert len({job.id for job in runs}) == 4


def learn_theirs(name, **options):
    with Path(name).open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(line for pair in sentences() for line in pair),
            model_writer=file,
            character_coverage=1.0,
            minloglevel=2,
            num_threads=1,
            **options,
        )
    return sentencepiece.SentencePieceProcessor(name)


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({}, 151),
        ({"unk_id": 7, "bos_id": -1, "eos_id": -1}, 153),
        ({"pad_id": 3, "model_type": "bpe", "split_by_whitespace": False}, 150),
    ],
)
def test_an_existing_model_decides_the_pieces_whatever_its_special_ids(options, size):
    theirs = learn_theirs("m.model", vocab_size=150, **options)
    data = plan("train: a.tsv, dev: a.tsv, subwords: m.model").jobs[0].config.data
    prepared = prepare(data)
    pieces, line = prepared.subwords.pieces(), sentences()[0][0]
    assert data.vocab_size == len(pieces) == size
    *ids, end = prepared.source.ids[: prepared.source.lengths[0]]
    assert ([pieces[n] for n in ids], end) == (theirs.encode(line, out_type=str), EOS)
    assert training_text(prepared) == list(sentences())
    assert UNK in prepared.subwords.encode(["走"])[0]


def test_an_existing_model_counts_by_its_content_and_can_be_swept():
    Path("in").mkdir()
    learn_theirs("in/m.model", vocab_size=150)
    learn_theirs("in/other.model", vocab_size=150, model_type="bpe")
    shutil.copy("in/m.model", "in/copy.model")
    values = "[null, m.model, copy.model, other.model]"
    Path("in/s.yaml").write_text(
        f"method: grid\nparameters:\n  data.subwords: {{values: {values}}}"
    )
    runs = plan(sweep="in/s.yaml").jobs
    assert [job.config.data.vocab_size for job in runs] == [200, 151, 151]
    assert len({run_id(job.config, job.fingerprint) for job in runs}) == 3
    with pytest.raises(UserError, match="has 151 pieces, which decides"):
        plan("train: a.tsv, subwords: in/m.model", "data.vocab_size=99")
    Path("s.yaml").write_text("method: grid\nparameters: {data.vocab_size: {value: 99}}")
    with pytest.raises(UserError, match="has 151 pieces, which decides"):
        plan("train: a.tsv, subwords: in/m.model", sweep="s.yaml")
    for content in (b"", b"a\t-1\n"):
        Path("bad").write_bytes(content)
        with pytest.raises(UserError, match="bad is no SentencePiece model"):
            plan("train: a.tsv, subwords: bad")


@pytest.mark.parametrize(
    "axis", ["data.subwords: {values: [null, FILE]}", "data: {value: {subwords: FILE}}"]
)
def test_a_search_takes_a_model_by_its_digest_and_never_by_its_path(axis):
    learn_theirs("m.model", vocab_size=150)
    text = f"method: random\nrun_cap: 2\nparameters: {{{axis}}}"
    Path("s.yaml").write_text(text.replace("FILE", "m.model"))
    with pytest.raises(UserError, match=r's\.yaml:3: a search cannot name files in "data\.subw'):
        plan(sweep="s.yaml")
    digest = pinning.pin(own(subwords="m.model")).subwords
    Path("s.yaml").write_text(text.replace("FILE", f'"{digest}"'))
    assert len(plan(sweep="s.yaml").searches) == 1


def test_a_missing_file_is_named_with_its_key():
    with pytest.raises(UserError, match=r'nope\.tsv does not exist; fix "data\.dev"'):
        plan("train: a.tsv, dev: nope.tsv")


def test_a_config_object_keeps_its_files_in_another_folder(monkeypatch):
    expected, config = jobs(plan()), load_config("mine.yaml")
    Path("else").mkdir()
    monkeypatch.chdir("else")
    assert jobs(planned("lr", config=config, study="mine", seeds=1)) == expected


def test_a_stored_base_plans_the_same_runs_with_no_data_at_hand(cache):
    learn_theirs("m.model", vocab_size=150)
    first = plan("train: a.tsv, test: a.tsv, subwords: m.model, concat: 2")
    Path("mine.yaml").write_text(first.base.config.model_dump_json())
    for name in ("a.tsv", "m.model"):
        Path(name).unlink()
    shutil.rmtree(cache)
    assert jobs(planned("lr", config="mine.yaml", seeds=1)) == jobs(first)
