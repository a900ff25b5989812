"""Studies of made-up records, for testing what reads them."""

import zlib

import numpy as np
from sacrebleu.metrics import BLEU

from ablations.config.changes import parse_overrides
from ablations.reports.paper import paper_row
from ablations.store.records import Record
from ablations.sweeps import requests

FULL_OVERRIDES = [
    *("model.d_model=128", "model.d_ff=512", "train.steps=3000", "train.eval_every=500"),
    "data.test=true",
]


def planned(*sweeps, config="toy", overrides=(), study=None, seeds=None):
    changes = parse_overrides(overrides)
    return requests.sweeps(sweeps, config, changes, study, seeds, needs_data=False)


def add_record(plan, job, accuracy=0.5, **fields):
    """Store a run that gets each n-gram right with the given probability."""
    random = np.random.default_rng(int(job.id, 16))
    totals = np.tile([20, 19, 18, 17], (300, 1))
    counts = random.binomial(totals, accuracy)
    nll = random.normal(-20 * np.log(accuracy), 0.5, 300)
    bleu = BLEU.compute_bleu([*counts.sum(0)], [*totals.sum(0)], 6000, 6000, "exp").score
    metrics = {"dev_bleu": bleu, "dev_chrf": 50.0, "dev_ppl": np.exp(nll.sum() / 6000)}
    record = Record(
        **job.identity()
        | {"metrics": metrics | {"params": 1234, "train_seconds": 1.0}, "signature": "made|up"}
        | {"vocabulary": str(job.config.data.vocab_size)}
        | {"curve": [], "provenance": {"hardware": "abacus", "precision": "fp32"}}
        | fields
    )
    sentences = {"dev_bleu": np.hstack([np.full((300, 2), 20), counts, totals]), "dev_nll": nll}
    plan.study.save_record(record, sentences | {"dev_tokens": np.full(300, 20)})
    return record


def add_lifelike(plan, job, bleu, *, loss=None, sentences=200, seed_sd=0.15, **fields):
    """Store a run near the given BLEU, on sentences of mixed length and difficulty.

    A window costs more the longer the sentence, and the cost of training follows the model's size.
    """
    config, model = job.config, job.config.model
    random = np.random.default_rng(int(job.id, 16))
    quality = (bleu + random.normal(0, seed_sd)) / 100
    loss = (loss or 2.9 - 3 * quality) + random.normal(0, 0.003)
    metrics, arrays = {}, {}
    for number, split in enumerate(["dev", "test"] if config.data.test else ["dev"]):
        shared = np.random.default_rng(number)
        words = (4 + shared.gamma(4, 2.2, sentences).astype(int)) * config.data.concat
        ease = shared.uniform(0.5, 1.5, sentences)
        ease *= (1 - 0.015 * (words - words.mean()) / (model.window or np.inf)) / ease.mean()
        totals = words[:, None] - np.arange(4)
        expected = totals * quality * ease[:, None] * [1.6, 1.15, 1 / 1.15, 1 / 1.6]
        counts = np.clip(np.rint(expected + random.normal(0, 0.4, totals.shape)), 0, totals)
        counts = np.hstack([words[:, None], words[:, None], counts, totals]).astype(np.int32)
        tokens = (words * 1.3).astype(np.int32)
        nll = tokens * (loss + 1 - ease + random.normal(0, 0.1, sentences))
        sums = counts.sum(0).tolist()
        scores = {"bleu": BLEU.compute_bleu(sums[2:6], sums[6:], *sums[:2], "exp").score}
        scores |= {"chrf": 2 * bleu, "ppl": float(np.exp(nll.sum() / tokens.sum()))}
        metrics |= {f"{split}_{name}": value for name, value in scores.items()}
        each = {"bleu": counts, "nll": nll.astype(np.float32), "tokens": tokens}
        if split == "dev" and len(sets := config.data.dev_sets or ()) > 1:
            each["set"] = (np.arange(sentences) * len(sets) // sentences).astype(np.int8)
        arrays |= {f"{split}_{k}": v for k, v in (each | {"source_words": words}).items()}
    size = model.layers * model.d_model * (12 * model.d_model + 4 * model.d_ff)
    seconds = (60 + size / 4000) * config.train.steps / 3000 * random.uniform(0.9, 1.1)
    metrics |= {"params": size + config.data.vocab_size * model.d_model, "train_seconds": seconds}
    shares = np.array(config.train.eval_steps) / config.train.steps
    curve = metrics["dev_ppl"] * (
        shares**-0.7 if model.dropout else 0.85 + 0.6 * (shares - 0.5) ** 2
    )
    provenance = {"hardware": "abacus", "precision": "fp32", "finished": "2020-01-01T00:00:00"}
    record = Record(
        **job.identity()
        | {"metrics": metrics, "signature": "made|up", "vocabulary": str(config.data.vocab_size)}
        | {"curve": [*map(_point, config.train.eval_steps, curve)], "provenance": provenance}
        | fields
    )
    plan.study.save_record(record, arrays)
    return record


def _point(step, ppl):
    return {"step": step, "dev_ppl": float(ppl)}


def full_study(*sweeps, sentences=200, **options):
    """Store made-up records, with the paper's differences doubled where it has any."""
    plan = planned(*sweeps, overrides=FULL_OVERRIDES, **{"study": "full"} | options)
    plan.save()
    for job in plan.jobs:
        if paper := paper_row(plan.base.config, job.config):
            bleu, loss = 30 + 2 * (paper.bleu - 25.8), np.log(paper.ppl) + 0.5
        else:
            bleu, loss = 30.3 - zlib.crc32(job.variant.encode()) % 30 / 10, None
        add_lifelike(plan, job, bleu, loss=loss, sentences=sentences)
    return plan
