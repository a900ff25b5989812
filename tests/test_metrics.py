import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import sacrebleu
from translations import OUTPUTS, REFERENCES, counts_of, predictions_of, sacrebleu_of

from ablations.metrics import (
    BLEU,
    CHRF,
    METRICS,
    PERPLEXITY,
    TER,
    Metric,
    is_blank,
    perplexity,
    score_predictions,
    sentence_bleu,
)

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("name", OUTPUTS)
def test_bleu_equals_sacrebleu(name):
    (score,), _ = BLEU.linearise({"bleu": counts_of(name)})
    assert score == pytest.approx(sacrebleu_of(name), abs=1e-9)


@pytest.mark.parametrize("name", OUTPUTS)
@pytest.mark.parametrize("metric", [CHRF, TER], ids=["chrf", "ter"])
def test_chrf_and_ter_equal_sacrebleu(metric, name):
    theirs = getattr(sacrebleu, f"corpus_{metric.name}")(OUTPUTS[name], [REFERENCES]).score
    assert metric.measure_run(predictions_of(name))[0] == pytest.approx(theirs, abs=1e-9)


def test_sentence_bleu_equals_sacrebleu():
    expected = [
        [sacrebleu.sentence_bleu(h, [r]).score for h, r in zip(lines, REFERENCES, strict=True)]
        for lines in OUTPUTS.values()
    ]
    assert sentence_bleu(counts_of(*OUTPUTS)) == pytest.approx(np.array(expected))


def test_perplexity_is_per_token():
    nll, tokens = np.log([[16, 1], [2, 128]]), np.array([[1, 3], [1, 3]])
    assert PERPLEXITY.linearise({"nll": nll, "tokens": tokens})[0] == pytest.approx([2, 4])
    assert perplexity(nll[1], tokens[1]) == pytest.approx(4)
    assert perplexity(np.array([1e4]), np.array([1])) == np.inf


@pytest.mark.parametrize("closed_form", [True, False])
@pytest.mark.parametrize("length_ratio", [0.7, 1.3])
@pytest.mark.parametrize("metric", METRICS.values(), ids=METRICS)
def test_influence_is_the_effect_of_one_more_copy_of_a_sentence(metric, length_ratio, closed_form):
    rng = np.random.default_rng(0)
    counts = rng.integers(10, 30, (1, 2000, 10))
    counts[..., 0] = counts[..., 0] * length_ratio
    counts[..., 2:6] //= 3
    arrays = {"bleu": counts, "nll": rng.uniform(10, 60, (1, 2000)), "tokens": counts[..., 1]}
    arrays["chrf"] = rng.integers([20, 30, 5] * 6, [40, 50, 20] * 6, (1, 2000, 18))
    metric = metric if closed_form else replace(metric, influence=None)
    (score,), (influence,) = metric.linearise(arrays)
    for index in range(10):
        longer = {name: np.hstack([array, array[:, [index]]]) for name, array in arrays.items()}
        (moved,), _ = metric.linearise(longer)
        assert influence[index] == pytest.approx(moved - score, rel=0.01, abs=1e-5)


def test_a_scored_set_keeps_sacrebleus_scores_and_the_arrays_that_give_them_again():
    predictions = predictions_of("short")._replace(tokenizer="char")
    scores, sentences, signature = score_predictions(predictions)
    corpus = OUTPUTS["short"], [REFERENCES]
    assert scores == {
        "bleu": sacrebleu.corpus_bleu(*corpus, tokenize="char").score,
        "chrf": pytest.approx(sacrebleu.corpus_chrf(*corpus).score, abs=1e-12),
        "ppl": np.exp(predictions.nll.sum() / predictions.tokens.sum()),
    }
    assert "|tok:char|smooth:exp|" in signature
    assert {name: (array.dtype.name, array.shape) for name, array in sentences.items()} == {
        "bleu": ("int32", (3, 10)),
        "chrf": ("int32", (3, 18)),
        "nll": ("float32", (3,)),
        "tokens": ("int32", (3,)),
        "source_words": ("int32", (3,)),
    }
    stacked = {name: array[None] for name, array in sentences.items()}
    for name, metric in METRICS.items():
        assert metric.linearise(stacked)[0] == pytest.approx([scores[name]])


def test_the_manuals_example_of_a_further_metric_is_scored_and_stored(monkeypatch):
    page = (Path(__file__).parents[1] / "docs/metrics.md").read_text("utf-8")
    names = {"Metric": Metric, "np": np}
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[-1], names)
    monkeypatch.setitem(METRICS, "length", names["LENGTH"])
    scores, sentences, _ = score_predictions(predictions_of("no 4-grams"))
    assert scores["length"] == 2
    assert sentences["length"].tolist() == [[3, 1], [2, 1], [1, 1]]


def test_only_a_source_with_words_can_be_left_blank():
    predictions = predictions_of("empty")._replace(sources=["Ein Hund.", " ", "Zwei"])
    assert is_blank(score_predictions(predictions).sentences).tolist() == [True, False, True]


def test_the_module_imports_nothing_heavy():
    heavy = "{'torch', 'pandas', 'scipy', 'sacrebleu'}"
    code = f"import sys, ablations.metrics; assert not {heavy} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)
