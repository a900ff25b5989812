"""A metric of your own, from a pretrained multilingual model, which is downloaded on first use.

Copy this file to where your results/ is, and run:

    pip install sentence-transformers
    ablations tables --metric embeddings:similarity
"""

from functools import cache, lru_cache
from typing import Any

MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


def similarity(sources: list[str], translations: list[str], references: list[str]) -> list[float]:
    """Return the cosine of each translation's embedding and its reference's, times 100."""
    cosines = (_embed(*translations) * _embed(*references)).sum(axis=1)
    return (100 * cosines).tolist()


@lru_cache(maxsize=2)  # every run has the same references
def _embed(*sentences: str) -> Any:
    return _model().encode(list(sentences), normalize_embeddings=True)


@cache
def _model() -> Any:
    # With the import here, scores that are stored already open without the library.
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(MODEL)
