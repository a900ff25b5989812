"""Three references, and translations of them that reach each special case of BLEU."""

import numpy as np
import sacrebleu

from ablations.metrics import BLEU, Predictions

REFERENCES = [
    "A man in a blue shirt is standing on a ladder.",
    "Two young children are playing in the park with a dog.",
    "The woman sells fruit at the market.",
]
OUTPUTS = {
    "perfect": REFERENCES,
    "short": ["A man in a shirt is standing.", "Two children are playing in a park.", ""],
    "long": [f"{line} And that is all there is." for line in REFERENCES],
    "smoothed": ["ladder a on man shirt", "dog with park young Two", "fruit market woman The"],
    "no 4-grams": ["A man in", "Two young", "The"],
    "no matches": ["x x x x x", "y y y y", "z"],
    "empty": ["", "", ""],
}


def predictions_of(name):
    nll, tokens = np.array([20.1, 31.7, 12.3]), np.array([13, 14, 9])
    return Predictions(REFERENCES, OUTPUTS[name], REFERENCES, nll, tokens)


def counts_of(*names):
    """Return BLEU's statistics, with one seed for each named output."""
    return np.concatenate([BLEU.measure(predictions_of(name)) for name in names])


def sacrebleu_of(name):
    return sacrebleu.corpus_bleu(OUTPUTS[name], [REFERENCES]).score
