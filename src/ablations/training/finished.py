"""A finished run's model at work again: on another test set, or on a user's sentences."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from ablations.config.identity import digest, format_value, variant_changes, weights_id
from ablations.config.tokens import EOS
from ablations.data.held_out import HeldOut, encode_lines
from ablations.data.prepared import vocabulary_of
from ablations.data.subwords import Subwords
from ablations.errors import UserError
from ablations.model.attention_maps import attention_maps
from ablations.model.packing import Packed
from ablations.model.transformer import Transformer
from ablations.store.evaluations import Evaluation, Evaluations
from ablations.store.records import Record, Study
from ablations.training.checkpoints import load_weights
from ablations.training.evaluation import save_texts, score, translate

MOST_MAPPED_PIECES = 128
"""A map of a longer sentence could not be read."""


class Attended(NamedTuple):
    maps: dict[str, list[np.ndarray]]
    source: list[str]
    target: list[str]


class Finished:
    def __init__(self, study: Study, record: Record) -> None:
        self.study, self.record, self._base = study, record, study.base().config
        self.weights = study.weights(weights_id(self._base, record.config, record.fingerprint))

    def absence(self) -> UserError:
        """What to say when the weights are not there."""
        config, results = self.record.config, self.study.results
        changes = variant_changes(self._base, config) | {"seed": config.seed}
        words = " ".join(f"{key}={format_value(value)}" for key, value in changes.items())
        return UserError(
            f"{self.weights} is absent or damaged; copy it from the machine that trained it, or "
            f"delete {results / 'records' / self.record.id}.json and train that run ({words}) "
            "again, with its sweep or with `ablations train`"
        )

    def model(self, device: torch.device) -> Transformer:
        if (trained := load_weights(self.weights, device)) is None:
            raise self.absence()
        return trained.model.eval()

    def subwords(self) -> Subwords:
        return vocabulary_of(self.record.config.data, self.record.vocabulary)

    def evaluate(
        self, held_out: HeldOut, subwords: Subwords, store: Evaluations, device: torch.device
    ) -> None:
        scores = score(self.model(device), held_out, subwords, self.record.config.decode)
        save_texts(self.study.runs / self.record.id, store.name, held_out, scores)
        evaluation = Evaluation(
            id=self.record.id,
            pairs=pairs_of(held_out),
            metrics=scores.metrics,
            signature=scores.signature,
        )
        store.save(evaluation, scores.sentences)

    def text_path(self, store: Evaluations) -> Path:
        return self.study.runs / self.record.id / f"{store.name}.hyp"


class Translator:
    def __init__(self, run: Finished, device: torch.device) -> None:
        self._model, self._subwords = run.model(device), run.subwords()
        self._decode, self._device = run.record.config.decode, device

    def translate(self, lines: Sequence[str]) -> list[list[int]]:
        source = encode_lines(lines, self._subwords, "stdin")
        return translate(self._model, source, self._decode) if lines else []

    def text(self, ids: Sequence[int]) -> str:
        return self._subwords.decode(ids)

    def attend(self, line: str, translation: Sequence[int]) -> Attended | None:
        """The weights with which the model made `translation`; None if either side is too long."""
        sides = self._subwords.encode([line])[0], [*(n for n in translation if n != EOS), EOS]
        if max(map(len, sides)) > MOST_MAPPED_PIECES:
            return None
        packed = (Packed.of(np.array(ids), np.array([len(ids)])).to(self._device) for ids in sides)
        found = attention_maps(self._model, *packed)
        maps = {kind: [layer.numpy() for layer in layers] for kind, layers in found.items()}
        pieces = self._subwords.pieces()
        return Attended(maps, *([pieces[n] for n in ids] for ids in sides))


def pairs_of(held_out: HeldOut) -> str:
    return digest([held_out.source_lines, held_out.references], 16)
