"""How the shipped configs have changed, so that a study begun before a change can carry on."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any, NamedTuple

from ablations.config.schema import DEV_SETS, Config


class Revision(NamedTuple):
    section: str
    name: str
    before: Any
    after: Any


REVISIONS = (
    Revision("decode", "min_length", before=0, after=1),
    Revision("data", "dev_sets", before=None, after=DEV_SETS),
)
"""These are oldest first. A study stores how many there were when it began, so only add to them."""


def undo(config: Config, revisions: Sequence[Revision]) -> Config:
    """Return the config as it was before these revisions, as far as it has their values."""
    for revision in reversed(revisions):
        section = getattr(config, revision.section)
        if getattr(section, revision.name) == revision.after:
            section = section.model_copy(update={revision.name: revision.before})
            config = config.model_copy(update={revision.section: section})
    return config


def earlier_forms(config: Config, revisions: Sequence[Revision]) -> Iterator[Config]:
    """Yield what the config may have been before these revisions, the likeliest first.

    A value that a revision brings may have been the user's own choice all along.
    """
    for count in range(len(revisions), 0, -1):
        for undone in combinations(revisions, count):
            if (earlier := undo(config, undone)) != config:
                yield earlier
