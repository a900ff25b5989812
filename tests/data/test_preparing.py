"""What becomes of a corpus's pairs."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from corpora import own, sentences, training_text, write_aligned, write_tsv
from hypothesis import given
from hypothesis import strategies as st
from sacrebleu.metrics import BLEU
from typer.testing import CliRunner

from ablations import UserError
from ablations.cli.app import app
from ablations.config.identity import digest
from ablations.config.schema import DecodeConfig, ModelConfig
from ablations.config.tokens import EOS, MAX_PIECES
from ablations.data import encoding
from ablations.data.batching import Joined, Sentences, scoring_batches
from ablations.data.corpora import fingerprint
from ablations.data.held_out import read_held_out
from ablations.data.languages import tokenizer_for
from ablations.data.prepared import dev_set_of, prepare, vocabulary_of
from ablations.data.subwords import Subwords, WordByWord
from ablations.data.summary import summarise
from ablations.model.transformer import Transformer
from ablations.training import scoring

pytestmark = pytest.mark.usefixtures("workdir", "cache")

LONG = " ".join(source for source, _ in sentences(12))


def on(train, dev=None, **settings):
    return own(train=write_tsv("a.tsv", train), dev=dev and write_tsv("b.tsv", dev), **settings)


def pairs_of(held_out):
    return list(zip(held_out.source_lines, held_out.references, strict=True))


def test_a_held_out_dev_set_shares_no_source_with_training():
    pairs = [*sentences(), *((f" {a.upper()}", "Anders") for a, _ in sentences()), ("Alone", "")]
    data = prepare(on(pairs))
    dev, train = pairs_of(data.held_out["dev"]), training_text(data)
    assert len(set(dev) & set(sentences())) == len(dev) == 30
    assert not {a.upper() for a, _ in dev} & {a.upper() for a, _ in train}
    assert len(train) == 2 * 270
    assert set(pairs_of(dev_set_of(on(sentences()[::-1])))) == set(dev)
    assert len(dev_set_of(on(sentences(), dev_size=7)).references) == 7


def test_the_report_counts_each_pair_once():
    bad = [("", "Leer"), ("Empty", ""), (LONG, "Lang"), (sentences()[0][0] * 3, "Ja")]
    train, dev = [*bad, *sentences()], [*sentences(3, 300), sentences()[5], ("", "Nichts")]
    arguments = [f"data.train={write_tsv('a.tsv', train)}", f"data.dev={write_tsv('b.tsv', dev)}"]
    arguments = ["data", "--config=toy", "data.vocab_size=200", "data.max_ratio=5", *arguments]
    report = json.loads(CliRunner().invoke(app, [*arguments, "--json"]).stdout)
    assert report["fingerprint"] == fingerprint(on(train, dev))
    dropped = {"empty_side": 2, "too_long": 1, "length_ratio": 1}
    assert report["train"]["dropped"] == dropped | {"held_out": 0, "train_fraction": 0}
    assert (report["train"]["read"], report["train"]["pairs"]) == (304, 300)
    assert [report["dev"][key] for key in ("pairs", "in_train", "blank")] == [5, 1, 1]
    data = prepare(on(train, dev, max_ratio=5))
    assert training_text(data) == list(sentences())
    assert report["train"]["target"]["max"] == data.target.lengths.max()
    text = CliRunner().invoke(app, arguments).stdout
    assert "304 pairs read, 300 kept, 4 dropped" in text
    assert "dev: 1 of 5 sources also occur in training" in text


def test_fractions_are_nested_and_share_their_vocabulary_and_dev_set(cache):
    tenth, half, whole = (prepare(on(sentences(), train_fraction=f)) for f in (0.1, 0.5, 1))
    assert [len(data.source.lengths) for data in (tenth, half, whole)] == [27, 135, 270]
    assert set(training_text(tenth)) < set(training_text(half)) < set(training_text(whole))
    assert training_text(half) != training_text(whole)[:135]
    assert len(list(cache.glob("prepared/*/subwords.model"))) == 1
    assert isinstance(tenth.source.ids.base, np.memmap)


def test_the_length_limit_is_exact():
    everything = prepare(on(sentences()))
    longer = np.maximum(everything.source.lengths, everything.target.lengths)
    limit = int(np.median(longer))
    assert len(prepare(on(sentences(), max_length=limit)).source.lengths) == sum(longer <= limit)


@pytest.mark.parametrize(
    ("train", "settings", "message"),
    [
        (sentences(), {"max_length": 2}, 'pairs are dropped; raise "data.max_length"'),
        (sentences(), {"train_fraction": 1e-6}, 'raise "data.train_fraction"'),
        (sentences(), {"vocab_size": 37000}, r'"data.vocab_size" cannot be 37000.*at most \d+'),
        (sentences(), {"dev_size": 300}, "too few to hold out 300"),
        ([("a b", ""), ("c d", "")], {}, "every pair .* has an empty side"),
        (
            [(LONG * 9 + a, LONG * 9 + b) for a, b in sentences(4)],
            {"check": False},
            "every line over",
        ),
        (sentences(), {"dev": [("a", "b"), ("a " * 20_000, "b")]}, "sentence 2 has 20,001 pieces"),
    ],
)
def test_data_that_cannot_be_used_is_refused(train, settings, message):
    with pytest.raises(UserError, match=message):
        prepare(on(train, **settings))


def test_concatenation_joins_every_set_and_loses_no_pair_to_the_length_limit():
    def joined(pairs):
        groups = (pairs[n : n + 32] for n in range(0, len(pairs), 32))
        return [tuple(map(" ".join, zip(*group, strict=True))) for group in groups]

    dev = sentences(40, 300)
    config = on([(LONG, LONG), *sentences()], dev, concat=32, test="b.tsv")
    data = prepare(config)
    assert training_text(data) == joined(sentences())
    assert data.source.lengths.min() > MAX_PIECES / 2 < MAX_PIECES < data.source.lengths.max()
    other = read_held_out(write_aligned("c", dev), data.subwords, config)
    assert [pairs_of(x) for x in (*data.held_out.values(), other)] == [joined(dev)] * 3
    assert summarise(config)["train"]["beyond_positions"] == (data.source.lengths > 256).sum() > 0
    assert config.label() == "own en-de corpus (concatenated, 32 pairs to a line)"


@given(st.lists(st.lists(st.integers(4, 99), max_size=5), min_size=1), st.integers(1, 9), st.data())
def test_joined_sentences_are_their_parts_with_one_end(parts, k, data):
    joined = Joined(Sentences.of([[*ids, EOS] for ids in parts]), k)
    plain = [[n for ids in parts[i : i + k] for n in ids] + [EOS] for i in range(0, len(parts), k)]
    indices = np.array(data.draw(st.lists(st.integers(0, len(plain) - 1), min_size=1)))
    for found, expected in zip(
        joined.take(indices), Sentences.of(plain).take(indices), strict=True
    ):
        assert found.tolist() == expected.tolist()


@pytest.fixture(scope="module")
def subwords():
    return Subwords.learn((line for pair in sentences() for line in pair), 200)


@given(lines=st.lists(st.text("the dog. \t\u2581\u00a0\x85走\0<s>", max_size=60), max_size=5))
def test_word_by_word_gives_the_pieces_of_the_whole_line(subwords, lines):
    fast, plain = WordByWord(subwords).sentences(lines), subwords.sentences(lines)
    assert (fast.ids.tolist(), fast.lengths.tolist()) == (
        plain.ids.tolist(),
        plain.lengths.tolist(),
    )


def test_a_large_corpus_learns_from_a_sample_and_keeps_every_pair(monkeypatch, cache, tmp_path):
    monkeypatch.setattr(encoding, "SAMPLE_LEAST", 500)
    monkeypatch.setattr("ablations.data.pairs._CHUNK", 64)
    config = on(sentences(1000), sentences(5))
    first = prepare(config)
    assert len(first.source.lengths) == 1000
    assert training_text(first)[-1] == sentences(1000)[-1]
    monkeypatch.setenv("ABLATIONS_CACHE", str(tmp_path / "second"))
    assert prepare(config).subwords.pieces() == first.subwords.pieces()
    monkeypatch.setattr(encoding, "SAMPLE_LEAST", 1000)
    monkeypatch.setenv("ABLATIONS_CACHE", str(tmp_path / "third"))
    with pytest.raises(UserError, match="not the one that this run was trained with"):
        vocabulary_of(config, digest(first.subwords.pieces()))


def test_every_dev_line_is_translated_and_scored():
    dev = [("", "Nichts"), (LONG, ""), *sentences(3), ("", ""), ("Short", LONG)]
    data = prepare(on(sentences(), dev))
    assert data.held_out["dev"].source.lengths.max() > MAX_PIECES
    model = Transformer(ModelConfig(layers=1, d_model=16, d_ff=16, positions="learned"), 200)
    hypotheses, scores = scoring.score(
        model, data.held_out["dev"], data.subwords, DecodeConfig(beam=1)
    )
    assert [bool(line) for line in hypotheses] == [bool(source) for source, _ in dev]
    assert (scores.sentences["nll"] > 0).all()
    assert np.isfinite(list(scores.metrics.values())).all()


def test_a_long_line_is_scored_apart_from_short_ones():
    short, long = np.array([9] * 50), np.array([9] * 49 + [2000])
    for batches in (scoring_batches(long, 4096), scoring_batches(short, 4096, long)):
        assert [batch.tolist() for batch in batches] == [[*range(49)], [49]]


def test_bleu_splits_words_as_the_target_language_needs(monkeypatch):
    pairs = [(a, "".join(chr(0x4E00 + ord(c)) for c in b)) for a, b in sentences()]
    with pytest.raises(UserError, match=r'script without spaces.*"data\.target"'):
        prepare(on(pairs, pairs[:9], check=False))
    data = prepare(on(pairs, pairs[:9], target="zh-CN"))
    dev = data.held_out["dev"]
    nearly = [line[:-1] for line in dev.references]
    monkeypatch.setattr(scoring, "translate", lambda *_: data.subwords.encode(nearly))
    model = Transformer(ModelConfig(layers=1, d_model=16, d_ff=16), 200)
    _, scores = scoring.score(model, dev, data.subwords, DecodeConfig())
    assert "tok:zh" in scores.signature
    assert scores.metrics["bleu"] > 90
    sums = scores.sentences["bleu"].sum(0).tolist()
    rebuilt = BLEU.compute_bleu(sums[2:6], sums[6:], *sums[:2], "exp").score
    assert rebuilt == pytest.approx(scores.metrics["bleu"])


@pytest.mark.parametrize(("target", "module"), [("ja", "MeCab"), ("ko", "mecab_ko")])
def test_a_missing_tokeniser_is_named_before_any_work(target, module, monkeypatch, cache):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UserError, match=rf"pip install 'sacrebleu\[{target}\]'"):
        prepare(on(sentences(), target=target))
    assert not (cache / "prepared").exists()
    assert tokenizer_for(on(sentences(), target=target, tokenizer="char")) == "char"


def test_the_vocabulary_of_format_1_is_kept(cache, subwords):
    old = cache / "prepared" / f"{fingerprint(own())}-200-v1"
    old.mkdir(parents=True)
    (old / "subwords.model").write_bytes(subwords.model)
    assert prepare(own()).subwords.pieces() == subwords.pieces()


def test_damaged_arrays_are_never_trained_on(cache):
    prepare(on(sentences()))
    (ids,) = cache.glob("prepared/*/target.ids")
    ids.write_bytes(ids.read_bytes()[:-8])
    with pytest.raises(UserError, match="is damaged; delete it"):
        prepare(on(sentences()))


@pytest.mark.slow
def test_commands_that_start_together_prepare_once():
    script = """
import os, time
from ablations import load_config
from ablations.data import prepared

def slowly(*arguments, encode=prepared.encode_corpus):
    open(f"built-{os.getpid()}", "w").close()
    time.sleep(2)
    encode(*arguments)

prepared.encode_corpus = slowly
data = load_config("toy", {"data.train": "a.tsv", "data.vocab_size": 200}).data
assert len(prepared.prepare(data).source.lengths) == 270
"""
    write_tsv("a.tsv", sentences())
    commands = [subprocess.Popen([sys.executable, "-c", script]) for _ in range(3)]
    assert [command.wait() for command in commands] == [0, 0, 0]
    assert len(list(Path().glob("built-*"))) == 1
