"""Checks that come before any training, so that a refused command leaves nothing behind."""

import logging
from collections import Counter

import numpy as np

from ablations.config.plugins import source_digest
from ablations.config.tokens import MAX_PIECES
from ablations.data.prepared import prepare
from ablations.errors import UserError
from ablations.sweeps.planning import Plan
from ablations.sweeps.states import configs_to_train, unfinished

log = logging.getLogger(__name__)


def check(plan: Plan, *, retry: bool) -> None:
    """Also prepares the corpus."""
    for job in unfinished(plan, retry=retry):
        # An unfinished run that has a record only lacks test scores, which need its weights.
        if plan.study.record(job.id) and not job.weights.exists():
            raise UserError(
                f"{job.weights} is absent, so {job.name} cannot be scored on the test set; restore "
                f"it, or delete {plan.study.results / 'records' / job.id}.json to train it again"
            )
    configs = configs_to_train(plan, retry=retry)
    for model in dict.fromkeys(config.model for config in configs if config.model.has_plugin):
        from ablations.model.mixers.plugin import check_plugin

        check_plugin(model)
    _mention_edited_layers(plan)
    learned = {config.data for config in configs if config.model.positions == "learned"}
    for data in dict.fromkeys(config.data for config in configs):
        corpus = prepare(data)
        longest = np.maximum(corpus.source.lengths, corpus.target.lengths)
        if data in learned and (count := (longest > MAX_PIECES).sum()):
            message = "%d training pair(s) run past the %d learned positions, and share the last"
            log.warning(message, count, MAX_PIECES)


def _mention_edited_layers(plan: Plan) -> None:
    """A run's id holds the name of a user's layer, not its code."""
    outdated: Counter[str] = Counter()
    for job in plan.jobs:
        if job.config.model.has_plugin and (record := plan.study.record(job.id)):
            layer = job.config.model.encoder_layer
            outdated[layer] += source_digest(layer) not in (None, record.provenance["layer_source"])
    for layer, count in (+outdated).items():
        log.warning(
            'the file of "%s" has changed since %d of its runs were trained; if the layer now '
            "computes something else, give its class a new name",
            layer,
            count,
        )
