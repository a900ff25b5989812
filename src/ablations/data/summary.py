"""What a corpus holds, and what becomes of it under a config."""

from typing import Any

import numpy as np

from ablations.config.schema import DataConfig
from ablations.config.tokens import MAX_PIECES, UNK
from ablations.data.batching import Sentences
from ablations.data.corpora import fingerprint
from ablations.data.encoding import source_keys
from ablations.data.prepared import Encoded, prepare, select

_EXAMPLES = 5


def summarise(data: DataConfig) -> dict[str, Any]:
    """Describe the corpus, which is prepared if need be. Lengths are in pieces, with EOS."""
    corpus = Encoded(data)
    data, prepared = corpus.data, prepare(corpus.data)
    source, target = corpus.training()
    kept, dropped = select(source.lengths, target.lengths, data)
    taken, trained_on = corpus.texts["dev"].taken, corpus.source_keys()[kept]
    summary: dict[str, Any] = {
        "corpus": data.label(),
        "fingerprint": fingerprint(data),
        "vocab_size": len(prepared.subwords),
        "subwords": data.subwords,
        "tokenizer": prepared.held_out["dev"].tokenizer,
        "train": {
            "read": len(kept) + taken,
            "dropped": {"held_out": taken} | dropped,
            **_lengths(prepared.source, prepared.target),
            "first": [
                prepared.subwords.decode(side.take(np.array([0]))[0].tolist())
                for side in (prepared.source, prepared.target)
            ],
        },
    }
    for split, held_out in prepared.held_out.items():
        sources = [source for source, _ in corpus.texts[split].pairs]
        seen = np.flatnonzero(np.isin(source_keys(sources), trained_on))
        sides = held_out.source, held_out.target
        summary[split] = {
            "read": len(sources),
            "references": 1 + len(held_out.more_references),
            "sets": corpus.texts[split].sets,
            **_lengths(*sides),
            "blank": int((held_out.source.lengths == 1).sum()),
            "unknown_pieces": sum(int((side.ids == UNK).sum()) for side in sides),
            "in_train": len(seen),
            "in_train_examples": [sources[n] for n in seen[:_EXAMPLES]],
        }
    return summary


def _lengths(source: Sentences, target: Sentences) -> dict[str, Any]:
    def spread(lengths: np.ndarray) -> dict[str, float]:
        median, p95, longest = np.percentile(lengths, [50, 95, 100], method="nearest").tolist()
        mean = round(float(lengths.mean()), 1)
        return {
            "tokens": int(lengths.sum()),
            "mean": mean,
            "median": median,
            "p95": p95,
            "max": longest,
        }

    return {
        "pairs": len(source.lengths),
        "source": spread(source.lengths),
        "target": spread(target.lengths),
        "beyond_positions": int((np.maximum(source.lengths, target.lengths) > MAX_PIECES).sum()),
    }
