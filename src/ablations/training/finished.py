"""A finished run's model at work again: on a user's sentences, or on another test set."""

import logging
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from ablations.config.changes import Change, apply_changes
from ablations.config.identity import (
    digest,
    format_value,
    variant_changes,
    variant_name,
    weights_id,
)
from ablations.config.schema import Config, DataConfig
from ablations.config.sources import check_code
from ablations.config.tokens import EOS
from ablations.data.held_out import HeldOut, read_held_out
from ablations.data.prepared import vocabulary_of
from ablations.errors import UserError
from ablations.model.attention_maps import attention_maps
from ablations.model.packing import Packed
from ablations.store.checkpoints import Weights, load_weights
from ablations.store.evaluations import Evaluation, Evaluations
from ablations.store.records import Record, Study
from ablations.training import scoring
from ablations.training.module import TranslationModule

MOST_MAPPED_PIECES = 128
"""An attention map of a longer sentence could not be read."""

log = logging.getLogger(__name__)


def module_of(weights: Weights, config: Config | None = None) -> TranslationModule:
    """Return the trained module, in eval mode. `config` may decode otherwise than its own."""
    with torch.random.fork_rng(devices=[]):
        module = TranslationModule(config or weights.config)
    module.model.load_state_dict(weights.state_dict, assign=True)
    return module.eval()


def load_module(study: Study, record: Record) -> TranslationModule:
    if (weights := load_weights(_weights_path(study, record), record.config)) is None:
        raise _weights_absent(study, record)
    check_code(record.config, record.code)
    module = module_of(weights, record.config)
    module.vocabulary = record.vocabulary
    return module


def _weights_path(study: Study, record: Record) -> Path:
    base = study.base().config
    return study.weights(weights_id(base, record.config, record.fingerprint, record.code))


def _weights_absent(study: Study, record: Record) -> UserError:
    changes = variant_changes(study.base().config, record.config) | {"seed": record.config.seed}
    words = " ".join(f"{key}={format_value(value)}" for key, value in changes.items())
    path = _weights_path(study, record)
    problem = "is absent or damaged; copy it from the machine that trained it, or delete"
    if study.removed_weights(path.parent.name).exists() and not path.exists():
        problem = "was removed with `ablations remove --weights-only`; to get weights, delete"
    return UserError(
        f"{path} {problem} {study.results / 'records' / record.id}.json and train that run "
        f"({words}) again, with its sweep or with `ablations train`"
    )


class AttentionMaps(NamedTuple):
    maps: dict[str, list[np.ndarray]]
    source: list[str]
    target: list[str]


def maps_of(
    module: TranslationModule, line: str, translation: Sequence[int]
) -> AttentionMaps | None:
    """Return the weights with which `translation` was made, or None if a side is too long."""
    sides = module.subwords.encode([line])[0], [*(n for n in translation if n != EOS), EOS]
    if max(map(len, sides)) > MOST_MAPPED_PIECES:
        return None
    packed = (Packed.of(ids, [len(ids)]).to(module.device) for ids in sides)
    found = attention_maps(module.model, *packed)
    maps = {kind: [layer.numpy() for layer in layers] for kind, layers in found.items()}
    pieces = module.subwords.pieces()
    return AttentionMaps(maps, *([pieces[n] for n in ids] for ids in sides))


def evaluate(
    study: Study,
    records: Sequence[Record],
    files: Sequence[Path],
    reading: Sequence[Change],
    store: Evaluations,
    device: torch.device,
) -> Iterator[tuple[Record, Path]]:
    """Score the runs on the set in `files`, and yield each with the file of its translations.

    `reading` says how to read the files. A run that has been scored on the set is not scored again.
    """
    present = [record for record in records if _weights_path(study, record).exists()]
    if not present:
        raise _weights_absent(study, records[0])
    sets: dict[DataConfig, HeldOut] = {}
    for record in present:
        if (data := record.config.data) not in sets:
            read_as = apply_changes(record.config, reading).data
            sets[data] = read_held_out(files, vocabulary_of(data, record.vocabulary), read_as)
    pairs = {
        data: digest([each.source_lines, each.references, *each.more_references], 16)
        for data, each in sets.items()
    }
    done = store.read()
    _refuse_another_set(store, {record.id: pairs[record.config.data] for record in present}, done)
    for record in records:
        if record not in present and record.id not in done:
            log.warning("%s", _weights_absent(study, record))
    for number, record in enumerate(present, 1):
        config, texts = record.config, study.runs / record.id / f"{store.name}.hyp"
        if record.id not in done or not texts.exists():
            name = variant_name(study.base().config, config)
            print(f"[{number}/{len(present)}] {name} seed={config.seed}", file=sys.stderr)
            module, held_out = load_module(study, record).to(device), sets[config.data]
            hypotheses, scores = scoring.score(
                module.model, held_out, module.subwords, config.decode
            )
            scoring.save_texts(texts.parent, store.name, held_out, hypotheses)
            evaluation = Evaluation(
                id=record.id,
                pairs=pairs[config.data],
                metrics=scores.metrics,
                signature=scores.signature,
            )
            store.save(evaluation, scores.sentences)
        yield record, texts


def _refuse_another_set(
    store: Evaluations, now: dict[str, str], done: dict[str, Evaluation]
) -> None:
    """`now` has a hash of the pairs that each run is about to be scored on."""
    before = {run_id: evaluation.pairs for run_id, evaluation in done.items()}
    changed = any(before.get(run_id, pairs) != pairs for run_id, pairs in now.items())
    if changed or (before and not {*before.values()} & {*now.values()}):
        raise UserError(
            f'"{store.name}" already names a set of other sentences; give this one another '
            f"--name, or delete {store.folder}"
        )
