"""Studies of made-up records, for testing what reads them."""

import numpy as np
from sacrebleu.metrics import BLEU

from ablations.config.changes import parse_overrides
from ablations.records import Record
from ablations.sweeps import requests


def planned(*sweeps, config="toy", overrides=(), study=None, seeds=None):
    changes = parse_overrides(overrides)
    return requests.sweeps(sweeps, config, changes, study, seeds, needs_data=False)


def add_record(plan, job, accuracy=0.5, **fields):
    """A run that gets each n-gram right with the given probability."""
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
