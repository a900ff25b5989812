"""What a user asks for, as a plan, and the checks that come before any of it is trained.

With no config named it is `quick`, or failing that `toy`.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from ablations.config.changes import Change, apply_changes, read_config
from ablations.config.paths import FILE_KEYS, is_pinned
from ablations.config.schema import Config, DataConfig
from ablations.config.tokens import MAX_PIECES
from ablations.data.download import DataUnavailable
from ablations.data.prepared import prepare
from ablations.errors import UserError
from ablations.store import sharing
from ablations.store.records import Study
from ablations.sweeps.bases import base_of, choose_base, pinned
from ablations.sweeps.files import Sweep, SweepSource, read_sweeps
from ablations.sweeps.planning import MOST_SEEDS, Plan, plan_run, plan_sweeps
from ablations.sweeps.states import configs_to_train, unfinished
from ablations.sweeps.storage import Storage

DEFAULT, FALLBACK = "quick", "toy"

ConfigSource = str | Path | Config

log = logging.getLogger(__name__)


def sweeps(
    names: Sequence[SweepSource],
    config: ConfigSource | None,
    overrides: Sequence[Change],
    study: str | None,
    seeds: int | None,
    *,
    needs_data: bool = True,
    storage: str | None = None,
) -> Plan:
    """Plan some sweeps. The overrides make a new base."""
    if seeds is not None and not 1 <= seeds <= MOST_SEEDS:
        raise UserError(f"seeds cannot be {seeds}; use 1 or more, up to {MOST_SEEDS:,}")
    files = read_sweeps(names)
    if not files:
        raise UserError('name a sweep, such as "heads" or "table3"')
    for sweep in files:
        _refuse_paths_in_search(sweep)

    def is_shared(study: Study, base: Config) -> bool:
        return bool(storage) and Storage(Plan(study, base_of(base), []), storage).has_the_study()

    def make_plan(config: ConfigSource, study: str | None) -> Plan:
        chosen, base = choose_base(config, overrides, study, is_shared)
        return plan_sweeps(chosen, base_of(base), files, seeds)

    if not needs_data:
        return make_plan(config or DEFAULT, study)
    return _plan_or_fall_back(make_plan, config, study)


def one_run(
    config: ConfigSource | None,
    overrides: Sequence[Change],
    study: str | None,
    *,
    is_point: bool = False,
) -> Plan:
    """Plan one run. The overrides make a variant."""

    def make_plan(config: ConfigSource, study: str | None) -> Plan:
        return plan_run(*choose_base(config, [], study), overrides, is_point=is_point)

    return _plan_or_fall_back(make_plan, config, study)


def corpus(config: str | Path | None, overrides: Sequence[Change]) -> DataConfig:
    """Return the data that a sweep with the same arguments would train on, pinned."""

    def data_of(config: str | Path) -> DataConfig:
        return pinned(apply_changes(read_config(config), overrides), overrides).data

    data = data_of(config or DEFAULT)
    if config is None and data.corpus == "multi30k":
        try:
            prepare(data)
        except DataUnavailable as error:
            with _or_else(error):
                data = data_of(FALLBACK)
            if not data.synthetic:
                raise
            log.warning("Multi30k is not available: %s\nUsing the synthetic corpus instead.", error)
    return data


def _refuse_paths_in_search(sweep: Sweep) -> None:
    """Refuse files as a search's values: a trial would keep its score after its file changed."""
    for parameter in sweep.parameters if sweep.is_search else ():
        for value in parameter.spec.get("values", [parameter.spec.get("value", {})]):
            for key, written, place in parameter.changes(value):
                is_path = isinstance(written, list | str) and not is_pinned(written)
                if is_path and key.removeprefix("data.") in FILE_KEYS:
                    raise UserError(
                        f'{place}: a search cannot name files in "{key}"; use a plain grid or '
                        "the config, or give a model's digest as `ablations data` prints it"
                    )


def _plan_or_fall_back(
    make_plan: Callable[[ConfigSource, str | None], Plan],
    config: ConfigSource | None,
    study: str | None,
) -> Plan:
    """Plan on the synthetic corpus if no config is named and Multi30k cannot be had."""
    plan = make_plan(DEFAULT if config is None else config, study)
    if config is None and plan.base.config.data.corpus == "multi30k":
        try:
            for waiting in configs_to_train(plan, retry=False)[:1]:
                prepare(waiting.data)
        except DataUnavailable as error:
            with _or_else(error):
                plan = make_plan(FALLBACK, study and f"{study}-{FALLBACK}")
            if not plan.base.synthetic:  # an override asked for the corpus by name
                raise
            log.warning(
                "Multi30k is not available: %s\n"
                'Running the synthetic corpus instead, as the study "%s".',
                error,
                plan.study.name,
            )
    return plan


@contextmanager
def _or_else(error: DataUnavailable) -> Iterator[None]:
    """If the request does not fit the synthetic corpus, as French does not, report the download."""
    try:
        yield
    except UserError:
        raise error from None


def preflight(plan: Plan, *, retry: bool) -> None:
    """Refuse what would fail later, and prepare the corpus. A refusal leaves nothing behind."""
    jobs = unfinished(plan, retry=retry)
    offers = sharing.offers(jobs)
    for job in jobs:
        if job.id not in offers:
            job.refuse_removed_weights()
        # An unfinished run that has a record only lacks test scores, which need its weights.
        if plan.study.record(job.id) and not (job.weights.exists() or job.id in offers):
            raise UserError(
                f"{job.weights} is absent, so {job.name} cannot be scored on the test set; restore "
                f"it, or delete {plan.study.results / 'records' / job.id}.json to train it again"
            )
    configs = configs_to_train(plan, retry=retry)
    for config in {(c.model, c.train, c.extra): c for c in configs if c.plugins}.values():
        from ablations.training.plugin_checks import check_plugins

        check_plugins(config)
    learned = {config.data for config in configs if config.model.positions == "learned"}
    for data in dict.fromkeys(config.data for config in configs):
        corpus = prepare(data)
        longest = np.maximum(corpus.source.lengths, corpus.target.lengths)
        if data in learned and (count := (longest > MAX_PIECES).sum()):
            message = "%d training pair(s) run past the %d learned positions, and share the last"
            log.warning(message, count, MAX_PIECES)
