"""Several references a sentence are read in any form, and scored as sacreBLEU scores them."""

import json
from pathlib import Path

import numpy as np
import pytest
import sacrebleu
from corpora import own, sentences, training_text, write_aligned, write_tsv

from ablations import UserError, metrics
from ablations.data.corpora import fingerprint
from ablations.data.prepared import prepare

pytestmark = pytest.mark.usefixtures("workdir", "cache")

ROWS = [(a, b, f"Ja, also: {b.rsplit(' ', 1)[0]}") for a, b in sentences(12, 300)]
SOURCES, FIRST, SECOND = map(list, zip(*ROWS, strict=True))


def on(dev, **settings):
    return own(train=write_tsv("train.tsv", sentences()), dev=dev, **settings)


def test_every_way_of_giving_them_is_the_same_dev_set():
    files = write_aligned("a", ROWS, ("en", "de", "second"))
    renamed = write_aligned("b", ROWS, ("1.txt", "2.txt", "3.txt"))
    tabs = write_aligned("c", [(a, f"{b}\t{c}") for a, b, c in ROWS])
    Path("d.jsonl").write_text("\n".join(json.dumps({"en": a, "de": rest}) for a, *rest in ROWS))
    Path("e.tsv").write_text("\n".join(map("\t".join, ROWS)), "utf-8")
    forms = [on(files), on([files]), on(renamed), on(tabs), on("d.jsonl")]
    forms.append(own(train=write_aligned("t", sentences()), dev="e.tsv", columns=[1, 2, 3]))
    assert len({*map(fingerprint, forms)}) == 1
    assert fingerprint(forms[0]) != fingerprint(on(files[:2]))
    dev = prepare(forms[0]).held_out["dev"]
    assert (dev.source_lines, dev.references, dev.more_references) == (SOURCES, FIRST, (SECOND,))
    joined = prepare(on(files, concat=12)).held_out["dev"]
    assert joined.more_references == ([" ".join(SECOND)],)
    three = prepare(on([*tabs, "a.de"])).held_out["dev"]
    assert three.more_references == (SECOND, FIRST)


def test_a_stray_tab_is_text():
    lines = [FIRST[0].replace(" ", "\t"), *(f"{line}\t" for line in FIRST[1:])]
    dev = prepare(on(write_aligned("a", zip(SOURCES, lines, strict=True)))).held_out["dev"]
    assert (dev.references, dev.more_references) == ([lines[0], *FIRST[1:]], ())


def test_a_missing_reference_is_reported(caplog):
    files = write_aligned("a", [(*ROWS[0][:2], ""), *ROWS[1:]], ("en", "de", "second"))
    assert prepare(on(files)).held_out["dev"].more_references == (["", *SECOND[1:]],)
    assert "1 sentence(s) have fewer than 2 references" in caplog.text
    Path("a.second").write_text("Eins\n")
    with pytest.raises(UserError, match=r"a\.en has 12 lines but .*a\.second has 1;"):
        prepare(on(files))


def test_in_training_each_reference_makes_a_pair():
    files = write_aligned("a", ROWS, ("en", "de", "second"))
    data = prepare(own(train=files, dev=files, vocab_size=80))
    assert training_text(data) == [(a, each) for a, *rest in ROWS for each in rest]


def predictions(hypotheses):
    ones = np.ones(len(ROWS))
    return metrics.Predictions(SOURCES, hypotheses, FIRST, ones, ones, more_references=[SECOND])


def test_scores_and_their_statistics_are_sacrebleus():
    hypotheses = [row[1 + n % 2].rsplit(" ", n % 3)[0] for n, row in enumerate(ROWS)]
    oracles = {"bleu": sacrebleu.BLEU(), "chrf": sacrebleu.CHRF(), "ter": sacrebleu.TER()}
    for metric in (metrics.BLEU, metrics.CHRF, metrics.TER):
        expected = oracles[metric.name].corpus_score(hypotheses, [FIRST, SECOND]).score
        assert metric.measure_run(predictions(hypotheses))[0] == pytest.approx(expected)
    scores = metrics.score_predictions(predictions(SECOND))
    assert scores.metrics["bleu"] == pytest.approx(100)
    assert scores.signature.startswith("nrefs:2|")


def test_runs_are_known_to_share_a_set_whichever_reference_they_are_near():
    one, other = (metrics.score_predictions(predictions(x)).sentences for x in (FIRST, SECOND))
    assert np.array_equal(metrics.reference_lengths(one), metrics.reference_lengths(other))
