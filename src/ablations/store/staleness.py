"""Which of a study's runs still count, now that its data and its plug-ins' code are as they are."""

from collections.abc import Collection
from typing import TypeVar

from ablations.config.identity import variant_of
from ablations.config.sources import Code, read_code
from ablations.store.records import Base, Outcome, Record, Study

OutcomeT = TypeVar("OutcomeT", bound=Outcome)


def current_base(study: Study, outcomes: Collection[Outcome]) -> Base:
    """Return the study's base, with each plug-in's code as it is now.

    That is the source, if it is here. A `version` cannot be read without importing torch, so it is
    as last planned. Of code that was never planned here, the newest record's counts.
    """
    base, plugins = study.base(), dict[str, Code]()
    records = [each for each in outcomes if isinstance(each, Record) and each.config.plugins]
    for record in sorted(records, key=lambda record: record.provenance.get("finished", "")):
        for name in record.config.plugins.values():
            plugins[name] = Code(record.code.get(name), record.layer_source)
    plugins |= base.plugins
    for name, code in plugins.items():
        plugins[name] = code if code.is_a_version else read_code(name) or code
    return base.model_copy(update={"plugins": plugins})


def current(study: Study, outcomes: Collection[OutcomeT]) -> list[OutcomeT]:
    """Return those that are not stale, and of each run only one: its record, if it has one."""

    def precedence(outcome: Outcome) -> tuple[bool, bool]:
        is_record = isinstance(outcome, Record)
        return is_record, outcome.lacks_code == is_record

    def run_of(outcome: Outcome) -> object:
        """A run of a plug-in may be stored both with and without its code in the id."""
        config = outcome.config
        return (variant_of(config), config.seed) if config.plugins else outcome.id

    counted = filter(current_base(study, outcomes).counts, outcomes)
    return list({run_of(each): each for each in sorted(counted, key=precedence)}.values())
